"""Files that are cut short, stand in for others, or go wrong in the middle of a run."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    COMMAND,
    FORMATS,
    compare,
    placed,
    random,
    save_npz,
    save_safetensors,
    statuses,
)

from tensordiff import TensorDiffError
from tensordiff._commands.answer import answer

WEIGHTS = {"a": random(4, 8), "b": random(8)}
SUFFIXES = [
    ".safetensors",
    ".pt",
    ".bin",
    ".npy",
    ".npz",
    ".onnx",
    ".pb",
    ".gguf",
    ".h5",
    ".bin.index.json",
]


def files_of(path):
    return sorted(p for p in Path(path).rglob("*") if p.is_file()) or [Path(path)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_anywhere_is_an_error_with_the_file(name):
    path, generator = FORMATS[name][0](WEIGHTS, "dump"), np.random.default_rng(0)
    for file in files_of(path):
        # Cut manifests and meta files can still be valid; they have tests of their own.
        if file.name in ("tensordiff.jsonl", "meta"):
            continue
        data = file.read_bytes()
        for length in {0, 1, 7, 9, len(data) - 1, *generator.integers(len(data), size=40).tolist()}:
            file.write_bytes(data[:length])
            if name == "typed tensorproto" and length == len(data) - 3:
                continue  # a whole message, less the optional name at its end
            with pytest.raises(TensorDiffError, match="dump") as raised:
                compare(path, path)
            assert "\n" not in str(raised.value)
        file.write_bytes(data)


@pytest.mark.parametrize("name", ["recording", "oneflow"])
def test_a_cut_description_never_hides_a_difference(name):
    other = FORMATS[name][0](WEIGHTS | {"b": -WEIGHTS["b"]}, "other")
    path = FORMATS[name][0](WEIGHTS, "dump")
    for file in (f for f in files_of(path) if f.name in ("tensordiff.jsonl", "meta")):
        data = file.read_bytes()
        for length in range(len(data)):
            file.write_bytes(data[:length])
            try:
                assert not compare(other, path).ok
            except TensorDiffError as error:
                assert "dump" in str(error)


@pytest.mark.parametrize(
    "name", ["safetensors index", "bin index", "onnx external", "distributed", "recording"]
)
def test_a_missing_shard_is_named(name, cli):
    path = FORMATS[name][0](WEIGHTS, "dump")
    shard = next(
        f
        for f in files_of(path)
        if f.suffix not in (".json", ".jsonl", ".onnx") and f.name[0] != "."
    )
    shard.unlink()
    outcome = cli("compare", path, path)
    assert outcome.code == 2
    assert f"{shard.name}, which is missing" in outcome.err


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
            "git lfs pull",
        ),
        (b"<!DOCTYPE html>\n<html><body>404</body></html>", "HTML"),
        (bytes(4096), "unfinished download"),
        (None, "dangling link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_everyday_stand_ins_are_named(cli, suffix, data, cause):
    path = Path(placed(f"folder/weights{suffix}"))
    path.symlink_to("gone") if data is None else path.write_bytes(data)
    for location in (path, "folder"):
        outcome = cli("compare", location, location)
        assert (outcome.code, outcome.err.count("\n")) == (2, 1)
        assert str(path) in outcome.err
        assert cause in outcome.err


@pytest.mark.parametrize("name", ["weights.safetensors.part", "layer.weight"])
def test_an_unfinished_file_without_a_known_suffix_is_not_skipped(cli, name):
    save_npz(WEIGHTS, "folder/fine.npz")
    for save in ("torch", "safetensors"):
        Path("folder", name).write_bytes(
            Path(FORMATS[save][0](WEIGHTS, "whole")).read_bytes()[:-40]
        )
        assert cli("compare", "folder", "folder").code == 2


def test_no_permission(cli, monkeypatch):
    def deny(path, *args):
        raise PermissionError(13, "Permission denied")

    path = save_npz(WEIGHTS, "a.npz")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)  # the tests may run as root, whom no mode stops
        assert cli("peek", path).err == "tensordiff: a.npz: permission denied\n"


@pytest.mark.parametrize("offsets", [[0, 10**9], [8, 0], [-8, 0], [4, 12], "x"])
def test_offsets_outside_the_file(cli, offsets):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": offsets}}).encode()
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert cli("peek", "a.safetensors").code == 2


def test_one_unreadable_file_does_not_stop_the_rest():
    for folder in "ab":
        for name in ("bad", "changed", "fine"):
            save_npz({"w": random(2) + (folder + name == "bchanged")}, f"{folder}/{name}.npz")
    Path("b/bad.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(TensorDiffError, match=r"b/bad\.npz") as raised:
        compare("a", "b")
    assert statuses(raised.value.report) == {
        "bad/w": "error",
        "changed/w": "different",
        "fine/w": "equal",
    }
    with pytest.raises(TensorDiffError):
        compare("a", "b", include="fine*", allow_missing=True)
    assert compare("a", "b", exclude=["bad*", "changed*"]).ok


@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 300), lambda path: os.utime(path, (0, 0))]
)
def test_a_file_that_changes_in_the_middle_of_a_run(change):
    paths = [
        save_safetensors({f"w{n}": random(64) for n in range(2000)}, f"{side}.safetensors")
        for side in "ab"
    ]
    report = answer(*paths, {"jobs": 1}, lambda done, total: change(paths[1]))
    assert report.exit_code == 2
    assert "b.safetensors: the file" in report.trouble


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_stdout():
    path = save_npz(WEIGHTS, "a.npz")
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*COMMAND, "compare", path, path], stdout=full, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)


@pytest.mark.parametrize(("other", "code"), [(WEIGHTS, 0), ({"a": random(1)}, 1)])
def test_a_closed_pipe_keeps_the_verdict(other, code):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "compare", save_npz(WEIGHTS, "a.npz"), save_npz(other, "b.npz")]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_report(number):
    path = save_npz(WEIGHTS, "a.npz")
    os.mkfifo("rules.toml")
    command = [*COMMAND, "compare", path, path, "--config", "rules.toml", "--report", "json=r.json"]
    child = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with open("rules.toml", "w"):  # opens once the child is in the middle of its run
        child.send_signal(number)
        assert (child.communicate(timeout=60)[1], child.returncode) == (
            b"tensordiff: interrupted\n",
            130,
        )
    assert sorted(os.listdir()) == ["a.npz", "rules.toml"]


def test_a_crash_never_looks_like_a_difference():
    script = """
import tensordiff._cli.main, tensordiff._commands.compare
tensordiff._commands.compare.read_dump = None
tensordiff._cli.main.run()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "compare", "a", "b"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "internal error" in done.stderr


@pytest.mark.parametrize("name", ["folder/a.pt", "folder/a"])
def test_a_zip_directory_that_breaks_the_sniffing(cli, name):
    with zipfile.ZipFile(placed(name), "w") as archive:
        archive.writestr("é", b"")
    Path(name).write_bytes(Path(name).read_bytes().replace("é".encode(), b"\xff\xff"))
    assert f"{name}: not a valid" in cli("peek", "folder").err
