"""`record` on ONNX Runtime's optimized and quantized graphs."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import random, save_npz
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

import tensordiff
from tensordiff._capture.record import onnx_runtime
from tensordiff._capture.record.onnx_optimized import effect_of_exposing

X, W, B = random(3, 32), random(32, 32, seed=1) / 6, random(32, seed=2)


def node(op, inputs, name, **attributes):
    """Named as torch's exporter does."""
    inputs = [f"{each}_output_0" if each.startswith("/") else each for each in inputs]
    output = "y" if name.startswith("/last") else f"{name}_output_0"
    return helper.make_node(op, inputs, [output], name, **attributes)


def save(nodes, weights, x=X, path="model.onnx", **options):
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [
        helper.make_tensor_value_info(*end) for end in (("x", code, x.shape), ("y", code, None))
    ]
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "g", ends[:1], ends[1:], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path, **options)
    save_npz({"x": x}, "in.npz")


def save_layer(dtype=np.float32, **options):
    nodes = [
        node("MatMul", ["x", "w"], "/block/fc/MatMul"),
        node("Add", ["/block/fc/MatMul", "b"], "/block/fc/Add"),
        node("Softmax", ["/block/fc/Add"], "/last/Softmax"),
    ]
    save(nodes, {"w": W.astype(dtype), "b": B.astype(dtype)}, X.astype(dtype), **options)


def record(cli, model="model.onnx", *flags):
    outcome = cli("record", model, "--inputs", "in.npz", "--out", "run", *flags)
    assert outcome.code == 0, outcome.err
    return outcome, list(map(json.loads, Path("run/tensordiff.jsonl").read_text().splitlines()))


def field(lines, name):
    return {line["key"]: line[name] for line in lines if "key" in line and name in line}


@pytest.mark.parametrize("is_external", [False, True])
def test_the_fused_graph_is_recorded_with_its_modules(cli, is_external):
    Path("models").mkdir()
    save_layer(path="models/m.onnx", save_as_external_data=is_external)
    before = sorted(Path("models").iterdir())
    outcome, lines = record(cli, "models/m.onnx", "--optimize")
    assert field(lines, "module") == {"x": "", "/block/fc/Add_output_0": "block.fc", "y": ""}
    assert not field(lines, "precision")
    (plain,) = onnxruntime.InferenceSession("models/m.onnx").run(None, {"x": X})
    np.testing.assert_array_equal(tensordiff.load("run")["y"].numpy(), plain)
    note = "exposing the nodes did not change the outputs"
    assert note in outcome.words and {"note": note} in lines
    assert sorted(Path("models").iterdir()) == before


def test_results_are_the_plain_session_s_when_exposing_changes_them(cli, monkeypatch):
    def changed(*args, run=onnx_runtime._run_exposed):
        exposed = run(*args)
        exposed.values["y"] *= 2
        return exposed

    monkeypatch.setattr(onnx_runtime, "_run_exposed", changed)
    save_layer()
    outcome, _ = record(cli, "model.onnx", "--optimize")
    assert "exposing the nodes changed y" in outcome.words
    (plain,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": X})
    np.testing.assert_array_equal(tensordiff.load("run")["y"].numpy(), plain)


@pytest.mark.parametrize(
    ("true", "exposed", "words"),
    [
        (np.array([np.nan, 1]), np.array([np.nan, 1]), "did not change"),
        (X, X * np.float32(1 + 2e-7), "by rounding only"),
        (X, X * np.float32(1.01), "changed y by 1.0e-02; the recorded outputs come"),
        (X, X * np.nan, "changed y;"),
        (X, X[1:], "changed y;"),
        (np.arange(3), np.arange(3) + 1, "changed y;"),
        ([{"a": 0.5}], [{"a": 0.25}], "changed y by"),
    ],
)
def test_what_exposing_changed_is_said(true, exposed, words):
    assert words in effect_of_exposing({"x": X, "y": true}, {"x": X, "y": exposed})


def test_convolutions_are_recorded_in_the_plain_layout(cli):
    nodes = [
        node("Conv", ["x", "w"], "/a/Conv"),
        node("Relu", ["/a/Conv"], "/a/Relu"),
        node("Conv", ["/a/Relu", "w"], "/last/Conv"),
    ]
    save(nodes, {"w": random(32, 32, 3, 3) / 17}, random(1, 32, 8, 8, seed=1))
    assert cli("record", "model.onnx", "--inputs", "in.npz", "--out", "plain").code == 0
    _, lines = record(cli, "model.onnx", "--optimize")
    (key,) = (key for key, module in field(lines, "module").items() if module == "a")
    expected = tensordiff.load("plain")["/a/Relu_output_0"].numpy()
    np.testing.assert_allclose(tensordiff.load("run")[key].numpy(), expected, atol=1e-4)


@pytest.mark.parametrize("flags", [(), ("--optimize",)])
def test_quantized_operators_state_their_precision(cli, flags):
    save_layer()
    quantize_dynamic("model.onnx", "int8.onnx")
    stated = field(record(cli, "int8.onnx", *flags)[1], "precision")
    assert set(stated.values()) == {"int8"} and not stated.keys() & {"x", "y"}


def test_packed_weights_state_their_bits(cli):
    sizes = {"K": 32, "N": 32, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    weights = {"w": np.full((32, 1, 16), 0x37, np.uint8), "scales": B}
    save([node("MatMulNBits", ["x", "w", "scales"], "/last/MatMul", **sizes)], weights)
    assert field(record(cli)[1], "precision") == {"y": "int4"}


def test_nodes_with_float16_weights_state_it(cli):
    save_layer(np.float16)
    keys = ["/block/fc/MatMul_output_0", "/block/fc/Add_output_0"]
    assert field(record(cli)[1], "precision") == dict.fromkeys(keys, "float16")
