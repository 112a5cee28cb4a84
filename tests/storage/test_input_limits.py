"""What an input may stand for is bounded as a whole. Sound dumps of zeros stay within that."""

import bz2
import gzip
import json
import pickle
import resource
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import zstandard
from helpers import FORMATS, compare, placed, process, random, save_safetensors

import tensordiff
from tensordiff import TensorDiffError
from tensordiff._base import limits

GIB, MIB = 1 << 30, 1 << 20


def zarr(sizes, store=lambda number: "in"):
    for number, size in enumerate(sizes):
        about = {"zarr_format": 2, "shape": [size // 4], "chunks": [1024], "dtype": "<f4"}
        about |= {"compressor": None, "fill_value": 0, "order": "C", "filters": None}
        Path(placed(f"{store(number)}/.zgroup")).write_text('{"zarr_format": 2}')
        Path(placed(f"{store(number)}/a{number}/.zarray")).write_text(json.dumps(about))


def hdf5(sizes, file=lambda number: "in/a.h5"):
    for number, size in enumerate(sizes):
        with h5py.File(placed(file(number)), "a") as root:
            root.create_dataset(f"a{number}", (size // 4,), "f4")


def views(sizes):
    for number, size in enumerate(sizes):
        torch.save({"w": torch.zeros(1).expand(size)}, placed(f"in/{number}.pt"))


HOLLOW = {
    "one Zarr store": zarr,
    "Zarr stores": lambda sizes: zarr(sizes, "in/{}".format),
    "one HDF5 file": hdf5,
    "HDF5 files": lambda sizes: hdf5(sizes, "in/{}.h5".format),
    "torch files": views,
}


@pytest.mark.parametrize("kind", HOLLOW)
@pytest.mark.parametrize(("more", "code"), [(0, 0), (8 * MIB, 2)])
def test_arrays_that_take_no_room_count_together(cli, kind, more, code):
    HOLLOW[kind]([GIB + more] * 4)
    outcome = cli("peek", "in")
    assert (outcome.code, "past the limit" in outcome.err) == (code, bool(code))


@pytest.mark.parametrize("kind", ["safetensors index", "onnx external", "distributed", "recording"])
def test_the_files_that_an_index_names_count_as_stored(kind, monkeypatch):
    weights = {"w": random(1000, 1000)}
    folder = Path(FORMATS[kind][0](weights, "in"))
    monkeypatch.setattr(limits, "FREE_BYTES", 0)
    monkeypatch.setattr(limits, "INFLATION", 2)
    assert compare(weights, min(folder.iterdir(), key=lambda path: path.stat().st_size)).ok


def test_a_fingerprint_and_a_meta_tensor_stand_for_any_size(monkeypatch):
    tensordiff.fingerprint({"w": random(1000, 1000)}, "in/a.tdfp")
    torch.save({"w": torch.empty(1 << 40, device="meta")}, "in/b.pt")
    monkeypatch.setattr(limits, "FREE_BYTES", 0)
    monkeypatch.setattr(limits, "INFLATION", 1)
    assert len(tensordiff.load("in")) == 2


def packed(path, array, pack=zstandard.compress):
    Path(placed(path)).write_bytes(pack(Path(save_safetensors({"w": array}, "plain")).read_bytes()))
    return path


@pytest.mark.parametrize("value", [0, 1])
def test_a_sound_zst_of_one_value_opens(value):
    array = np.full(25 * MIB, value, "f4")
    assert compare({"w": array}, packed("a.safetensors.zst", array), exact=True).ok


@pytest.mark.parametrize("in_a_tar", [False, True])
@pytest.mark.parametrize(("spare", "is_refused"), [(1000, False), (-1000, True)])
def test_compressed_files_count_together(cli, monkeypatch, in_a_tar, spare, is_refused):
    for name in "abc":
        packed(f"in/{name}.safetensors.bz2", np.zeros(MIB, "u1"), bz2.compress)
    with tarfile.open("in.tar", "w") as archive:
        archive.add("in")
    monkeypatch.setattr(limits, "INFLATION", 0)
    monkeypatch.setattr(limits, "FREE_BYTES", 3 * MIB + spare)
    outcome = cli("compare", "in.tar" if in_a_tar else "in", "plain", "--allow-missing")
    assert ("past the limit" in outcome.out + outcome.err) == is_refused


@pytest.mark.parametrize(("size", "opens"), [(MIB // 2, True), (3 * MIB, False)])
def test_an_unpacked_pickle_has_the_limit_of_what_is_held_in_memory(monkeypatch, size, opens):
    monkeypatch.setattr(limits, "INFLATION_FREE_BYTES", MIB)
    Path("a.pkl.zst").write_bytes(zstandard.compress(pickle.dumps({"w": np.zeros(size, "u1")})))
    if opens:
        assert list(tensordiff.load("a.pkl.zst")) == ["w"]
    else:
        with pytest.raises(TensorDiffError, match="held in memory"):
            tensordiff.load("a.pkl.zst")


@pytest.mark.parametrize(("count", "code"), [(2, 0), (3, 2)])
def test_the_pickles_of_an_npz_count_together(cli, monkeypatch, count, code):
    monkeypatch.setattr(limits, "INFLATION_FREE_BYTES", 2 * MIB)
    np.savez_compressed("a.npz", *[np.array([bytes(MIB)], object)] * count)
    assert cli("peek", "a.npz").code == code


@pytest.mark.parametrize(("count", "code"), [(1, 0), (9, 2)])
def test_hdf5_datasets_that_are_read_whole_count_together(cli, count, code):
    with h5py.File("a.h5", "w") as root:
        for number in range(count):
            root.create_dataset(str(number), (MIB // 1024,), np.dtype(("u1", (1024,))))
    assert cli("peek", "a.h5").code == code


def test_many_compressed_files_need_one_descriptor():
    for number in range(100):
        packed(f"in/{number}.safetensors.gz", random(2, seed=number), gzip.compress)

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))

    assert process("compare", "in", "in", preexec_fn=limit).stdout.endswith("PASS: 100 equal\n")
