"""A printed number is as exact as its digits, under every criterion."""

import numpy as np
import pytest

import tensordiff

X = np.random.default_rng(1).standard_normal((12, 40)).astype(np.float32)


def compared(expected, actual, formats=(None, "%.4f"), **options):
    names = []
    for side, values, form in zip("ea", (expected, actual), formats, strict=True):
        names.append(f"{side}.txt" if form else f"{side}.npy")
        np.savetxt(names[-1], values, form) if form else np.save(names[-1], values)
    return tensordiff.compare(expected=names[0], actual=names[1], **options)


def with_one(values, value):
    values = values.copy()
    values[3, 7] = value
    return values


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
@pytest.mark.parametrize("form", ["%.3e", "%g", "%.9g", "%.18e", "%s"])
@pytest.mark.parametrize("other", [None, "%.5e", "%.18e"])
def test_a_sound_copy_passes_on_either_side(scale, form, other):
    values = X * np.float32(scale)
    nearby = np.nextafter(values, np.float32(np.inf))
    assert compared(values, nearby, (other, form)).verdict == "pass"
    assert compared(values, nearby, (form, other)).verdict == "pass"


@pytest.mark.parametrize(("value", "verdict"), [(0.12344, "pass"), (0.12347, "fail")])
def test_the_rounding_adds_to_the_tolerance(value, verdict):
    assert compared(with_one(X, value), with_one(X, 0.1234)).verdict == verdict


def test_the_statistics_are_those_of_the_printed_numbers():
    actual = with_one(X, 9)
    stats = compared(X, actual).entries[0].stats
    error = np.abs(np.loadtxt("a.txt") - X)
    assert (stats.mismatched, stats.worst.index, stats.first_mismatch.actual) == (1, (3, 7), 9)
    assert stats.mean_abs == pytest.approx(error.mean())


def test_a_short_number_does_not_widen_its_own_limit():
    assert compared(with_one(X, 0.3), with_one(X, 0), (None, "%g")).verdict == "fail"
    zeroed = X * 0.01 * (np.arange(40) != 3)
    assert compared(X * 0.01, zeroed, (None, "%g")).verdict == "fail"
    assert compared(X * 0.01, np.zeros_like(X), (None, "%g")).verdict == "fail"


def test_each_column_may_have_its_own_format():
    formats = (None, ["%.2f"] + ["%.6f"] * 39)
    assert compared(X, X, formats).verdict == "pass"
    assert compared(X, with_one(X, X[3, 7] + 1e-4), formats).verdict == "fail"


@pytest.mark.parametrize(
    ("scale", "formats", "verdict"),
    [
        (1, (None, "%.2f"), "pass"),
        (1, (None, "%.1f"), "undecided"),
        (1, (None, "%.0f"), "undecided"),
        (1e-6, (None, "%.4f"), "undecided"),
        (1e-6, ("%.4f", "%.4f"), "undecided"),
    ],
)
def test_too_few_digits_are_undecided(scale, formats, verdict):
    report = compared(X * scale, X * scale, formats)
    assert report.verdict == verdict
    assert {each.code for each in report.undecided} <= {"too_few_digits"}


def test_a_last_digit_that_is_always_off_does_not_pass():
    assert compared(X, X + 1e-3, ("%.3f", "%.3f")).verdict == "undecided"
    assert compared(X, X + 2e-3, ("%.3f", "%.3f")).verdict == "fail"


def test_whole_numbers_are_exact():
    ids = np.arange(100_000, 100_480).reshape(12, 40)
    assert compared(ids.astype(np.int32), ids, (None, "%d")).verdict == "pass"
    assert compared(ids, with_one(ids, ids[3, 7] + 1), ("%d", "%d")).verdict == "fail"
    assert compared((X > 0).astype(np.float32), X > 0, (None, "%d")).verdict == "pass"


def test_float64_text_keeps_the_tolerance_of_float64():
    wide = X.astype(np.float64) / 3
    assert compared(wide, with_one(wide, wide[3, 7] + 2e-6), ("%.18e", "%.18e")).verdict == "fail"


def test_exact_needs_digits_that_name_one_value():
    assert compared(X, X, (None, "%.9g"), exact=True).verdict == "pass"
    assert compared(X, X, (None, "%s"), exact=True).verdict == "pass"
    assert compared(X, X, exact=True).verdict == "undecided"
    pair = with_one(X, 0.1234), with_one(X, 0.1235)
    assert compared(*pair, ("%.4f", "%.4f"), exact=True).verdict == "fail"


@pytest.mark.parametrize("options", [{"trace": True}, {"max_rel_l2": 1e-6}, {"atol": 1e-7}])
def test_the_rounding_adds_under_other_criteria(options):
    assert compared(X, X, **options).verdict == "pass"
    assert compared(X, X * 1.01, **options).verdict == "fail"


@pytest.mark.parametrize("formats", [(None, "%.4f"), ("%g", None), ("%.4f", "%.18e")])
@pytest.mark.parametrize(
    ("actual", "kind"),
    [
        (X * 1.01, "scaled"),
        (X + 0.01, "offset"),
        (X.T, "transposed"),
        (X[::-1], "flipped"),
        (X[:, :30], "padded"),
        (with_one(X, np.nan), "nonfinite"),
        (X + (np.arange(40) < 2).astype(np.float32), "localized"),
    ],
)
def test_causes_are_found_through_the_digits(actual, kind, formats):
    assert kind in [finding.kind for finding in compared(X, actual, formats).entries[0].findings]


def test_a_rule_moves_the_roundings_too():
    with open("rules.toml", "w") as file:
        file.write('[[rule]]\nmatch = "*"\nside = "actual"\ntranspose = true\nscale = 100\n')
    assert compared(X, X.T / 100, (None, "%.6f"), config="rules.toml").verdict == "pass"
    assert compared(X, X.T / 99.9, (None, "%.6f"), config="rules.toml").verdict == "fail"
