"""A changed or lost value is not filled in from another file, or excused by its name."""

import pytest
import safetensors.numpy
from beside.test_side_files import WEIGHTS, configs, folders
from helpers import compare, placed

STAMP = {"transformers_version": "4.50.0"}


@pytest.mark.parametrize("has_moved", [True, False])
def test_a_setting_has_moved_only_if_it_has_left_its_old_file(has_moved):
    model, length = {"model_type": "llama", **STAMP}, {"max_length": 50}
    older = {"config.json": model | length, "generation_config.json": STAMP}
    newer = {
        "config.json": model if has_moved else model | length,
        "generation_config.json": STAMP | length,
    }
    assert compare(*folders(newer, older)).ok == has_moved


@pytest.mark.parametrize("token", ["</s>", "<unk>"])
def test_a_map_of_special_tokens_does_not_hide_a_changed_one(token):
    settings = {"added_tokens_decoder": {}, "eos_token": "</s>"}
    actual = {
        "tokenizer_config.json": settings | {"eos_token": token},
        "special_tokens_map.json": {"eos_token": "</s>"},
    }
    assert compare(*folders({"tokenizer_config.json": settings}, actual)).ok == (token == "</s>")


@pytest.mark.parametrize(
    ("token", "is_same"),
    [
        ("<mask>", True),
        ({"content": "<mask>", "lstrip": True, "__type": "AddedToken"}, True),
        ({"content": "<mask>", "lstrip": False}, False),
    ],
)
def test_how_a_special_token_is_matched(token, is_same):
    expected = {"mask_token": {"content": "<mask>", "lstrip": True}}
    sides = configs(expected, {"mask_token": token}, "special_tokens_map.json")
    assert compare(*sides).ok == is_same


def test_a_token_that_is_named_like_a_note_of_torchs():
    assert not compare(*configs({"persistent": 1}, {"persistent": 7}, "vocab.json")).ok


@pytest.mark.parametrize("names", [("x", "y"), ("model", "pytorch_model")])
@pytest.mark.parametrize("changed", [0, 1])
def test_each_file_keeps_its_own_metadata(names, changed):
    def saved(folder, alphas):
        for name, alpha in zip(names, alphas, strict=True):
            path = placed(f"{folder}/{name}.safetensors")
            safetensors.numpy.save_file({name: WEIGHTS["w"]}, path, alpha and {"alpha": alpha})
        return folder

    assert compare(saved("a", "88"), saved("b", "88")).ok
    alphas = ["8", "8"]
    alphas[changed] = None if names[0] == "x" else "9"
    assert compare("a", saved("c", alphas)).verdict == "fail"


def test_the_json_names_the_harmless_metadata_that_fails_under_strict():
    for day in "12":
        safetensors.numpy.save_file(WEIGHTS, f"{day}.safetensors", {"date": day})
    assert compare("1.safetensors", "2.safetensors").warnings == ()
    report = compare("1.safetensors", "2.safetensors", strict=True).to_dict()
    assert (report["verdict"], list(report["warnings"])) == (
        "fail",
        ["the metadata differs in date"],
    )


def test_where_a_tokenizer_was_loaded_from_is_harmless():
    assert compare(*configs({"is_local": False}, {"is_local": True}, "tokenizer_config.json")).ok
