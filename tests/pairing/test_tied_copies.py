"""--allow-tied accepts a head that only one side stores, for as long as it is the embedding."""

import json
from pathlib import Path

import pytest
from helpers import compare, random, save_safetensors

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
def test_a_copy_that_no_model_ties_is_not_accepted(order):
    sides = [WITHOUT_A_HEAD | {"second.weight": LAYER}, WITHOUT_A_HEAD]
    assert failing(sides, order) == ["second.weight"]


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_config_that_unties_the_head_is_believed(is_tied):
    for name, more in (("a", {"lm_head.weight": EMBEDDING}), ("b", {})):
        Path(name).mkdir()
        save_safetensors(WITHOUT_A_HEAD | more, f"{name}/model.safetensors")
        Path(name, "config.json").write_text(json.dumps({"tie_word_embeddings": is_tied}))
    assert compare("a", "b", allow_tied=True).ok is is_tied


def test_the_advice_for_a_copy_does_not_pass_a_later_random_head(cli):
    def exported(head):
        weights = WITHOUT_A_HEAD | {"lm_head.weight": head}
        return save_safetensors({f"net.{key}": w for key, w in weights.items()}, "b.safetensors")

    sides = save_safetensors(WITHOUT_A_HEAD, "a.safetensors"), exported(EMBEDDING)
    advice = compare(*sides).suggestions[0].args
    assert "--allow-tied" in advice and cli("compare", *sides, *advice).code == 0
    exported(OTHER)
    assert cli("compare", *sides, *advice).code == 1
