"""Integers that are floats on a grid, and casts that lose nothing."""

import re

import numpy as np
import pytest
import torch
from helpers import compare, config, kinds, only, random

WEIGHT = torch.from_numpy(random(300, 200))


def quantized(scale, zero_point, low, high, dtype=torch.int8):
    """By torch's own rounding."""
    restored = torch.fake_quantize_per_tensor_affine(WEIGHT, scale, zero_point, low, high)
    return (restored / scale + zero_point).round().to(dtype)


@pytest.mark.parametrize(
    "grid",
    [
        (0.04, 0, -127, 127),
        (0.04, 131, 0, 255, torch.uint8),
        (0.02, -3, -128, 127),
        (0.4, 0, -8, 7),
        (1e-5, 0, -(10**6), 10**6, torch.int32),
    ],
)
@pytest.mark.parametrize("side", ["actual", "expected"])
def test_codes_come_with_their_scale_and_zero_point(grid, side):
    sides = WEIGHT, quantized(*grid)
    (finding,) = only(*sides[:: 1 if side == "actual" else -1]).findings
    scale, zero_point = re.search(r"scale (\S+) and zero point (-?\d+)", finding.text).groups()
    assert (finding.kind, finding.text.split()[0], finding.rule) == ("codes", side, None)
    assert (float(scale), int(zero_point)) == (pytest.approx(grid[0], rel=2e-3), grid[1])


def test_clipping_is_mentioned():
    assert "clipped" in only(WEIGHT, quantized(0.02, 0, -127, 127)).findings[0].text
    assert "clipped" not in only(WEIGHT, quantized(0.05, 0, -127, 127)).findings[0].text


def test_every_code_must_be_on_the_grid():
    codes = quantized(0.04, 0, -127, 127)
    codes[70, 3] += 2
    assert "codes" not in kinds(only(WEIGHT, codes))


@pytest.mark.parametrize(
    "types",
    [(torch.bfloat16, torch.float32), (torch.float32, torch.float64), (torch.int8, torch.int64)],
)
def test_an_upcast_is_a_cast(types):
    narrow = (10 * WEIGHT).to(types[0])
    (finding,) = only(narrow, narrow.to(types[1])).findings
    assert finding.kind == "cast" and str(types[1]).removeprefix("torch.") in finding.text
    rule = config(f'[[rule]]\nmatch = "*"\n{finding.rule}')
    assert compare(narrow, narrow.to(types[1]), config=rule).ok


def test_a_norm_that_has_left_its_ones_was_not_rounded():
    assert kinds(only(1 + 1e-4 * random(64), np.ones(64, np.float32))) == []


def test_a_cause_follows_a_header_that_wraps():
    key = "encoder.layer.0.attention.self.value.weight.of.a.model.with.long.names"
    lines = str(compare({key: WEIGHT}, {key: WEIGHT.T})).splitlines()
    assert lines[lines.index("    transposed") - 1].endswith("[200, 300]")
