"""Following the report's advice never hides a fault, and nothing is hidden on the way out."""

import os
import re
import signal
import subprocess
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import COMMAND, compare, config, only, process, random, save_npz, save_safetensors

import tensordiff
from tensordiff.testing import assert_close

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


def test_no_tolerance_is_offered_that_would_pass_another_tensors_fault(cli):
    outcome = shown(cli, {"w": W * 1e3, "small": W / 1e3}, {"w": NOISY * 1e3, "small": -W / 1e3})
    assert "would pass" not in outcome.words


MODEL = {f"layers.{n}.proj.weight": random(8, 8, seed=n) for n in range(3)}


@pytest.mark.parametrize(
    ("expected", "actual", "args"),
    [
        ({}, {"optimizer/exp_avg": W, "step": 3}, ("--allow-unexpected",)),
        ({"pooler.weight": random(2, 2)}, {}, ("--allow-missing",)),
        ({"layers.0.proj.position_ids": np.arange(4)}, {}, ("--allow-missing",)),
        ({"layers.3.proj.weight": random(8, 8, seed=9)}, {}, None),
        ({"layers.0.proj.bias": random(8)}, {}, None),
        ({}, {"layers.1.proj.weight_scale": random(1)}, None),
        ({"experts.0.w": W, "experts.1.w": -W}, {"stacked": random(2, 64, 64)}, None),
        ({"x.weight": W}, {"x.qweight": np.ones((8, 64), np.int32)}, None),
    ],
)
def test_only_surplus_is_offered_an_allowance(expected, actual, args):
    report = compare(MODEL | expected, MODEL | actual)
    offered = [s.args for s in report.suggestions if s.args[0].startswith("--allow")]
    assert offered == ([args] if args else [])
    unmatched = any("layouts could not be matched" in warning for warning in report.warnings)
    assert unmatched == bool(expected and actual)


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
    args = shown(cli, *sides).out.partition("by name:\n")[2].partition("\n\n")[0]
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {args}"], capture_output=True, text=True)
    assert shown(cli, *sides, *words.stdout.split("\0")[:-1]).code == 0


def test_a_pass_with_a_limit_warns():
    with pytest.warns(tensordiff.TensorDiffWarning, match="NaN on both sides") as caught:
        assert_close(np.array([np.nan]), np.array([np.nan]))
    assert caught[0].filename == __file__


def test_an_integer_is_not_close_by_a_floats_tolerance():
    sides = torch.tensor([50000, 3]), torch.tensor([50432, 3]).bfloat16()
    assert only(*sides, ignore_dtype=True).stats.mismatched == 1
    assert only(*sides[::-1], trace=True).failed
    assert not only(*sides, ignore_dtype=True, rtol=0.01).failed


def test_attributes_of_tensors_in_memory_count_as_in_files():
    first, second = torch.ones(2), torch.ones(2)
    first._scale, second._scale = torch.tensor(1.0), torch.tensor(2.0)
    torch.save({"w": first}, "a.pt")
    for expected in ("a.pt", {"w": first}):
        assert compare(expected, {"w": first}).ok
        assert [e.key for e in compare(expected, {"w": second}).entries if e.failed] == ["w/_scale"]
    first.loader = lambda: None
    assert "loader" in compare({"w": first}, {"w": first}).warnings[0]


@pytest.mark.parametrize("bad", ["json=no/such/folder.json", "xml=x", "json=/dev/full"])
def test_when_one_report_cannot_be_written_no_other_says_pass(cli, bad):
    path = save_npz({"w": W}, "a.npz")
    good = "--report", "markdown=before.md", "--report", "markdown=after.md"
    assert cli("compare", path, path, *good).code == 0
    assert cli("compare", path, path, *good[:2], "--report", bad, *good[2:]).code == 2
    for name in ("before.md", "after.md"):
        assert Path(name).read_text().startswith("### tensordiff ERROR")


def test_the_step_summary_keeps_what_it_holds(cli, monkeypatch):
    path = save_npz({"w": W}, "a.npz")
    Path("summary").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", os.path.abspath("summary"))
    cli("compare", path, path, "--report", "markdown=summary")
    assert Path("summary").read_text().startswith("earlier\n### tensordiff PASS")


def test_a_closed_stdout_keeps_the_verdict():
    paths = save_npz({"w": W}, "a.npz"), save_npz({"w": -W}, "b.npz")
    done = process("compare", *paths, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.parametrize("module", ["click", "numpy"])
def test_ctrl_c_during_start_up(module):
    Path(f"{module}.py").write_text("import os, time\nos.kill(os.getpid(), 2)\ntime.sleep(9)")
    done = process("compare", "a", "b")
    assert (done.returncode, done.stderr) == (130, "tensordiff: interrupted\n")


def test_a_hangup_leaves_no_temporary_file():
    os.mkfifo("rules.toml")
    command = [*COMMAND, "compare", "a", "b", "--config", "rules.toml", "--report", "json=out.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as running, open("rules.toml", "w"):
        running.send_signal(signal.SIGHUP)
        assert running.wait(60) == 130
    assert os.listdir() == ["rules.toml"]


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


def test_assert_close_warns_of_a_pass_below_atol():
    with pytest.warns(tensordiff.TensorDiffWarning, match="below atol"):
        assert_close(0 * W, 1e-7 * W)
