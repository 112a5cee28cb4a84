"""The precision of a run is known or stated. One that is only likely leaves it undecided."""

import pytest
import torch
from helpers import compare, random
from tiny_models import Decoder, recorded, tokens, transposed
from torch import nn

import tensordiff
from tensordiff import TensorDiffError

IDS = tokens(2, 16)


def run(model):
    return model(IDS)


def traced(port, **options):
    return compare(recorded("a", Decoder(), run), recorded("b", port, run), trace=True, **options)


def rounded(tensor, kind):
    if kind not in ("int8", "int4"):
        return tensor.to(getattr(torch, kind)).float()
    groups = tensor.reshape(-1, 32)
    step = groups.abs().amax(1, keepdim=True) / {"int8": 127, "int4": 7}[kind]
    return ((groups / step).round() * step).view_as(tensor)


def with_weights_in(kind, model=None):
    model = model or Decoder()
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        layer.weight.copy_(rounded(layer.weight, kind))
    return model


@pytest.mark.parametrize(
    ("kind", "fits"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("int4", "int4")]
)
def test_the_noise_of_a_coarser_type_is_undecided_until_it_is_stated(kind, fits):
    report = traced(with_weights_in(kind))
    assert (report.verdict, report.first_divergence) == ("undecided", None)
    assert f"--precision {fits}" in report.undecided[0].text
    assert compare("a", "b", trace=True, precision=fits).ok
    assert compare("a", "b", trace=True, precision="float32").verdict == "fail"


@pytest.mark.parametrize("kind", ["float16", "int8", "int4"])
@pytest.mark.parametrize("is_stated", [False, True])
def test_a_fault_stands_out_from_that_noise(kind, is_stated):
    port = with_weights_in(kind, transposed(Decoder(), "layers.2.mlp.0"))
    report = traced(port, precision=kind if is_stated else None)
    assert report.first_divergence.module == "layers.2.mlp.0"


SMALL_FAULTS = {
    "layers.0.norm": lambda model: setattr(model.layers[0].norm, "eps", 1e-3),
    "layers.0.mlp.1": lambda model: setattr(model.layers[0].mlp[1], "approximate", "tanh"),
    "layers.0.attn.q": lambda model: model.layers[0].attn.q.bias.mul_(1.01),
    "layers.0.attn.k": lambda model: model.layers[0].attn.k.weight.mul_(1.001),
    "layers.2.attn.v": lambda model: with_weights_in("float16", model.layers[2].attn.v),
}


@pytest.mark.parametrize("module", SMALL_FAULTS)
def test_a_small_error_with_a_pattern_or_in_one_layer_is_a_fault(module):
    SMALL_FAULTS[module](port := Decoder())
    assert traced(port).first_divergence.module == module


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("faulty", [None, "layers.1.mlp.2"])
def test_values_that_are_exact_in_a_half_type_are_held_to_it(dtype, faulty):
    port = Decoder()
    if faulty:
        port.get_submodule(faulty).weight *= 1.1
    values = tensordiff.load(recorded("half", port.to(dtype), run))
    widened = {key: values[key].numpy() for key in values}
    widened = {key: x if x.dtype.kind == "i" else x.astype("f4") for key, x in widened.items()}
    report = compare(recorded("a", Decoder(), run), widened, trace=True)
    assert report.trace.precision == str(dtype).removeprefix("torch.")
    assert (report.first_divergence and report.first_divergence.module) == faulty
    assert report.ok == (not faulty)


def test_a_half_precision_checkpoint_that_runs_in_float32_is_held_to_float32():
    embedded, hidden = rounded(torch.from_numpy(random(16, 64)), "bfloat16"), random(16, 64)
    runs = {"x": embedded, "h": hidden}, {"x": embedded, "h": 1.001 * hidden}
    assert compare(*runs, trace=True).first_divergence.key == "h"


def test_an_unknown_precision_is_refused():
    with pytest.raises(TensorDiffError, match="must be one of float32, float16"):
        compare({"x": random(4)}, {"x": random(4)}, trace=True, precision="fp16")


def test_a_coarser_precision_is_not_offered_for_a_wrong_scale():
    port = with_weights_in("float16")
    port.layers[2].mlp[2].weight *= 1.005
    assert traced(port).first_divergence.module == "layers.2.mlp.2"


@pytest.mark.parametrize("size", [0.3, 1, 3])
def test_another_gelu_outside_torch_s_own_modules_is_no_noise(size):
    x = torch.from_numpy(size * random(16, 256))
    exact, approximate = (nn.functional.gelu(x, approximate=how) for how in ("none", "tanh"))
    runs = ({"x": x, "fc.input": value} for value in (exact, approximate))
    assert compare(*runs, trace=True).verdict == "fail"
