"""What no stage has accounted for is undecided, whichever stage lost it."""

from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.numpy
from helpers import compare, placed, random, save_npz

from tensordiff._loading import load
from tensordiff._outcome.notices import Staged
from tensordiff._pairing import plan

WEIGHTS = {"kept": random(4), "lost": random(4, seed=1)}


def folders():
    for side in ("a", "b"):
        safetensors.numpy.save_file(WEIGHTS, placed(f"{side}/model.safetensors"), {"alpha": "8"})
        Path(side, "config.json").write_text("{}")
    return "a", "b"


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def test_with_nothing_dropped_it_passes(cli):
    assert cli("compare", *folders()).code == 0


def test_a_key_that_the_pairing_drops(cli, monkeypatch):
    def careless(sides, request):
        expected, actual = (without(side, "lost") for side in (sides.expected, sides.actual))
        return Staged(replace(sides, expected=expected, actual=actual))

    monkeypatch.setattr(plan, "STAGES", (*plan.STAGES, careless))
    outcome = cli("compare", *folders())
    assert outcome.code == 3
    assert "a and b: tensordiff did not judge 1 key: lost" in outcome.words
    assert outcome.out.splitlines()[-1].startswith("UNDECIDED")
    assert not compare(WEIGHTS, WEIGHTS)
    assert cli("compare", "a", save_npz({"kept": random(4, seed=2)}, "c.npz")).code == 1


@pytest.mark.parametrize(
    ("field", "name"), [("items", "lost"), ("metadata", "alpha"), ("side_files", "config.json")]
)
def test_a_thing_that_loading_drops(cli, monkeypatch, field, name):
    def careless(dump, options):
        setattr(dump, field, without(getattr(dump, field), name))
        return Staged(dump)

    monkeypatch.setattr(load, "STAGES", (*load.STAGES, careless))
    outcome = cli("compare", *folders())
    assert (outcome.code, name in outcome.out) == (3, True)


def test_what_the_user_leaves_out_is_accounted_for(cli):
    assert cli("compare", *folders(), "--exclude", "lost", "--exclude", "config.json").code == 0
