"""Equal weights in two programs that differ are undecided."""

import shutil

import onnx
import pytest
import torch
from helpers import compare, random, save_safetensors
from onnx import helper, numpy_helper
from torch import nn

import tensordiff


def save_graph(name, slope):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"])]
    nodes.append(helper.make_node("LeakyRelu", ["h"], ["y"], alpha=slope))
    given, made = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [4])] for n in "xy")
    graph = helper.make_graph(
        nodes, name, given, made, [numpy_helper.from_array(random(4, 4), "w")]
    )
    onnx.save(helper.make_model(graph, producer_name=name), f"{name}.onnx")
    return f"{name}.onnx"


def model(slope):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(slope))


def save_exported(name, slope):
    torch.export.save(torch.export.export(model(slope), (torch.ones(4),)), f"{name}.pt2")
    return f"{name}.pt2"


def save_traced(name, slope):
    torch.jit.trace(model(slope), torch.ones(4)).save(f"{name}.pt")
    return f"{name}.pt"


@pytest.mark.parametrize("save", [save_graph, save_exported, save_traced])
def test_another_attribute_is_undecided_unless_a_conversion_is_judged(save):
    expected, same, other = save("a", 0.1), save("b", 0.1), save("c", 0.2)
    tensordiff.fingerprint(expected, "a.tdfp")
    for side in expected, "a.tdfp":
        assert compare(side, same).ok
        assert [each.code for each in compare(side, other).undecided] == ["programs_differ"]
    assert compare(expected, other, dequantize=True).ok
    assert compare(dict(tensordiff.load(expected)), other).ok


def folder_of(name, **slopes):
    """Graphs with the same weights, beside a file of weights."""
    save_safetensors({"v": random(3)}, f"{name}/other.safetensors")
    for stem, slope in slopes.items():
        shutil.move(save_graph("graph", slope), f"{name}/{stem}.onnx")
    return name


@pytest.mark.parametrize("slopes", [{}, {"pre": 0.2, "post": 0.1}, {"pre": 0.1, "post": 0.2}])
def test_a_copy_that_has_lost_a_graph_does_not_pass(slopes):
    whole = {"pre": 0.1, "post": 0.2, "mid": 0.2}
    assert compare(folder_of("a", **whole), folder_of("b", **whole)).ok
    report = compare("a", folder_of("c", **slopes), allow_missing=True)
    assert [each.code for each in report.undecided] == ["programs_differ"]


@pytest.mark.parametrize("slope", [0.1, 0.2])
def test_two_programs_under_one_prefix_are_both_compared(slope):
    for folder in folder_of("a", model=0.1), folder_of("b", model=slope):
        shutil.move(save_traced("traced", 0.1), f"{folder}/model.pt")
    assert compare("a", "b").ok == (slope == 0.1)
