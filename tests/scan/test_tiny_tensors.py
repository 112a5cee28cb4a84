"""Tiny copies are tallied in batches. No fault may hide among them."""

import ml_dtypes
import numpy as np
import pytest
from helpers import by_key, compare, random, save_safetensors

from tensordiff._scan import copies


def sides(dtype):
    expected = {
        f"w{n}": (random(3, 4, seed=n) * 2.0 ** (n % 9 - 6)).astype(dtype) for n in range(40)
    }
    expected["w3"][:] = 0
    expected["w4"][1, 1] = np.nan
    expected["w5"][0, 0] = -np.inf
    expected["w6"][:] = np.nan
    actual = {key: array.copy() for key, array in expected.items()}
    actual["w17"][2, 3] += 1
    actual["w18"][0, 1] = np.nan
    return save_safetensors(expected, "a.safetensors"), save_safetensors(actual, "b.safetensors")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_batch_gives_what_each_pair_gives_alone(dtype, monkeypatch):
    paths, taken = sides(dtype), []
    tallies = copies._tallies
    monkeypatch.setattr(copies, "_tallies", lambda *a: taken.append(tallies(*a)) or taken[-1])
    together = compare(*paths)
    assert len(taken[0]) == 35
    assert [entry.key for entry in together.entries if entry.failed] == ["w17", "w18"]

    monkeypatch.setattr(copies, "_FEWEST", 1000)
    alone = compare(*paths)
    assert together.undecided == alone.undecided != ()
    for key, entry in by_key(together).items():
        found, wanted = entry._to_dict(), by_key(alone)[key]._to_dict()
        for name in ("expected_mean", "actual_mean"):
            assert found["stats"].pop(name) == pytest.approx(wanted["stats"].pop(name), abs=1e-6)
        assert found == wanted
