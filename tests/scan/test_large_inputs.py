"""The paths that only large or many inputs take give the answers of the plain ones."""

import fnmatch
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import compare, kinds, only, random, save_safetensors, statuses

import tensordiff
from tensordiff._base.glob_index import GlobIndex
from tensordiff._scan import rows, task


def test_an_index_of_globs_agrees_with_fnmatch():
    generator = np.random.default_rng(0)
    names = [f"layers.{n}.{part}" for n in range(40) for part in ("q.weight", "norm", "é")]
    globs = ["*", "?", ""]
    for name in names:
        start, stop = sorted(generator.integers(len(name), size=2))
        globs += [name, f"{name[:start]}*{name[stop:]}", f"*{name[start:stop]}*", f"?{name[1:]}"]
    index = GlobIndex(globs)
    for name in names:
        oracle = [at for at, glob in enumerate(globs) if fnmatch.fnmatchcase(name, glob)]
        assert index.matching([name]) == oracle


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_long_lists_of_numbers_in_a_pickle(protocol):
    generator = np.random.default_rng(0)
    choices = [0.5, -1e300, 7, 300, 70_000, -5, 2**40, True, None, "K", float("inf")]
    values = [choices[at] for at in generator.integers(11, size=500) for _ in range(at * 7)]
    Path("a.pkl").write_bytes(pickle.dumps({"x": values}, protocol))
    assert repr(tensordiff.load("a.pkl")["x"]) == repr(values)
    values[values.index(7)] = 7.0
    assert only("a.pkl", {"x": values}).reasons == ("type",)


@pytest.mark.parametrize("shape", [(40_000, 16), (300, 4000), (3, 20_000, 12)])
def test_shuffled_rows_of_a_file(shape):
    expected = random(*shape)
    actual = expected.take(np.random.default_rng(0).permutation(shape[-2]), -2)
    entry = only({"w": expected}, save_safetensors({"w": actual}, "a.safetensors"))
    assert kinds(entry) == ["permuted"]


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_file_of_several_regions_has_the_figures_of_numpy(monkeypatch, jobs):
    monkeypatch.setattr(task, "_PLAIN_REGION", 16)
    expected = random(1200, 4096).astype(np.float16)
    actual = (expected * (1 + random(1200, 4096, seed=1) / 500)).astype(np.float16)
    paths = save_safetensors({"w": expected}, "a"), save_safetensors({"w": actual}, "b")
    stats = only(*paths, rtol=1e-3, atol=1e-5, jobs=jobs).stats
    e, a = expected.astype(float), actual.astype(float)
    assert stats.mismatched == np.count_nonzero(~np.isclose(a, e, 1e-3, 1e-5))
    assert stats.rel_l2 == pytest.approx(np.linalg.norm(a - e) / np.linalg.norm(e), 1e-6)


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_trace_sees_one_wrong_column_in_a_file_of_several_regions(monkeypatch, is_sound):
    monkeypatch.setattr(task, "_PLAIN_REGION", 16)
    expected = random(600, 8192)
    actual = expected.astype(np.float16)
    actual[:, 4321] *= is_sound
    paths = save_safetensors({"x": expected}, "a"), save_safetensors({"x": actual}, "b")
    assert only(*paths, trace=True).failed is not is_sound


def test_a_shift_is_found_although_the_first_rows_are_small():
    expected = random(512, 256)
    expected[:128] *= 0.03
    actual = np.roll(expected, 1, 0) + 0.02 * random(512, 256, seed=1)
    assert kinds(only({"x": expected}, {"x": actual})) == ["shifted"]


def test_an_atol_of_minus_zero_is_zero():
    expected = random(8192).astype(np.float16)
    actual = expected.copy()
    actual[::500] += 1
    assert only({"x": expected}, {"x": actual}, rtol=0, atol=-0.0).stats.mismatched == 17


def test_many_like_tensors_pair_by_content():
    tensors = random(1500, 8, 8)
    names = np.random.default_rng(0).permutation(1500)
    expected = {f"a{n}": tensor for n, tensor in enumerate(tensors)} | {"zeros": np.zeros((8, 8))}
    actual = {f"b{names[n]}": tensor.T for n, tensor in enumerate(tensors)}
    report = compare(expected, actual | {"nothing": np.zeros((8, 8))}, auto_pair=True)
    assert set(statuses(report).values()) == {"equal"}


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_masked_trace_of_more_rows_than_are_kept_finds_the_one_bad_row(monkeypatch, scale):
    mask, expected = random(20, 500) > -1, random(20, 500, 32)
    row = tuple(np.argwhere(mask)[4321])
    expected[row] *= scale
    actual = (expected * (1 + 1e-4 * random(20, 500, 32, seed=1))).astype(np.float32)
    actual[row], actual[~mask] = expected[row] + 0.5, 9

    def drift():
        sides = ({"mask": mask, "x": side} for side in (expected, actual))
        return compare(*sides, trace=True, mask="mask").entries[1].trace

    exact = drift()
    monkeypatch.setattr(rows, "MOST_ROWS", 1000)
    sampled = drift()
    assert exact.worst_row > 3 * exact.error
    assert (sampled.worst_row, sampled.error) == pytest.approx((exact.worst_row, exact.error), 0.05)
