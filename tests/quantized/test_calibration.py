"""--dequantize: wider limits hold only where a calibration is declared, and never for a bias."""

import numpy as np
import pytest
from helpers import compare, config, kinds, random

from .made import CALIBRATED, by_gptq, entry_for, rounded, saved, scales_for
from .test_schemes import SOURCE, STORED

WEIGHT = 0.02 * random(96, 512)
CODES, SCALES = by_gptq(WEIGHT)


def report_for(path, source=WEIGHT, **options):
    return compare({"w.weight": source.astype(np.float32)}, path, dequantize=True, **options)


def declared(codes=CODES, scales=SCALES, source=WEIGHT):
    return entry_for(source, saved(codes, scales, actorder="weight"))


@pytest.mark.parametrize("scheme", ["auto_gptq", "compressed_w4a16_gptq"])
def test_a_real_gptq_file_passes_and_says_what_was_not_checked(scheme):
    report = compare(SOURCE, STORED / scheme, dequantize=True)
    assert report.ok and "exact revision was not checked" in str(report).splitlines()[-1]


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_an_undeclared_calibration_is_undecided_until_a_rule_declares_it(bits):
    path = saved(*by_gptq(WEIGHT, bits), bits)
    report = report_for(path)
    assert [each.code for each in report.undecided] == ["looks_calibrated"]
    assert report.verdict == "undecided" and not report.suggestions
    assert report_for(path, config=config(CALIBRATED)).ok


def test_a_declared_calibration_that_only_rounded_was_checked():
    report = report_for(saved(*rounded(WEIGHT), actorder="weight"))
    assert report.ok and "revision" not in str(report)


@pytest.mark.parametrize(
    ("gain", "fails"), [(1.025, False), (0.98, False), (1.055, True), (0.945, True)]
)
def test_a_gain_is_no_calibration(gain, fails):
    entry = declared(scales=gain * SCALES)
    assert (entry.failed, kinds(entry)) == (fails, ["scaled"] * fails)


@pytest.mark.parametrize(("steps", "fails"), [(0.05, False), (0.15, True)])
def test_an_offset_is_no_calibration(steps, fails):
    entry = declared(source=WEIGHT - steps * SCALES.repeat(128, axis=1))
    assert (entry.failed, kinds(entry)) == (fails, ["offset"] * fails)


@pytest.mark.parametrize("columns", [np.s_[70:71], np.s_[384:400]])
def test_unrelated_columns_are_no_calibration(columns):
    codes = CODES.copy()
    codes[:, columns] = codes[::-1, columns]
    assert kinds(declared(codes)) == ["localized"]


def test_gptq_may_set_the_column_of_a_dead_input_to_0():
    codes = CODES.copy()
    codes[:, 70] = 0
    assert not declared(codes).failed


@pytest.mark.parametrize(("steps", "fails"), [(2.3, False), (2.7, True)])
def test_one_group_may_move_by_two_and_a_half_steps(steps, fails):
    codes, is_small = CODES.copy(), np.abs(CODES[7, :128]) <= 3
    moved = np.flatnonzero(is_small)[: round(128 * steps**2 / 9)]
    codes[7, moved] += 3 * (-1) ** np.arange(len(moved))
    entry = declared(codes)
    assert entry.quantization.worst_group == pytest.approx(steps, rel=0.06)
    assert entry.failed == fails


@pytest.mark.parametrize(("share", "fails"), [(0.2, False), (0.3, True)])
def test_a_quarter_of_the_groups_may_move_far(share, fails):
    generator, (codes, scales) = np.random.default_rng(0), rounded(WEIGHT)
    is_far = (generator.permutation(scales.size) < share * scales.size).reshape(scales.shape)
    moves = generator.choice([-1, 1], codes.shape) * is_far.repeat(128, axis=1) * (abs(codes) < 6)
    assert declared(codes + moves, scales).failed == fails


@pytest.mark.parametrize(("steps", "fails"), [(0.9, False), (1.1, True)])
def test_the_whole_tensor_may_move_by_one_step(steps, fails):
    """A fifth of the groups carry what the others leave of the error."""
    generator, scales = np.random.default_rng(0), scales_for(WEIGHT, 8)
    is_far = (generator.permutation(scales.size) < 0.2 * scales.size).reshape(scales.shape)
    sizes = np.where(is_far, ((steps**2 - 0.8 * 0.6**2) / 0.2) ** 0.5, 0.6) ** 2 - 1 / 12
    sizes *= 1.15  # a step of 8 bits has a part for bfloat16's arithmetic
    moves = (sizes**0.5 * scales).repeat(128, axis=1) * random(*WEIGHT.shape, seed=3)
    path = saved(*rounded(WEIGHT + moves, 8, scales=scales), 8, actorder="weight")
    entry = entry_for(WEIGHT, path)
    assert entry.quantization.error == pytest.approx(steps, rel=0.03)
    assert entry.failed == fails


@pytest.mark.parametrize("place", [np.s_[:, -1], np.s_[-4:]], ids=["group", "rows"])
@pytest.mark.parametrize(("factor", "fails"), [(1.1, False), (1.5, True), (0.6, True)])
def test_scales_that_are_far_off_in_one_place_are_no_calibration(place, factor, fails):
    scales = SCALES.copy()
    scales[place] *= factor
    assert declared(scales=scales).failed == fails


@pytest.mark.parametrize("change", [lambda codes: (codes + 1).clip(-8, 7), np.zeros_like])
def test_columns_that_are_shifted_or_lost_together_are_no_calibration(change):
    codes = CODES.copy()
    codes[:, -24:] = change(codes[:, -24:])
    assert declared(codes).failed


def test_two_calibrated_files_of_one_scheme_that_differ_are_undecided():
    first = saved(CODES, SCALES, folder="first", actorder="weight")
    assert compare(first, saved(CODES, SCALES, actorder="weight"), dequantize=True).ok
    moves = np.random.default_rng(0).choice([-1, 0, 1], CODES.shape, p=[0.05, 0.9, 0.05])
    other = saved(np.clip(CODES + moves, -8, 7).astype(CODES.dtype), SCALES, actorder="weight")
    assert [each.code for each in compare(first, other, dequantize=True).undecided] == [
        "two_roundings"
    ]
