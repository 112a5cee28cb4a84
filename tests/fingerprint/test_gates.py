"""--max-rel-l2 and --min-cosine against a fingerprint (docs/fingerprints.md, "Comparing")."""

import ml_dtypes
import numpy as np
import pytest
from helpers import random, save_safetensors

import tensordiff

W = random(96, 128)

pytestmark = pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
both_sides = pytest.mark.parametrize(
    ("share", "code"), [(0.75, 0), (1.3, 1)], ids=["inside", "outside"]
)


def one_element():
    """Its estimate is exact."""
    changed = W.copy()
    changed[40, 70] += 8
    return changed


def noise():
    """Its estimate is only near the true distance, which is what the margins allow for."""
    return W + 0.05 * random(*W.shape, seed=1)


def true_figures(expected, actual):
    a, b = (side.astype(np.float64).ravel() for side in (expected, actual))
    norm = np.linalg.norm
    return norm(b - a) / norm(a), a @ b / norm(a) / norm(b)


@pytest.fixture(params=["tdfp-safetensors", "safetensors-tdfp", "tdfp-tdfp"])
def exit_code(request, cli):
    """Compares two arrays, with a fingerprint on either side or on both."""

    def run(expected, actual, *gates):
        for name, array in (("a", expected), ("b", actual)):
            save_safetensors({"w": array}, f"{name}.safetensors")
            tensordiff.fingerprint({"w": array}, f"{name}.tdfp")
        first, second = request.param.split("-")
        return cli("compare", f"a.{first}", f"b.{second}", *gates).code

    return run


@both_sides
@pytest.mark.parametrize("change", [one_element, noise])
def test_max_rel_l2_gates_the_distance(exit_code, dtype, change, share, code):
    sides = W.astype(dtype), change().astype(dtype)
    rel_l2, _ = true_figures(*sides)
    assert exit_code(*sides, "--max-rel-l2", rel_l2 / share) == code


@both_sides
@pytest.mark.parametrize("change", [one_element, noise])
def test_min_cosine_gates_the_angle(exit_code, dtype, change, share, code):
    sides = W.astype(dtype), change().astype(dtype)
    _, cosine = true_figures(*sides)
    assert exit_code(*sides, "--min-cosine", 1 - (1 - cosine) / share) == code


def test_a_wrong_scale_passes_the_cosine_but_not_both_gates(exit_code, dtype):
    sides = W.astype(dtype), (1.1 * W).astype(dtype)
    assert exit_code(*sides, "--min-cosine", 0.999) == 0
    assert exit_code(*sides, "--min-cosine", 0.999, "--max-rel-l2", 0.08) == 1


def test_a_distance_that_passes_does_not_excuse_the_cosine(exit_code, dtype):
    sides = W.astype(dtype), one_element().astype(dtype)
    rel_l2, cosine = true_figures(*sides)
    gates = "--max-rel-l2", 2 * rel_l2, "--min-cosine", 1 - (1 - cosine) / 1.3
    assert exit_code(*sides, *gates) == 1
