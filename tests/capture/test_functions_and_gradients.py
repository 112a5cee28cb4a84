"""compare_models on plain functions, and on the backward pass."""

import copy
import json
from functools import partial

import pytest
import torch
from tiny_models import Decoder, tokens
from torch import nn
from torch.nn import functional

import tensordiff
from tensordiff import TensorDiffError

BF16 = torch.bfloat16
DTYPES = [torch.float32, torch.float16, BF16]


def judged(expected, actual, *args, **options):
    return tensordiff.compare_models(expected=expected, actual=actual, args=args, **options)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def rms_norm(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def kernel(fault=None, is_opaque=True):
    """An opaque one asks for a pointer, as a kernel outside torch does, so it keeps its dtype."""

    def spoil(name, tensor):
        if fault == name:
            tensor[..., -1] = 0
        return tensor

    class RMSNorm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            if is_opaque:
                x.data_ptr()
            eps = 1e-3 if fault == "eps" else 1e-6
            scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
            context.save_for_backward(x, weight, scale)
            return spoil("output", (x * scale).to(x.dtype) * weight)

        @staticmethod
        def backward(context, gradient):
            x, weight, scale = context.saved_tensors
            unit, weighted = x * scale, (gradient * weight).float()
            along = 0 if fault == "term" else unit * (weighted * unit).mean(-1, keepdim=True)
            of_x = spoil("input.grad", scale * (weighted - along))
            of_weight = spoil("input/1.grad", (gradient * unit).sum(0))
            return of_x.to(x.dtype), None if fault == "none" else of_weight.to(weight.dtype)

    return RMSNorm.apply


def norm_report(actual, rows, width, dtype, **options):
    x, weight = normal(rows, width, dtype=dtype), (1 + normal(width, seed=1) / 10).to(dtype)
    return judged(rms_norm, actual, x, weight, gradients=True, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (1, 4097), (16, 1000)])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_sound_kernel_passes(rows, width, dtype, is_opaque):
    report = norm_report(kernel(is_opaque=is_opaque), rows, width, dtype)
    assert report.ok, str(report)
    assert {"output", "input.grad", "input/1.grad"} <= {entry.key for entry in report.entries}
    assert report.trace.upcast == (dtype != torch.float32 and not is_opaque)


@pytest.mark.parametrize("width", [1000, 4097])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("fault", "key"),
    [
        ("term", "input.grad"),
        ("none", "input/1.grad"),
        *((key, key) for key in ("output", "input.grad", "input/1.grad")),
    ],
)
def test_a_dropped_term_or_tail_column_fails_in_bfloat16_alone(fault, key, rows, width):
    report = norm_report(kernel(fault), rows, width, BF16)
    assert report.verdict == "fail"
    assert report.first_divergence.key == key
    assert ("backward pass of RMSNorm" in " ".join(str(report).split())) == (key != "output")


def test_a_fault_below_the_noise_shows_if_the_function_can_run_in_float32():
    assert norm_report(kernel("eps", is_opaque=False), 16, 1000, BF16).verdict == "fail"
    opaque = norm_report(kernel("eps"), 16, 1000, BF16)
    assert "not run again in float32" in opaque.warnings[0]


def test_a_faulty_function_gets_its_line():
    def reference(x):
        return (x * 2).softmax(-1) + 1

    def port(x):
        doubled = x + x
        weights = doubled.softmax(-2)
        return weights + 1

    report = judged(reference, port, normal(8, 32))
    assert report.divergences[0].source.code == "weights = doubled.softmax(-2)"
    assert (report.expected, report.actual) == ("reference", "port")
    assert "doubled.softmax(-2)" in json.dumps(report.to_dict())
    assert "port" in report._repr_html_()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_computation_in_another_order_passes(dtype):
    def attention(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    given = [2 * normal(2, 4, 96, 64, dtype=dtype, seed=seed) for seed in range(3)]
    for pair in [(attention, functional.scaled_dot_product_attention)[::step] for step in (1, -1)]:
        report = judged(*pair, *given, gradients=True)
        assert report.ok, str(report)


def test_an_argument_that_is_written_to_is_a_result():
    def add(x, out, factor=1):
        out.add_(x * factor)

    given = normal(4, 32), normal(4, 32, seed=1)
    assert judged(add, add, *given, gradients=True).ok
    assert judged(add, partial(add, factor=2), *given).verdict == "fail"
    assert torch.equal(given[1], normal(4, 32, seed=1))


def test_a_kernel_may_work_in_place_but_not_scribble_on_its_input():
    def scribbles(x):
        result = functional.silu(x)
        x[0, 0] = 0
        return result

    assert judged(functional.silu, partial(functional.silu, inplace=True), normal(4, 32)).ok
    assert judged(functional.silu, scribbles, normal(4, 32)).verdict == "fail"


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :20], lambda x: x.T, lambda x: x[:1].expand(8, 32)]
)
def test_arguments_keep_their_strides(view):
    x, seen = view(normal(8, 32)), []

    def noting(x):
        seen.append(x.stride())
        return x.exp()

    assert judged(torch.exp, noting, x, gradients=True).ok
    assert set(seen) == {x.stride()}


def test_a_result_in_a_coarser_dtype_fails_unless_that_is_declared():
    def rounds(x):
        return x.exp().bfloat16()

    assert judged(torch.exp, rounds, normal(4, 32)).verdict == "fail"
    assert judged(torch.exp, rounds, normal(4, 32), precision="bfloat16").ok
    assert judged(rounds, rounds, normal(4, 32)).ok


def test_codes_that_rounding_decides_pass_if_both_sides_have_the_same():
    def quantize(x, levels=127):
        return (x / x.abs().amax(-1, keepdim=True) * levels).round().to(torch.int8)

    x = normal(16, 256, dtype=BF16)
    assert judged(quantize, quantize, x).ok
    assert judged(quantize, partial(quantize, levels=120), x).verdict == "fail"


def test_only_the_arguments_that_require_a_gradient_get_one_if_any_does():
    x, weight = normal(4, 64).requires_grad_(), normal(64)
    assert judged(rms_norm, kernel("none"), x, weight, gradients=True).ok
    assert x.grad is None


def test_a_result_that_is_cut_off_from_the_graph_fails():
    assert not judged(torch.exp, lambda x: x.exp().detach(), normal(4, 32), gradients=True).ok


def test_a_module_against_a_function():
    module = nn.LayerNorm(32).eval()
    for eps, verdict in ((1e-5, "pass"), (1e-3, "fail")):
        function = partial(functional.layer_norm, normalized_shape=(32,), eps=eps)
        options = {"gradients": True, "exclude": ["weight.grad", "bias.grad"]}
        assert judged(module, function, normal(4, 32, dtype=BF16), **options).verdict == verdict


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (3, {}, "must be a torch.nn.Module or a function, not an instance of int"),
        (nn.ReLU, {}, "not the class ReLU"),
        (lambda x: None, {}, "returns nothing and changes no argument"),
        (torch.argmax, {"gradients": True}, "no result of expected depends on"),
    ],
)
def test_what_cannot_be_compared_is_refused(function, options, message):
    with pytest.raises(TensorDiffError, match=message):
        judged(function, function, normal(4), **options)


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(256))

    def forward(self, x):
        return self.function(x, self.weight)


def network(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 256), Norm(function), nn.GELU(), nn.Linear(256, 32)).eval()


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("fault", [None, "term", "none", "input/1.grad"])
def test_the_module_whose_backward_pass_is_wrong_is_named(fault, dtype):
    models = network(rms_norm), network(kernel(fault, is_opaque=False)).to(dtype)
    before = [copy.deepcopy(model.state_dict()) for model in models]
    assert judged(*models, normal(16, 32)).ok
    report = judged(*models, normal(16, 32), gradients=True)
    assert [found.module for found in report.divergences] == (["1"] if fault else []), str(report)
    assert report.ok == (fault is None)
    for model, state in zip(models, before, strict=True):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gradients_of_a_sound_decoder_pass_against_a_frozen_reference(dtype):
    reference = Decoder().requires_grad_(False)
    with torch.no_grad():
        report = judged(
            reference, Decoder().requires_grad_().to(dtype), tokens(2, 20), gradients=True
        )
    assert report.ok, str(report)
    assert "layers.0.attn.v.weight.grad" in {entry.key for entry in report.entries}
    assert not any(parameter.requires_grad for parameter in reference.parameters())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_weight_that_only_the_suspect_has_frozen_has_lost_its_gradient(dtype):
    reference, suspect = Decoder().requires_grad_(), Decoder().requires_grad_().to(dtype)
    suspect.layers[0].attn.v.weight.requires_grad_(False)
    report = judged(reference, suspect, tokens(2, 20), gradients=True)
    assert report.verdict == "fail"
    assert [e.key for e in report.entries if e.failed] == ["layers.0.attn.v.weight.grad"]
    reference.layers[0].attn.v.weight.requires_grad_(False)
    assert judged(reference, suspect, tokens(2, 20), gradients=True).ok


def softmax_by_hand(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_float64_kernel_must_compute_in_float64(gradients):
    def in_float32(x):
        return softmax_by_hand(x.float()).double()

    x, plain = normal(16, 64).double() * 1.1, partial(torch.softmax, dim=-1)
    assert judged(plain, softmax_by_hand, x, gradients=gradients).ok
    assert judged(plain, in_float32, x, gradients=gradients).verdict == "fail"
    assert judged(plain, in_float32, x, gradients=gradients, precision="float32").ok


@pytest.mark.parametrize(("eps", "verdict"), [(1e-12, "pass"), (1e-7, "undecided"), (1e-4, "fail")])
def test_a_float64_model_does_not_pass_with_an_error_of_float32(eps, verdict):
    models = [
        torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LayerNorm(64, each)).double().eval()
        for each in (0.0, eps)
    ]
    x = normal(16, 64).double() * 1.1
    for model, folder in zip(models, "ab", strict=True):
        with tensordiff.record(model, folder):
            model(x)
    for options, wanted in (
        ({}, verdict),
        ({"precision": "float32"}, verdict.replace("undecided", "pass")),
    ):
        assert judged(*models, x, **options).verdict == wanted
        assert tensordiff.compare(expected="a", actual="b", trace=True, **options).verdict == wanted


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_returned_distribution_gets_a_gradient_too(is_sound):
    def reference(x):
        return x.sin(), torch.distributions.Normal(2 * x, x.exp())

    def port(x):
        return x.sin(), torch.distributions.Normal(x + (x if is_sound else x.detach()), x.exp())

    assert judged(reference, port, normal(16, 64), gradients=True).ok is is_sound
