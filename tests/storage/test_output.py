"""Where outputs go, and what they may replace."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import random, save_npz

import tensordiff
from tensordiff import TensorDiffError
from tensordiff._cli.main import main
from tensordiff._storage.output import local_output

W = {"x": random(4)}
MODEL = torch.nn.Linear(4, 4).eval()


def command(*args):
    if main(args) == 2:
        raise TensorDiffError


def record(out):
    with tensordiff.record(MODEL, out):
        MODEL(torch.ones(4))


def replay(out):
    with tensordiff.replay(MODEL, "in/run", out=out):
        MODEL(torch.ones(4))


FILES = {
    "--report": lambda out: command("compare", "in/x.npz", "in/x.npz", f"--report=json={out}"),
    "fingerprint --out": lambda out: command("fingerprint", "in/x.npz", f"--out={out}"),
    "fingerprint": lambda out: tensordiff.fingerprint(W, out),
}
FOLDERS = {
    "hist --out": lambda out: command("hist", "in/x.npz", f"--out={out}"),
    "record --out": lambda out: command("record", "in/m.onnx", "--inputs=in/x.npz", f"--out={out}"),
    "hist": lambda out: tensordiff.hist(W, out=out),
    "dump": lambda out: tensordiff.dump(W, out),
    "record": record,
    "replay": replay,
}
WRITERS = FILES | FOLDERS


@pytest.fixture(autouse=True)
def inputs(in_scratch_folder):
    save_npz(W, "in/x.npz")
    record("in/run")
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[4] x) => (float[4] y) { y = Tanh(x) }'
    onnx.save(onnx.parser.parse_model(text), "in/m.onnx")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_url_is_refused_or_written_where_it_points(writer):
    for url in ("s3://b/o.tdfp", Path("s3://b/o.tdfp"), "zip::s3://b/o.tdfp", "file://b/o.tdfp"):
        with pytest.raises(TensorDiffError):
            WRITERS[writer](url)
        assert os.listdir() == ["in"]
    WRITERS[writer](Path("a b.tdfp").resolve().as_uri())
    assert sorted(os.listdir()) == ["a b.tdfp", "in"]


@pytest.mark.parametrize("path", ["C:/out", "./s3:/out", "12:30/out", "a:b"])
def test_a_path_with_a_colon_is_a_path(path):
    assert local_output(path) == path


@pytest.mark.parametrize("writer", FILES)
def test_a_read_only_file_is_refused_and_a_private_one_stays_private(writer):
    out = Path("out.tdfp")
    out.write_text("mine")
    out.chmod(0o444)
    with pytest.raises(TensorDiffError):
        FILES[writer](out)
    assert out.read_bytes() == b"mine"
    out.chmod(0o600)
    FILES[writer](out)
    assert (out.read_bytes() != b"mine", out.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize("writer", FOLDERS)
def test_a_read_only_folder_is_refused(writer):
    os.mkdir("out", 0o555)
    with pytest.raises(TensorDiffError):
        FOLDERS[writer]("out")
    assert not os.listdir("out")
    os.chmod("out", 0o755)
    FOLDERS[writer]("out")
    assert os.listdir("out")


def test_a_log_behind_a_descriptor_is_added_to():
    with open("log", "w") as log:
        print("earlier", file=log, flush=True)
        FILES["--report"](f"/dev/fd/{log.fileno()}")
    assert Path("log").read_text().startswith("earlier\n{")


@pytest.mark.parametrize("spelling", ["absent/../{}", "{}/"])
def test_another_spelling_of_a_path_passes_no_guard(spelling, cli):
    np.save("x.npy", np.ones(3))
    np.save("data.npy", np.ones(3))
    Path("mine.toml").write_text("# by hand")
    for flag, name in ("--report=json=", "data.npy"), ("--write-config=", "mine.toml"):
        before = Path(name).read_bytes()
        assert cli("compare", "x.npy", "x.npy", flag + spelling.format(name)).code == 2
        assert Path(name).read_bytes() == before


def test_an_early_failure_does_not_write_over_a_linked_input(cli):
    Path("b").mkdir()
    Path("shared.json").write_text("{}")
    Path("b/config.json").symlink_to("../shared.json")
    assert cli("compare", "typo", "b", "--report", "json=shared.json").code == 2
    assert Path("shared.json").read_text() == "{}"
