"""Changes that matter, and harmless ones. Each takes a generator and changes its input in place."""

import json
from pathlib import Path

import numpy as np


def pick(generator, choices):
    choices = list(choices)
    return choices[generator.integers(len(choices))]


def size_of(array):
    return np.sqrt(np.mean(np.square(array.astype("f8"))))


def _of_one_tensor(change):
    def apply(generator, tensors):
        key = pick(generator, tensors)
        changed = tensors[key].astype("f8")
        change(generator, changed)
        tensors[key] = changed.astype(tensors[key].dtype)

    apply.__name__ = change.__name__
    return apply


@_of_one_tensor
def element_changed(generator, array):
    array.flat[generator.integers(array.size)] += pick(generator, [-1, 1]) * size_of(array)


@_of_one_tensor
def element_lost(generator, array):
    array.flat[generator.integers(array.size)] = pick(generator, [np.nan, np.inf])


@_of_one_tensor
def scaled(generator, array):
    array *= pick(generator, [-1, 0.5, 1.02, 0.98])


@_of_one_tensor
def offset(generator, array):
    array += 0.05 * size_of(array)


@_of_one_tensor
def zeroed(generator, array):
    array[pick(generator, [slice(None), slice(len(array) // 2, None)])] = 0


@_of_one_tensor
def rows_swapped(generator, array):
    array[[0, -1]] = array[[-1, 0]]


def key_lost(generator, tensors):
    del tensors[pick(generator, tensors)]


def keys_swapped(generator, tensors):
    tensors["layers.0.w"], tensors["layers.1.w"] = tensors["layers.1.w"], tensors["layers.0.w"]


OF_TENSORS = [
    *(element_changed, element_lost, scaled, offset, zeroed, rows_swapped),
    *(key_lost, keys_swapped),
]


def _edit(path, change):
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_text(json.dumps(document))


SETTINGS = {"rope_theta": 5e5, "rms_norm_eps": 1e-4, "hidden_act": "gelu", "sliding_window": 64}
SIDE_FILES = ["config.json", "tokenizer.json", "outputs.raw", ".state/step"]


def setting_changed(generator, folder):
    key = pick(generator, [*SETTINGS, "of_this_model"])
    _edit(folder / "config.json", lambda config: config.update({key: config[key] * 2}))


def setting_zeroed(generator, folder):
    _edit(folder / "config.json", lambda config: config.update({pick(generator, SETTINGS): 0}))


def setting_lost(generator, folder):
    _edit(folder / "config.json", lambda config: config.pop(pick(generator, SETTINGS)))


def merges_swapped(generator, folder):
    _edit(folder / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].reverse())


def file_lost(generator, folder):
    (folder / pick(generator, SIDE_FILES)).unlink()


def file_zeroed(generator, folder):
    path = folder / pick(generator, SIDE_FILES)
    path.write_bytes(bytes(pick(generator, [0, path.stat().st_size])))


def files_swapped(generator, folder):
    first, second = (folder / name for name in generator.choice(SIDE_FILES, 2, replace=False))
    swap(first, second)


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])


OF_FOLDERS = [
    *(setting_changed, setting_zeroed, setting_lost, merges_swapped),
    *(file_lost, file_zeroed, files_swapped),
]


def nothing(generator, anything):
    pass


def saved_by_a_newer_release(generator, folder):
    def respell(config):
        config["rope_parameters"] = {"rope_theta": config.pop("rope_theta"), "rope_type": "default"}
        config.update(transformers_version="5.1.0", use_cache=False, mlp_bias=False)

    _edit(folder / "config.json", respell)
    _edit(
        folder / "tokenizer.json",
        lambda each: each["model"].update(merges=[m.split() for m in each["model"]["merges"]]),
    )


def documented(generator, folder):
    name = pick(generator, ["README.md", "LICENSE", "train.log", ".git/HEAD", ".cache/lock"])
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("text")


HARMLESS = [nothing, saved_by_a_newer_release, documented]
