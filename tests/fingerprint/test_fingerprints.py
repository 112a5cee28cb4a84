"""Fingerprints: their bits, their estimates, and their joins."""

import hashlib
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import FORMATS, ROOT, by_key, compare, config, kinds, only, placed, random

import tensordiff
from tensordiff import TensorDiffError
from tensordiff._fingerprint import measure

W = random(300, 170)
VALUES = {"w": W, "cube": random(3, 5, 7), "ids": np.arange(9), "one": np.array(2.5), "none": W[:0]}


def printed(value, name="a.tdfp", **options):
    tensordiff.fingerprint(value, placed(name), **options)
    return name


def test_it_depends_on_the_values_alone(cli):
    data = Path(printed(VALUES)).read_bytes()
    assert len(data) < 2048 * len(VALUES)
    for number, kind in enumerate(("safetensors", "torch", "big-endian npy", "gzip hdf5")):
        path = FORMATS[kind][0](VALUES | {"w": np.asfortranarray(W)}, f"f{number}")
        assert cli("fingerprint", path, "--out", "b.tdfp", "-j", 1 + number).code == 0
        assert Path("b.tdfp").read_bytes() == data
    assert Path(printed(iter(VALUES.items()), "c.tdfp")).read_bytes() == data
    inner = hashlib.sha256(W.tobytes()).digest()
    assert hashlib.sha256(inner).hexdigest().encode() in data


def test_a_stored_fingerprint_of_version_1():
    values = {"w": np.arange(6000, dtype="f4").reshape(2, 3, 1000) % 7, "step": 3}
    path = ROOT / "tests/fingerprint_1.tdfp"
    assert compare(path, values).ok
    for rank, piece in enumerate(np.split(values["w"], 2, axis=2)):
        printed({"w": piece, "step": 3}, f"now/rank{rank}.tdfp")
    assert compare(path, "now", shards="rank*").ok
    assert "likely scaled" in only(path, {"w": 2 * values["w"]}, include="w").findings[0].text


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", ml_dtypes.bfloat16, "i1", "c8"])
def test_one_changed_bit_fails_whole_or_joined(dtype, monkeypatch):
    monkeypatch.setattr(measure, "_AT_ONCE", 1 << 14)
    expected = (40 * random(6, 9000)).astype(dtype)
    actual = expected.copy()
    actual.view(np.uint8)[4, 8888] ^= 1
    for name, whole in (("same", expected), ("other", actual)):
        for rank, piece in enumerate(np.array_split(whole, [7, 5000], axis=1)):
            printed({"w": piece}, f"{name}/rank{rank}/model.tdfp")
        for side in ({"w": expected}, printed({"w": expected})):
            assert compare(side, printed({"w": whole}, "b.tdfp")).ok == (name == "same")
            report = compare(side, name, shards="rank*")
            assert report.ok == (name == "same")
            assert "compared by checksums" in report.warnings[0]


def test_any_degree_on_either_side_and_concat():
    cube = random(12, 6, 8)
    for name, axis, count in (("a", 0, 3), ("b", 1, 2), ("c", 2, 4)):
        for rank, piece in enumerate(np.split(cube, count, axis)):
            printed({"w": piece}, f"{name}/rank{rank}.tdfp")
    assert compare("a", "b", shards="rank*").ok
    assert compare("c", "b", shards="rank*").ok
    os.rename("c/rank0.tdfp", "held")
    os.rename("c/rank1.tdfp", "c/rank0.tdfp")
    os.rename("held", "c/rank1.tdfp")
    assert not compare("c", "b", shards="rank*").ok
    rules = config('[[rule]]\nmatch = "qk"\nconcat = ["q", "k"]\nside = "expected"\naxis = 0')
    assert compare(
        printed({"q": W[:99], "k": W[99:]}), printed({"qk": W}, "b.tdfp"), config=rules
    ).ok


def changes(seed):
    row, column = random(1, 170, seed=seed), random(300, 1, seed=seed)
    at = np.arange(300)[:, None] == 7 * seed
    swapped = W[np.r_[: seed + 1, 100, seed + 2 : 100, seed + 1, 101:300]]
    element = at * (np.arange(170) == seed)
    return [
        random(300, 170, seed=seed),
        element,
        at * row,
        swapped - W,
        0 * W + 1,
        row * column,
        0 * W + row,
        0 * W + column,
        0 * W + np.sign(np.arange(300) - 50.5 * seed)[:, None],
        0 * W + np.linspace(-1, 1, 170),
        0 * W + (-1) ** np.arange(300)[:, None],
    ]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_estimate_is_within_a_factor_of_two(seed):
    printed({"w": W})
    for change in changes(seed):
        actual = (W + 0.01 * change).astype("f4")
        stats = only("a.tdfp", {"w": actual}).stats
        assert 0.5 < stats.rel_l2 / (np.linalg.norm(actual - W) / np.linalg.norm(W)) < 2
        assert (stats.estimated, stats.worst, stats.mismatched) == (True, None, None)


def test_gates_dtype_and_what_needs_the_values(cli):
    printed({"w": W})
    noisy = {"w": W + 1e-3 * random(300, 170, seed=1)}
    assert [compare("a.tdfp", noisy, max_rel_l2=x).ok for x in (3e-3, 3e-4)] == [True, False]
    noisy["w"][3, 3] = np.nan
    assert not compare("a.tdfp", noisy, max_rel_l2=1).ok
    half = {"w": torch.from_numpy(W).bfloat16()}
    assert "--dtype" in compare("a.tdfp", half).warnings[0]
    assert compare(printed({"w": W}, "b.tdfp", dtype=torch.bfloat16), half).ok
    for option in ({"trace": True}, {"atol": 1}):
        with pytest.raises(TensorDiffError, match="needs the values"):
            compare("a.tdfp", {"w": W}, **option)
    assert cli("peek", "a.tdfp", "--stats", "--json").json["entries"][0]["stats"]["max"] == W.max()
    reports = [f"--report={kind}=r.{kind}" for kind in ("json", "tsv", "junit", "markdown", "html")]
    assert "(estimated)" in cli("compare", "a.tdfp", "b.tdfp", *reports).words


def test_likely_causes():
    expected = {name: random(40, 40, seed=n) for n, name in enumerate("abcde")} | {"f": W}
    actual = {
        "a": expected["b"],
        "b": expected["a"],
        "c": -2 * expected["c"],
        "d": 0 * expected["d"],
    }
    actual |= {"e": expected["e"].T, "f": W.T}
    entries = by_key(compare(printed(expected), printed(actual, "b.tdfp")))
    found = [kinds(entries[key])[0] for key in "abcdef"]
    assert found == ["swapped", "swapped", "scaled", "zeros", "transposed", "transposed"]
    rules = config('[[rule]]\nmatch = "f"\ntranspose = true')
    assert compare("a.tdfp", "b.tdfp", include="f", config=rules).ok


def test_a_stream_may_reuse_its_buffer():
    def stream(buffer=torch.zeros(4)):  # noqa: B008
        yield from ((name, buffer.add_(1)) for name in "ab")

    assert compare(printed(stream()), {"a": torch.ones(4), "b": 2 * torch.ones(4)}).ok


def test_damage_is_trouble_and_a_failed_run_keeps_the_old_file(cli):
    data = Path(printed(VALUES)).read_bytes()
    for damaged in (data[:-1], data[:40], data[:3000] + b"x" + data[3001:], b""):
        Path("b.tdfp").write_bytes(damaged)
        assert cli("compare", "a.tdfp", "b.tdfp").code == 2
    assert cli("fingerprint", "b.tdfp", "--out", "a.tdfp").code == 2
    assert Path("a.tdfp").read_bytes() == data


def test_a_cosine_of_zero_is_a_gate_too():
    weight = random(64, 64)
    tensordiff.fingerprint({"w": weight}, "w.tdfp")
    assert not compare("w.tdfp", {"w": -weight}, min_cosine=0).ok
    assert compare("w.tdfp", {"w": weight + random(64, 64, seed=1)}, min_cosine=0).ok


@pytest.mark.parametrize("field", ["rtol", "atol"])
def test_a_rule_s_tolerance_is_refused_as_the_flag_is(field):
    weights = {"w": random(8)}
    tensordiff.fingerprint(weights, "w.tdfp")
    rule = '[[rule]]\nmatch = "w"\n'
    for options in ({field: 0.1}, {"config": config(f"{rule}{field} = 0.1")}):
        with pytest.raises(tensordiff.TensorDiffError, match="needs the values"):
            compare("w.tdfp", weights, **options)
    assert compare("w.tdfp", weights, config=config(f"{rule}exact = true")).ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_first_gives_the_bits_of_torchs_cast(dtype):
    weights = torch.tensor([0.0, -0.0, 1e-45, -1e-45, -1e-8, 1.00390625, 1.01171875, 7e4, -3.4e38])
    tensordiff.fingerprint({"w": weights}, "a.tdfp", dtype=str(dtype).removeprefix("torch."))
    assert compare("a.tdfp", {"w": weights.to(dtype)}).ok
    assert not compare("a.tdfp", {"w": weights.to(dtype).roll(1)}).ok


def test_a_gate_cannot_pass_a_complex_tensor_that_differs():
    real, imaginary = random(32, 32), random(32, 32, seed=1)
    tensordiff.fingerprint({"z": real + 1j * imaginary}, "a.tdfp")
    for actual, is_ok in (real + 1j * imaginary, True), (imaginary + 1j * real, False):
        assert (
            tensordiff.compare(expected="a.tdfp", actual={"z": actual}, max_rel_l2=1e-3).ok == is_ok
        )
