"""Following the report's advice never hides a fault."""

import re
import subprocess
import tomllib

import ml_dtypes
import numpy as np
import pytest
from helpers import compare, config, random, save_npz, save_safetensors

W = random(64, 64)
NOISY = W * (1 + 1e-4 * random(64, 64, seed=1))
CODES = (W * 20).astype(np.int8)


def shown(cli, expected, actual, *args):
    paths = save_safetensors(expected, "a.safetensors"), save_safetensors(actual, "b.safetensors")
    return cli("compare", *paths, *args)


def with_one_changed(array, value):
    changed = array.copy()
    changed.flat[77] += value
    return changed


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (W, NOISY),
        (W, W.astype(ml_dtypes.bfloat16).astype(np.float32) + 1e-4 * random(64, 64, seed=2)),
        (CODES, (W * 20 + 0.1 * random(64, 64, seed=1)).astype(np.int8)),
    ],
)
def test_rounding_is_offered_a_tolerance_that_works(cli, expected, actual):
    advice = re.search(
        r"would pass with (\S+) (\S+)", shown(cli, {"w": expected}, {"w": actual}).words
    )
    assert shown(cli, {"w": expected}, {"w": actual}, *advice.groups()).code == 0


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (W, W * 448),
        (W, W * 1.01),
        (W, W + 0.01),
        (W, W + 0.2 * random(64, 64, seed=1)),
        (W + 1000, W + 1000 + random(64, 64, seed=1)),
        (W, with_one_changed(W, 0.05)),
        (W, with_one_changed(NOISY, 0.05)),
        (np.tri(8, dtype=np.uint8), np.ones((8, 8), np.uint8)),
        (np.arange(500, 600), with_one_changed(np.arange(500, 600), 1)),
        (CODES, CODES + 1),
    ],
)
@pytest.mark.parametrize("args", [[], ["--no-explain"]])
def test_a_fault_is_offered_none(cli, expected, actual, args):
    outcome = shown(cli, {"w": expected}, {"w": actual}, "--all", *args)
    assert (outcome.code, "would pass" in outcome.words) == (1, False)


@pytest.mark.parametrize(("noise", "is_offered"), [(0.01, True), (1.0, False)])
def test_logits_are_offered_no_tolerance_that_changes_their_distribution(cli, noise, is_offered):
    noisy = 100 * W + noise * random(64, 64, seed=1)
    outcome = shown(cli, {"logits": 100 * W}, {"logits": noisy})
    assert ("would pass" in outcome.words) is is_offered


def test_other_dtypes_and_lost_buffers_are_accepted_by_one_more_command(cli):
    sides = {"w": W, "rotary.inv_freq": random(8)}, {"w": W.astype(np.float64)}
    advice = [arg for suggestion in compare(*sides).suggestions for arg in suggestion.args]
    assert shown(cli, *sides, *advice).code == 0


def test_no_tolerance_is_offered_that_would_pass_another_tensors_fault(cli):
    outcome = shown(cli, {"w": W * 1e3, "small": W / 1e3}, {"w": NOISY * 1e3, "small": -W / 1e3})
    assert "would pass" not in outcome.words


MODEL = {f"layers.{n}.proj.weight": random(8, 8, seed=n) for n in range(3)}


@pytest.mark.parametrize(
    ("expected", "actual", "args"),
    [
        ({}, {"optimizer/exp_avg": W, "step": 3}, None),
        ({"pooler.weight": random(2, 2)}, {}, None),
        ({"layers.7.proj.weight": MODEL["layers.0.proj.weight"]}, {}, None),
        ({"pos_embed": random(2, 2)}, {}, None),
        ({"h.0.attn.bias": random(8)}, {}, None),
        ({"h.0.attn.bias": np.tri(8)[None, None]}, {}, ("--exclude", "h.*.attn.bias")),
        ({}, {"rotary.inv_freq": random(8)}, ("--exclude", "rotary.inv_freq")),
        ({"head.weight": MODEL["layers.0.proj.weight"]}, {}, None),
        ({"embed": W, "lm_head": W}, {"embed": W}, ("--allow-tied",)),
        (
            {"layers.0.proj.position_ids": np.arange(4)},
            {},
            ("--exclude", "layers.*.proj.position_ids"),
        ),
        ({"layers.3.proj.weight": random(8, 8, seed=9)}, {}, None),
        ({"layers.0.proj.bias": random(8)}, {}, None),
        ({}, {"layers.1.proj.weight_scale": random(1)}, None),
        ({"experts.0.w": W, "experts.1.w": -W}, {"stacked": random(2, 64, 64)}, None),
        ({"x.weight": W}, {"x.qweight": np.ones((8, 64), np.int32)}, None),
    ],
)
def test_only_surplus_is_offered_an_allowance(expected, actual, args):
    report = compare(MODEL | expected, MODEL | actual)
    offered = [s.args for s in report.suggestions if "one side lacks" in s.text]
    assert offered == ([args] if args else [])
    unmatched = any("found no partner" in warning for warning in report.warnings)
    assert unmatched == bool(expected.keys() - actual and actual.keys() - expected)


ODD_KEYS = [
    "a'b\"c\\",
    "new\nline",
    "del\x7f",
    "é \U0001f600\u200b",
    "x=>y",
    "[0]{1}",
    "$(x)",
    "a*",
]


@pytest.mark.parametrize("key", ODD_KEYS)
def test_a_suggested_rule_works_for_any_key_and_accepts_no_other(cli, key):
    expected, actual = {key: W, "a2": W + 1}, {key: W.T, "a2": W + 1}
    out = shown(cli, expected, actual).out
    if key == "a*":  # no glob tells it from a2
        assert "[[rule]]" not in out
        return
    text = out[out.index("[[rule]]") :].partition("\n\n")[0]
    assert tomllib.loads(text)["rule"][0]["match"] == key
    assert shown(cli, expected, actual, "--config", config(text)).code == 0


@pytest.mark.parametrize("prefix", ODD_KEYS)
@pytest.mark.parametrize("side", [0, 1])
def test_suggested_arguments_work_in_a_shell_for_any_key(cli, prefix, side):
    sides = [MODEL, MODEL]
    sides[side] = {f"{prefix}.{key}": value for key, value in MODEL.items()}
    args = shown(cli, *sides).out.partition("add:")[2].rpartition("FAIL")[0].strip()
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {args}"], capture_output=True, text=True)
    assert shown(cli, *sides, *words.stdout.split("\0")[:-1]).code == 0


@pytest.mark.parametrize(
    ("paired", "lone"),
    [
        ("embed.weight", "lm_head.weight"),
        ("dense/kernel", "dense/bias"),
        ("weight", "bias"),
        ("fc.weight", "adapter.lora_A.default"),
    ],
)
def test_no_allowance_is_offered_for_a_part_of_the_model(paired, lone):
    extra = random(64, 64, seed=2) if "head" in lone else random(4)
    assert not compare({paired: W, lone: extra}, {paired: W}).suggestions


def test_no_tolerance_is_offered_before_everything_is_paired_and_read(cli):
    save_npz({"w": W, "x": random(3)}, "a.npz")
    save_npz({"w": NOISY, "x": random(3)}, "b.npz")
    save_npz({"w": NOISY, "y": random(5)}, "c.npz")
    assert "--atol" in cli("compare", "a.npz", "b.npz").out
    assert "--atol" not in cli("compare", "a.npz", "b.npz", "--fail-fast").out
    assert "--atol" not in cli("compare", "a.npz", "c.npz").out
