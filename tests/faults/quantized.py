"""Each quantization scheme as a kind of input, with a change to its file or to its source."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import safetensors.torch
import torch
from helpers import ROOT, placed, save_safetensors
from quantized.test_schemes import SCHEMES, quantize_with_onnx_runtime

import tensordiff

from .changes import nothing, pick

STORED = ROOT / "tests/quantized"


def _codes_and_scales(tensors):
    by_size = sorted(tensors, key=lambda key: -tensors[key].numel())
    of_weights = [key for key in by_size if "input" not in key and "pre_quant" not in key]
    scales = [
        key
        for key in of_weights
        if "scale" in key.rpartition(".")[2] or key.endswith(("absmax", "SCB"))
    ]
    return by_size[0], scales[0]


def codes_zeroed(generator, tensors):
    codes = tensors[_codes_and_scales(tensors)[0]].view(torch.uint8)
    codes[: len(codes) // 4] = 0


def codes_swapped(generator, tensors):
    key = _codes_and_scales(tensors)[0]
    tensors[key] = tensors[key].view(torch.uint8).flip(0).view(tensors[key].dtype)


def scales_changed(generator, tensors):
    key = _codes_and_scales(tensors)[1]
    scales = tensors[key]
    if not scales.is_floating_point():
        tensors[key] = scales // 2
        return
    factors = [0, 0.5, 2] + [0.93, 1.07] * (scales.itemsize > 1)
    tensors[key] = (scales.float() * pick(generator, factors)).to(scales.dtype)


def part_lost(generator, tensors):
    del tensors[pick(generator, _codes_and_scales(tensors))]


def source_scaled(generator, weight):
    weight *= pick(generator, [0.93, 1.07])


def source_shifted(generator, weight):
    weight += pick(generator, [-0.2, 0.2]) * weight.std()


def source_columns_moved(generator, weight):
    start = 16 * generator.integers(weight.shape[1] // 16)
    weight[:, start : start + 16] = np.roll(weight[:, start : start + 16], 1, axis=0)


def source_fine_tuned(generator, weight):
    weight += 0.03 * weight.std() * generator.standard_normal(weight.shape)


OF_FILES = [codes_zeroed, codes_swapped, scales_changed, part_lost]
OF_ANY_SOURCE = [source_scaled, source_shifted, source_columns_moved]
OF_SOURCES = [*OF_ANY_SOURCE, source_fine_tuned]


def any_fault(generator, faults):
    """One at random, since there are many schemes. The long mode tries them all."""
    return pick(generator, faults)


def _commands(generator, change, weights, actual, *flags):
    weights = {key: weight.astype(np.float32) for key, weight in weights.items()}
    if change in OF_SOURCES:
        change(generator, weights[pick(generator, weights)])
    source = save_safetensors(weights, "source.safetensors")
    return [
        ["compare", *sides, "--dequantize", *flags]
        for sides in ((source, actual), (actual, source))
    ]


def in_a_folder(scheme):
    def kind(generator, change):
        file = Path(shutil.copytree(STORED / scheme, scheme), "model.safetensors")
        if change is any_fault:
            [weight] = (t for t in tensordiff.load(scheme, dequantize=True).values() if t.grid)
            change = any_fault(
                generator, OF_FILES + (OF_ANY_SOURCE if weight.grid.is_calibrated else OF_SOURCES)
            )
        if change in OF_FILES:
            with safetensors.safe_open(file, "pt") as opened:
                metadata = opened.metadata()
            tensors = safetensors.torch.load(file.read_bytes())
            change(generator, tensors)
            safetensors.torch.save_file(tensors, file, metadata)
        source = tensordiff.load(STORED / "source")
        return _commands(generator, change, {k: t.numpy() for k, t in source.items()}, file)

    return kind


def gguf_types(generator, change):
    path, weight = STORED / "gguf/plain.gguf", np.load(STORED / "gguf/source.npy")
    tensors = tensordiff.load(path)
    name = pick(generator, [key for key, t in tensors.items() if hasattr(t, "cells") and t.cells()])
    return _commands(generator, change, {name: weight}, path, "--include", name)


def onnx_runtime(generator, change):
    helper, weight = onnx.helper, generator.standard_normal((64, 64), np.float32)
    ends = [[helper.make_tensor_value_info(name, 1, [64, 64])] for name in "xy"]
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "layer")
    graph = helper.make_graph([node], "g", *ends, [onnx.numpy_helper.from_array(weight, "w")])
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), placed("a/m.onnx"))
    how = pick(generator, ["dynamic", "dynamic by channel", "static", "4 bits", "4 bits, QDQ"])
    quantize_with_onnx_runtime(how, "a/m.onnx", placed("b/m.onnx"))
    return _commands(generator, change, {"w": weight}, "b/m.onnx")


def torch_dynamic(generator, change):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False))
    weight = generator.standard_normal((64, 64), np.float32)
    model[0].weight.data = torch.tensor(weight)
    torch.save(torch.ao.quantization.quantize_dynamic(model).state_dict(), "quantized.pt")
    return _commands(generator, change, {"0.weight": weight}, "quantized.pt")


KINDS = {
    **{scheme: (in_a_folder(scheme), [any_fault], [nothing]) for scheme in SCHEMES},
    "GGUF types": (gguf_types, OF_SOURCES, [nothing]),
    "ONNX Runtime": (onnx_runtime, OF_SOURCES, [nothing]),
    "torch dynamic": (torch_dynamic, OF_SOURCES, [nothing]),
}
