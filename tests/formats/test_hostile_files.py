"""Files made to do harm: code in pickles, paths that leave the folder, and bombs."""

import io
import json
import os
import pickle
import resource
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import compare, placed, process, random, save_onnx, save_safetensors


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def as_npy(value, path):
    np.save(path, np.array([value], object))


WRITERS = {
    "a.pt": torch.save,
    "a.pth": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "a.pkl": lambda value, path: Path(path).write_bytes(pickle.dumps(value, 0)),
    "a.npy": as_npy,
    "a.npz": lambda value, path: np.savez(path, x=np.array([value], object)),
    ".metadata": lambda value, path: Path(path).write_bytes(pickle.dumps(value)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_no_pickle_runs_code(cli, name):
    WRITERS[name]({"x": Payload()}, name)
    outcome = cli("peek", name, "--stats")
    assert "mkdir('ran')" in outcome.out or name == ".metadata"
    cli("compare", name, name)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "opcodes",
    [
        b"ccanary\nf\n.",
        b"(icanary\nC\n.",
        b"\x80\x04\x8c\x06canary\x8c\x01f\x93)R.",
        b"ccanary\nC\n)\x81}b.",
        b"(ccanary\nC\no.",
        b"\x82\x01.",
    ],
)
def test_no_opcode_imports(cli, monkeypatch, tmp_path, opcodes):
    Path("canary.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    Path("a.pkl").write_bytes(opcodes)
    cli("compare", "a.pkl", "a.pkl")
    assert "canary" not in sys.modules
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "name", ["../secret.safetensors", "x/../../secret.safetensors", "..\\secret.safetensors", None]
)
def test_no_file_names_a_path_outside_its_folder(cli, name):
    name = name or str(Path("secret.safetensors").resolve())
    save_safetensors({"w": random(2)}, "secret.safetensors")
    Path(placed("index/model.safetensors.index.json")).write_text(
        json.dumps({"weight_map": {"w": name}})
    )
    lines = [{"format": "tensordiff-recording", "version": 1}, {"key": "w", "file": name}]
    Path(placed("run/tensordiff.jsonl")).write_text(
        "".join(json.dumps(line) + "\n" for line in lines)
    )
    model = onnx.load(save_onnx({"w": random(2)}, "onnx/m.onnx"))
    model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value=name)
    Path("onnx/m.onnx").write_bytes(model.SerializeToString())
    for folder in ("index", "run", "onnx"):
        outcome = cli("peek", folder)
        assert outcome.code == 2
        assert "outside its folder" in outcome.err


def test_a_cycle_is_compared():
    for name, value in (("a.pt", 1), ("b.pt", 2)):
        loop = {"value": value}
        loop["self"] = [loop]
        torch.save(loop, name)
    assert compare("a.pt", "a.pt").ok
    assert not compare("a.pt", "b.pt").ok


def shared(leaf, make=lambda node: [node, node]):
    for _ in range(60):
        leaf = make(leaf)
    return pickle.dumps(leaf)


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def inflating():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + b"N" * (100 << 20))
    return buffer.getvalue()


def with_header(text):
    return len(text).to_bytes(8, "little") + text


BOMBS = {
    "header.safetensors": lambda: (2**60).to_bytes(8, "little") + b"{}",
    "nested.safetensors": lambda: with_header(b'{"a":' * 200_000),
    "axes.safetensors": lambda: with_header(
        json.dumps({"w": {"dtype": "U8", "shape": [2] * 99, "data_offsets": [0, 0]}}).encode()
    ),
    "header.npy": lambda: b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(200),
    "nested.pkl": lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "lists.pkl": lambda: shared(1),
    "dicts.pkl": lambda: shared({}, lambda node: {"a": node, "b": node}),
    "key.pkl": lambda: b"\x80\x02})" + b"2\x86" * 60 + b"Ns.",
    "stride.pt": lambda: saved(torch.zeros(1).expand(2**20, 2**20)),
    "strides.pt": lambda: saved([torch.zeros(1).expand(2**31) for _ in range(1000)]),
    "inflating.pt": inflating,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_under_a_memory_and_time_cap(name):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    Path(name).write_bytes(BOMBS[name]())
    done = process("compare", name, name, preexec_fn=cap)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "limit" in done.stderr or "too deeply" in done.stderr
