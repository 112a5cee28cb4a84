"""`overall_rel_l2` tells which of several checkpoints is the nearest."""

import math

import numpy as np
import pytest
from helpers import compare, random, save_npz

import tensordiff

EXPECTED = {"large": random(300, 40), "small": 30 * random(7), "same": random(50, 50)}
ACTUAL = EXPECTED | {"large": EXPECTED["large"] + 0.1 * random(300, 40, seed=1), "small": random(7)}


def by_numpy(expected, actual):
    e, a = (np.concatenate([*side.values()], axis=None).astype("f8") for side in (expected, actual))
    return np.linalg.norm(a - e) / np.linalg.norm(e)


def test_it_is_the_error_of_all_float_pairs_as_one_vector():
    others = {"ids": np.arange(9), "masked": np.full(4, -np.inf), "shape": random(4), "step": 3}
    changed = others | {"ids": 1000 * np.arange(9), "shape": random(5), "lone": random(8)}
    report = compare(EXPECTED | others, ACTUAL | changed)
    assert report.overall_rel_l2 == pytest.approx(by_numpy(EXPECTED, ACTUAL), rel=1e-6)
    assert report.to_dict()["overall_rel_l2"] == report.overall_rel_l2


def test_its_edges():
    assert compare(EXPECTED, EXPECTED).overall_rel_l2 == 0
    assert compare(np.arange(4), np.arange(4) + 1).overall_rel_l2 is None
    assert compare(EXPECTED, ACTUAL, structure_only=True).overall_rel_l2 is None
    assert (
        compare(EXPECTED, ACTUAL | {"same": EXPECTED["same"] * np.nan}).overall_rel_l2 == math.inf
    )
    tensordiff.fingerprint(EXPECTED, "expected.tdfp")
    assert compare("expected.tdfp", ACTUAL).overall_rel_l2 is None


def test_the_summaries_give_it(cli):
    from tensordiff._reports import html, markdown

    files = save_npz(EXPECTED, "a.npz"), save_npz(ACTUAL, "b.npz")
    for text in (
        cli("compare", *files).out,
        *(r.render(compare(*files)) for r in (html, markdown)),
    ):
        assert f"Overall rel L2: {by_numpy(EXPECTED, ACTUAL):.2g}." in " ".join(text.split())


def test_an_attention_mask_that_agrees_does_not_outweigh_the_rest():
    mask = np.triu(np.full((8, 8), np.finfo(np.float32).min), 1)
    values = np.ones((8, 8), np.float32)
    report = compare({"mask": mask, "x": values}, {"mask": mask, "x": 1.5 * values})
    assert report.overall_rel_l2 == pytest.approx(0.5)
    report = compare({"mask": mask, "x": values}, {"mask": mask.T, "x": values})
    assert report.overall_rel_l2 == pytest.approx(2**0.5)
