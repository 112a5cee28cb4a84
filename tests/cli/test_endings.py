"""However a run ends, it keeps its verdict and leaves no stale report or temporary file."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, process, random, save_npz

W = random(64, 64)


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
