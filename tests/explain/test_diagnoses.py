import ml_dtypes
import numpy as np
import pytest
from helpers import by_key, compare, config, kinds, only, random

BF16 = ml_dtypes.bfloat16
W, SQUARE, IMAGE = random(96, 40), random(48, 48), random(2, 3, 8, 8)


def rotary(weight, heads):
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def damaged(array, where, value=None):
    copy = array.copy()
    copy[where] = copy[where] + 1 if value is None else value
    return copy


ACCEPTABLE = {
    "transposed": (W, W.T, "transposed", "transposed"),
    "square": (SQUARE, SQUARE.T, "transposed", "transposed"),
    "transposed with noise": (SQUARE, SQUARE.T + 1e-6 * SQUARE, "transposed", "transposed"),
    "channels last": (IMAGE, IMAGE.transpose(0, 2, 3, 1), "transposed", "NHWC for NCHW"),
    "height for width": (IMAGE, IMAGE.swapaxes(2, 3), "transposed", "[0, 1, 3, 2]"),
    "reshaped": (W, W.reshape(40, 96), "reshaped", "another shape"),
    "unsqueezed": (W, W[None], "reshaped", "another shape"),
    "rotary": (W, rotary(W, 4), "permuted", "rotary interleave (head size 24)"),
    "rotary undone": (rotary(W, 4), W, "permuted", "rotary"),
    "rotary bias": (
        random(96).astype(BF16),
        rotary(random(96).astype(BF16), 6),
        "permuted",
        "rotary",
    ),
    "rotary columns": (W.T, rotary(W, 2).T, "permuted", "columns permuted as in rotary"),
    "qkv order": (W, np.vstack([W[:32], W[64:], W[32:64]]), "permuted", "fused QKV"),
    "qkv by head": (
        W,
        W.reshape(3, 4, 8, 40).swapaxes(0, 1).reshape(96, 40),
        "permuted",
        "3 fused parts",
    ),
    "shard order": (W, np.roll(W, 10, axis=1), "permuted", "4 blocks of columns"),
    "padded": (W, np.pad(W, ((0, 32), (0, 0))), "padded", "at the end (zeros)"),
    "cut": (W, W[6:], "padded", "expected is padded with 6"),
    "scaled": (W, W * np.float32(0.125), "scaled", "* 0.125"),
    "negated": (W, -W, "scaled", "* -1"),
    "scaled bfloat16": (
        W.astype(BF16),
        (W.astype(BF16).astype("f4") * 1.1).astype(BF16),
        "scaled",
        "* 1.1",
    ),
    "offset": (W / 10, W / 10 + 1, "offset", "+ 1"),
    "offset from zeros": (np.zeros(9), np.ones(9), "offset", "+ 1"),
    "through bfloat16": (
        W,
        W.astype(BF16).astype(np.float32),
        "cast",
        "bfloat16 (stored as float32)",
    ),
    "through float16": (W, W.astype(np.float16).astype(np.float32), "cast", "to float16"),
    "stored as bfloat16": (W, W.astype(BF16), "cast", "to bfloat16"),
    "expected is the cast": (W.astype(np.float16), W, "cast", "expected is exactly"),
}
OTHERS = {
    "shuffled": (
        W,
        W[np.random.default_rng(0).permutation(96)],
        "permuted",
        "rows in another order",
    ),
    "two rows": (W, W[[1, 0, *range(2, 96)]], "permuted", "rows 0 and 1 are swapped"),
    "reshape for transpose": (W, W.T.reshape(96, 40), "transposed", "then reshaped"),
    "zeros": (W, 0 * W, "zeros", "all zeros"),
    "empty": (W, W[:0], "zeros", "empty"),
    "nan": (W, W * np.nan, "nonfinite", "new NaN"),
    "overflow": (W * 1e5, np.where(abs(W) > 0.6, np.inf, W * 1e5), "nonfinite", "float16's range"),
    "rows": (W, damaged(W, np.s_[8:16]), "localized", "rows 8-15"),
    "column": (W, damaged(W, np.s_[:, 3]), "localized", "column 3"),
    "channel": (IMAGE, damaged(IMAGE, np.s_[:, 1]), "localized", "axis 1"),
    "points": (W, damaged(W, ([1, 50], [2, 30])), "localized", "[1, 2] and [50, 30]"),
    "nan rows": (W, damaged(W, np.s_[5], np.nan), "localized", "row 5"),
}


@pytest.mark.parametrize("name", ACCEPTABLE | OTHERS)
def test_each_cause_is_named(name):
    expected, actual, kind, words = (ACCEPTABLE | OTHERS)[name]
    entry = only(expected, actual)
    assert entry.status == only(expected, actual, no_explain=True).status == "different"
    assert any(f.kind == kind and words in f.text for f in entry.findings), entry.findings


@pytest.mark.parametrize("name", ACCEPTABLE)
def test_the_offered_rule_accepts_it(name):
    expected, actual, *_ = ACCEPTABLE[name]
    (finding,) = only(expected, actual).findings
    assert compare(expected, actual, config=config(f'[[rule]]\nmatch = "*"\n{finding.rule}')).ok


@pytest.mark.parametrize("name", ACCEPTABLE)
def test_a_cause_must_hold_for_every_element(name):
    expected, actual, kind, _ = ACCEPTABLE[name]
    place = tuple(extent // 3 for extent in actual.shape)
    assert kind not in kinds(only(expected, damaged(actual, place, -actual[place] - 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("shape", [(64,), (32, 32), (4, 16, 16), (300, 70)])
def test_noise_and_unrelated_tensors_get_no_cause(dtype, shape):
    for seed in range(10):
        expected, other = random(*shape, seed=seed), random(*shape, seed=seed + 50)
        for actual in (
            other,
            expected + 0.01 * other,
            expected * (1 + 0.02 * other),
            expected + 0.3 * other,
        ):
            assert kinds(only(expected.astype(dtype), actual.astype(dtype))) == []


def test_a_permutation_is_found_across_dtypes_and_tiles():
    weight = random(2048, 1100)
    assert "rotary" in only(weight, rotary(weight, 16).astype(BF16)).findings[0].text


def test_swapped_keys():
    q, k, v = (random(16, 16, seed=seed) for seed in range(3))
    entries = by_key(compare({"q": q, "k": k, "v": v}, {"q": k, "k": q, "v": v}))
    assert [(f.kind, f.text[-1]) for key in "qkv" for f in entries[key].findings] == [
        ("swapped", "k"),
        ("swapped", "q"),
    ]


def test_a_missing_tied_weight():
    expected = {"embed": W, "head": W, "other": W + 1}
    entries = by_key(compare(expected, {"embed": W}))
    assert (kinds(entries["head"]), kinds(entries["other"])) == (["tied"], [])
    assert entries["head"].failed


def test_values_below_atol_are_swapped_with_nothing():
    expected = {"a": abs(W) * 1e-4, "b": abs(W) * 1e-10}
    assert kinds(by_key(compare(expected, dict.fromkeys("ab", 0 * W)))["a"]) == ["zeros"]


def nudged(array):
    """One element off by more than the tolerance, where no sum or sample shows it."""
    return damaged(array, (37, 11), array[37, 11] + np.float32(1e-4))


LARGE = random(1024, 512)


def test_a_permutation_is_verified_on_the_whole_tensor():
    assert kinds(only(LARGE, rotary(LARGE, 4))) == ["permuted"]
    assert kinds(only(LARGE, nudged(rotary(LARGE, 4)))) == []


def test_a_swap_is_verified_on_the_whole_tensor():
    other = random(1024, 512, seed=1)
    entries = by_key(compare({"q": LARGE, "k": other}, {"q": nudged(other), "k": LARGE}))
    assert (kinds(entries["q"]), kinds(entries["k"])) == ([], ["swapped"])


def test_a_tie_is_verified_on_the_whole_tensor():
    entries = by_key(compare({"embed": LARGE, "head": nudged(LARGE)}, {"embed": LARGE}))
    assert kinds(entries["head"]) == []
