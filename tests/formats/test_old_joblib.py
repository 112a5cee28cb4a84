"""Before 0.10, joblib saved each array in a file beside the pickle."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, compare

from tensordiff import TensorDiffError

VALUES = {"w": np.arange(6, dtype="f4").reshape(2, 3), "n": 3}


def copied(name):
    shutil.copytree(ROOT / "tests/formats/joblib_0.9", name, ignore=shutil.ignore_patterns("*.py"))
    return name


def test_its_arrays_are_read_once():
    assert compare(VALUES, f"{copied('a')}/model.pkl", exact=True).ok
    assert compare(VALUES, "a", exact=True).ok


def test_another_array_fails():
    np.save(f"{copied('b')}/model.pkl_01.npy", -VALUES["w"])
    assert compare(f"{copied('a')}/model.pkl", "b/model.pkl").verdict == "fail"


def test_a_lost_array_is_trouble():
    Path(copied("a"), "model.pkl_01.npy").unlink()
    with pytest.raises(TensorDiffError, match=r"model.pkl_01.npy, which is missing"):
        compare(VALUES, "a/model.pkl")
