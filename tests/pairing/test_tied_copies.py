"""--allow-tied accepts a head that only one side stores, for as long as it is the embedding."""

import json
from pathlib import Path

import pytest
from helpers import compare, config, random, save_safetensors

EMBEDDING, OTHER, LAYER = (random(40, 16, seed=seed) for seed in range(3))
WITHOUT_A_HEAD = {"embed.weight": EMBEDDING, "layer.weight": LAYER}
EITHER_WAY = pytest.mark.parametrize("order", [1, -1])


def failing(sides, order):
    report = compare(*sides[::order], allow_tied=True)
    return [entry.key for entry in report.entries if entry.failed]


@EITHER_WAY
def test_a_copy_passes_and_another_head_fails(order):
    assert failing([WITHOUT_A_HEAD | {"lm_head.weight": EMBEDDING}, WITHOUT_A_HEAD], order) == []
    other_head = WITHOUT_A_HEAD | {"lm_head.weight": OTHER}
    assert failing([other_head, WITHOUT_A_HEAD], order) == ["lm_head.weight"]


@EITHER_WAY
def test_each_element_of_the_copy_is_compared(order):
    embedding = random(400, 64)
    for row in range(0, 400, 57):
        head = embedding.copy()
        head[row, 33] += 1
        sides = [{"embed": embedding, "lm_head": head}, {"embed": embedding}]
        assert failing(sides, order) == ["lm_head"]


@EITHER_WAY
@pytest.mark.parametrize(
    ("original", "copy"),
    [
        ("layer.0.output.dense.weight", "layer.1.output.dense.weight"),
        ("experts.0.up_proj.weight", "shared_expert.up_proj.weight"),
        ("tables.0.embedding.weight", "tables.1.embedding.weight"),
        ("policy_head.weight", "value_head.weight"),
    ],
)
def test_a_copy_that_no_model_ties_is_neither_accepted_nor_offered(original, copy, order):
    sides = [{original: LAYER, copy: LAYER}, {original: LAYER}]
    assert failing(sides, order) == [copy]
    assert not compare(*sides[::order]).suggestions


@pytest.mark.parametrize("folder", [".", "checkpoint-1"])
@pytest.mark.parametrize(
    ("settings", "is_tied"),
    [
        ({"tie_word_embeddings": True, "model_type": "llama"}, True),
        ({"model_type": "gpt2"}, True),
        ({"tie_word_embeddings": False}, False),
        ({"llm_config": {"tie_word_embeddings": False}}, False),
        ({"model_type": "llama"}, False),
    ],
)
def test_a_config_that_unties_the_head_is_believed(settings, is_tied, folder):
    for name, more in (("a", {"lm_head.weight": EMBEDDING}), ("b", {})):
        Path(name, folder).mkdir(parents=True)
        save_safetensors(WITHOUT_A_HEAD | more, f"{name}/{folder}/model.safetensors")
        Path(name, folder, "config.json").write_text(json.dumps(settings))
    assert compare("a", "b", allow_tied=True).ok is is_tied


@pytest.mark.parametrize("head", [EMBEDDING, OTHER])
def test_what_excuses_the_embedding_does_not_excuse_the_head(head):
    sides = WITHOUT_A_HEAD, WITHOUT_A_HEAD | {"lm_head.weight": head}
    rule = config('[[rule]]\nmatch = "embed.weight"\natol = 100.0')
    for options in ({"exclude": "embed.weight"}, {"config": rule}):
        assert compare(*sides, allow_tied=True, **options).ok is (head is EMBEDDING)


def test_the_tied_bias_of_berts_head():
    saved = {"word_embeddings.weight": EMBEDDING, "predictions.bias": LAYER[:, 0].copy()}
    copies = {"predictions.decoder.weight": EMBEDDING, "predictions.decoder.bias": LAYER[:, 0]}
    assert compare(saved | copies, saved).suggestions[0].args == ("--allow-tied",)
    assert failing([saved | copies, saved], 1) == []
    copies["predictions.decoder.bias"] = LAYER[:, 1]
    assert failing([saved | copies, saved], 1) == ["predictions.decoder.bias"]


def test_the_advice_for_a_copy_and_a_buffer_does_not_pass_a_later_lost_head(cli):
    def verdict(head, *advice):
        weights = WITHOUT_A_HEAD | {"lm_head.weight": head, "rotary.inv_freq": random(8)}
        return cli("compare", save_safetensors(weights, "a.safetensors"), "b.safetensors", *advice)

    save_safetensors(WITHOUT_A_HEAD, "b.safetensors")
    advice = ["--allow-tied", "--exclude", "rotary.inv_freq"]
    assert " ".join(advice) in verdict(EMBEDDING).words
    assert (verdict(EMBEDDING, *advice).code, verdict(OTHER, *advice).code) == (0, 1)


def test_the_advice_for_a_copy_does_not_pass_a_later_random_head(cli):
    def exported(head):
        weights = WITHOUT_A_HEAD | {"lm_head.weight": head}
        return save_safetensors({f"net.{key}": w for key, w in weights.items()}, "b.safetensors")

    sides = save_safetensors(WITHOUT_A_HEAD, "a.safetensors"), exported(EMBEDDING)
    advice = compare(*sides).suggestions[0].args
    assert "--allow-tied" in advice and cli("compare", *sides, *advice).code == 0
    exported(OTHER)
    assert cli("compare", *sides, *advice).code == 1


@pytest.mark.parametrize(("copy", "is_ok"), [("decoder.embed_tokens", True), ("embed_out", False)])
def test_an_untied_head_leaves_two_embeddings_tied(copy, is_ok):
    for folder, more in ("a", {f"{copy}.weight": EMBEDDING}), ("b", {}):
        save_safetensors(WITHOUT_A_HEAD | more, f"{folder}/model.safetensors")
        config('{"tie_word_embeddings": false}', f"{folder}/config.json")
    assert compare("a", "b", allow_tied=True).ok == is_ok


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_untied_head_does_not_stand_for_a_lost_embedding(cli, is_tied):
    head = {"lm_head.weight": EMBEDDING}
    for folder, tensors in ("a", head | {"model.embed_tokens.weight": EMBEDDING}), ("b", head):
        save_safetensors(tensors, f"{folder}/model.safetensors")
        config(f'{{"tie_word_embeddings": {str(is_tied).lower()}}}', f"{folder}/config.json")
    assert compare("a", "b", allow_tied=True).ok == is_tied
    assert ("--allow-tied" in cli("compare", "a", "b").words) == is_tied
