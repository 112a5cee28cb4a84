"""Parts of files that a reader could claim, or pass over, without comparing them."""

import collections
import json
import tarfile
import types
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import tensorstore
import torch
from helpers import compare, placed, save_gguf, save_safetensors
from onnx import helper, numpy_helper
from torch import nn

import tensordiff

W = np.ones(4, "f4")
WRITERS = []


def writer(function):
    """It takes a name, and 1 or 9, and gives a path or an object that differs by that number."""
    WRITERS.append(function)
    return function


@writer
def gguf_tensor_named_split(name, number):
    return save_gguf({"fc.weight": W, "split.weight": W * number}, f"{name}.gguf")


def sharded(folder, alphas):
    for key, alpha in zip("pq", alphas, strict=True):
        safetensors.numpy.save_file(
            {key: W}, placed(f"{folder}/{key}.safetensors"), {"alpha": alpha}
        )
    index = {"weight_map": {key: f"{key}.safetensors" for key in "pq"}}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


@writer
def metadata_of_the_first_shard(name, number):
    return sharded(name, [str(number), "1"])


@writer
def array_in_the_folder_of_a_zarr_array(name, number):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(Path(name).resolve())}}
    tensorstore.open(spec, create=True, dtype="float32", shape=[4]).result().write(W).result()
    np.save(f"{name}/other.npy", W * number)
    return name


@writer
def weights_in_the_folder_of_orbax(name, number):
    import orbax.checkpoint

    orbax.checkpoint.PyTreeCheckpointer().save(Path(name).resolve(), {"w": W})
    save_safetensors({"head": W * number}, f"{name}/head.safetensors")
    return name


@writer
def extra_file_of_torch_save(name, number):
    torch.save({"w": torch.ones(4)}, f"{name}.pt")
    with zipfile.ZipFile(f"{name}.pt", "a") as archive:
        archive.writestr(f"{name}/extra/config.json", f'{{"rope_theta": {number}}}')
    return f"{name}.pt"


@writer
def scripted_modules_that_change_places(name, number):
    torch.manual_seed(0)
    first, last = (nn.LeakyReLU(slope / 10) for slope in (number, 10 - number))
    blocks = nn.Sequential(first), nn.Linear(4, 4), nn.Sequential(last)
    torch.jit.script(nn.Sequential(*blocks)).save(f"{name}.pt")
    return f"{name}.pt"


@writer
def layer_with_the_other_config(name, number):
    configs = {each: types.SimpleNamespace(window=each) for each in (1, 9)}
    layers = nn.ModuleList(nn.PReLU() for _ in range(3))
    for layer, window in zip(layers, (1, 9, number), strict=True):
        layer.config = configs[window]
    return layers


class Rows(list):
    pass


class Wrapper:
    def __array__(self, dtype=None, copy=None):
        return W


def with_a_scale(container, number):
    container.scale = torch.tensor(float(number))
    return {"x": container}


@writer
def tensor_on_a_mapping(name, number):
    return with_a_scale(collections.UserDict(w=W), number)


@writer
def tensor_on_a_list(name, number):
    return with_a_scale(Rows([W]), number)


@writer
def tensor_on_a_wrapper(name, number):
    return with_a_scale(Wrapper(), number)


@writer
def module_on_a_tensor(name, number):
    weight = torch.ones(4)
    weight.quantizer = nn.PReLU(init=number)
    return {"w": weight}


@writer
def sparse_tensor_that_is_not_coalesced(name, number):
    return torch.sparse_coo_tensor([[0, 0]], [1.0, number], (3,), check_invariants=True)


def values(*names):
    return [helper.make_tensor_value_info(each, onnx.TensorProto.FLOAT, [4]) for each in names]


def function(nodes, **options):
    return helper.make_function(
        "my", "F", ["x"], ["o"], nodes, [helper.make_opsetid("", 18)], **options
    )


def saved_graph(name, node, *functions):
    constants = [numpy_helper.from_array(np.array(True), "c")]
    graph = helper.make_graph([node], "g", values("x"), values("y"), constants)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("my", 1)]
    model = helper.make_model(graph, opset_imports=opsets, functions=functions)
    onnx.checker.check_model(model)
    onnx.save(model, f"{name}.onnx")
    return f"{name}.onnx"


def call(**options):
    return helper.make_node("F", ["x"], ["y"], domain="my", **options)


@writer
def onnx_branches_with_the_same_names(name, number):
    def branch(operands):
        nodes = [helper.make_node("Relu", ["x"], ["a"]), helper.make_node("Exp", ["x"], ["b"])]
        nodes.append(helper.make_node("Sub", operands, ["o"]))
        return helper.make_graph(nodes, "branch", [], values("o"))

    branches = {"else_branch": branch("ab"), "then_branch": branch("ab" if number == 1 else "ba")}
    return saved_graph(name, helper.make_node("If", ["c"], ["y"], **branches))


@writer
def onnx_function_that_returns_another_value(name, number):
    first, second = "to" if number == 1 else "ot"
    nodes = [helper.make_node("Relu", ["x"], [first]), helper.make_node("Exp", [first], [second])]
    return saved_graph(name, call(), function(nodes))


@writer
def onnx_overload(name, number):
    bodies = {"1": "Relu", "9": "Exp"}.items()
    both = (function([helper.make_node(op, ["x"], ["o"])], overload=key) for key, op in bodies)
    return saved_graph(name, call(overload=str(number)), *both)


@writer
def onnx_default_tensor(name, number):
    constant, kind = helper.make_node("Constant", [], ["o"]), onnx.AttributeProto.TENSOR
    constant.attribute.append(onnx.AttributeProto(name="value", ref_attr_name="gain", type=kind))
    default = helper.make_attribute("gain", numpy_helper.from_array(W * number))
    return saved_graph(name, call(), function([constant], attribute_protos=[default]))


@pytest.mark.parametrize("write", WRITERS)
def test_it_passes_only_if_it_is_the_same(write):
    expected = write("a", 1)
    assert compare(expected, write("b", 1)).ok
    assert compare(expected, write("c", 9)).verdict in ("fail", "undecided")


def test_two_joined_archives_are_refused():
    np.save("p.npy", W)
    with open("joined.tar", "wb") as file:
        for _ in range(2):
            with tarfile.open(fileobj=file, mode="w|") as archive:
                archive.add("p.npy")
    with pytest.raises(tensordiff.TensorDiffError, match="other data follows"):
        tensordiff.load("joined.tar")


def test_the_note_of_where_orbax_saved_an_item_is_harmless():
    import orbax.checkpoint as ocp

    for name in "ab":
        items = ocp.args.Composite(
            state=ocp.args.StandardSave({"w": W}), meta=ocp.args.JsonSave({"a": 1})
        )
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(Path(name).resolve(), items)
    assert compare("a", "b").ok
