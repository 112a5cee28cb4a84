"""Recording and replay under torch's wrappers, parametrizations, fast paths and settings."""

import copy
import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from helpers import compare, random
from tiny_models import recorded
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.nn.utils import parametrizations

import tensordiff

X = torch.from_numpy(random(2, 24, 64))


def mlp(change=lambda layer: layer):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        layers = [change(nn.Linear(64, 64)) for _ in range(4)]
    return nn.Sequential(*layers).eval()


def faulty(expected, actual, *args, **kwargs):
    report = tensordiff.compare_models(
        expected=expected, actual=actual, args=args or (X,), kwargs=kwargs
    )
    assert report.ok == (not report.divergences)
    assert "not run again" not in str(report)
    return [found.module for found in report.divergences]


def test_which_modules_are_operations():
    class Mine(nn.ReLU):
        pass

    model = nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64), Mine(), nn.Tanh(), nn.GRU(64, 8))
    model[3].forward = torch.tanh
    lines = Path(recorded("run", model, lambda m: m(X)), "tensordiff.jsonl").read_text()
    marked = [e["key"] for e in map(json.loads, lines.splitlines()) if e.get("operation")]
    assert marked == ["0.output", "1.output"]


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.checkpoint_wrapper,
        wrappers.offload_wrapper,
        nn.DataParallel,
        lambda layer: wrappers.checkpoint_wrapper(wrappers.offload_wrapper(layer)),
    ],
)
def test_a_wrapper_does_not_show(wrap):
    def backward(model):
        model(X).square().sum().backward()

    for folder, model in (("plain", mlp()), ("wrapped", wrap(mlp(wrap)))):
        with tensordiff.record(model, folder, gradients=True):
            backward(model)
    report = compare("plain", "wrapped", exact=True)
    assert report.ok
    assert not report.warnings
    actual = mlp(wrap).bfloat16()
    assert faulty(mlp(), actual) == []
    next(actual[2].parameters()).data *= 1.1
    assert faulty(mlp(), actual) == ["2"]


@pytest.mark.parametrize(
    "norm",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_computed_weights(norm):
    expected, actual = mlp(norm), mlp(norm)
    for model in (expected, actual):
        model.train()(X)  # the power iteration
        model.eval()
    actual.bfloat16()
    for _ in range(3):
        assert faulty(expected, actual) == []
    actual[1].bias.data += 0.05
    assert faulty(expected, actual) == ["1"]


def test_a_parametrized_model_pairs_with_a_plain_one():
    models = mlp(), mlp(parametrizations.weight_norm)
    runs = (recorded(str(at), model, lambda m: m(X)) for at, model in enumerate(models))
    assert compare(*runs, trace=True).ok
    assert tensordiff.compare_models(expected=models[1], actual=models[0].bfloat16(), args=(X,)).ok


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_is_run_again_in_float32(kind):
    torch.manual_seed(0)
    expected = nn.Sequential(kind(64, 64, batch_first=True)).eval()
    actual = copy.deepcopy(expected).bfloat16()
    assert faulty(expected, actual) == []
    actual[0].bias_hh_l0.data[0] += 0.01
    assert faulty(expected, actual) == ["0"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lengths", [(24, 9), (20, 9)])
def test_an_encoder_with_padding(dtype, lengths):
    torch.manual_seed(0)
    expected = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 64, batch_first=True), 2)
    actual = copy.deepcopy(expected.eval()).to(dtype)
    given = {"src_key_padding_mask": torch.arange(24) >= torch.tensor(lengths)[:, None]}
    original = torch.overrides.has_torch_function
    assert faulty(expected, actual, **given) == []
    actual.layers[1].linear1.weight.data *= 1.1
    assert faulty(expected, actual, **given) == ["layers.1.linear1"]
    assert torch.overrides.has_torch_function is original


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_recorded_padded(layout):
    rows = torch.nested.nested_tensor([X[0], X[1, :5]], layout=layout)
    output = tensordiff.load(recorded("run", mlp(), lambda m: m(rows)))["output"].numpy()
    assert compare(mlp()(X) * (torch.arange(24) < torch.tensor([[24], [5]]))[..., None], output).ok
    assert faulty(mlp(), mlp(), rows) == []


class Rotary(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("inv_freq", 1e4 ** -torch.linspace(0, 1, 64), persistent=persistent)

    def forward(self, x):
        return x * (40 * torch.arange(24)[:, None] * self.inv_freq.float()).cos().to(x.dtype)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_cast_that_rounds_the_rotary_frequencies(persistent):
    expected = nn.Sequential(mlp(), Rotary(persistent)).eval()
    actual = copy.deepcopy(expected)
    actual[0].bfloat16()
    assert faulty(expected, actual) == []
    report = tensordiff.compare_models(expected=expected, actual=actual.bfloat16(), args=(X,))
    (found,) = report.divergences
    assert found.module == "1"
    assert "inv_freq was rounded to bfloat16" in found.findings[0].text


def test_a_rounded_scale_and_rounded_statistics_are_no_fault():
    class Scaled(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * self.scale

    expected = Scaled(24).eval()
    expected.register_buffer("scale", torch.tensor(3072**0.5), persistent=False)
    expected.running_var += torch.linspace(0, 1, 24)
    assert faulty(expected, copy.deepcopy(expected).bfloat16()) == []


SETTINGS = """
import itertools, torch, tensordiff
backends, read = torch.backends, torch._C._get_fp32_precision_getter
places = list(itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")))

def state():  # also what each setting would inherit
    found, generic = [], backends.fp32_precision
    for backends.fp32_precision in ("none", "ieee", "tf32", generic):
        found += [read(*place) for place in places]
    return found

def check(*_):
    assert {read(*place) for place in places} <= {"ieee", "none"}

model = torch.nn.Linear(4, 4).eval()
model.register_forward_hook(check)
torch.cuda.is_available = lambda: True
for change in (
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(change)
    before = state()
    assert tensordiff.compare_models(expected=model, actual=model, args=(torch.ones(4),)).ok
    assert state() == before, change
assert torch.get_float32_matmul_precision() == "medium"
"""


def test_either_way_to_allow_tf32_is_overruled_and_left_as_it_was():
    subprocess.run([sys.executable, "-c", SETTINGS], check=True)
