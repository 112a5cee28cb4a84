"""Each kind of input that tensordiff reads. A kind writes its files with one change made, and
returns the commands that must see it."""

import json
import shutil
from pathlib import Path

import numpy as np
from helpers import FORMATS, ROOT, numpy_type, placed, save_safetensors

import tensordiff

from . import changes, quantized
from .changes import pick

SHAPES = {"layers.0.w": (16, 24), "layers.1.w": (16, 24), "norm": (24,), "head": (32, 4, 2)}


def weights(generator, dtype="float32"):
    size = pick(generator, [1, 0.02] + [1e-7] * (dtype != "float16"))
    return {
        key: (size * generator.standard_normal(shape)).astype(numpy_type(dtype))
        for key, shape in SHAPES.items()
    }


def changed(generator, change, tensors):
    tensors = dict(tensors)
    change(generator, tensors)
    return tensors


def both_ways(expected, actual, *flags):
    return [["compare", expected, actual, *flags], ["compare", actual, expected, *flags]]


def also_by_fingerprints(expected, actual, **options):
    flags = [f"--{name}" for name in options]
    tensordiff.fingerprint(expected, "expected.tdfp", **options)
    commands = [*both_ways(expected, actual, *flags), *both_ways("expected.tdfp", actual, *flags)]
    try:
        tensordiff.fingerprint(actual, "actual.tdfp", **options)
    except tensordiff.TensorDiffError:
        return commands  # the other commands show whether that was right
    return [*commands, *both_ways("expected.tdfp", "actual.tdfp")]


def in_format(name):
    def kind(generator, change):
        save, dtypes = FORMATS[name]
        floats = [each for each in ("float16", "bfloat16", "float32", "float64") if each in dtypes]
        tensors = weights(generator, pick(generator, floats))
        return also_by_fingerprints(
            save(tensors, "a"), save(changed(generator, change, tensors), "b")
        )

    return kind


def tied_head(generator, change):
    """The change is made where the head is stored, so the copy may cease to be one."""
    tensors = weights(generator)
    tensors["embed.weight"] = tensors.pop("head").reshape(32, 8)
    stored = changed(generator, change, tensors | {"lm_head.weight": tensors["embed.weight"]})
    sides = save_safetensors(tensors, "a.safetensors"), save_safetensors(stored, "b.safetensors")
    return both_ways(*sides, "--allow-tied")


def model_folder(generator, change):
    tensors = weights(generator)
    merges = [f"a {number}" for number in range(pick(generator, [3, 300]))]
    files = {
        "config.json": changes.SETTINGS | {"of_this_model": 3, "transformers_version": "4.40.0"},
        "tokenizer.json": {"model": {"merges": merges}},
        "outputs.raw": [1, 2],
        ".state/step": 7,
    }
    for side in "ab":
        save_safetensors(tensors, f"{side}/model.safetensors")
        for name, contents in files.items():
            Path(placed(f"{side}/{name}")).write_text(json.dumps(contents))
    change(generator, Path("b"))
    return also_by_fingerprints("a", "b")


def rank_lost(generator, files):
    pick(generator, files).unlink()


def ranks_swapped(generator, files):
    changes.swap(*files[:2])


def rank_copied(generator, files):
    shutil.copy(*generator.permutation(files[:2]))


OF_RANKS = [rank_lost, ranks_swapped, rank_copied]


def shards(generator, change):
    """Tensor parallelism, with a replicated norm; as files or as their fingerprints."""
    tensors, count = weights(generator), pick(generator, [2, 4])
    ranks = [
        {key: w if key == "norm" else np.split(w, count)[rank] for key, w in tensors.items()}
        for rank in range(count)
    ]
    if change not in OF_RANKS:
        change(generator, pick(generator, ranks))
    if generator.integers(2):
        files = [
            Path(save_safetensors(own, f"b/rank{n}.safetensors")) for n, own in enumerate(ranks)
        ]
    else:
        files = [Path(f"b/rank{n}.tdfp") for n in range(count)]
        for own, file in zip(ranks, files, strict=True):
            tensordiff.fingerprint(own, file)
    if change in OF_RANKS:
        change(generator, files)
    return both_ways(save_safetensors(tensors, "a.safetensors"), "b", "--shards", "rank*")


def stored_values_changed(generator, files):
    """In place, so that the file stays as its library wrote it."""
    file = pick(generator, files)
    data, leaves = file.read_bytes(), tensordiff.load(file).values()
    tensors = [piece for leaf in leaves for _, piece in getattr(leaf, "pieces", [(0, leaf)])]
    arrays = [tensor.numpy() for tensor in tensors if hasattr(tensor, "numpy")]
    floats = [each for each in arrays if each.size > 2 and each.dtype.kind not in "iub"]
    array = pick(generator, [each for each in floats if each.any() and each.tobytes() in data])
    file.write_bytes(data.replace(array.tobytes(), (-array).tobytes()))


def saved_by_ranks(name, glob):
    def kind(generator, change):
        for side in "ab":
            shutil.copytree(ROOT / "tests/training" / name, side)
        change(generator, sorted(Path("b").glob(glob)))
        return also_by_fingerprints("a", "b", consolidate=True)

    return kind


def remade(generator, tensors):
    key = pick(generator, tensors)
    tensors[key] = generator.permutation(tensors[key].ravel()).reshape(tensors[key].shape)


def history(generator, change):
    """Each step moves each weight by a hundredth of its size."""
    tensors, steps = weights(generator), 6
    faulty = generator.integers(3, steps)
    for step in range(steps):
        tensors = {
            key: (w + 0.01 * changes.size_of(w) * generator.standard_normal(w.shape)).astype("f4")
            for key, w in tensors.items()
        }
        saved = changed(generator, change, tensors) if step == faulty else tensors
        save_safetensors(saved, f"run/checkpoint-{100 * step + 100}/model.safetensors")
    return [["history", "run"]]


def row_lost(generator, values):
    value = values[key := pick(generator, values)].copy()
    value[0, generator.integers(value.shape[1])] = pick(generator, [0, np.nan])
    values[key] = value


def column_lost(generator, values):
    value = values[key := pick(generator, values)].copy()
    value[..., generator.integers(value.shape[2])] = 0
    values[key] = value


def results_swapped(generator, values):
    values["output/0"], values["output/1"] = values["output/1"], values["output/0"]


def result_scaled(generator, values):
    values[pick(generator, ["output/0", "output/1"])] *= pick(generator, [-1, 0.9, 1.1, 8])


def result_lost(generator, values):
    del values[pick(generator, ["output/0", "output/1"])]


def activations(generator, change):
    """The results of a run, with a value on the way that stays sound."""
    results = {f"output/{n}": generator.standard_normal((1, 12, 256), "f4") for n in range(2)}
    first = {"body.output": generator.standard_normal((1, 12, 64), "f4")}
    dtype = numpy_type(pick(generator, ["float32", "float16", "bfloat16"]))
    port = changed(generator, change, {key: value.copy() for key, value in results.items()})
    tensordiff.dump(first | results, "a")
    tensordiff.dump({key: value.astype(dtype) for key, value in (first | port).items()}, "b")
    return [["compare", "a", "b", flag] for flag in ("--trace", "--align")]


OF_RESULTS = [row_lost, column_lost, results_swapped, result_scaled, result_lost]
OF_A_RUN = [changes.element_lost, changes.zeroed, changes.key_lost, changes.keys_swapped, remade]
PER_RANK = {
    "zero1_2": "*/*optim*",
    "zero2_3": "*/*optim*",
    "zero3_2": "*/*optim*",
    "fsdp2_2": "model*",
    "sharded": "rank*",
    "hf_shards": "shard*",
}
# Files that record their own place may be swapped: that changes only their names.
_SWAPS_MATTER = ("zero1_2", "zero2_3", "zero3_2")
# By name: the kind, its changes that matter, and its harmless ones.
KINDS = {
    **{name: (in_format(name), changes.OF_TENSORS, [changes.nothing]) for name in FORMATS},
    "model folder": (model_folder, changes.OF_FOLDERS, changes.HARMLESS),
    "tied head": (
        tied_head,
        [each for each in changes.OF_TENSORS if each is not changes.key_lost],
        [changes.nothing],
    ),
    "shards": (shards, changes.OF_TENSORS + OF_RANKS, [changes.nothing]),
    **{
        name: (
            saved_by_ranks(name, glob),
            [stored_values_changed, rank_lost, rank_copied]
            + [ranks_swapped] * (name in _SWAPS_MATTER),
            [changes.nothing],
        )
        for name, glob in PER_RANK.items()
    },
    **quantized.KINDS,
    "activations": (activations, OF_RESULTS, [changes.nothing]),
    "history": (history, OF_A_RUN, [changes.nothing]),
}
