"""Every format, dtype and layout: a dump equals itself, and any one change is caught."""

import itertools

import numpy as np
import pytest
from helpers import FORMATS, by_key, compare, numpy_type, statuses

import tensordiff

LAYOUTS = {
    "c": lambda array: array,
    "fortran": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
}


def arrays_of(names, generator):
    """Each dtype in each layout, with small values that every type holds exactly."""
    arrays = {}
    for name, (layout, arrange) in itertools.product(names, LAYOUTS.items()):
        shape = generator.integers(2, 6, generator.integers(2, 4))
        values = generator.integers(0 if name[0] in "ub" else -2, 2, shape)
        values = values + 1j * values[::-1] if "complex" in name else values
        arrays[f"{name}.{layout}"] = arrange(values.astype(numpy_type(name)))
    return arrays


def tensors_of(path):
    return {key: value for key, value in tensordiff.load(path).items() if hasattr(value, "shape")}


@pytest.mark.parametrize("name", FORMATS)
def test_what_is_read_is_what_was_written(name):
    save, types = FORMATS[name]
    arrays = arrays_of(types, np.random.default_rng(0))
    if name != "gguf":
        arrays |= {"scalar": np.array(2.5, np.float32), "empty": np.zeros((0, 3), np.float32)}
    path = save(arrays, "dump")
    loaded = tensors_of(path)
    assert loaded.keys() == arrays.keys()
    for key, array in arrays.items():
        assert (loaded[key].dtype, loaded[key].shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(loaded[key].numpy(), array, strict=True)
        start, stop = array.size // 3, array.size - array.size // 4
        np.testing.assert_array_equal(
            loaded[key].read(start, stop), loaded[key].read(0, array.size)[start:stop]
        )
    assert set(statuses(compare(path, path, exact=True)).values()) == {"equal"}


def test_a_dump_equals_its_conversion_to_any_other_format():
    everything = arrays_of(
        dict.fromkeys(t for _, types in FORMATS.values() for t in types), np.random.default_rng(1)
    )
    paths = {
        name: save(
            {k: v for k, v in everything.items() if v.dtype.name in types and "strided" not in k},
            f"dump{n}",
        )
        for n, (name, (save, types)) in enumerate(FORMATS.items())
    }
    for first, second in itertools.combinations(FORMATS, 2):
        shared = [f"{dtype}.*" for dtype in FORMATS[first][1] if dtype in FORMATS[second][1]]
        report = compare(paths[first], paths[second], exact=True, include=shared)
        assert report.summary["equal"] == len(report.entries) == 2 * len(shared), (first, second)


@pytest.mark.parametrize("name", FORMATS)
def test_one_changed_element_is_found_at_its_index(name, cli):
    (save, types), generator = FORMATS[name], np.random.default_rng(2)
    arrays, changed, indices = arrays_of(types, generator), {}, {}
    for key, array in arrays.items():
        indices[key] = index = [int(generator.integers(extent)) for extent in array.shape]
        copy = array.copy()
        copy[tuple(index)] = 0 if array[tuple(index)] else 1
        changed[key] = LAYOUTS[key.partition(".")[2]](copy)
    outcome = cli(
        "compare", save(arrays, "a"), save(changed, "b"), "--exact", "--json", "--tensors-only"
    )
    assert (outcome.code, outcome.json["ok"]) == (1, False)
    found = {
        e["key"]: (e["stats"]["mismatched"], e["stats"]["worst"]["index"])
        for e in outcome.json["entries"]
    }
    assert found == {key: (1, index) for key, index in indices.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_the_last_bit_a_key_a_shape_and_a_dtype_are_each_caught(name):
    save, base = FORMATS[name][0], np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    nudged = base.copy()
    nudged[1, 2] = np.nextafter(nudged[1, 2], np.float32(7))
    expected = dict.fromkeys(("bit", "key", "shape", "dtype", "same"), base)
    actual = {
        "bit": nudged,
        "kez": base,
        "shape": base.reshape(3, 2),
        "dtype": base.astype(np.float64),
        "same": base,
    }
    paths = save(expected, "a"), save(actual, "b")
    entries = by_key(compare(*paths, exact=True, tensors_only=True, explain=False))
    assert {key: entry.reasons or entry.status for key, entry in entries.items()} == {
        "bit": ("values",),
        "key": "missing",
        "kez": "unexpected",
        "shape": ("shape",),
        "dtype": ("dtype",),
        "same": "equal",
    }


@pytest.mark.parametrize("name", FORMATS)
def test_inputs_are_left_as_they_were(name, tmp_path, cli):
    def snapshot():
        return {
            p: (p.read_bytes(), p.stat().st_mtime_ns) for p in tmp_path.rglob("*") if p.is_file()
        }

    path = FORMATS[name][0]({"x": np.ones((2, 2), np.float32)}, "dump")
    before = snapshot()
    assert cli("compare", path, path).code == cli("peek", path, "--stats").code == 0
    assert snapshot() == before
