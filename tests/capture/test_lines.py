"""The line at fault. Each suspect marks the line that should be named, if there is one."""

import json
from collections import OrderedDict
from pathlib import Path

import jsonschema
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from torch import nn

import tensordiff
from tensordiff._capture.lines import log, modules
from tensordiff._reports.formats import render

HEADS, WIDTH, TOKENS = 4, 32, 6


def seeded(make, dtype=torch.float32):
    torch.manual_seed(0)
    return make().eval().to(dtype)


def inputs(*shape):
    return torch.randn(shape or (2, TOKENS, WIDTH), generator=torch.Generator().manual_seed(1))


def turned(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def rotated(x, cos, sin):
    return x * cos + turned(x) * sin


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def heads(self, x):
        return self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)

    def angles(self):
        angles = torch.arange(TOKENS)[:, None] * torch.linspace(0.1, 1, WIDTH // HEADS)
        return angles.cos(), angles.sin()

    def forward(self, x):
        (q, k, v), (cos, sin) = self.heads(x), self.angles()
        q = rotated(q, cos, sin)
        k = rotated(k, cos, sin)
        scores = q @ k.mT / 8**0.5
        weights = scores.softmax(-1)
        mixed = (weights @ v).transpose(1, 2)
        return self.out(mixed.flatten(2))


class OtherSteps(Attention):
    """Sound. `axis` and the others plant a fault on the line that reads them."""

    axis = -1

    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        query = rotated(query, cos, sin) * 8**-0.5
        scores = torch.einsum("bhtc,bhsc->bhts", query, rotated(key, cos, sin))
        shares = scores.softmax(self.axis)  # at fault
        return self.out(torch.einsum("bhts,bhsc->bthc", shares, value).flatten(2))


class WrongAxis(OtherSteps):
    axis = -2


class WrongView(Attention):
    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        shares = (rotated(query, cos, sin) @ rotated(key, cos, sin).mT / 8**0.5).softmax(-1)
        heads = (shares @ value).view(2, TOKENS, HEADS, -1)  # at fault
        joined = heads.flatten(2)
        return self.out(joined)


class SwappedArguments(Attention):
    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        query = rotated(query, cos, sin)
        key = rotated(key, sin, cos)  # at fault
        heads = F.scaled_dot_product_attention(query, key, value)
        return self.out(heads.transpose(1, 2).flatten(2))


class WrongFusedCall(Attention):
    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        query, key = rotated(query, cos, sin), rotated(key, cos, sin)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)  # at fault
        return self.out(heads.transpose(1, 2).flatten(2))


class InPlace(Attention):
    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        scores = rotated(query, cos, sin) @ rotated(key, cos, sin).mT
        scores /= 8**0.5
        scores[..., -1] *= 2  # at fault
        heads = scores.softmax(-1) @ value
        return self.out(heads.transpose(1, 2).flatten(2))


class WrongNumber(Attention):
    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        divisor = WIDTH**0.5
        scores = rotated(query, cos, sin) @ rotated(key, cos, sin).mT / divisor
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class TwoFaults(Attention):
    def forward(self, x):
        (query, key, value), (cos, sin) = self.heads(x), self.angles()
        scores = rotated(query, cos, sin) @ rotated(key, cos, sin).mT / 3
        shares = scores.softmax(-2)
        return self.out((shares @ value).transpose(1, 2).flatten(2))


class NoRotation(Attention):
    def forward(self, x):
        query, key, value = self.heads(x)
        heads = F.scaled_dot_product_attention(query, key, value)
        return self.out(heads.transpose(1, 2).flatten(2))


def compared(port, dtype=torch.float32, reference=Attention):
    return tensordiff.compare_models(
        expected=seeded(reference), actual=seeded(port, dtype), args=(inputs(),)
    )


def assert_marked(source):
    assert source and source.code.endswith("# at fault")
    assert Path(source.file).read_text().splitlines()[source.line - 1].strip() == source.code


@pytest.mark.parametrize(
    ("port", "operation", "expected"),
    [
        (WrongAxis, "_softmax", "weights = scores.softmax(-1)"),
        (WrongView, "view", "mixed = (weights @ v).transpose(1, 2)"),
        (SwappedArguments, None, "k = rotated(k, cos, sin)"),
        (WrongFusedCall, None, "mixed = (weights @ v).transpose(1, 2)"),
        (InPlace, "mul_", None),
    ],
)
def test_the_line_is_named_beside_the_reference_s(port, operation, expected):
    (found,) = compared(port).divergences
    assert_marked(found.source)
    assert operation in (None, found.source.operation)
    assert expected is None or found.expected_source.code == expected


@pytest.mark.parametrize("port", [WrongNumber, TwoFaults])
def test_no_line_is_named_where_none_can_be_told(port):
    (found,) = compared(port).divergences
    assert found.source is None


def test_a_step_that_is_left_out_is_shown_in_the_reference():
    report = compared(NoRotation)
    (found,) = report.divergences
    assert found.source is None
    assert found.expected_source.code == "return x * cos + turned(x) * sin"
    assert "Actual has no operation like" in str(report)


def test_a_sound_port_is_never_run_under_the_log(monkeypatch):
    monkeypatch.setattr(modules, "_Models", None)
    assert compared(OtherSteps).ok


class Norm(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), eps

    def forward(self, x):
        wide = x.float()
        squares = wide.pow(2).mean(-1, keepdim=True)
        wide = wide * (squares + self.eps).rsqrt()
        return self.weight * wide.to(x.dtype)


class PortedNorm(Norm):
    def forward(self, x):
        mean = (x.float() * x.float()).mean(-1, keepdim=True)
        root = (mean + self.eps).sqrt()
        return (x / root).to(x.dtype) * self.weight


class NormWithItsOwnEps(Norm):
    def forward(self, x):
        mean = x.float().square().mean(-1, keepdim=True)
        scale = (mean + 1e-4).rsqrt()  # at fault
        return (x * scale).to(x.dtype) * self.weight


def stack_of(norm):
    return lambda: nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(WIDTH, WIDTH), norm())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_fault_below_the_noise_gets_its_line_in_every_layer(dtype, monkeypatch):
    monkeypatch.setattr(modules, "_AT_ONCE", 2)
    report = compared(stack_of(NormWithItsOwnEps), dtype, stack_of(Norm))
    assert len(report.divergences) == 3
    for found in report.divergences:
        assert_marked(found.source)


def test_a_setting_is_named_in_place_of_a_line():
    (found,) = compared(lambda: PortedNorm(eps=1e-2), reference=Norm).divergences
    assert "eps is 1e-05 in expected, and 0.01 in actual" in [each.text for each in found.findings]
    assert (found.source, found.expected_source) == (None, None)


class Block(nn.Module):
    def __init__(self, norm=Norm):
        super().__init__()
        self.norm, self.mix = norm(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        residual = x
        x = self.mix(self.norm(x))
        return residual + x


class WrongResidual(Block):
    def forward(self, x):
        normed = self.norm(x)
        kept = normed  # at fault
        mixed = self.mix(normed)
        return kept + mixed


class WrongOperand(Block):
    def forward(self, x):
        normed = self.norm(x)
        mixed = self.mix(x)  # at fault
        del normed
        return x + mixed


@pytest.mark.parametrize("port", [WrongResidual, WrongOperand])
def test_a_line_that_only_takes_the_wrong_variable(port):
    (found,) = compared(port, reference=Block).divergences
    assert_marked(found.source)


def test_a_module_and_its_child_each_get_their_line():
    report = compared(lambda: WrongResidual(NormWithItsOwnEps), reference=Block)
    assert [found.module for found in report.divergences] == ["norm", ""]
    for found in report.divergences:
        assert_marked(found.source)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        angles = torch.arange(900, 900 + TOKENS)[:, None] * torch.linspace(0.1, 1, WIDTH)
        return x * angles.cos().to(x.dtype)


class RotaryInHalfPrecision(Rotary):
    def forward(self, x):
        angles = torch.arange(900, 900 + TOKENS)[:, None] * torch.linspace(0.1, 1, WIDTH)
        angles = angles.to(x.dtype)  # at fault
        waves = angles.cos()
        return x * waves


def test_a_cast_that_is_wrong_only_in_half_precision():
    assert compared(RotaryInHalfPrecision, reference=Rotary).ok
    (found,) = compared(RotaryInHalfPrecision, torch.bfloat16, Rotary).divergences
    assert_marked(found.source)


def test_a_run_past_the_limit_gets_no_line(monkeypatch):
    monkeypatch.setattr(log, "_MOST_STEPS", 5)
    report = compared(WrongAxis)
    assert report.verdict == "fail"
    assert report.divergences[0].source is None


def test_every_report_shows_the_line():
    report = compared(WrongAxis)
    source = report.divergences[0].source
    for text in (str(report), render("markdown", report, None), render("html", report, None)):
        assert f"test_lines.py:{source.line}" in text
        assert source.code in text
        assert "weights = scores.softmax(-1)" in text
    data = json.loads(render("json", report, None))
    jsonschema.validate(data, json.loads((ROOT / "docs/report.schema.json").read_text()))
    assert data["divergences"][0]["source"] == {
        "file": source.file,
        "line": source.line,
        "code": "shares = scores.softmax(self.axis)  # at fault",
        "operation": "_softmax",
    }


class WithMarkup(Norm):
    def forward(self, x):
        return x * len("<img src=x>")


def test_code_stays_text():
    report = compared(WithMarkup, reference=Norm)
    assert "&lt;img src=x&gt;" in render("html", report, None)
    assert "<img src=x>" not in render("html", report, None)
    assert '\n\n    return x * len("<img src=x>")\n' in render("markdown", report, None)


def test_modules_under_other_names():
    def with_names(norm, *names):
        def make():
            layers = nn.Linear(WIDTH, WIDTH), norm(), nn.Linear(WIDTH, WIDTH)
            return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))

        return make

    reference = with_names(Norm, "first", "norm", "last")
    (found,) = compared(with_names(NormWithItsOwnEps, *"abc"), reference=reference).divergences
    assert_marked(found.source)
