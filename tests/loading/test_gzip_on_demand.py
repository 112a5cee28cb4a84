"""The data of a gzip file is unpacked only if it is read, and damage is still found."""

import gzip
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import compare, random, statuses

from tensordiff import TensorDiffError
from tensordiff._loading.load import load_dump
from tensordiff._storage.spool import Spool

ARRAYS = {name: random(200, 200, seed=seed) for seed, name in enumerate("abc")}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture
def unpacked(monkeypatch):
    """Writes the folders `plain` and `packed`. Lists the sizes of what is unpacked."""
    for folder, suffix, pack in (("plain", "npy", bytes), ("packed", "npy.gz", gzip.compress)):
        Path(folder).mkdir()
        for name, array in ARRAYS.items():
            Path(folder, f"{name}.{suffix}").write_bytes(pack(npy(array)))
    sizes, add = [], Spool.add

    def counted(spool, pieces):
        sizes.append((source := add(spool, pieces)).size)
        return source

    monkeypatch.setattr(Spool, "add", counted)
    return sizes


def test_only_the_selected_file_is_unpacked(unpacked):
    assert compare("plain", "packed", structure_only=True).ok and not unpacked
    assert compare("plain", "packed", include=["b"]).ok
    assert unpacked == [len(npy(ARRAYS["b"]))]


def test_a_safetensors_file_is_unpacked_once(unpacked):
    Path("all.safetensors.gz").write_bytes(gzip.compress(safetensors.numpy.save(ARRAYS)))
    assert len(load_dump("all.safetensors.gz").items) == 3 and not unpacked
    assert compare("plain", "all.safetensors.gz").ok and len(unpacked) == 1


def test_a_file_of_several_members_is_unpacked_at_once(unpacked):
    data = npy(ARRAYS["a"])
    Path("packed/a.npy.gz").write_bytes(gzip.compress(data[:999]) + gzip.compress(data[999:]))
    assert compare("plain", "packed").ok


@pytest.mark.parametrize("damage", ["cut", "checksum", "doubled"])
def test_damage_is_an_error(unpacked, damage):
    data = Path("packed/b.npy.gz").read_bytes()
    changed = {
        "cut": data[:-100],
        "checksum": data[:-8] + bytes(4) + data[-4:],
        "doubled": data * 2,
    }
    Path("packed/b.npy.gz").write_bytes(changed[damage])
    with pytest.raises(TensorDiffError, match=r"b\.npy\.gz") as raised:
        compare("plain", "packed")
    assert statuses(raised.value.report)["a"] == "equal"
    if damage == "cut":
        with pytest.raises(TensorDiffError, match=r"b\.npy\.gz"):
            compare("plain", "packed", structure_only=True)


def test_another_process_gets_every_file(unpacked):
    dump = load_dump("packed")
    dump.items["a"].leaf.numpy()
    for name, array in ARRAYS.items():
        assert np.array_equal(pickle.loads(pickle.dumps(dump.items[name].leaf)).numpy(), array)
