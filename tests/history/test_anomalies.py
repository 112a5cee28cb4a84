"""history: how each tensor moves along a run, and which moves are anomalies."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import random, save_safetensors


def run(rates, steps=None, spoil=lambda step, weights: None):
    weights = {f"layers.{n}.weight": random(32, 32, seed=n) for n in range(3)}
    weights["norm.weight"], weights["bias"] = np.ones(32, "f4"), np.zeros(32, "f4")
    states = []
    for number, (step, rate) in enumerate(zip(steps or range(2, 99, 2), [0, *rates], strict=False)):
        for seed, key in enumerate(key for key in weights if "norm" not in key):
            weights[key] = weights[key] + rate * random(*weights[key].shape, seed=9 * number + seed)
        spoil(number, weights)
        save_safetensors(weights, f"run/checkpoint-{step}/model.safetensors")
        states.append(dict(weights))
    return states


def test_the_figures_and_what_never_moved(cli):
    states = run([1e-3] * 6)
    found = cli("history", "run", "--json").json
    assert found["checkpoints"][-3:] == [f"run/checkpoint-{n}" for n in (10, 12, 14)]
    entries = {entry["key"]: entry for entry in found["entries"]}
    series = [state["layers.1.weight"] for state in states]
    oracle = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in itertools.pairwise(series)]
    assert entries["layers.1.weight"]["rel_l2"] == pytest.approx(oracle, rel=1e-4)
    assert [key for key, entry in entries.items() if entry["unchanged"]] == ["norm.weight"]
    shown = cli("history", "run", "--report", "html=h.html")
    assert (shown.code, found["first_anomaly"]) == (0, None)
    assert "Never moved (1): norm.weight" in shown.words
    assert "layers.{0-2}.weight" in shown.words
    assert "norm.weight" in Path("h.html").read_text()


@pytest.mark.parametrize(
    ("rates", "steps"),
    [
        ([1e-4, 3e-4, 5e-4, 1e-3, 5e-4, 1e-4, 1e-6], None),
        ([0, 1e-3, 2e-3], None),
        ([1e-4, 2e-4, 2e-2], [1, 2, 3, 500]),
    ],
)
def test_warm_up_decay_and_uneven_gaps_are_no_anomaly(rates, steps, cli):
    run(rates, steps)
    assert cli("history", "run").code == 0


@pytest.mark.parametrize("kind", ["jump", "nonfinite", "lost"])
def test_the_first_anomaly(kind, cli):
    def spoil(number, weights):
        if number == 4:
            weights["layers.1.weight"] *= 1.05 if kind == "jump" else np.nan
            weights.pop("layers.1.weight" if kind == "lost" else "", None)

    run([1e-3] * 6, spoil=spoil)
    outcome = cli("history", "run", "--json")
    found = outcome.json["first_anomaly"]
    assert (outcome.code, found["kind"]) == (1, kind)
    assert (found["checkpoint"], found["key"]) == ("run/checkpoint-10", "layers.1.weight")


@pytest.mark.parametrize(("key", "at"), [("layers.1.weight", 1), ("norm.weight", 4)])
def test_a_jump_without_a_past(key, at, cli):
    def spoil(number, weights):
        weights[key] = weights[key] * (30 if number == at else 1)

    run([1e-3] * 6, spoil=spoil)
    found = cli("history", "run", "--json").json["first_anomaly"]
    assert (found["checkpoint"], found["key"]) == (f"run/checkpoint-{2 + 2 * at}", key)


def test_a_steady_divergence(cli):
    run([1e-4 * 6**n for n in range(7)])
    assert cli("history", "run").code == 1


def test_frozen_is_a_gate(cli):
    run([1e-3])
    codes = [cli("history", "run", "--frozen", glob).code for glob in ("norm*", "*weight", "", "x")]
    assert codes == [0, 1, 1, 2]
    assert cli("history", "run/checkpoint-2").code == 2
