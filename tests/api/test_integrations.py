"""assert_close, the pytest fixture, git and the shell."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import process, random, save_npz, save_safetensors

from tensordiff import TensorDiffError
from tensordiff.testing import assert_close


def test_the_command_line_limits_blas_before_numpy_starts_it():
    script = "import sys, tensordiff._cli.main; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_assert_close_takes_paths_modules_and_nests():
    model = torch.nn.Linear(2, 2)
    torch.save(model.state_dict(), "a.pt")
    assert_close(model, expected=Path("a.pt"))
    assert_close([{"x": torch.ones(2)}, 3], [{"x": torch.ones(2).numpy()}, 3])
    with torch.no_grad():
        model.weight[1, 0] += 1
    with pytest.raises(AssertionError, match=r"(?s)weight.*\[1, 0\].*FAIL: 1 different, 1 equal"):
        assert_close(model.state_dict(), expected="a.pt")
    with pytest.raises(TensorDiffError, match="no such file"):
        assert_close(model, expected="nowhere.pt")
    with pytest.raises(TensorDiffError, match="cannot compare"):
        assert_close((n for n in [1]), (n for n in [2]))


def test_the_golden_fixture(pytester, monkeypatch):
    pytester.makepyfile("""
        import os, numpy, pytest

        @pytest.mark.parametrize("case", ["a/b", "a_b"])
        def test_it(tensordiff_golden, case):
            x = numpy.ones(3) * float(os.environ["VALUE"])
            tensordiff_golden({"x": x, "case": case}, atol=0.1)
            tensordiff_golden(numpy.arange(2))
    """)

    def run(value, *args):
        monkeypatch.setenv("VALUE", value)
        return pytester.runpytest_subprocess(*args)

    run("1").stdout.fnmatch_lines(["*no golden dump*--tensordiff-update*"])
    run("5", "--tensordiff-update").assert_outcomes(passed=2)
    run("1").stdout.fnmatch_lines(["*FAIL: 1 different, 1 equal*", "*2 failed*"])
    run("1", "--tensordiff-update").assert_outcomes(passed=2)
    run("1.05").assert_outcomes(passed=2)


def test_the_plugin_imports_nothing_heavy():
    script = "import sys, tensordiff._pytest_plugin; print({'numpy', 'click'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_git_recipe():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GIT_CONFIG_GLOBAL": os.devnull}

    def shell(script):
        return subprocess.check_output(["sh", "-ec", script], env=environment, text=True)

    shell("""
        git init -q; git config user.name test; git config user.email test@example.com
        git config diff.tensordiff.command 'tensordiff git-diff'
        echo '*.safetensors diff=tensordiff' >> .gitattributes
    """)
    for name in ("a b.safetensors", "z.safetensors"):
        save_safetensors({"w": random(4, 4)}, name)
    assert "float32 [4, 4]" in shell("git add .; git diff --cached; git commit -qm first")
    for name in ("a b.safetensors", "z.safetensors"):
        save_safetensors({"w": random(4, 4).T}, name)
    shown = shell("git diff")
    assert shown.count("transposed") == 2
    assert "expected: a/a b.safetensors" in shown
    assert "transposed" in shell("git difftool --no-prompt --extcmd 'tensordiff compare'")


def test_shell_completion():
    def complete(words):
        request = {
            "_TENSORDIFF_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        return process(env=os.environ | request).stdout

    assert complete("tensordiff co") == "plain,compare\n"
    assert complete("tensordiff compare a b --auto") == "plain,--auto-pair\n"
    assert complete("tensordiff peek x") == "file,x\n"


def test_help_is_grouped_and_starts_with_examples(cli):
    shown = cli("compare", "--help").out
    assert shown.startswith("Examples:\n  tensordiff compare")
    assert all(
        f"\n{title}:\n" in shown
        for title in ("Select", "Judge", "Pair", "Judge activations", "Show", "Write", "Run")
    )
    assert "kernel" in cli("--version").out


def test_the_short_help_fits_a_screen_and_leads_to_the_rest(cli):
    short, whole = cli("compare", "-h").out, cli("compare", "--help").out
    assert len(short.splitlines()) <= 36
    assert all(flag in short for flag in ("--rtol", "--auto-pair", "--trace", "--help"))
    assert "--scheduler" in whole and "--scheduler" not in short


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["nope"],
        ["compare", "a.npz"],
        ["compare", "a.npz", "a.npz", "--rtol", "x"],
        ["peek", "a.npz", "--what"],
    ],
)
def test_usage_errors_never_look_like_differences(cli, args):
    save_npz({"w": random(1)}, "a.npz")
    outcome = cli(*args)
    assert (outcome.code, outcome.out) == (2, "")
