"""What assert_close and compare make of values in memory, and what they warn of."""

import numpy as np
import pytest
import torch
from helpers import compare, only, random

import tensordiff
from tensordiff.testing import assert_close

W = random(64, 64)


def test_a_pass_with_a_limit_warns():
    with pytest.warns(tensordiff.TensorDiffWarning, match="NaN on both sides") as caught:
        assert_close(np.array([1, np.nan]), np.array([1, np.nan]))
    assert caught[0].filename == __file__


def test_an_integer_is_not_close_by_a_floats_tolerance():
    sides = torch.tensor([50000, 3]), torch.tensor([50432, 3]).bfloat16()
    assert only(*sides, ignore_dtype=True).stats.mismatched == 1
    assert only(*sides[::-1], trace=True).failed
    assert not only(*sides, ignore_dtype=True, rtol=0.01).failed


def test_attributes_of_tensors_in_memory_count_as_in_files():
    first, second = torch.ones(2), torch.ones(2)
    first._scale, second._scale = torch.tensor(1.0), torch.tensor(2.0)
    torch.save({"w": first}, "a.pt")
    for expected in ("a.pt", {"w": first}):
        assert compare(expected, {"w": first}).ok
        assert [e.key for e in compare(expected, {"w": second}).entries if e.failed] == ["w/_scale"]
    first.loader = lambda: None
    assert "loader" in compare({"w": first}, {"w": first}).warnings[0]


def test_assert_close_warns_of_a_pass_below_atol():
    with pytest.warns(tensordiff.TensorDiffWarning, match="below atol"):
        assert_close(0 * W, 1e-7 * W, atol=1e-5)


def test_undecided_is_no_pass():
    nothing = np.full(3, np.nan)
    with pytest.raises(AssertionError, match="undecided"):
        assert_close(nothing, nothing)
    with pytest.warns(tensordiff.TensorDiffWarning, match="no number was compared"):
        assert_close(nothing, nothing, allow_undecided=True)
