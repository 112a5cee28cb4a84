"""Every kernel against an oracle in extended precision."""

import itertools
import math
import shutil

import ml_dtypes
import numpy as np
import pytest
from helpers import compare, numpy_type, only, random, save_safetensors, save_torch

from tensordiff._kernel import native
from tensordiff._tensor import dtypes

FLOATS = ["bfloat16", "float16", "float32", "float64"]
FIGURES = "max_abs min_abs mean_abs std_abs sum_abs max_rel mean_rel rel_l2 cosine passing_atol"


@pytest.fixture(params=native.AVAILABLE)
def kernel(request, monkeypatch):
    monkeypatch.setattr(native, "IN_USE", request.param)


def norm(values):
    return math.hypot(*values.tolist())


def check(expected, actual, rtol=1e-2, atol=1e-3):
    stats = only(expected, actual, rtol=rtol, atol=atol, no_explain=True).stats
    with np.errstate(all="ignore"):
        e, a = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
        failing = ~np.isclose(a, e, rtol, atol, equal_nan=True)
    assert (stats.count, stats.mismatched) == (e.size, failing.sum())
    assert (stats.expected_nan, stats.actual_nan) == (np.isnan(e).sum(), np.isnan(a).sum())
    assert (stats.expected_inf, stats.actual_inf) == (np.isinf(e).sum(), np.isinf(a).sum())
    if failing.any():
        assert stats.first_mismatch.index == np.unravel_index(failing.argmax(), expected.shape)
    places = np.flatnonzero(np.isfinite(e) & np.isfinite(a))
    if not len(places):
        assert stats.max_abs is None
        return
    e, a = e[places], a[places]
    # Where a side has 16 bits or fewer, sums are taken in float32.
    is_narrow = min(expected.itemsize, actual.itemsize) <= 2
    accuracy, of_a_mean = (1e-6, 1e-6) if is_narrow else (1e-9, 1e-12)
    error = np.abs(a - e)
    relative = error / (np.abs(e) + 1e-6)
    mean = math.fsum(error) / len(e)
    oracle = {
        "max_abs": error.max(),
        "min_abs": error.min(),
        "mean_abs": mean,
        "sum_abs": math.fsum(error),
        "max_rel": relative.max(),
        "mean_rel": math.fsum(relative) / len(e),
        "passing_atol": max(0, (error - rtol * np.abs(e)).max()),
    }
    if min(norm(e), norm(a)) > 1e-305:  # the oracle's norms are not exact below that
        oracle |= {"rel_l2": norm(error) / norm(e)}
        assert stats.cosine == pytest.approx(
            math.fsum((e / norm(e)) * (a / norm(a))), abs=accuracy / 2
        )
    assert {name: getattr(stats, name) for name in oracle} == pytest.approx(
        oracle, rel=accuracy, abs=1e-320
    )
    std = norm(error - mean) / math.sqrt(len(e))
    assert stats.std_abs == pytest.approx(std, rel=max(accuracy, 1e-7), abs=1e-13 * mean + 1e-320)
    for found, values in ((stats.expected_mean, e), (stats.actual_mean, a)):
        assert found == pytest.approx(
            math.fsum(values) / len(e), abs=of_a_mean * np.abs(values).max() + 1e-320
        )
    worst = error.argmax()
    assert stats.worst.index == np.unravel_index(places[worst], expected.shape)
    assert (stats.worst.expected, stats.worst.actual) == (e[worst], a[worst])


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no compiler")
def test_the_build_has_the_c_kernel():
    assert "portable" in native.AVAILABLE


@pytest.mark.parametrize(("first", "second"), list(itertools.product(FLOATS, FLOATS)))
def test_every_pair_of_float_types_at_odd_lengths(kernel, first, second):
    for length in (1, 7, 8, 9, 2047, 2049, 10_007):
        values = random(length, dtype=np.float64)
        noisy = values * (1 + 0.01 * random(length, seed=1))
        check(values.astype(numpy_type(first)), noisy.astype(numpy_type(second)))
        check(values.astype(numpy_type(first)), values.astype(numpy_type(second)))


@pytest.mark.parametrize("name", FLOATS)
def test_nan_inf_and_denormals(kernel, name):
    import ml_dtypes

    dtype, generator = numpy_type(name), np.random.default_rng(0)
    tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    specials = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -3 * tiny, 1.0])
    for length, count in itertools.product((1, 13, 5001), (1, 2, 40)):
        pair = random(2, length, dtype=np.float64)
        for side in pair:
            side[generator.integers(length, size=count)] = generator.choice(specials, count)
        check(*pair.astype(dtype))
        check(pair[0].astype(dtype), pair[0].astype(dtype))
    check(*(tiny * generator.integers(-9, 9, (2, 99))).astype(dtype), atol=0)


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "uint16"]
)
def test_every_bit_pattern(kernel, name):
    dtype = numpy_type(name)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    finite = np.isfinite(wide)
    for chosen in (finite, slice(None)):
        assert only(wide[chosen], values[chosen], exact=True, ignore_dtype=True).status == "equal"


@pytest.mark.parametrize("scale", [1e300, 1e160, 1e-160, 1e-300])
def test_float64_whose_squares_overflow_or_vanish(kernel, scale):
    check(
        random(3001, dtype=np.float64) * scale,
        random(3001, seed=1, dtype=np.float64) * scale,
        atol=0,
    )


def test_a_difference_beyond_float64_still_fails(kernel):
    entry = only(np.array([1.7e308, 1.0]), np.array([-1.7e308, 1.0]))
    assert (entry.status, entry.stats.max_abs) == ("different", math.inf)


def test_a_constant_error_has_no_spread(kernel):
    values = np.arange(50_000, dtype=np.float32)
    assert only(values, values + 1000).stats.std_abs == 0


def test_the_first_of_ties_is_the_worst_across_regions(kernel):
    expected = np.zeros(5_000_000, np.float16)
    actual = expected.copy()
    actual[[2_500_001, 2_500_002, 4_900_000]] = 1
    assert only(expected, actual, no_explain=True).stats.worst.index == (2_500_001,)


def test_a_large_transposed_view_is_read_in_tiles():
    expected, actual = random(1100, 2100), random(2100, 1100, seed=1).T
    check(expected, actual)
    stored = save_safetensors({"x": expected}, "e.safetensors"), save_torch({"x": actual}, "a.pt")
    tiled, plain = (
        only(*stored, no_explain=True).stats,
        only(expected, actual, no_explain=True).stats,
    )
    assert (tiled.worst, tiled.first_mismatch) == (plain.worst, plain.first_mismatch)
    for name in FIGURES.split():
        assert getattr(tiled, name) == pytest.approx(getattr(plain, name), rel=1e-9, abs=1e-12)


def test_jobs_never_change_a_digit():
    sides = [{"big": random(5_000_003, seed=n), "small": random(9, seed=n)} for n in (0, 1)]
    paths = [save_safetensors(side, f"{n}.safetensors") for n, side in enumerate(sides)]
    reports = [compare(*paths, jobs=jobs).to_dict() for jobs in (1, 2, 7)]
    assert reports[0] == reports[1] == reports[2]


def test_the_passing_atol_is_the_least_that_passes(kernel):
    for seed in range(30):
        expected, actual = random(50, seed=seed), random(50, seed=seed + 100)
        atol = only(expected, actual, rtol=0.3).stats.passing_atol
        assert compare(expected, actual, rtol=0.3, atol=atol).ok
        assert not compare(expected, actual, rtol=0.3, atol=atol * (1 - 1e-12)).ok


@pytest.mark.parametrize("name", [name for name, kind in dtypes._CODED.items() if kind.bits <= 8])
def test_every_code_has_the_value_that_ml_dtypes_gives_it(name):
    element = dtypes.named(name)
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        wanted = codes.view(getattr(ml_dtypes, name)).astype(np.float64)
    np.testing.assert_array_equal(element.decode(codes), wanted)
    assert (np.signbit(element.decode(codes)) == np.signbit(wanted))[wanted == 0].all()
