import numpy as np
import pytest
import torch
from helpers import compare, kinds, only, random, statuses

from tensordiff import TensorDiffError

TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.int32]


def torch_passes(expected, actual, **options):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("dtype", TYPES)
def test_verdicts_agree_with_torch_away_from_the_boundary(dtype):
    torch.manual_seed(0)
    seen = set()
    for exponent in np.linspace(-9, 0, 120):
        expected = (torch.randn(5, dtype=torch.float64) * 3).to(dtype)
        actual = (expected + 10**exponent * torch.randn(5, dtype=torch.float64)).to(dtype)
        entry = only(expected, actual)
        rtol, atol = entry.tolerance.rtol, entry.tolerance.atol
        tight, loose = (
            torch_passes(expected, actual, rtol=rtol * f, atol=atol * f) for f in (0.9, 1.1)
        )
        if tight == loose:
            assert entry.failed != torch_passes(expected, actual)
            seen.add(entry.failed)
    assert seen == {True, False}


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (torch.float32, torch.bfloat16, (1.6e-2, 1e-5)),
        (torch.float16, torch.float64, (1e-3, 1e-5)),
        (torch.complex128, torch.complex128, (1e-7, 1e-7)),
        (torch.int64, torch.float32, (0, 0)),
        (torch.float32, torch.float8_e4m3fn, (0, 0)),
    ],
)
def test_the_coarser_float_sets_the_tolerance(first, second, tolerance):
    entry = only(torch.ones(2).to(first), torch.ones(2).to(second))
    assert (entry.tolerance.rtol, entry.tolerance.atol) == tolerance


def test_each_flag_replaces_only_its_own_tolerance():
    one = np.ones(1, np.float16)
    assert only(one, one, rtol=0.5).tolerance.atol == 1e-5
    assert only(one, one, atol=0.5).tolerance.rtol == 1e-3


def test_the_tolerance_is_relative_to_expected():
    small, large = np.array([1.0]), np.array([2.0])
    assert compare(large, small, rtol=0.5).ok
    assert not compare(small, large, rtol=0.5).ok


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (np.int64(2**53), np.int64(2**53 + 1)),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 2)),
        (np.uint64(2**64 - 1), np.int64(-1)),
        (np.int64(-(2**63)), np.int64(2**63 - 1)),
        (np.uint8(0), np.uint8(255)),
        (np.True_, np.False_),
    ],
)
def test_integers_are_exact_whatever_the_float_tolerances(expected, actual):
    entry = only(expected, actual, rtol=1, atol=1e30, ignore_dtype=True)
    assert entry.status == "different"
    assert (entry.stats.worst.expected, entry.stats.worst.actual) == (
        expected.item(),
        actual.item(),
    )
    assert entry.stats.max_abs == float(abs(int(expected) - int(actual)))


def test_int_atol():
    expected, actual = np.array([2**62]), np.array([2**62 + 3])
    assert only(expected, actual, int_atol=3).status == "close"
    assert only(expected, actual, int_atol=2).status == "different"


def test_nothing_is_broadcast():
    entry = only(np.ones((3, 1)), np.full(3, 2.0))
    assert (entry.reasons, entry.stats) == (("shape",), None)
    assert (entry.expected.mean, entry.actual.mean) == (1, 2)


def test_nan_matches_nan_with_a_warning():
    values = np.array([1.0, np.nan])
    report = compare(values, values)
    assert report.ok
    assert "NaN" in report.warnings[0]
    assert not compare(values, values, no_equal_nan=True).ok
    assert not compare(values, values[::-1], atol=1e9).ok


def test_an_infinity_matches_only_itself():
    for actual, passes in ((np.inf, True), (-np.inf, False), (1e308, False), (np.nan, False)):
        assert compare(np.array([1, np.inf]), np.array([1, actual]), rtol=9).ok == passes


def test_a_dtype_mismatch_fails_and_has_statistics():
    entry = only(np.ones(2, np.float32), np.ones(2, np.float64))
    assert (entry.reasons, entry.stats.max_abs) == (("dtype",), 0)
    assert only(np.ones(2, np.float32), np.ones(2), ignore_dtype=True).status == "equal"


def test_one_sided_keys():
    expected, actual = {"both": 1, "lost": 2}, {"both": 1, "new": 3}
    assert statuses(compare(expected, actual)) == {
        "both": "equal",
        "lost": "missing",
        "new": "unexpected",
    }
    assert not compare(expected, actual, allow_missing=True).ok
    assert not compare(expected, actual, allow_unexpected=True).ok
    assert compare(expected, actual, allow_missing=True, allow_unexpected=True).ok


def test_comparing_nothing_is_trouble():
    with pytest.raises(TensorDiffError, match="nothing to compare"):
        compare({"a": 1}, {"b": 1}, allow_missing=True, allow_unexpected=True)
    with pytest.raises(TensorDiffError, match="nothing to compare"):
        compare({}, {})
    with pytest.raises(TensorDiffError, match="nothing to compare"):
        compare({"a": 1}, {"a": 1}, exclude="*")


def test_a_pass_below_the_user_s_atol_is_pointed_out():
    moment = np.abs(random(100)) * 1e-9
    entry = only(moment, np.zeros_like(moment), atol=1e-5)
    assert (entry.status, kinds(entry)) == ("close", ["below_atol"])
    assert kinds(only(random(100), random(100) + np.float32(1e-6))) == []


@pytest.mark.parametrize(
    ("expected", "actual", "options", "status"),
    [
        (0.1, 0.1 + 1e-12, {}, "different"),
        (0.1, 0.1 + 1e-12, {"rtol": 1e-9}, "close"),
        (1e-8, 1e-6, {"atol": 1.0}, "different"),
        (100, 101, {"rtol": 0.5}, "different"),
        (1, 1.0, {}, "different"),
        (1, True, {}, "different"),
        (1, 1.0, {"ignore_dtype": True}, "equal"),
        ("1", 1, {"ignore_dtype": True}, "different"),
        (float("nan"), float("nan"), {}, "equal"),
        (float("inf"), 1.0, {"rtol": 1.0}, "different"),
        ((0.9, 0.99), [0.9, 0.99], {}, "equal"),
        ([1, 2], [1, 2, 3], {}, "different"),
        (None, np.zeros(1), {}, "different"),
        ({}, [], {}, "different"),
    ],
)
def test_plain_values(expected, actual, options, status):
    assert only({"x": expected}, {"x": actual}, **options).status == status


def test_fail_fast_says_what_it_left():
    report = compare(dict.fromkeys("abc", 1), {"a": 1, "b": 2, "c": 3}, fail_fast=True)
    assert statuses(report) == {"a": "equal", "b": "different"}
    assert list(report.left_out.values()) == [1]


def test_a_failing_report_is_falsy():
    assert not compare({"a": 1}, {"a": 2})
    assert compare({"a": 1}, {"a": 1})


@pytest.mark.parametrize(
    "options",
    [
        {"rtol": -1},
        {"atol": float("nan")},
        {"atol": float("inf")},
        {"rtoll": 1},
        {"exact": True, "atol": 0},
        {"mask": "m"},
        {"jobs": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(TensorDiffError):
        compare({"a": 1}, {"a": 1}, **options)


def test_a_complex_modulus_that_overflows_passes_nothing():
    huge = np.array([1.5e308 + 1.5e308j, 1])
    for options in ({}, {"exact": True}):
        assert only(huge, np.array([0j, 1]), **options).stats.mismatched == 1
        assert only(huge, huge + np.array([0, 1]), **options).stats.mismatched == 1


def test_a_plain_nan_is_pointed_out():
    assert "NaN" in compare({"loss": float("nan")}, {"loss": float("nan")}).warnings[0]


def test_a_live_object_that_cannot_be_read_is_trouble():
    with pytest.raises(TensorDiffError, match="cannot compare"):
        compare(torch.nn.LazyLinear(2), torch.nn.LazyLinear(2))
