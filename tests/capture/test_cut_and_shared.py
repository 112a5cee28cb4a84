"""Recordings that a full disk or a kill cuts short, and folders that two processes write to."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from helpers import compare, random

import tensordiff
from tensordiff import TensorDiffError
from tensordiff._capture.record import manifest

A, MANIFEST = {"a": random(8)}, Path("run/tensordiff.jsonl")


@contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("format", ["safetensors", "npy"])
@pytest.mark.parametrize("large", [random(100, 100), "text" * 999], ids=["file", "manifest"])
def test_a_full_disk_keeps_what_came_before_and_never_passes(large, format):
    tensordiff.dump(A, "run")
    assert compare("run", A).ok
    with pytest.raises(TensorDiffError, match="cannot record there"), room_for(1000):
        tensordiff.dump(large, "run", "b", format=format)
    assert compare("run", A).verdict == "undecided"
    tensordiff.dump(1, "run", "c")
    assert compare("run", A | {"c": 1}).verdict == "undecided"
    assert len(list(Path("run").iterdir())) == 2


@pytest.mark.parametrize("length", [0, 50, None])
def test_a_file_that_a_kill_left_unlisted(length, cli):
    tensordiff.dump(A, "run")
    data = Path("run/000001-a.safetensors").read_bytes()
    Path("run/000002-b.safetensors").write_bytes(data[:length])
    assert list(tensordiff.load("run")) == ["a"]
    assert (cli("peek", "run").code, cli("compare", "run", "run").code) == (0, 3)


def test_any_other_file_beside_a_recording_is_read():
    tensordiff.dump(A, "run")
    np.save("run/mine.npy", A["a"])
    assert compare("run", A | {"mine": A["a"]}).ok


def test_a_manifest_that_is_cut_after_any_byte_opens():
    tensordiff.dump(A | {"betas": [0.9, 0.99]}, "run")
    data = MANIFEST.read_bytes()
    for length in range(data.index(b"\n"), len(data) - 1):
        MANIFEST.write_bytes(data[:length])
        assert "incomplete" in tensordiff.load("run").warnings[0]


def test_a_read_only_recording_is_not_added_to():
    tensordiff.dump(A, "run")
    MANIFEST.chmod(0o444)
    with pytest.raises(TensorDiffError, match="read-only"):
        tensordiff.dump(1, "run", "b")
    assert compare("run", A).ok


def started(script, *args):
    """It goes on from its first `input()` when its stdin is closed."""
    command = [sys.executable, "-c", script, *args]
    child = subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True)
    assert child.stdout.readline() == "ready\n"
    return child


DUMPS = """
import sys, numpy, tensordiff
tensordiff.dump
input("ready\\n")
for step in range(40):
    tensordiff.dump(numpy.full(3, step + int(sys.argv[2])), "run", sys.argv[1])
"""


def dump_side_by_side(*names):
    children = [started(DUMPS, name, str(100 * at)) for at, name in enumerate(names)]
    for child in children:
        print(file=child.stdin, flush=True)
    return sorted(child.communicate(timeout=60)[1] for child in children)


def test_two_processes_take_turns():
    assert dump_side_by_side("x", "y") == ["", ""]
    expected = {
        f"{name}#{step + 1}" if step else name: np.full(3, start + step)
        for name, start in (("x", 0), ("y", 100))
        for step in range(40)
    }
    assert compare("run", expected, exact=True).ok


def test_of_two_processes_with_one_key_one_is_refused():
    first, second = dump_side_by_side("x", "x")
    assert (first, "or another process did" in second) == ("", True)
    loaded = tensordiff.load("run")
    assert (len(loaded), loaded.warnings) == (40, ())


def test_a_folder_that_another_process_is_recording_to(monkeypatch):
    monkeypatch.setattr(manifest, "PATIENCE_SECONDS", 0.05)
    child = started("""
from tensordiff._capture.record.writer import writing
with writing("run", fresh=True) as writer:
    writer.write("a", 1)
    input("ready\\n")
""")
    with pytest.raises(TensorDiffError, match="another process is recording"):
        tensordiff.dump(2, "run", "b")
    child.communicate("\n", 60)
    tensordiff.dump(2, "run", "b")
    assert compare("run", {"a": 1, "b": 2}).ok
