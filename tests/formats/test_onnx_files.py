import numpy as np
import onnx
from helpers import only, random
from onnx import helper, numpy_helper

import tensordiff


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def test_constants_subgraphs_functions_and_sparse_initializers():
    def branch(value):
        return helper.make_graph([], "b", [], [], [numpy_helper.from_array(np.array(value), "w")])

    nodes = [
        constant("tensor", value=numpy_helper.from_array(random(2))),
        constant("floats", value_floats=[1.5, 2.5]),
        constant("int", value_int=-3),
        helper.make_node("If", ["c"], ["y"], then_branch=branch(1), else_branch=branch(2)),
    ]
    parts = numpy_helper.from_array(random(1), "sparse"), numpy_helper.from_array(np.array([3]))
    graph = helper.make_graph(
        nodes, "g", [], [], sparse_initializer=[helper.make_sparse_tensor(*parts, [9])]
    )
    function = helper.make_function("d", "f", [], ["k"], [constant("k", value_ints=[4])], [])
    onnx.save(helper.make_model(graph, functions=[function]), "m.onnx")
    loaded = {
        k: v.numpy().tolist() if hasattr(v, "numpy") else v
        for k, v in tensordiff.load("m.onnx").items()
    }
    assert loaded == {
        "tensor": random(2).tolist(),
        "floats": [1.5, 2.5],
        "int": -3,
        "y/then_branch/w": 1,
        "y/else_branch/w": 2,
        "sparse/size": [9],
        "sparse/indices": [3],
        "sparse/values": random(1).tolist(),
        "f/k": [4],
    }


def test_strings():
    for name, texts in (("a.pb", [b"x", b"y"]), ("b.pb", [b"x", b"z"])):
        onnx.save_tensor(helper.make_tensor("t", onnx.TensorProto.STRING, [2], texts), name)
    assert only("a.pb", "a.pb").status == "equal"
    assert only("a.pb", "b.pb").stats.worst.index == (1,)


def test_a_sequence_is_not_taken_for_a_tensor():
    with open("s.pb", "wb") as file:
        file.write(numpy_helper.from_list([random(2), random(3)], "s").SerializeToString())
    assert {key: tensor.shape for key, tensor in tensordiff.load("s.pb").items()} == {
        "0": (2,),
        "1": (3,),
    }
