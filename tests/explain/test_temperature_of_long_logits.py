"""Logits of more than one chunk, whose first rows are screened before the rest are read."""

import numpy as np
import pytest

import tensordiff

LOGITS = np.random.default_rng(0).standard_normal((2, 20, 20_000), np.float32)


def causes(actual):
    report = tensordiff.compare(expected={"logits": LOGITS}, actual={"logits": actual})
    assert report.verdict == "fail"
    return {finding.kind for finding in report.entries[0].findings}


@pytest.mark.parametrize(("factor", "is_named"), [(0.5, True), (1.006, True), (1.004, False)])
def test_a_factor_of_half_a_percent_is_a_temperature(factor, is_named):
    assert ("temperature" in causes(factor * LOGITS + 3)) == is_named


def test_a_factor_in_the_first_rows_alone_is_none():
    assert "temperature" not in causes(np.stack([LOGITS[0] / 2, LOGITS[1]]))


def test_noise_is_none():
    assert not causes(LOGITS + 0.01 * np.roll(LOGITS, 1, axis=1)[..., ::-1])
