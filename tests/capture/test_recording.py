import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import compare, random, save_npz
from onnx import helper
from torch import nn

import tensordiff
from tensordiff import TensorDiffError


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.z, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x, scale=1.0):
        first = self.act(self.z(x))
        return {"pair": (first, self.z(first) * scale), "nothing": None}


X = torch.from_numpy(random(3, 4))


def test_every_call_in_execution_order_without_changing_results():
    model = Model()
    with tensordiff.record(model, "run"):
        output = model(X, scale=2.0)
    loaded = tensordiff.load("run")
    assert list(loaded) == [
        *("input", "input/scale", "z.input", "z.output", "act.input", "act.output"),
        *("z#2.input", "z#2.output", "output/pair/0", "output/pair/1"),
    ]
    assert torch.equal(output["pair"][1], model(X, scale=2.0)["pair"][1])
    np.testing.assert_array_equal(loaded["z.output"].numpy(), model.z(X).detach())
    assert loaded["act.input"].numpy().min() < 0 == loaded["act.output"].numpy().min()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert not loaded.warnings


def test_steps_and_filters():
    model = Model()
    with tensordiff.record(model, "run", include=["z", "act"], exclude="z"):
        model(X), model(X)
    assert list(tensordiff.load("run")) == [
        "act.input",
        "act.output",
        "1/act.input",
        "1/act.output",
    ]


def test_gradients():
    model = Model()
    with tensordiff.record(model, "run", gradients=True):
        model(X, scale=3.0)["pair"][1].sum().backward()
    loaded = tensordiff.load("run")
    np.testing.assert_array_equal(loaded["z.weight.grad"].numpy(), model.z.weight.grad)
    assert (loaded["z#2.output.grad"].numpy() == 3).all()
    assert not model.z.weight._backward_hooks


def test_other_data_is_never_overwritten():
    model = Model()
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    with tensordiff.record(model, "run"):
        model(X)
    for folder in ("mine", "run"):
        with pytest.raises(TensorDiffError, match="not empty"), tensordiff.record(model, folder):
            pass
    with pytest.raises(TensorDiffError, match="not empty"):
        tensordiff.dump(X, "mine")
    assert os.listdir("mine") == ["notes.txt"]


def test_an_exception_leaves_an_incomplete_recording_and_no_hooks():
    model = Model()
    with pytest.raises(RuntimeError), tensordiff.record(model, "run"):
        model(torch.ones(5))
    loaded = tensordiff.load("run")
    assert list(loaded) == ["input", "z.input"]
    assert "incomplete" in loaded.warnings[0]
    assert not model.z._forward_pre_hooks


def test_what_came_before_a_crash_still_opens():
    script = """
import os, torch, tensordiff
model = torch.nn.Linear(2, 2)
with tensordiff.record(model, "run"):
    model(torch.ones(2))
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    with open("run/tensordiff.jsonl", "a") as manifest:
        manifest.write('{"key": "torn')
    loaded = tensordiff.load("run")
    assert list(loaded) == ["input", "output"]
    assert "incomplete" in loaded.warnings[0]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("format", ["safetensors", "npy"])
def test_dump_keeps_call_order_and_types(format):
    model, plain = (
        Model(),
        {"lr": float("inf"), "raw": b"\0", "betas": [0.9, 1j], "dtype": torch.int8},
    )
    tensordiff.dump(X.T.bfloat16(), "run", name="z", step=1, format=format)
    tensordiff.dump(random(2, 3).T, "run", name="../a", step=0, format=format)
    tensordiff.dump(OnlyDLPack(random(5)), "run", name="z", step=1, format=format)
    tensordiff.dump(model, "run", name="model", format=format)
    tensordiff.dump(plain, "run")
    expected = {
        "1/z": X.T.bfloat16(),
        "0/../a": random(2, 3).T,
        "1/z#2": random(5),
        "model": model,
        **plain,
    }
    report = compare("run", expected, exact=True)
    assert report.ok
    assert not report.warnings
    assert [entry.key for entry in report.entries][:4] == [
        "1/z",
        "0/../a",
        "1/z#2",
        "model/z.weight",
    ]
    assert os.listdir() == ["run"]
    assert any(name.endswith(format) for name in os.listdir("run"))


def test_a_second_run_cannot_mix_its_values_in():
    script = "import numpy, tensordiff; tensordiff.dump(numpy.ones(1), 'run', name='x')"
    runs = [
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        for _ in range(2)
    ]
    assert runs[0].returncode == 0
    assert "an earlier run recorded x" in runs[1].stderr
    tensordiff.dump(1, "run", name="y")
    assert list(tensordiff.load("run")) == ["x", "y"]


def test_dump_inside_record():
    model = Model()
    with tensordiff.record(model, "run", include="act"):
        tensordiff.dump(X, "run", name="before")
        assert "incomplete" in tensordiff.load("run").warnings[0]
        model(X)
    assert list(tensordiff.load("run")) == ["before", "act.input", "act.output"]


def save_model(path, dtype, weight, **options):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [helper.make_node("MatMul", ["x", "w"], ["z"]), helper.make_node("Tanh", ["z"], ["a"])]
    ends = [[helper.make_tensor_value_info(name, code, [3, 32])] for name in "xa"]
    graph = helper.make_graph(
        nodes, "g", *ends, [onnx.numpy_helper.from_array(weight.astype(dtype), "w")]
    )
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]),
        path,
        **options,
    )


def test_one_input_file_feeds_an_fp32_and_an_fp16_onnx_model(cli):
    weight, inputs = random(32, 32) / 6, save_npz({"x": random(3, 32, dtype=np.float64)}, "in.npz")
    Path("models").mkdir()
    save_model("models/fp32.onnx", np.float32, weight, save_as_external_data=True)
    save_model("models/fp16.onnx", np.float16, weight)
    save_model("models/bad.onnx", np.float16, weight.T)
    for name in ("fp32", "fp16", "bad"):
        assert cli("record", f"models/{name}.onnx", "--inputs", inputs, "--out", name).code == 0
    loaded = tensordiff.load("fp32")
    assert list(loaded) == ["x", "z", "a"]
    np.testing.assert_allclose(loaded["z"].numpy(), random(3, 32) @ weight, atol=1e-5)
    assert cli("compare", "fp32", "fp16", "--trace").code == 0
    assert cli("compare", "fp32", "bad", "--trace", "--json").json["first_divergence"]["key"] == "z"
    wrong = save_npz({"y": random(1), "q": random(1)}, "wrong.npz")
    assert (
        "lacks the inputs x"
        in cli("record", "models/fp32.onnx", "--inputs", wrong, "--out", "new").err
    )


def test_a_model_that_is_never_seen_to_run_warns(cli):
    with pytest.warns(UserWarning, match="no module was seen"), tensordiff.record(Model(), "run"):
        Model()(X)
    assert "no module was seen" in cli("compare", "run", "run").err
