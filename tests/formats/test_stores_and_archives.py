"""Orbax, Zarr, Flax, Keras, joblib, and dumps in archives."""

import bz2
import gzip
import io
import json
import logging
import lzma
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import flax.serialization
import joblib
import ml_dtypes
import numpy as np
import pytest
import tensorstore
import torch
import zstandard
from helpers import FORMATS, compare, random, save_hdf5, save_npz, save_safetensors, save_torch

import tensordiff
from tensordiff import TensorDiffError

TREE = {
    "params": {"a.b": {"kernel": random(6, 4)}, "layers": [np.arange(5), random(2, 3).T]},
    "half": random(3, 3).astype(ml_dtypes.bfloat16),
}
FLAT = {"w": random(40, 30), "n": np.arange(7)}


def changed():
    return TREE | {"half": -TREE["half"]}


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False, "use_zarr3": True}, None])
def test_orbax(options):
    import orbax.checkpoint as ocp

    logging.getLogger("absl").setLevel(logging.ERROR)
    if options is None:
        with ocp.CheckpointManager(os.path.abspath("run")) as manager:
            manager.save(5, args=ocp.args.StandardSave(TREE))
    else:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
            os.path.abspath("run/5"), TREE
        )
    report = compare(TREE, "run/5", exact=True, strict=True)
    assert (report.ok, report.skipped) == (True, ())
    assert not compare(changed(), "run/5").ok
    for chunk in (*Path("run").glob("**/half/c/0/0"), *Path("run").glob("**/d/*")):
        chunk.unlink()
    with pytest.raises(TensorDiffError):
        compare(TREE, "run/5")


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_zarr(driver):
    for key, array in FLAT.items():
        spec = {"driver": driver, "kvstore": f"file://{os.getcwd()}/store/{key}"}
        layout = tensorstore.ChunkLayout(chunk_shape=[4] * array.ndim)
        store = tensorstore.open(
            spec, create=True, dtype=array.dtype, shape=array.shape, chunk_layout=layout
        )
        store.result().write(array).result()
    assert compare(save_npz(FLAT, "flat.npz"), "store", exact=True, strict=True).ok
    assert compare(FLAT["w"], "store/w").ok
    np.testing.assert_array_equal(
        tensordiff.load("store")["w"].read_box((3, 5), (2, 9)), FLAT["w"][3:5, 5:14]
    )


@pytest.mark.parametrize("chunk", [1 << 30, 40])
def test_flax_msgpack(chunk, monkeypatch):
    monkeypatch.setattr(flax.serialization, "MAX_CHUNK_SIZE", chunk)
    plain = {"step": 70_000, "lr": -0.5, "name": "x" * 40, "none": None, "z": 1j, "n": -3}
    data = flax.serialization.to_bytes(TREE | plain)
    Path("m.msgpack").write_bytes(data)
    assert compare(TREE | plain, "m.msgpack", exact=True).ok
    assert not compare(changed() | plain, "m.msgpack").ok
    Path("m.msgpack").write_bytes(data[:-9])
    with pytest.raises(TensorDiffError):
        compare(TREE, "m.msgpack")


@pytest.mark.parametrize("compress", [0, 3, "gzip", "xz", "bz2"])
@pytest.mark.parametrize("name", ["m.joblib", "m.pkl"])
def test_joblib(compress, name):
    tree = TREE | {"big": random(300, 300), "objects": np.array([{"a": 1}], object), "after": [1.5]}
    joblib.dump(tree, name, compress=compress)
    assert compare(tree, name, exact=True).ok
    assert not compare(tree | changed(), name).ok


def test_a_keras_archive():
    """Keras zips these three files, uncompressed."""
    with zipfile.ZipFile("m.keras", "w") as archive:
        archive.writestr("config.json", json.dumps({"class_name": "Sequential"}))
        archive.writestr("metadata.json", "{}")
        archive.write(save_hdf5({"layers/dense/vars/0": FLAT["w"]}, "model.weights.h5"))
    report = compare("model.weights.h5", "m.keras", exact=True)
    assert (report.ok, len(report.side_files)) == (True, 2)


def test_a_distributed_checkpoint_with_safetensors_payloads():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = dcp.FileSystemWriter("dcp", serialization_format=SerializationFormat.SAFETENSORS)
    with pytest.warns(UserWarning):
        dcp.save({key: torch.tensor(x) for key, x in FLAT.items()}, storage_writer=writer)
    assert compare(FLAT, "dcp", exact=True).ok


PACKERS = {"gz": gzip.compress, "xz": lzma.compress, "zst": zstandard.compress, "bz2": bz2.compress}


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("name", ["model.safetensors", "state.pt"])
def test_a_compressed_file(suffix, name):
    save = save_torch if name.endswith("pt") else save_safetensors
    data = PACKERS[suffix](Path(save(FLAT, f"plain/{name}")).read_bytes())
    os.mkdir("packed")
    Path(f"packed/{name}.{suffix}").write_bytes(data)
    assert compare(FLAT, f"packed/{name}.{suffix}", exact=True).ok
    assert compare("plain", "packed", exact=True, strict=True).ok
    Path(f"packed/{name}.{suffix}").write_bytes(data[: len(data) // 2])
    with pytest.raises(TensorDiffError):
        compare("plain", "packed")


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tgz", "w:gz"), ("a.tar.xz", "w:xz")]
)
@pytest.mark.parametrize("kind", ["safetensors index", "recording", "npy"])
def test_a_folder_in_a_tar(name, mode, kind):
    with tarfile.open(name, mode) as archive:
        archive.add(FORMATS[kind][0](FLAT, "folder"))
    assert compare("folder", name, exact=True, strict=True).ok
    assert not compare(FLAT | {"n": -FLAT["n"]}, name).ok


def test_nemo():
    Path("model_config.yaml").write_text("a: 1")
    with tarfile.open("m.nemo", "w") as archive:
        archive.add(save_torch(FLAT, "model_weights.ckpt"), "./model_weights.ckpt")
        archive.add("model_config.yaml", "./model_config.yaml")
    assert compare(FLAT, "m.nemo", exact=True).ok


def tar_of(name, members):
    with tarfile.open(name, "w") as archive:
        archive.add(save_safetensors(FLAT, "model.safetensors"))
        for member, data in members.items():
            info = tarfile.TarInfo(member)
            info.size, info.type = len(data), tarfile.REGTYPE if data else tarfile.SYMTYPE
            archive.addfile(info, io.BytesIO(data))
    return name


@pytest.mark.parametrize("members", [{"../x.npy": b"1"}, {"link": b""}, {"x.dat": b"\1\2"}])
def test_an_archive_hides_nothing_and_stays_within_itself(members):
    with pytest.raises(TensorDiffError, match=r"outside itself|is a link|unknown kind"):
        compare(FLAT, tar_of("a.tar", members))


def test_a_tar_that_is_cut_between_members_and_a_bomb():
    whole = Path(tar_of("a.tar", {"notes.txt": b"1"})).read_bytes()
    Path("cut.tar").write_bytes(whole[: whole.index(b"notes.txt")])
    Path("bomb.npy.bz2").write_bytes(bz2.compress(bytes(80 << 20)))
    for name, cause in (("cut.tar", "cut short"), ("bomb.npy.bz2", "past the limit")):
        with pytest.raises(TensorDiffError, match=cause):
            compare(FLAT, name)


def test_an_excluded_archive_is_not_opened():
    for side in "ab":
        save_safetensors(FLAT, f"{side}/model.safetensors")
    shutil.move(tar_of("old.tar", {}), "a")
    assert compare("a", "b", exclude="old.tar").ok
