import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import compare, only, random

import tensordiff

RECORD = np.dtype([("id", ">i4"), ("xy", "<f4", (2,)), ("name", "U3")], align=True)


@pytest.mark.parametrize(
    ("array", "other"),
    [
        (np.array(["a", "béta", "c"]), "beta"),
        (np.array([b"a", b"b", b"c"]), b"x"),
        (np.array(["NaT", "2020-01-01", "2021-01-01"], "datetime64[D]"), "NaT"),
        (np.array([1, 2, 3], "timedelta64[ms]"), 5),
        (np.array([(1, (np.nan, 2), "a")] * 3, RECORD), (1, (np.nan, 3), "a")),
        (np.ones(3, np.longdouble), 1 + np.finfo(np.longdouble).eps),
    ],
)
def test_other_element_types(array, other):
    changed = array.copy()
    changed[1] = other
    np.save("a.npy", array)
    np.save("b.npy", changed)
    assert only("a.npy", "a.npy").status == "equal"
    stats = only("a.npy", "b.npy", exact=True).stats
    assert (stats.mismatched, stats.worst.index) == (1, (1,))


def test_text_never_equals_numbers():
    assert not compare(np.array(["1"]), np.array([1]), ignore_dtype=True).ok


def test_a_saved_dict_and_a_ragged_array():
    np.save("a.npy", {"w": random(3), "ragged": np.array([random(1), random(2)], object), "n": 1})
    loaded = tensordiff.load("a.npy")
    assert list(loaded) == ["w", "ragged/0", "ragged/1", "n"]
    np.testing.assert_array_equal(loaded["ragged/1"].numpy(), random(2))


def test_untyped_bfloat16_is_bytes_until_it_is_named(cli):
    values = random(8).astype(ml_dtypes.bfloat16)
    np.save("a.npy", values)
    np.save("b.npy", values * ml_dtypes.bfloat16(1.0078125))
    assert only("a.npy", "a.npy").expected.dtype == "V2"
    outcome = cli("compare", "a.npy", "b.npy", "--json")
    assert outcome.code == 1
    assert cli("compare", "a.npy", "b.npy", *outcome.json["suggestions"][0]["args"]).code == 0
    assert only(values, "a.npy", raw="*=bfloat16").status == "equal"


def test_raw_files(cli):
    data = random(6).tobytes()
    Path("a.bin").write_bytes(data)
    assert cli("peek", "a.bin").code == 2
    (entry,) = cli("peek", "a.bin", "--raw", "*.bin", "--stats", "--json").json["entries"]
    assert (entry["shape"], entry["stats"]["crc32"]) == ([24], f"{zlib.crc32(data):08x}")
    assert only("a.bin", random(6), raw="*=float32").status == "equal"
    assert "whole number" in cli("peek", "a.bin", "--raw", "*=complex128").err


def test_oneflow_data_without_meta_is_bytes(cli):
    Path("model/weight").mkdir(parents=True)
    Path("model/weight/out").write_bytes(b"abcd")
    listing = cli("peek", "model", "--stats", "--json").json
    (entry,) = listing["entries"]
    assert (entry["key"], entry["stats"]["crc32"]) == ("weight", f"{zlib.crc32(b'abcd'):08x}")
    assert "no meta" in listing["warnings"][0]


def test_a_deflated_array_larger_than_a_region():
    array = np.arange(5_000_000, dtype=np.int32) % 1000
    np.savez_compressed("a.npz", x=array)
    array[4_999_000] += 1
    assert only("a.npz", {"x": array}, jobs=3).stats.worst.index == (4_999_000,)


def test_a_second_array_in_one_file_is_not_dropped(cli):
    with open("a.npy", "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.zeros(2))
    assert "several arrays" in cli("compare", "a.npy", "a.npy").err
