"""Ordinary files open and equal themselves. One odd value spoils only its own entry."""

import pickle
import subprocess
import sys
from pathlib import Path

import dill
import h5py
import hdf5plugin
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import COMMAND, ROOT, compare, random, save_onnx, statuses
from torch import nn

import tensordiff

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ARRAYS = {
    "masked": np.ma.array(random(2, 3).T, mask=np.eye(3, 2), fill_value=7),
    "records": np.rec.array([(1, 2.0)], dtype=[("step", "i4"), ("loss", "f4")]),
    "strings": np.array([["cat", "é"]], dtype="T"),
    "plain": random(4),
}


@pytest.mark.parametrize("dumps", [pickle.dumps, dill.dumps, lambda x: pickle.dumps(x, 0) + b"\n"])
def test_arrays_of_every_class_equal_those_in_memory(dumps):
    Path("a.pkl").write_bytes(dumps(ARRAYS))
    keys = ["masked/data", "masked/mask", "records", "strings", "plain"]
    assert statuses(compare(ARRAYS, "a.pkl")) == dict.fromkeys(keys, "equal")


@pytest.mark.parametrize("protocol", range(3))
def test_pickles_of_python_2(protocol):
    """tests/python_2/write.py made them."""
    expected = {
        "w": np.array([[0.5, -1.5], [200, 255]], "f4"),
        "step": np.int64(7).item(),
        "name": "caf\xe9",
    }
    assert compare(expected, ROOT / f"tests/python_2/protocol_{protocol}.pkl", exact=True).ok


class Größe:
    def __init__(self):
        self.w = random(2)


@pytest.mark.parametrize("protocol", [3, 4])
def test_a_class_name_that_is_not_ascii(protocol, monkeypatch):
    monkeypatch.setattr(Größe, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "Größe", Größe, raising=False)
    Path("a.pkl").write_bytes(pickle.dumps(Größe(), protocol))
    assert statuses(compare(Größe(), "a.pkl")) == {"w": "equal"}


def test_counters_of_the_process_do_not_count():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    for name in "ab":
        torch.jit.trace(model, torch.ones(2)).save(f"{name}.pt")
        torch.manual_seed(0)
        torch.save(nn.utils.weight_norm(nn.Linear(2, 2)), f"{name}.pth")
    torch.manual_seed(0)
    torch.save(nn.utils.weight_norm(nn.Linear(2, 2), dim=1), "c.pth")
    assert compare("a.pt", "b.pt").ok
    assert compare("a.pth", "b.pth").ok
    assert statuses(compare("a.pth", "c.pth"))["_forward_pre_hooks/0/dim"] == "different"


SAVE_A_DTENSOR = """
import sys, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
import torch.testing._internal.distributed.fake_pg
dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("dp",))
tensor = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
torch.save({"w": tensor + 1}, sys.argv[1])
"""


def test_a_dtensor_from_two_processes():
    for name in ("a.pt", "b.pt"):
        subprocess.run([sys.executable, "-c", SAVE_A_DTENSOR, name], check=True)
    assert compare("a.pt", "b.pt").ok


def test_a_graph_module_has_the_keys_of_its_state_dict():
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
    torch.save(traced, "a.pt")
    assert statuses(compare(traced, "a.pt")) == {"0.weight": "equal", "0.bias": "equal"}


class NoArray:
    def __reduce__(self):
        return np._core.multiarray._reconstruct, (np.ndarray, (0,), b"b"), (1, (9,), None, 0, b"")


def test_one_odd_value_spoils_its_own_entry(cli):
    torch.save({"w": torch.ones(2), "odd": NoArray()}, "a.pt")
    entries = cli("compare", "a.pt", "a.pt", "--json").json["entries"]
    assert [entry["status"] for entry in entries] == ["equal", "error"]
    assert compare("a.pt", "a.pt", exclude="odd").ok


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        half = values.astype(ml_dtypes.bfloat16)
        file.create_dataset("keras", data=half.view("V2")).attrs["dtype"] = "bfloat16"
        file.create_dataset("zstd", data=values, **hdf5plugin.Zstd())
        ragged = file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
        ragged[0], ragged[1] = values[:1], values[1:]
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource(".", "zstd", (6,))[2:]
        file.create_virtual_dataset("virtual", layout)
        file["time"] = np.arange(6)
        file["time"].make_scale("time")
        file["zstd"].dims[0].attach_scale(file["time"])
        file.create_dataset("links", data=[file["time"].ref], dtype=h5py.ref_dtype)
    return path


def test_hdf5_as_people_write_it():
    values = random(6)
    oracle = {"keras": values.astype(ml_dtypes.bfloat16), "zstd": values, "virtual": values[2:]}
    oracle |= {"ragged/lengths": np.array([1, 5]), "ragged/values": values}
    oracle |= {"links": ["reference to /time"], "zstd@DIMENSION_LIST": [["reference to /time"]]}
    report = compare(oracle, write_hdf5("a.h5", values), allow_unexpected=True, exact=True)
    assert report.ok
    # In a process that has not imported hdf5plugin itself.
    assert (
        subprocess.run([*COMMAND, "compare", "a.h5", "a.h5"], capture_output=True).returncode == 0
    )


def test_a_virtual_dataset_without_its_source_is_an_error():
    with h5py.File("a.h5", "w") as file:
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource(".", "gone", (4,))
        file.create_virtual_dataset("virtual", layout)
    with pytest.raises(tensordiff.TensorDiffError, match="not followed"):
        compare("a.h5", "a.h5")


def test_git_diff_of_onnx_with_external_data(cli):
    for seed, folder in enumerate(("old", "new")):
        arrays = {"big": random(500), "small": random(2, seed=seed)}
        save_onnx(arrays, f"{folder}/m.onnx", save_as_external_data=True, location="m.data")
    Path("old/m.data").unlink()  # git checks out one file alone
    outcome = cli("git-diff", "m.onnx", "old/m.onnx", "0", "644", "new/m.onnx", "0", "644")
    assert "FAIL: 1 different, 1 equal" in outcome.out
    assert "external data are not compared" in outcome.words
