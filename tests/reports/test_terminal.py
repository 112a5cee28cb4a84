import argparse
import os
import pty
import subprocess

import numpy as np
import pytest
import torch
from helpers import COMMAND, process, random, save_npz

from tensordiff._reports.folding import fold

MODEL = {
    f"layers.{n}.{part}.weight": random(8, 8, seed=10 * n + at)
    for n in range(100)
    for at, part in enumerate(("q", "k", "up"))
}


def test_one_changed_weight_of_300(cli):
    changed = MODEL["layers.7.k.weight"].copy()
    changed[2, 5] = 12.5
    paths = save_npz(MODEL, "a.npz"), save_npz(MODEL | {"layers.7.k.weight": changed}, "b.npz")
    outcome = cli("compare", *paths)
    lines = outcome.out.splitlines()
    assert (outcome.code, outcome.err, lines[-1]) == (1, "", "FAIL: 1 different, 299 equal")
    assert len(lines) < 25
    assert max(map(len, lines)) <= 80
    for words in (
        "layers.7.k.weight",
        "1 of 64",
        "[2, 5]",
        "12.5",
        f"{MODEL['layers.7.k.weight'][2, 5]:.4f}"[:-1],
    ):
        assert words in outcome.out
    assert "--atol" not in outcome.out
    assert cli("compare", *paths, "-q").out == f"{lines[-1]}\n"
    assert len(cli("compare", *paths, "--all").out.splitlines()) > 300


def test_like_results_fold_and_the_printed_rule_works(cli, tmp_path):
    actual = {key: value if "up" in key else value.T for key, value in MODEL.items()}
    paths = save_npz(MODEL, "a.npz"), save_npz(actual, "b.npz")
    shown = cli("compare", *paths).out
    assert "200 tensors, every k and q: transposed" in shown
    assert "layers.{0-99}.q.weight" in shown
    (tmp_path / "r.toml").write_text(shown[shown.index("[[rule]]") :].split("\n\n")[0])
    assert cli("compare", *paths, "--config", "r.toml").code == 0


def test_a_thousand_unlike_differences_fit_a_screen(cli):
    names = [f"{a}{b}{c}" for a in "abcdefghij" for b in "klmnopqrst" for c in "uvwxyzABCD"]
    paths = (
        save_npz({n: random(4, seed=at + shift) for at, n in enumerate(names)}, f"{shift}.npz")
        for shift in (0, 5000)
    )
    assert len(cli("compare", *paths).out.splitlines()) < 40


def test_changed_values_come_first(cli):
    for name, lr in (("a.pt", 0.1), ("b.pt", 0.2)):
        torch.save(
            {"w": torch.full([3], lr), "z": argparse.Namespace(lr=lr), "rng": [*range(600), lr]},
            name,
        )
    shown = cli("compare", "a.pt", "b.pt").out
    assert shown.index("z/lr: 0.1 -> 0.2") < shown.index("float32")
    assert "from index 600" in shown


def test_ranking(cli):
    scales = {"mid": 1.1, "top": 1.5, "low": 1.01}
    paths = (
        save_npz(dict.fromkeys(scales, random(9)), "a.npz"),
        save_npz({k: s * random(9) for k, s in scales.items()}, "b.npz"),
    )
    for extra in ([], ["--report", "tsv"]):
        shown = cli("compare", *paths, "--sort", "mean-rel", *extra).out
        assert shown.index("top") < shown.index("mid") < shown.index("low")


@pytest.mark.parametrize(
    ("keys", "patterns"),
    [
        (["l.0.w", "l.1.w", "l.2.w", "l.5.w"], ["l.{0-2,5}.w"]),
        (["a1b1", "a1b2", "a2b1", "a2b2"], ["a{1-2}b{1-2}"]),
        (["a1b1", "a1b2", "a2b1"], ["a1b{1-2}", "a2b1"]),
        (["r_00", "r_01", "x"], ["r_{00-01}", "x"]),
    ],
)
def test_a_pattern_stands_for_exactly_its_keys(keys, patterns):
    assert list(fold(keys)) == patterns


def test_peek_shows_the_tree_and_true_statistics(cli):
    values = np.append(random(300_000), [np.nan, np.inf, 0, 0]).astype(np.float32)
    torch.save({"model": {"w": torch.from_numpy(values)}, "step": 3}, "a.pt")
    shown = cli("peek", "a.pt", "--stats").words
    for words in (
        "model/ dict of 1",
        "w float32 [300004] 1.1 MiB",
        "step int 3",
        "NaN 1",
        "█",
        "1 tensor",
    ):
        assert words in shown
    tensor, step = cli("peek", "a.pt", "--stats", "--json").json["entries"]
    finite = values[np.isfinite(values)].astype(np.float64)
    oracle = {
        "min": finite.min(),
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(),
        "nan": 1,
        "inf": 1,
        "zeros": 2,
    }
    assert {name: tensor["stats"][name] for name in oracle} == pytest.approx(oracle)
    assert (tensor["nbytes"], step["value"]) == (values.nbytes, 3)


def test_peek_folds_a_long_listing(cli):
    path = save_npz(MODEL, "a.npz")
    assert len(cli("peek", path).out.splitlines()) < 10
    assert "layers.57.up.weight" in cli("peek", path, "--all").out


def test_the_shells():
    torch.save(
        {"state": {0: torch.ones(2, dtype=torch.bfloat16)}, "args": argparse.Namespace(lr=0.5)},
        "a.pt",
    )
    torch.save({"state": {0: torch.zeros(2)}}, "b.pt")
    done = process(
        "peek", "a.pt", "-i", input="print(checkpoint['state'][0] * checkpoint['args'].lr)\n"
    )
    assert "tensor([0.5000, 0.5000], dtype=torch.bfloat16)" in done.stdout
    done = process(
        "compare",
        "a.pt",
        "b.pt",
        "-i",
        input="print(report.ok, actual['state/0'].numpy(), len(expected))\nexit()\n",
    )
    assert "False [0. 0.] 2" in done.stdout
    assert done.returncode == 1


def test_colour_on_a_terminal_and_no_markup_from_keys():
    path = save_npz({"layers[bold].w": random(2)}, "a.npz")
    controller, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    subprocess.run(
        [*COMMAND, "compare", path, path, "--all"], stdout=terminal, env=environment, check=True
    )
    shown = os.read(controller, 10_000).decode()
    os.close(controller), os.close(terminal)
    assert "\x1b[32m" in shown
    assert "layers[bold].w" in shown


def test_an_ascii_locale():
    done = process(
        "peek",
        save_npz({"é": random(9)}, "a.npz"),
        "--stats",
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert done.returncode == 0
    assert "\\xe9" in done.stdout


def test_a_progress_bar_shows_only_on_a_terminal(monkeypatch, cli):
    from tensordiff._cli import console

    monkeypatch.setattr(console, "_QUIET_SECONDS", -1)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    path = save_npz({"w": random(2)}, "a.npz")
    assert cli("compare", path, path).err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "Comparing" in cli("compare", path, path).err
