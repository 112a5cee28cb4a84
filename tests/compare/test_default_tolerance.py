"""The default atol follows a tensor's size, and an error that leans one way is no rounding."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import compare, kinds, only, random

from tensordiff._kernel.scale import ScaledBounds

SIGNS = np.sign(random(4096, dtype=np.float64))
OTHER_SIGNS = np.sign(random(4096, seed=1, dtype=np.float64))


@pytest.mark.parametrize(
    ("size", "atol"), [(8, 1e-5), (1, 1e-5), (2**-6, 1e-5 / 64), (2**-40, 1e-5 / 2**40)]
)
@pytest.mark.parametrize(("share", "passes"), [(0.9, True), (1.1, False)])
def test_atol_shrinks_with_the_tensor(size, atol, share, passes):
    expected = (size * SIGNS).astype(np.float32)
    expected[0] = 0
    actual = expected.copy()
    actual[0] = share * atol
    entry = only(expected, actual)
    assert (entry.failed, entry.tolerance.atol) == (not passes, pytest.approx(atol, abs=0))


def test_the_user_s_atol_is_absolute_and_rtol_alone_does_not_make_it_so():
    gradient = random(64, 64) * 1e-6
    assert compare(gradient, -gradient, atol=1e-4).ok
    assert not compare(gradient, -gradient, rtol=1e-3).ok
    assert kinds(only(gradient, -gradient)) == ["scaled"]


def test_zeros_have_no_room():
    assert not compare(np.zeros(8, "f4"), np.full(8, 1e-8, "f4")).ok


def test_float16_may_be_off_by_its_smallest_step():
    small = random(4096) * 1e-5
    assert compare(small, small.astype("f2"), ignore_dtype=True).ok
    assert not compare(small, (small + 3e-7 * SIGNS).astype("f2"), ignore_dtype=True).ok


@pytest.mark.parametrize(("rel_l2", "passes"), [(0.9e-5, True), (1.1e-5, False)])
def test_within_rounding_as_a_whole_the_peak_is_the_size(rel_l2, passes):
    expected = np.zeros(4096, "f4")
    expected[0] = 1
    actual = expected.copy()
    actual[1:5] = rel_l2 / 2 * np.array([1, -1, 1, -1])
    assert compare(expected, actual).ok == passes


@pytest.mark.parametrize("scale", [1e-1, 1e-3, 1e-8])
def test_two_sound_float32_computations_pass(scale):
    x, w = torch.tensor(random(32, 1024)), torch.tensor(random(1024, 500) / 32)

    def results(x, w):
        w = w.clone().requires_grad_()
        (scale * (x @ w).tanh().square().mean()).backward()
        found = {"product": scale * (x @ w), "softmax": (3 * x @ w).softmax(-1), "grad": w.grad}
        return {key: value.detach().float() for key, value in found.items()}

    assert compare(results(x.double(), w.double()), results(x, w)).ok


@pytest.mark.parametrize("guess", [None, 1.0, 1e-9])
@pytest.mark.parametrize("jobs", [1, 3])
def test_a_large_tensor_is_counted_by_its_true_size_whatever_the_guess(monkeypatch, guess, jobs):
    if guess:
        monkeypatch.setattr(ScaledBounds, "guessed", lambda self, values: self.at(guess))
    expected = random(5_000_000) * np.float32(0.03)
    expected[:1_000_000] /= 100
    actual = expected + random(5_000_000, seed=1) * np.float32(5e-7)
    entry = only(expected, actual, jobs=jobs)
    e, a = expected.astype("f8"), actual.astype("f8")
    failing = np.abs(a - e) > 1e-5 / 32 + 1.3e-6 * np.abs(e)
    assert entry.tolerance.atol == 1e-5 / 32
    assert (entry.stats.mismatched, entry.stats.first_mismatch.index) == (
        failing.sum(),
        (failing.argmax(),),
    )
    assert compare(expected, np.nextafter(expected, actual), jobs=jobs).ok


@pytest.mark.parametrize(
    ("dtype", "gain", "offset", "kind"),
    [
        (np.float32, 2.5e-6, 0, None),
        (np.float32, 4e-6, 0, "scaled"),
        (np.float32, 0, 2.5e-6, None),
        (np.float32, 0, -4e-6, "offset"),
        (np.float64, 5e-8, 0, "scaled"),
        (np.float64, 1e-9, 0, None),
        (ml_dtypes.bfloat16, 0.003, 0, None),
        (ml_dtypes.bfloat16, -0.007, 0, "scaled"),
        (np.float16, 4e-4, 0, None),
    ],
)
def test_a_gain_or_an_offset_fails_inside_the_tolerance(dtype, gain, offset, kind):
    expected = (SIGNS * np.linspace(0.5, 1.5, 4096)).astype(dtype)
    actual = (expected.astype("f8") * (1 + gain) + offset).astype(dtype)
    entry = only(expected, actual)
    assert (entry.stats.mismatched, entry.failed, kinds(entry)) == (
        0,
        bool(kind),
        [kind] if kind else [],
    )
    assert compare(expected, actual, atol=1e-5).ok


def test_rounding_of_one_value_or_of_one_outlier_is_no_gain():
    alike = np.full(4096, 1.0039, "f4")
    assert compare(alike, alike.astype(ml_dtypes.bfloat16), ignore_dtype=True).ok
    expected = random(4096).astype(ml_dtypes.bfloat16)
    actual = expected.copy()
    expected[7], actual[7] = 4096, 4128
    assert compare(expected, actual).ok


def test_no_tolerance_is_offered_that_would_hide_a_gain(cli):
    w = random(4096)
    noisy = (w + 1e-4 * OTHER_SIGNS).astype("f4")
    np.savez("a.npz", noisy=w, other=w)
    np.savez("b.npz", noisy=noisy, other=w)
    np.savez("c.npz", noisy=noisy, other=w * np.float32(1 + 8e-6))
    assert "--atol" in cli("compare", "a.npz", "b.npz").out
    assert "--atol" not in cli("compare", "a.npz", "c.npz").out


@pytest.mark.parametrize("shape", [(64, 32), (9, 40_000), (3000,)])
def test_log_probabilities_with_a_trailing_axis_of_one(shape):
    expected = -np.abs(random(*shape)) - np.float32(0.1)
    actual = expected.copy()
    actual[3] -= 1
    worst = np.exp(-1.0) if shape[1:] else np.exp(-1.0) / shape[0]
    entry = only({"logprobs": expected[..., None]}, {"logprobs": actual[..., None]}, max_kl=0.01)
    assert entry.log_probs.kl_worst_sequence == pytest.approx(worst, rel=1e-4)
    assert entry.failed == (worst > 0.01)


@pytest.mark.parametrize(
    ("key", "is_offered"), [("fc.weight", False), ("fc.weight.grad", True), ("out", True)]
)
def test_stale_weights_are_offered_no_tolerance(key, is_offered):
    w = random(4096)
    report = compare({key: w}, {key: (w + 1e-4 * OTHER_SIGNS).astype("f4")})
    assert ("--atol" in str(report)) == is_offered
