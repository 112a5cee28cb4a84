"""--dequantize: the limit on the whole tensor (docs/quantized.md, "The verdict").

Every run of weights here is within its own limit, so only their sum can fail the tensor.
"""

import gguf
import ml_dtypes
import numpy as np
import pytest
from helpers import random, save_gguf, save_safetensors

Q4_0, RUN, SHAPE = gguf.GGMLQuantizationType.Q4_0, 32, (128, 256)
RUNS = SHAPE[0] * SHAPE[1] // RUN
OVERALL, IN_A_RUN = 0.6, 0.8
CALIBRATED_OVERALL, IN_A_CALIBRATED_RUN = 1.0, 2.0

pytestmark = pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])


def steps_of(runs):
    """Four bits have 15 gaps between the largest weight and its negative."""
    return 2 * np.abs(runs).max(axis=1, keepdims=True) / 15


def write(dtype, planted):
    """A GGUF, and a source whose runs are `planted` steps from it; at 0, as rounding left them.

    It is the source that moves, since codes can move only by whole steps. Returns the error of the
    whole and that of the worst run, in steps.
    """
    weight = 0.02 * random(*SHAPE)
    save_gguf({"w": weight}, "model.gguf", {"w": Q4_0})
    stored = gguf.dequantize(gguf.quantize(weight, Q4_0), Q4_0).reshape(RUNS, RUN)

    rng = np.random.default_rng(0)
    planted = rng.permutation(planted)[:, None]
    # Each run's largest weight stays, and no other outgrows it, so the steps stay as they were.
    move = planted * steps_of(stored) * rng.choice([-1, 1], stored.shape) * (RUN / (RUN - 1)) ** 0.5
    move[np.abs(stored + move) > np.abs(stored).max(axis=1, keepdims=True)] *= -1
    move[np.arange(RUNS), np.abs(stored).argmax(axis=1)] = 0
    source = np.where(planted > 0, stored + move, weight.reshape(RUNS, RUN)).astype(dtype)
    save_safetensors({"w": source.reshape(SHAPE)}, "source.safetensors")

    source = source.astype(np.float64)
    errors, steps = np.mean((stored - source) ** 2, axis=1), steps_of(source)[:, 0] ** 2
    return (errors.sum() / steps.sum()) ** 0.5, (errors / steps).max() ** 0.5


def exit_code(cli):
    return cli("compare", "source.safetensors", "model.gguf", "--dequantize").code


@pytest.mark.parametrize(
    ("runs_off", "share", "code"), [(0.38, 0.85, 0), (0.82, 1.15, 1)], ids=["inside", "outside"]
)
def test_a_tensor_may_be_off_by_six_tenths_of_a_step(cli, dtype, runs_off, share, code):
    # 0.75 steps are too far to be taken for calibration, and too near to fail a run.
    overall, worst = write(dtype, np.where(np.arange(RUNS) < runs_off * RUNS, 0.75, 0.0))
    assert overall == pytest.approx(share * OVERALL, rel=0.03)
    assert worst < IN_A_RUN
    assert exit_code(cli) == code


@pytest.mark.parametrize(
    ("far", "share", "code"), [(1.4, 0.89, 0), (1.9, 1.09, 1)], ids=["inside", "outside"]
)
def test_a_calibrated_tensor_may_be_off_by_one_step(cli, dtype, far, share, code):
    # As after GPTQ: most runs are a little off, and under a quarter are over 0.8 steps.
    overall, worst = write(dtype, np.where(np.arange(RUNS) < 0.24 * RUNS, far, 0.65))
    assert overall == pytest.approx(share * CALIBRATED_OVERALL, rel=0.03)
    assert worst < IN_A_CALIBRATED_RUN
    assert exit_code(cli) == code
