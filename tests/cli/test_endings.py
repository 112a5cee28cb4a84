"""However a run ends, it keeps its verdict and leaves no stale report or temporary file."""

import errno
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, config, process, random, save_npz

from tensordiff._storage import output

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


def on_a_small_disk(size, *args):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return process(*args, preexec_fn=limit, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})


def test_a_full_disk_leaves_no_old_report(cli):
    path = save_npz({"w": W}, "a.npz")
    arguments = "compare", path, path, "--report", "json=r.json", "--report", "markdown=r.md"
    assert cli(*arguments).code == 0
    done = on_a_small_disk(10, *arguments)
    assert done.stderr == "tensordiff: r.json: cannot write it: file too large\n"
    assert (done.returncode, os.listdir()) == (2, [path])


def test_nor_does_a_disk_without_room_for_a_name(cli, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = save_npz({"w": W}, "a.npz")
    assert cli("compare", path, path, "--report", "json=r.json").code == 0
    monkeypatch.setattr(output, "open", full, raising=False)
    assert (cli("compare", path, path, "--report", "json=r.json").code, os.listdir()) == (2, [path])


def test_the_step_summary_keeps_no_pass_of_a_run_in_trouble(cli, monkeypatch):
    path = save_npz({"w": W}, "a.npz")
    Path("summary").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", os.path.abspath("summary"))
    arguments = "compare", path, path, "--report", "markdown=summary"
    assert on_a_small_disk(30, *arguments).returncode == 2
    assert Path("summary").read_text() == "earlier\n"
    assert cli(*arguments, "--report", "json=/dev/full").code == 2
    assert Path("summary").read_text().startswith("earlier\n### tensordiff ERROR")


@pytest.mark.parametrize(("report", "is_kept"), [("r.json", False), ("order.txt", True)])
def test_an_interrupt_removes_an_old_report_but_no_input(cli, monkeypatch, report, is_kept):
    def interrupt(*_):
        raise KeyboardInterrupt

    rules = config('[defaults]\ntrace = true\norder = "order.txt"')
    Path(report).write_text("PASS")
    monkeypatch.setattr("tensordiff._commands.compare.read_dump", interrupt)
    assert cli("compare", "a", "b", "--config", rules, "--report", f"json={report}").code == 130
    assert Path(report).exists() == is_kept
