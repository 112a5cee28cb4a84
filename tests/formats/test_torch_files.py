import argparse
import collections
import enum
import io
import pickle
import random
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import compare, only, statuses
from omegaconf import OmegaConf

import tensordiff

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Stage(enum.Enum):
    ONE = 1
    TWO = 2


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def saved(value, path="dump.pt", **options):
    torch.save(value, path, **options)
    return path


def failing(expected, actual, **options):
    report = compare(saved(expected, "a.pt"), saved(actual, "b.pt"), **options)
    return [entry.key for entry in report.entries if entry.failed]


def test_reading_imports_no_heavy_library():
    saved({"w": torch.ones(4, dtype=torch.bfloat16), "args": argparse.Namespace(lr=1)}, "a.pt")
    saved({"w": torch.arange(4).bfloat16(), "args": argparse.Namespace(lr=1)}, "b.pt")
    script = (
        "import sys; from tensordiff._cli.main import main; main(['compare', 'a.pt', 'b.pt']);"
        "print({'torch', 'onnx', 'ml_dtypes', 'fsspec', 'h5py', 'gguf', 'rich'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.endswith("FAIL: 1 different, 1 equal\nset()\n")


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_a_training_checkpoint(options):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, layers=[1, 2]),
        "rng": np.random.RandomState(0).get_state(),
    }
    loaded = tensordiff.load(saved(checkpoint, **options))
    assert (loaded["args/lr"], loaded["args/layers"]) == (0.1, [1, 2])
    assert loaded["optimizer/param_groups/0/betas"] == [0.9, 0.999]
    np.testing.assert_array_equal(
        loaded["optimizer/state/0/exp_avg"].numpy(), optimizer.state[model.weight]["exp_avg"]
    )
    np.testing.assert_array_equal(loaded["rng/1"].numpy(), checkpoint["rng"][1])
    assert compare("dump.pt", checkpoint, exact=True).ok


@pytest.mark.parametrize(
    "make",
    [
        lambda n: argparse.Namespace(lr=n),
        lambda n: OmegaConf.create({"model": {"depth": [n, 3]}}),
        lambda n: Stage(n),
        Slotted,
        random.Random,
        lambda n: {torch.tensor(n): 1},
        lambda n: np.empty((0, n), object),
        lambda n: np.array([(np.arange(2000) == 1000 + n,)], [("v", "f8", 2000)])[0],
        lambda n: io.BytesIO(bytes([n])),
        lambda n: {n, 7},
        lambda n: frozenset({n}),
        lambda n: range(n),
        lambda n: bytearray([n]),
        lambda n: complex(0, n),
        lambda n: 2**5000 + n,
        lambda n: collections.defaultdict(list, a=[n]),
        lambda n: collections.deque([torch.tensor(n)]),
        lambda n: collections.Counter("a" * n),
        lambda n: {(0, n): 1},
        lambda n: Path(f"/data/{n}"),
        lambda n: torch.Size([n]),
        lambda n: torch.device("cuda", n),
        lambda n: (torch.float16, torch.float32)[n - 1],
        lambda n: np.float32(n),
        lambda n: np.array([{"a": n}], object),
        lambda n: np.array([(n, 2.0)], "i4,f8"),
        lambda n: np.array([n], "datetime64[s]"),
        lambda n: np.ma.array([1, 2], mask=[n == 1, False]),
        lambda n: np.random.default_rng(n),
        lambda n: torch.nn.Parameter(torch.tensor([float(n)])),
        lambda n: torch.nn.Buffer(torch.tensor([n])),
        lambda n: torch.tensor([n]).untyped_storage(),
        lambda n: torch.nn.Dropout(n / 10),
        lambda n: torch.nn.Sequential((torch.nn.ReLU, torch.nn.Tanh)[n - 1]()),
        lambda n: torch.eye(3).roll(n, 0).to_sparse(),
        lambda n: (n * torch.eye(3)).to_sparse_csr(),
        lambda n: torch.quantize_per_tensor(torch.zeros(3), n / 10, 0, torch.qint8),
        lambda n: torch.quantize_per_channel(
            torch.ones(2, 2) * n, torch.ones(2), torch.zeros(2).long(), 0, torch.quint8
        ),
        lambda n: torch.nested.nested_tensor([torch.ones(n), torch.ones(3 - n)]),
        lambda n: torch.nested.nested_tensor(
            [torch.ones(n, 2), torch.ones(3 - n, 2)], layout=torch.jagged
        ),
    ],
)
def test_any_saved_object_equals_itself_and_no_other(make):
    assert failing({"x": make(1)}, {"x": make(1)}) == []
    assert failing({"x": make(1)}, {"x": make(2)}) != []
    if not isinstance(make(1), torch.nn.Module | torch.UntypedStorage):
        assert compare({"x": make(1)}, {"x": make(1)}).ok
        assert not compare({"x": make(1)}, {"x": make(2)}).ok


def test_omegaconf_has_the_keys_of_its_dict():
    assert dict(tensordiff.load(saved(OmegaConf.create({"a": {"b": 1}, "c": [2, 3]})))) == {
        "a/b": 1,
        "c": [2, 3],
    }


def test_a_whole_module_pairs_with_its_state_dict():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].register_buffer("cache", torch.ones(2), persistent=False)
    report = compare(saved(model), saved(model.state_dict(), "state.pt"))
    assert statuses(report) == dict.fromkeys(model.state_dict(), "equal")
    assert report.left_out


def test_torchscript():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    torch.jit.trace(model, torch.ones(2)).save("script.pt")
    report = compare("script.pt", model)
    assert statuses(report) == {"0.weight": "equal", "0.bias": "equal"}
    assert "code" in report.warnings[0]


def test_conj_and_neg_flags_are_applied():
    values = torch.tensor([1 + 2j, 3 - 4j])
    loaded = tensordiff.load(saved({"conj": values.conj(), "neg": values.clone().conj().imag}))
    assert loaded["conj"].numpy().tolist() == [1 - 2j, 3 + 4j]
    assert loaded["neg"].numpy().tolist() == [-2, 4]


def test_packed_float4_is_counted_as_safetensors_counts_it():
    packed = {
        "x": torch.arange(8, dtype=torch.uint8).mul(31).reshape(2, 4).view(torch.float4_e2m1fn_x2)
    }
    safetensors.torch.save_file(packed, "x.safetensors")
    entry = only(saved(packed), "x.safetensors")
    assert (entry.status, entry.actual.shape) == ("equal", (2, 8))


def test_a_meta_tensor_is_never_equal_in_silence(cli):
    saved({"w": torch.empty(2, 3, device="meta")})
    outcome = cli("compare", "dump.pt", "dump.pt")
    assert outcome.code == 2
    assert "meta tensor" in outcome.err
    assert "(structure only)" in cli("compare", "dump.pt", "dump.pt", "--structure-only").out


def rezipped(source, target, change=lambda name, data: data):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(f"outer/{name}", change(name, old.read(name)))
    return target


def test_a_rezipped_checkpoint_with_cuda_tags():
    def on_gpu(name, data):
        return data.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")

    tensors = {"w": torch.randn(300, 200).T}
    assert only(tensors, rezipped(saved(tensors), "again.pt", on_gpu)).status == "equal"


def test_a_big_endian_checkpoint():
    def swapped(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "f4").byteswap().tobytes() if "/data/" in name else data

    path = rezipped(saved(torch.randn(5)), "big.pt", swapped)
    assert only("dump.pt", path).status == "equal"


def test_a_plain_pickle_of_tensors():
    tensors = {"w": torch.randn(3, 2).T}
    Path("dump.pkl").write_bytes(pickle.dumps(tensors))
    assert only(tensors, "dump.pkl").status == "equal"


def test_keys_that_clash_are_both_kept():
    report = compare(saved({0: 1, "0": 2}, "a.pt"), saved({"0": 3, 0: 1}, "b.pt"))
    assert sorted(statuses(report).values()) == ["different", "equal"]
    assert "repeated key" in report.warnings[0]


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        partial(torch.save, _use_new_zipfile_serialization=False),
        lambda x, file: np.savez(file, x),
    ],
)
def test_a_second_object_in_one_file_is_not_dropped(cli, save):
    with open("a.pt", "wb") as file:
        save(torch.ones(2), file)
        save(torch.zeros(2), file)
    outcome = cli("compare", "a.pt", "a.pt")
    assert outcome.code == 2
    assert "a.pt" in outcome.err


def test_attributes_keep_their_findings_and_follow_a_rename():
    def module(**buffers):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(model.weight)
        for name, value in buffers.items():
            model.register_buffer(name, torch.tensor([value]), persistent=False)
        return model

    report = compare(saved(module(x=1e-6), "a.pt"), saved(module(x=0.0), "b.pt"))
    assert report.entries[-1].findings[0].kind == "zeros"
    assert failing({"model": module(x=1.0)}, {"net": module()}, rename="^net=>model") == ["model/x"]
    assert failing(module(x=1.0), module(x=2.0)) == ["x"]
