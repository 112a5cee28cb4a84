"""--align: is a near miss with good values after it a fault, or another quantity?

docs/aligning.md, "What fails": a fault, unless a value computed from it is 30 times as exact, or
the two are over 30% apart.
"""

import ml_dtypes
import numpy as np
import pytest
from helpers import compare, random

import tensordiff

TIMES_AS_EXACT, APART = 30, 0.3
# Errors that a trace takes for rounding: its limit is never under 5 units of 24 eps, or of 2^-7.
NOISE = {np.float32: 4e-6, ml_dtypes.bfloat16: 4e-3}


def block():
    """No name recurs in another layer or in the port, so only the errors can settle a pair."""
    hidden = random(24, 128)
    up = hidden @ random(128, 192) / 128**0.5
    down = np.tanh(up) @ random(192, 96) / 192**0.5
    return {"hidden": hidden, "up": up, "down": down, "logits": down @ random(96, 160) / 96**0.5}


def off_by(size, rows, dtype):
    """Each row gets an error of that relative size."""
    noise = random(*rows.shape, seed=1, dtype=np.float64)
    noise *= np.linalg.norm(rows, axis=1, keepdims=True) / np.linalg.norm(noise, axis=1)[:, None]
    return (rows + size * noise).astype(dtype)


def worst_row(expected, actual):
    error = actual.astype(np.float64) - expected
    return (np.linalg.norm(error, axis=1) / np.linalg.norm(expected, axis=1)).max()


def first_divergence(reference, port, **options):
    # Its last key says that the others are no results.
    tensordiff.dump(
        dict(zip(["hidden", "up", "down", "output"], reference.values(), strict=True)), "reference"
    )
    tensordiff.dump({f"t{n}": value for n, value in enumerate(port.values())}, "port")
    report = compare("reference", "port", align=True, precision="float32", **options)
    found = report.first_divergence
    assert report.ok == (found is None)
    return found and (found.key, found.actual_key)


@pytest.mark.parametrize("dtype", NOISE)
@pytest.mark.parametrize(("share", "found"), [(0.8, ("up", "t1")), (1.2, None)])
def test_a_near_miss_fails_unless_what_follows_is_30_times_as_exact(dtype, share, found):
    reference = block()
    port = {key: off_by(NOISE[dtype], value, dtype) for key, value in reference.items()}
    miss = share * TIMES_AS_EXACT * worst_row(reference["down"], port["down"])
    assert miss < 0.8 * APART
    port["up"] = off_by(miss, reference["up"], dtype)
    assert first_divergence(reference, port) == found


@pytest.mark.parametrize(
    ("dtype", "options"),
    # In float32, later values this rough are good only by a limit of the user's, as for TF32.
    [(np.float32, {"trace_threshold": 0.03}), (ml_dtypes.bfloat16, {})],
    ids=["float32", "bfloat16"],
)
@pytest.mark.parametrize(("share", "found"), [(0.8, ("up", "t1")), (1.2, None)])
def test_a_near_miss_fails_unless_it_is_over_30_percent_off(dtype, options, share, found):
    reference = block()
    # At 2%, what follows is at most 18 times as exact, which dismisses nothing.
    port = {key: off_by(0.02, value, dtype) for key, value in reference.items()}
    port["up"] = off_by(share * APART, reference["up"], dtype)
    assert first_divergence(reference, port, **options) == found
