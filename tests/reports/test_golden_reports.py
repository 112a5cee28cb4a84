"""Whole reports of typical comparisons. `pytest --tensordiff-update` writes them anew.

The inputs come from elementwise arithmetic alone, so they are the same on every processor.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import ROOT, config, random, save_npz, save_safetensors, to_torch

import tensordiff

GOLDEN = ROOT / "tests/golden_reports"
BF16 = ml_dtypes.bfloat16
PARTS = {"q_proj": (32, 32), "k_proj": (32, 32), "up_proj": (48, 32), "norm": (32,)}


def weights():
    names = [(f"layers.{layer}.{part}.weight", PARTS[part]) for layer in (0, 1) for part in PARTS]
    return {key: random(*shape, seed=seed) for seed, (key, shape) in enumerate(names)}


def pair(expected, actual):
    return [save_safetensors(expected, "a.safetensors"), save_safetensors(actual, "b.safetensors")]


def noisy(array, level, seed=99):
    return array * (1 + np.float32(level) * random(*array.shape, seed=seed))


def identical():
    return pair(weights(), weights())


def noise():
    return pair(weights(), {key: noisy(value, 1e-5) for key, value in weights().items()})


def cast():
    return pair(weights(), {key: value.astype(BF16) for key, value in weights().items()})


def conversion_mistakes():
    actual = weights()
    for key in [key for key in actual if "q_proj" in key]:
        actual[key] = actual[key].reshape(2, 2, 8, 32).swapaxes(1, 2).reshape(32, 32)
    actual["layers.0.up_proj.weight"] = actual["layers.0.up_proj.weight"].T
    actual["layers.1.norm.weight"] = actual["layers.1.norm.weight"] + 1
    return pair(weights(), actual)


def damage():
    actual = weights()
    actual["layers.0.k_proj.weight"][4:8] = 0
    actual["layers.1.k_proj.weight"][3, 5] = np.nan
    actual["layers.1.up_proj.weight"] *= 0
    return pair(weights(), actual)


def swapped_and_tied():
    expected = weights() | {"head.weight": weights()["layers.0.up_proj.weight"]}
    actual, first, second = weights(), "layers.0.q_proj.weight", "layers.0.k_proj.weight"
    actual[first], actual[second] = actual[second], actual[first]
    return pair(expected, actual)


def prefixed_keys():
    return pair(weights(), {f"module.{key}": value for key, value in weights().items()})


def auto_paired():
    actual = {f"t{n}": value.T for n, value in enumerate(weights().values())}
    return [*pair(weights(), actual), "--auto-pair"]


def rules():
    expected = {"qk": np.vstack([random(4, 8), random(4, 8, seed=1)]), "out": random(8, 4)}
    actual = {"q": random(4, 8), "k": random(4, 8, seed=1), "out": random(8, 4).T, "x": random(2)}
    text = """
        [[rule]]\nmatch = "qk"\nconcat = ["q", "k"]
        [[rule]]\nmatch = "out"\ntranspose = true
        [[rule]]\nmatch = "x"\nignore = true
        [[rule]]\nmatch = "nothing"\natol = 1
    """
    return [*pair(expected, actual), "--config", config(text)]


def shards():
    for rank in (0, 1):
        pieces = {
            key: value if value.ndim == 1 else np.split(value, 2)[rank].copy()
            for key, value in weights().items()
        }
        pieces["layers.1.q_proj.weight"][2] += rank
        pieces["layers.1.norm.weight"][7] += rank
        save_safetensors(pieces, f"ranks/mp_rank_{rank}/model.safetensors")
    return [save_safetensors(weights(), "a.safetensors"), "ranks", "--shards", "mp_rank_*"]


def checkpoints():
    for name, lr, moment in (("a.pt", 1e-3, 1e-7), ("b.pt", 3e-4, 0.0)):
        state = {"exp_avg_sq": to_torch(abs(random(16)) * np.float32(moment)), "step": 9}
        torch.save({"optimizer": [state], "args": argparse.Namespace(lr=lr, seed=1)}, name)
    return ["a.pt", "b.pt"]


def logits():
    values = 3 * random(1, 6, 50)
    return [*pair({"logits": values}, {"logits": noisy(values, 0.05)}), "--max-kl", "0.001"]


def trace():
    for folder, dtype, wrong in (("reference", np.float32, None), ("port", BF16, 2)):
        hidden = random(1, 8, 64)
        for layer in range(5):
            tensordiff.dump(hidden.astype(dtype), folder, f"layers.{layer}.input")
            hidden = hidden + random(1, 8, 64, seed=layer + 1)
            hidden = hidden * np.float32(1.25 if layer == wrong else 1)
            tensordiff.dump(hidden.astype(dtype), folder, f"layers.{layer}.output")
    return ["reference", "port", "--trace"]


def unreadable_file():
    for folder in "ab":
        save_npz({"w": random(3)}, f"{folder}/good.npz")
        save_safetensors(weights(), f"{folder}/model.safetensors")
    cut = Path("b/model.safetensors")
    cut.write_bytes(cut.read_bytes()[:-100])
    return ["a", "b"]


CASES = [
    *(identical, noise, cast, conversion_mistakes, damage, swapped_and_tied, prefixed_keys),
    *(auto_paired, rules, shards, checkpoints, logits, trace, unreadable_file),
]


def approximate(value):
    """The kernels add in different orders, so the last digits of sums are free."""
    if isinstance(value, dict):
        return {name: approximate(child) for name, child in value.items()}
    if isinstance(value, list):
        return [approximate(child) for child in value]
    return pytest.approx(value, rel=1e-6, abs=1e-8) if isinstance(value, float) else value


@pytest.mark.parametrize("write", CASES)
def test_the_reports_are_as_stored(write, cli, request):
    shown = cli("compare", *write(), "--report", "json=out.json", "--report", "markdown=out.md")
    texts = {"txt": shown.out, "json": Path("out.json").read_text()}
    texts["md"] = Path("out.md").read_text()
    stored = {suffix: GOLDEN / f"{write.__name__}.{suffix}" for suffix in texts}
    if request.config.getoption("--tensordiff-update"):
        for suffix, text in texts.items():
            stored[suffix].write_text(text)
    assert texts["txt"] == stored["txt"].read_text()
    assert texts["md"] == stored["md"].read_text()
    assert json.loads(texts["json"]) == approximate(json.loads(stored["json"].read_text()))
