"""ONNX Runtime's quantized operators, written by its quantizers and held to what it computes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import by_key, compare, kinds, placed, random
from onnx.helper import make_node
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tensordiff

SOURCE, QUANTIZED = "a/m.onnx", "b/m.onnx"
IMAGE = random(1, 8, 6, 6, seed=5)
# A model's nodes, its input, and the shapes of its weights.
MODELS = {
    "MatMul": ([make_node("MatMul", ["x", "w"], ["y"])], random(9, 64), {"w": (64, 48)}),
    "Gemm": (
        [make_node("Gemm", ["x", "w", "b"], ["y"])],
        random(9, 64),
        {"w": (64, 48), "b": (48,)},
    ),
    "Gemm, transposed": (
        [make_node("Gemm", ["x", "w", "b"], ["y"], transB=1)],
        random(9, 64),
        {"w": (64, 64), "b": (64,)},
    ),
    "Conv": ([make_node("Conv", ["x", "w", "b"], ["y"])], IMAGE, {"w": (16, 8, 3, 3), "b": (16,)}),
    "ConvTranspose": (
        [make_node("ConvTranspose", ["x", "w", "b"], ["y"])],
        IMAGE,
        {"w": (8, 16, 3, 3), "b": (16,)},
    ),
    "LSTM": (
        [make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=16, direction="bidirectional")],
        random(3, 2, 32) / 8,
        {"w": (2, 64, 32), "r": (2, 64, 16)},
    ),
    "Gather": ([make_node("Gather", ["w", "x"], ["y"])], np.arange(40), {"w": (40, 64)}),
    "Add and Mul": (
        [
            make_node("Add", ["x", "b"], ["h"]),
            make_node("Mul", ["h", "w"], ["g"]),
            make_node("Sigmoid", ["g"], ["s"]),
            make_node("Concat", ["s", "x"], ["y"], axis=0),
        ],
        random(9, 64),
        {"b": (64,), "w": (64,)},
    ),
}


def save(path, nodes, x, weights):
    helper = onnx.helper
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(
        nodes, "g", [given], [helper.make_tensor_value_info("y", 1, None)], tensors
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), placed(path))


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def quantize(model, how, **options):
    nodes, x, shapes = MODELS[model]
    weights = {name: random(*shape, seed=n + 1) for n, (name, shape) in enumerate(shapes.items())}
    save(SOURCE, nodes, x, weights)
    if how == "dynamic":
        quantization.quantize_dynamic(SOURCE, placed(QUANTIZED), **options)
    elif how in ("QDQ", "QOperator"):
        batches = iter([{"x": x}])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        layout, unsigned = quantization.QuantFormat[how], quantization.QuantType.QUInt8
        quantization.quantize_static(
            SOURCE, placed(QUANTIZED), reader, layout, activation_type=unsigned, **options
        )
    else:
        quantizer = how(onnx.load(SOURCE), block_size=32, **options)
        quantizer.process()
        onnx.save(quantizer.model.model, placed(QUANTIZED))
    return weights


def change(name, how, path=QUANTIZED):
    model = onnx.load(QUANTIZED)
    (tensor,) = (each for each in model.graph.initializer if each.name == name)
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(how(values), values.dtype), name))
    onnx.save(model, placed(path))


EIGHT_BITS = [
    *((model, "dynamic") for model in ("Gemm", "Gemm, transposed", "Conv", "LSTM", "Gather")),
    *((model, "QOperator") for model in ("Gemm", "Gemm, transposed", "Conv", "Add and Mul")),
    *((model, "QDQ") for model in ("Gemm, transposed", "Conv", "ConvTranspose")),
]
GATHER = {"op_types_to_quantize": ("Gather",)}


@pytest.mark.parametrize(
    ("model", "how", "options"),
    [
        *((*each, {"per_channel": True, "reduce_range": True}) for each in EIGHT_BITS),
        *(
            (*each, {"reduce_range": is_reduced})
            for each in EIGHT_BITS
            for is_reduced in (False, True)
        ),
        ("MatMul", "dynamic", {"reduce_range": True, "weight_type": quantization.QuantType.QUInt8}),
        ("MatMul", MatMulBnb4Quantizer, {"quant_type": 0}),
        ("MatMul", MatMulBnb4Quantizer, {"quant_type": 1}),
        ("Gather", MatMulNBitsQuantizer, GATHER),
        ("Gather", MatMulNBitsQuantizer, {**GATHER, "is_symmetric": True}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_an_operators_weights(model, how, options):
    weights, (nodes, x, _) = quantize(model, how, **options), MODELS[model]
    loaded = tensordiff.load(QUANTIZED, dequantize=True)
    save("decoded.onnx", nodes, x, {name: loaded[name].numpy() for name in weights})
    # Without VNNI, ONNX Runtime's products of full 8-bit weights saturate.
    if options.get("reduce_range") or not isinstance(how, str):
        computed = run(QUANTIZED, x)
        of_activations = 0.03 * abs(computed).max() if isinstance(how, str) else 1e-4
        np.testing.assert_allclose(run("decoded.onnx", x), computed, atol=of_activations)
    report = compare(SOURCE, QUANTIZED, dequantize=True)
    assert report.verdict == "pass", str(report)
    for name, weight in weights.items():
        save("wrong.onnx", nodes, x, {**weights, name: np.roll(weight, 1)})
        assert by_key(compare("wrong.onnx", QUANTIZED, dequantize=True))[name].failed


@pytest.mark.parametrize("has_zeros", [False, True])
def test_an_embedding_that_is_packed_into_bytes(has_zeros):
    rng, x = np.random.default_rng(0), np.arange(8)
    parts = {"w_Q4": rng.integers(0, 256, (8, 48), np.uint8), "s": abs(random(8, 3))}
    parts |= {"z": rng.integers(0, 256, (8, 2), np.uint8)} if has_zeros else {}
    inputs = ["w_Q4", "x", *list(parts)[1:]]
    node = make_node("GatherBlockQuantized", inputs, ["y"], domain="com.microsoft", block_size=32)
    save(QUANTIZED, [node], x, parts)
    decoded = tensordiff.load(QUANTIZED, dequantize=True)["w"]
    np.testing.assert_allclose(decoded, run(QUANTIZED, x), rtol=1e-6)


def scheme_and_verdict():
    report = compare(SOURCE, QUANTIZED, dequantize=True)
    return by_key(report)["w"].quantization.scheme, report.verdict


def test_reduce_range_is_7_bits_only_while_every_code_is_in_that_range():
    quantize("MatMul", "dynamic", reduce_range=True)
    assert scheme_and_verdict() == ("int7", "pass")
    change("w_quantized", lambda codes: codes + np.sign(codes) * (abs(codes) == 64))
    assert scheme_and_verdict()[0] == "int8"


def test_a_file_of_8_bits_gains_nothing_by_reduce_range():
    quantize("MatMul", "dynamic")
    assert scheme_and_verdict() == ("int8", "pass")
    change("w_quantized", lambda codes: codes & ~1)  # the lowest bit is lost
    assert scheme_and_verdict()[1] != "pass"


def test_codes_that_do_not_fill_7_bits_are_not_a_reduced_range():
    quantize("MatMul", "dynamic")
    change("w_quantized", lambda codes: (codes / 3).round())
    change("w_scale", lambda scale: 3 * scale)
    assert scheme_and_verdict() == ("int8", "fail")


@pytest.mark.parametrize("how", ["QDQ", "QOperator"])
def test_the_scale_of_an_activation_is_compared_or_else_checked(how):
    weights = quantize("Conv", how)
    change("y_scale", lambda scale: 2 * scale, "doubled/m.onnx")
    assert compare(SOURCE, "doubled/m.onnx", dequantize=True).ok
    assert by_key(compare(QUANTIZED, "doubled/m.onnx", dequantize=True))["y_scale"].failed
    change("y_scale", np.negative)
    for source in (SOURCE, weights):
        entry = by_key(compare(source, QUANTIZED, dequantize=True))["y_scale"]
        assert entry.failed and kinds(entry) == ["bad_scale"]


def test_a_scalar_that_no_quantizing_node_uses_is_a_weight():
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Mul", ["h", "output_scale"], ["y"])]
    save(SOURCE, nodes, random(9, 64), {"w": random(64, 48), "output_scale": np.float32(4.6)})
    quantization.quantize_dynamic(SOURCE, placed(QUANTIZED))
    assert compare(SOURCE, QUANTIZED, dequantize=True).ok
    change("output_scale", lambda scale: scale / 2)
    assert by_key(compare(SOURCE, QUANTIZED, dequantize=True))["output_scale"].failed
