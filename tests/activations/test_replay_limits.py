"""The three limits of a replay (docs/replay.md, "The rule"), each from both sides."""

import pytest
import torch
from helpers import compare
from tiny_models import Decoder, recorded, tokens

import tensordiff

IDS = tokens(2, 20)
FAULTY = "layers.1.mlp.2"
UNITS = {torch.float32: 8 * 2.0**-23, torch.bfloat16: 2.0**-7}  # where both sides are torch
MEDIAN, WORST, GAIN = 1.5, 6.0, 1.0

pytestmark = [
    pytest.mark.parametrize("dtype", UNITS, ids=str),
    pytest.mark.parametrize(
        ("share", "blamed"), [(0.8, []), (1.2, [FAULTY])], ids=["inside", "outside"]
    ),
]


def stray_bias(rows, size):
    """An error of that relative size in each row. It is at a right angle, so it has no gain."""
    bias = torch.randn(rows.shape[-1], generator=torch.Generator().manual_seed(2), dtype=rows.dtype)
    error = bias - rows * (rows @ bias / rows.square().sum(-1))[..., None]
    return error * size * rows.norm(dim=-1, keepdim=True) / error.norm(dim=-1, keepdim=True)


def blamed_by_a_replay(dtype, fault):
    port = Decoder().to(dtype)
    linear = port.get_submodule(FAULTY)

    def forward(x):
        # It rounds only once, so the planted error is nearly all that there is.
        exact = x.double() @ linear.weight.double().T + linear.bias.double()
        return fault(exact).to(dtype)

    linear.forward = forward
    recorded("port", port, lambda model: model(IDS))
    reference = Decoder()

    # These faults drown in the noise of a whole run, so nothing but the replay can fail them.
    recorded("reference", reference, lambda model: model(IDS))
    assert compare("reference", "port", trace=True).ok

    with tensordiff.replay(reference, "port", out="replayed"):
        reference(IDS)
    report = compare("replayed", "port", trace=True)
    assert report.ok == (not report.divergences)
    return [found.module for found in report.divergences]


def test_every_token_may_be_off_by_one_and_a_half_units(dtype, share, blamed):
    size = share * MEDIAN * UNITS[dtype]
    assert blamed_by_a_replay(dtype, lambda rows: rows + stray_bias(rows, size)) == blamed


def test_one_token_may_be_off_by_six_units(dtype, share, blamed):
    def fault(rows):
        rows[1, 7] += stray_bias(rows[1, 7], share * WORST * UNITS[dtype])
        return rows

    assert blamed_by_a_replay(dtype, fault) == blamed


@pytest.mark.parametrize("sign", [1, -1], ids=["larger", "smaller"])
def test_a_scale_may_be_off_by_one_unit(dtype, share, blamed, sign):
    # At 1.2 units the median row is still within its own limit.
    scale = 1 + sign * share * GAIN * UNITS[dtype]
    assert blamed_by_a_replay(dtype, lambda rows: rows * scale) == blamed
