"""A third party's readers, and the two formats that need an extra."""

import os
import sys
from pathlib import Path

import gguf
import h5py
import numpy as np
import pytest
from helpers import ROOT, by_key, compare, only, process, random, save_gguf, save_hdf5, statuses

import tensordiff

TYPES = gguf.GGMLQuantizationType


def test_the_documented_plugin_works_and_a_broken_one_only_warns():
    manual = (ROOT / "docs/plugins.md").read_text()
    Path("site/demo-1.dist-info").mkdir(parents=True)
    Path("site/matrix_reader.py").write_text(manual.split("```python\n")[1].split("```")[0])
    Path("site/demo-1.dist-info/METADATA").write_text("Name: demo\nVersion: 1\n")
    points = "[tensordiff.readers]\nmatrix = matrix_reader:READER\nbroken = no_such_module:READER\n"
    Path("site/demo-1.dist-info/entry_points.txt").write_text(points)
    Path("a.matrix").write_bytes(
        b"MTRX" + np.array([2, 3], "<u4").tobytes() + random(2, 3).tobytes()
    )
    np.save("b.npy", random(2, 3))
    done = process("compare", "a.matrix", "b.npy", env=os.environ | {"PYTHONPATH": "site"})
    assert done.returncode == 0
    assert "plugin broken failed" in done.stdout


def test_the_documented_folder_plugin_claims_its_files_and_no_others():
    manual = (ROOT / "docs/plugins.md").read_text()
    Path("site/demo-1.dist-info").mkdir(parents=True)
    Path("site/columns.py").write_text(manual.split("```python\n")[2].split("```")[0])
    Path("site/demo-1.dist-info/METADATA").write_text("Name: demo\nVersion: 1\n")
    points = "[tensordiff.readers]\ncolumns = columns:READER\n"
    Path("site/demo-1.dist-info/entry_points.txt").write_text(points)
    Path("run/table").mkdir(parents=True)
    Path("run/table/COLUMNS").write_text("x\n")
    random(5).tofile("run/table/x.f32")
    np.save("run/table/extra.npy", np.arange(3))
    np.savez("plain.npz", **{"table/x": random(5), "table/extra": np.arange(3)})
    environment = os.environ | {"PYTHONPATH": "site"}
    done = process("compare", "run", "plain.npz", env=environment)
    assert done.stdout.endswith("PASS: 2 equal\n")
    assert "Skipped" not in done.stdout
    Path("run/table/x.f32").unlink()
    done = process("compare", "run", "plain.npz", env=environment)
    assert done.returncode == 2
    assert "not a readable columns folder" in done.stderr


@pytest.mark.parametrize("kind", [TYPES.Q8_0, TYPES.Q4_0, TYPES.Q5_1, TYPES.BF16])
def test_quantized_gguf_tensors(kind):
    weight = random(70, 96)
    tensor = tensordiff.load(save_gguf({"w": weight}, "a.gguf", {"w": kind}))["w"]
    oracle = gguf.dequantize(gguf.GGUFReader("a.gguf").tensors[0].data, kind)
    np.testing.assert_array_equal(tensor.numpy().astype(np.float32), oracle)
    entry = only({"w": weight.T}, "a.gguf", tensors_only=True, ignore_dtype=True)
    assert entry.actual.shape == (70, 96)
    if kind != TYPES.BF16:
        np.testing.assert_array_equal(tensor.read(45, 3001), oracle.ravel()[45:3001])
        assert entry.actual.encoding == kind.name


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_gguf_metadata_is_plain_values(order):
    writer = gguf.GGUFWriter("a.gguf", "llama", endianess=order)
    writer.add_rope_freq_base(10_000.0)
    writer.add_token_list(["a", "é"])
    writer.add_tensor("w", random(2, 2))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    expected = {
        "general.architecture": "llama",
        "llama.rope.freq_base": 10_000.0,
        "tokenizer.ggml.tokens": ["a", "é"],
    }
    assert compare(expected | {"w": random(2, 2)}, "a.gguf", exact=True).ok


def test_a_split_gguf_equals_the_whole(cli):
    arrays = {f"w{n}": random(4, seed=n) for n in range(5)}
    save_gguf(arrays, "split/model.gguf", split_max_tensors=2)
    whole = save_gguf(arrays, "whole.gguf")
    assert compare(whole, "split").ok
    assert compare(whole, "split/model-00002-of-00003.gguf").ok
    Path("split/model-00003-of-00003.gguf").unlink()
    outcome = cli("compare", whole, "split")
    assert outcome.code == 2
    assert "00003-of-00003.gguf, which is missing" in outcome.err


def test_keras_like_hdf5():
    kernel = random(5, 7, 3)
    with h5py.File("a.weights.h5", "w", userblock_size=512) as file:
        file.attrs["keras_version"] = "3"
        file["layers/dense/vars/0"] = kernel.astype(">f4")
        file.create_dataset("chunked", data=kernel, chunks=(2, 2, 2)).attrs["unit"] = 2
        file.create_dataset("unwritten", (2,), "f4", fillvalue=7)
        file["names"] = ["a", "é"]
        file["layers/loop"] = file["layers"]
        file["dangling"] = h5py.SoftLink("/nowhere")
    loaded = tensordiff.load("a.weights.h5")
    np.testing.assert_array_equal(loaded["layers/dense/vars/0"].numpy(), kernel)
    np.testing.assert_array_equal(loaded["chunked"].read(4, 101), kernel.ravel()[4:101])
    assert (loaded["@keras_version"], loaded["chunked@unit"]) == ("3", 2)
    assert (loaded["names"].numpy().tolist(), loaded["unwritten"].numpy().tolist()) == (
        ["a", "é"],
        [7, 7],
    )
    assert set(statuses(compare("a.weights.h5", "a.weights.h5")).values()) == {"equal"}


def test_hdf5_never_follows_a_file_to_another():
    save_hdf5({"x": random(2)}, "secret.h5")
    with h5py.File("a.h5", "w") as file:
        file["link"] = h5py.ExternalLink("secret.h5", "x")
        file.create_dataset("outside", (2,), "f4", external=[("secret.h5", 0, 8)])
    with pytest.raises(tensordiff.TensorDiffError, match="not followed") as raised:
        compare("a.h5", "a.h5")
    assert [entry.status for entry in by_key(raised.value.report).values()] == ["error", "error"]


@pytest.mark.parametrize(
    ("module", "save", "name"), [("h5py", save_hdf5, "a/x.h5"), ("gguf", save_gguf, "a/x.gguf")]
)
def test_a_missing_extra_is_an_error_not_a_skip(cli, monkeypatch, module, save, name):
    save({"w": random(2)}, name)
    monkeypatch.setitem(sys.modules, module, None)
    outcome = cli("compare", "a", "a")
    assert outcome.code == 2
    assert f"pip install {module}" in outcome.err
