"""Vocabularies are long. They take little memory and little of the report, and hide nothing."""

import json
from pathlib import Path

import pytest
from helpers import compare, only, random, save_safetensors

COUNT = 10_000


def with_tokenizer(folder, change=None, as_text=False):
    merges = [f"a{n} b" if as_text else [f"a{n}", "b"] for n in range(COUNT)]
    model = {"type": "BPE", "vocab": {f"t{n}": n for n in range(COUNT)}, "merges": merges}
    if change:
        change(model)
    Path(folder).mkdir()
    Path(folder, "tokenizer.json").write_text(json.dumps({"model": model}))
    save_safetensors({"w": random(4)}, f"{folder}/model.safetensors")
    return folder


def test_the_spelling_of_merges_and_the_order_of_a_vocabulary_do_not_matter():
    def reverse(model):
        model["vocab"] = dict(reversed(model["vocab"].items()))

    report = compare(with_tokenizer("a"), with_tokenizer("b", reverse, as_text=True))
    assert report.ok and report.side_files[0].status == "equal"


@pytest.mark.parametrize(
    ("change", "key", "expected"),
    [
        (lambda m: m["merges"][9000].__setitem__(1, "c"), "model/merges/9000/1", "b"),
        (lambda m: m["vocab"].update(t7=8), "model/vocab/t7", 7),
        (lambda m: m["merges"].pop(), "model/merges", [[f"a{n}", "b"] for n in range(COUNT)]),
        (lambda m: m.pop("vocab"), "model/vocab", {f"t{n}": n for n in range(COUNT)}),
    ],
    ids=["merge", "id", "shorter", "no vocabulary"],
)
def test_each_change_is_found_with_its_value(change, key, expected):
    report = compare(with_tokenizer("a"), with_tokenizer("b", change))
    [found] = report.side_files[0].changes
    assert (report.verdict, found.key, found.expected) == ("fail", key, expected)


@pytest.mark.parametrize("length", [1000, 1001])
def test_the_json_gives_the_start_of_a_long_list_only_if_it_is_equal(length):
    tokens = [f"t{n}" for n in range(length)]
    side = only({"tokens": tokens}, {"tokens": list(tokens)})._to_dict()["actual"]
    assert side["value"] == tokens[:1000]
    assert side.get("length") == (length if length > 1000 else None)
    changed = [*tokens[:-1], "other"]
    assert only({"tokens": tokens}, {"tokens": changed})._to_dict()["actual"]["value"] == changed
