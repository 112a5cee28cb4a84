"""A cause is true, or it is not given. benchmarks/causes.py does the same with more pairs."""

import numpy as np
import pytest
import seeded_pairs as pairs
from helpers import by_key, compare, kinds, only, random
from seeded_pairs import BF16


def test_under_one_in_a_thousand_pairs_is_given_an_untrue_cause():
    failing, untrue = 0, []
    for make, names in pairs.WITHOUT_A_CAUSE.items():
        for number, name in enumerate(names):
            for seed in range(100 + 4 * number, 104 + 4 * number):
                causes = pairs.causes_given(*make(name, seed))
                failing += len(causes)
                untrue += [(make.__name__, name, seed, found) for found in causes.values() if found]
    assert failing > 3000 and len(untrue) < failing / 1000, untrue


@pytest.mark.parametrize("name", pairs.PLANTED)
def test_planted_causes_are_still_found(name):
    for seed in range(1, 5):
        for found in pairs.causes_given(*pairs.planted(name, seed)).values():
            assert [finding.kind for finding in found] == [pairs.PLANTED[name][0]], seed


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_shuffled_norm_is_told_from_another_norm(dtype):
    norm, other = ((1 + 0.2 * random(768, seed=seed)) for seed in (0, 1))
    shuffled = np.random.default_rng(0).permutation(norm)
    assert kinds(only(norm, shuffled.astype(dtype))) == ["permuted"]
    assert kinds(only(norm.astype(dtype), other.astype(dtype))) == []


def test_a_large_mask_can_have_a_cause_and_a_small_one_cannot():
    large, small = np.tri(16, dtype=bool), np.tri(2, dtype=bool)
    assert kinds(only(large, large.T)) == ["transposed"]
    assert kinds(only(small, small.T)) == []


def test_rows_that_both_sides_mask_confine_nothing():
    expected, other, is_kept = random(32, 16), random(32, 16, seed=1), np.arange(32)[:, None] < 8
    assert kinds(only(expected * is_kept, other * is_kept)) == []
    assert kinds(only(expected, np.where(is_kept, other, expected))) == ["localized"]


def with_damaged_columns(weight, slightly):
    """41 columns fail, and the others of `slightly` stay within the tolerance."""
    changed = weight.copy()
    changed[:, slightly] += np.float32(8e-6)
    changed[:, slightly[:41]] += 1
    return changed


@pytest.mark.parametrize("noise", [0, 1e-7])
def test_confined_counts_the_damage_within_the_tolerance_too(noise):
    weight, columns = random(64, 1024), np.random.default_rng(0).permutation(1024)
    noisy = weight + np.float32(noise) * random(64, 1024, seed=1)
    (finding,) = only(weight, with_damaged_columns(noisy, columns[:364])).findings
    assert "confined to 364 of 1,024 columns" in finding.text
    assert kinds(only(weight, with_damaged_columns(noisy, columns[:700]))) == []


def test_damage_is_found_beside_the_noise_of_rounding():
    exact = random(64, 256)
    changed = exact * (1 + 1e-3 * random(64, 256, seed=1))
    changed[8:16] += 1
    (finding,) = only(exact.astype(BF16), changed.astype(BF16)).findings
    assert finding.text == "confined to rows 8-15"


def test_a_low_rank_names_no_tool_and_is_no_cause_once_the_norms_moved_too():
    norms = {f"{n}.norm.weight": 1 + 0.1 * random(64, seed=n) for n in range(4)}
    moved = {key: norm + 1e-3 * random(64, seed=9) for key, norm in norms.items()}
    weight = random(64, 64)
    update = {"q.weight": weight + 0.1 * random(64, 4) @ random(4, 64)}
    (finding,) = by_key(compare(norms | {"q.weight": weight}, norms | update))["q.weight"].findings
    assert finding.text == "the difference has rank 4"
    assert not by_key(compare(norms | {"q.weight": weight}, moved | update))["q.weight"].findings
