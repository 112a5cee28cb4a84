"""Layers that are stored otherwise than their config says, or than those of other blocks."""

import pytest
import torch
from helpers import compare, random, to_torch

from tensordiff import TensorDiffError

from .test_declarations import folder

LAYERS = [f"model.layers.{number}.mlp.down_proj" for number in range(2)]
WEIGHT = 0.02 * to_torch(random(64, 256))
SOURCE = {f"{layer}.weight": WEIGHT for layer in LAYERS}


def verdict(quantized=LAYERS, scaled=(), blocks=2, **settings):
    scale, tensors = WEIGHT.abs().max() / 448, {key: WEIGHT.clone() for key in SOURCE}
    for layer in quantized:
        tensors[f"{layer}.weight"] = (WEIGHT / scale).to(torch.float8_e4m3fn)
        tensors[f"{layer}.weight_scale"] = scale.reshape(1).clone()
    tensors |= {f"{layer}.input_scale": torch.ones(1) for layer in scaled}
    model = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": blocks}
    path = folder(
        "q", tensors, model | {"quantization_config": {"quant_method": "fp8", **settings}}
    )
    try:
        return compare(SOURCE, path, dequantize=True).verdict
    except TensorDiffError:
        return "error"


@pytest.mark.parametrize(
    "name", [LAYERS[1], "model.layers.1", "model.layers.1.", "1.mlp.down_proj"]
)
def test_exactly_the_exempt_layers_are_left_as_they_are(name):
    assert verdict() == "pass"
    assert verdict(LAYERS[:1]) == "undecided"
    assert verdict(LAYERS[:1], modules_to_not_convert=[name]) == "pass"
    assert verdict(modules_to_not_convert=[name]) == "error"


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("model.layers.1.*", "pass"),
        (r"model\.layers\.1\..*", "pass"),
        ("model.language_model.layers.1", "pass"),
        ("model.layers.1.mlp.down", "undecided"),
        ("model.layers.11", "undecided"),
    ],
)
def test_an_exemption_is_a_pattern_of_whole_parts(name, wanted):
    assert verdict(LAYERS[:1], ignored_layers=[name]) == wanted


def test_a_block_for_multi_token_prediction_need_not_be_quantized():
    assert verdict(LAYERS[:1], blocks=1) == "pass"


VISION = [f"visual.blocks.{number}.mlp.down_proj" for number in range(3)]


def verdict_beside(others, plain, whole_config=None, **settings):
    source = {f"{layer}.weight": WEIGHT.clone() for layer in LAYERS + others}
    scale, tensors = WEIGHT.abs().max() / 448, dict(source)
    for layer in set(LAYERS + others) - set(plain):
        tensors[f"{layer}.weight"] = (WEIGHT / scale).to(torch.float8_e4m3fn)
        tensors[f"{layer}.weight_scale"] = scale.reshape(1).clone()
    quantization = {"quantization_config": {"quant_method": "fp8", **settings}}
    path = folder(
        "q", tensors, {"architectures": ["Model"], **quantization, **(whole_config or {})}
    )
    return compare(source, path, dequantize=True).verdict


@pytest.mark.parametrize(
    ("others", "prefix"), [(VISION, ""), (VISION, "model."), (["projector.mlp.0"], "")]
)
def test_an_exemption_of_another_part_excuses_no_layer_of_the_language_model(others, prefix):
    listed = [prefix + layer for layer in others]
    assert verdict_beside(others, others, ignored_layers=listed) == "pass"
    assert verdict_beside(others, others + LAYERS[:1], ignored_layers=listed) == "undecided"


@pytest.mark.parametrize(
    "depth", [{"num_hidden_layers": 2}, {"text_config": {"num_hidden_layers": 2}}]
)
def test_only_the_language_model_has_blocks_for_multi_token_prediction(depth):
    further = ["model.layers.2.mlp.down_proj"]
    assert verdict_beside(further, further, depth) == "pass"
    assert verdict_beside(VISION, VISION[2:], depth) == "undecided"


def test_each_layer_has_its_scale_of_activations():
    assert verdict(scaled=LAYERS, activation_scheme="static") == "pass"
    assert verdict(activation_scheme="static") == "error"
    assert verdict(scaled=LAYERS[:1]) == "undecided"


@pytest.mark.parametrize(("value", "is_ok"), [(0.1, True), (torch.nan, False)])
def test_a_pickled_torchao_tensor_keeps_its_scale_of_activations(value, is_ok):
    scales = WEIGHT.abs().amax(1, keepdim=True) / 127
    parts = {"qdata": (WEIGHT / scales).round().to(torch.int8), "scale": scales}
    torch.save({"l.weight": parts | {"act_quant_scale": torch.tensor([value])}}, "q.pt")
    assert compare({"l.weight": WEIGHT}, "q.pt", dequantize=True).ok == is_ok


def test_a_cast_takes_the_nearer_of_two_tiny_values():
    small = WEIGHT / 8
    near = small.to(torch.float8_e4m3fn)
    far = (near.float() + torch.sign(small - near.float()) * 2.0**-9).to(near.dtype)
    assert compare(small, near, dequantize=True).ok
    assert not compare(small, far, dequantize=True).ok
