"""Keras 3's files against the torch layers that they were ported from."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
from helpers import compare, random
from layouts.both_ways import assert_passes, both_ways, failures

HERE = Path(__file__).parent / "keras"
SOURCE, PORT = HERE / "model.safetensors", HERE / "functional.weights.h5"


def changed(change):
    """A copy of the port, with what `change` returns for its variables written back."""
    shutil.copy(PORT, "port.weights.h5")
    with h5py.File("port.weights.h5", "r+") as file:
        layers = file["layers"]
        for key, value in change(layers).items():
            del layers[key]
            layers[key] = value
    return "port.weights.h5"


def exchanged(first, second):
    return lambda layers: {first: layers[second][()], second: layers[first][()]}


@pytest.mark.parametrize("port", ["functional.weights.h5", "subclassed.keras"])
def test_a_sound_port_passes(port):
    report = assert_passes(SOURCE, HERE / port)
    assert len(report.entries) == 42
    assert not any("reordered the axes" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("variable", "move", "key"),
    [
        ("dense/vars/0", lambda x: x.T, "mix.weight"),
        ("conv2d/vars/0", lambda x: x.swapaxes(0, 1), "plane.weight"),
        ("conv2d/vars/0", lambda x: x.swapaxes(2, 3), "plane.weight"),
        ("conv3d/vars/0", lambda x: x.swapaxes(0, 2), "cube.weight"),
        ("conv1d/vars/0", lambda x: x[::-1], "line.weight"),
        ("depthwise_conv2d/vars/0", lambda x: x.swapaxes(0, 1), "each.weight"),
        ("conv2d_transpose/vars/0", lambda x: x[::-1, ::-1], "grow.weight"),
        ("gru/cell/vars/1", lambda x: x[:, np.r_[6:12, :6, 12:18]], "gated.weight_hh_l0"),
    ],
)
def test_a_kernel_in_another_layout_fails_alone(variable, move, key):
    port = changed(lambda layers: {variable: move(layers[variable][()])})
    assert failures(both_ways(SOURCE, port)).keys() == {key}


@pytest.mark.parametrize(
    ("first", "second", "keys"),
    [
        (
            "batch_normalization/vars/1",
            "batch_normalization/vars/2",
            "batch.bias batch.running_mean",
        ),
        ("layer_normalization/vars/0", "layer_normalization/vars/1", "norm.weight norm.bias"),
        (
            *(f"bidirectional/{way}_layer/cell/vars/0" for way in ("forward", "backward")),
            "both.weight_ih_l0 both.weight_ih_l0_reverse",
        ),
        (
            *(f"sequential/layers/{name}/cell/vars/1" for name in ("lstm", "lstm_1")),
            "deep.weight_hh_l0 deep.weight_hh_l1",
        ),
    ],
)
def test_variables_in_each_others_places_are_named_as_swapped(first, second, keys):
    found = failures(both_ways(SOURCE, changed(exchanged(first, second))))
    assert found.keys() == set(keys.split())
    assert all("swapped" in its_kinds for its_kinds in found.values())


def test_query_and_key_swapped():
    kernels = (f"multi_head_attention/{name}_dense/vars/0" for name in ("query", "key"))
    found = failures(both_ways(SOURCE, changed(exchanged(*kernels))))
    assert found.keys() == {"attend.in_proj_weight"}


def test_attention_against_separate_projections():
    source = safetensors.numpy.load_file(SOURCE)
    for name in ("weight", "bias"):
        parts = np.split(source.pop(f"attend.in_proj_{name}"), 3)
        source |= {f"attend.{x}_proj.{name}": part for x, part in zip("qkv", parts, strict=True)}
    assert_passes(source, PORT)

    def swap(layers):
        query, key = (f"multi_head_attention/{name}_dense/vars/" for name in ("query", "key"))
        return exchanged(query + "0", key + "0")(layers) | exchanged(query + "1", key + "1")(layers)

    assert "swapped" in failures(both_ways(source, changed(swap)))["attend.q_proj.weight"]


def test_an_lstm_that_took_only_one_of_torchs_biases_fails():
    bias = safetensors.numpy.load_file(SOURCE)["both.bias_ih_l0"]
    port = changed(lambda _: {"bidirectional/forward_layer/cell/vars/2": bias})
    assert failures(both_ways(SOURCE, port)).keys() == {"both.bias_ih_l0 + both.bias_hh_l0"}


@pytest.mark.parametrize("names", [("first", "second"), ("dense_7", "dense_8")])
def test_two_layers_swapped(names):
    weights = random(8, 8), random(8, 8, seed=1)
    source = {"first.weight": weights[0], "second.weight": weights[1]}
    if names[0] != "first":  # only their order tells
        source = {f"{n}.weight": weight for n, weight in enumerate(weights)}

    def port(order):
        layers = {
            path: {"vars": {"@name": name, "0": weight.T}}
            for path, name, weight in zip(("dense", "dense_1"), names, order, strict=True)
        }
        return {"layers": layers}

    assert_passes(source, port(weights))
    assert all(
        "swapped" in found for found in failures(both_ways(source, port(weights[::-1]))).values()
    )
    assert both_ways(source, port(weights[::-1])).verdict == "fail"


def test_a_dense_layer_with_its_bias_first_fails():
    assert both_ways(SOURCE, changed(exchanged("dense/vars/0", "dense/vars/1"))).verdict == "fail"


def test_a_separable_convolution_is_two_of_torchs():
    each, mix, bias = random(6, 1, 3, 3), random(20, 6, 1, 1), random(20)
    variables = [each.transpose(2, 3, 0, 1), mix.transpose(2, 3, 1, 0), bias]
    port = {f"layers/separable_conv2d/vars/{n}": value for n, value in enumerate(variables)}
    assert_passes({"0.weight": each, "1.weight": mix, "1.bias": bias}, port)


def test_two_keras_files_pair_by_their_keys():
    report = compare(PORT, changed(lambda _: {}), auto_pair=True)
    assert report.verdict == "pass"
    assert not any(entry.actual.transforms for entry in report.entries)
