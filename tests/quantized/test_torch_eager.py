"""State dicts of torch's own quantization, held to torch's dequantization."""

import numpy as np
import pytest
import torch
from helpers import by_key, compare
from torch import nn
from torch.ao import quantization

import tensordiff

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def quantized(layer, qconfig=quantization.default_dynamic_qconfig):
    torch.manual_seed(0)
    model = nn.ModuleDict({"layer": layer(), "norm": nn.LayerNorm(8)})
    result = quantization.quantize_dynamic(model, {"layer": qconfig})
    torch.save(model.state_dict(), "source.pt")
    torch.save(result.state_dict(), "int8.pt")
    return model.state_dict(), result["layer"]


def assert_holds(source, weights):
    loaded = tensordiff.load("int8.pt", dequantize=True)
    report = compare("source.pt", "int8.pt", dequantize=True)
    assert report.verdict == "pass", str(report)
    for name, weight in weights.items():
        wanted = weight.dequantize().detach()
        np.testing.assert_allclose(loaded[f"layer.{name}"], wanted, rtol=1e-6, atol=1e-6)
    for key in (key for key in source if key.startswith("layer.")):
        wrong = {**source, key: source[key].roll(1)}
        assert by_key(compare(wrong, "int8.pt", dequantize=True))[key].failed


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("kind", ["default", "per_channel", "float16"])
def test_linear(kind, has_bias):
    qconfig = getattr(quantization, f"{kind}_dynamic_qconfig")
    source, layer = quantized(lambda: nn.Linear(64, 32, has_bias), qconfig)
    assert_holds(source, {"weight": layer.weight()})


def test_embedding():
    qconfig = quantization.float_qparams_weight_only_qconfig
    source, layer = quantized(lambda: nn.Embedding(20, 64), qconfig)
    assert_holds(source, {"weight": layer.weight()})


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("layers", "both_ways"), [(1, False), (2, False), (1, True), (2, True)])
def test_recurrent(kind, layers, both_ways):
    source, layer = quantized(lambda: kind(24, 16, layers, bidirectional=both_ways))
    assert_holds(source, layer.get_weight())


def test_a_static_convolution():
    torch.manual_seed(0)
    model = nn.ModuleDict({"layer": nn.Conv2d(8, 16, 3)}).eval()
    torch.save(source := model.state_dict(), "source.pt")
    model.qconfig = quantization.get_default_qconfig()
    observed = quantization.prepare(model)
    observed["layer"](torch.randn(1, 8, 6, 6))
    result = quantization.convert(observed)
    torch.save(result.state_dict(), "int8.pt")
    assert_holds(source, {"weight": result["layer"].weight()})


def test_without_the_flag_the_report_offers_it(cli):
    quantized(lambda: nn.Linear(64, 32))
    assert "--dequantize" in cli("compare", "source.pt", "int8.pt").out
