"""Records every node's output of an ONNX model, with stock onnxruntime."""

from __future__ import annotations

import os
import re
from typing import Any

import numpy as np

from tensordiff._base.errors import TensorDiffError, cause_of, require
from tensordiff._base.phrases import some
from tensordiff._loading.load import load_dump
from tensordiff._model.calls import Call
from tensordiff._model.dump import Dump, Fault
from tensordiff._storage.locate import local_input
from tensordiff._storage.output import refuse_inside
from tensordiff._tensor.tensor import Tensor

from .writer import writing


def _feeds(model: Any, given: Dump) -> dict[str, Any]:
    import onnx

    defaults = {tensor.name for tensor in model.graph.initializer}
    wanted = {value.name: value for value in model.graph.input}
    required = [name for name in wanted if name not in defaults]
    for file in given.unreadable.values():
        raise TensorDiffError(file.item.error)
    leaves = {key: item.leaf for key, item in given.items.items()}
    if len(leaves) == len(required) == 1 and not leaves.keys() & wanted.keys():
        leaves = dict(zip(required, leaves.values(), strict=True))
    if lacking := [name for name in required if name not in leaves]:
        raise TensorDiffError(
            f"{given.name}: it lacks the inputs {some(lacking)}; it has {some(list(leaves))}"
        )
    if spare := [name for name in leaves if name not in wanted]:
        raise TensorDiffError(
            f"{given.name}: the model takes no {some(spare)}; it takes {some(required, 8)}"
        )
    feeds = {}
    for name in filter(leaves.__contains__, wanted):
        leaf = leaves[name]
        if isinstance(leaf, Fault):
            raise TensorDiffError(f"{given.name}: {leaf.cause}")
        array = leaf.numpy() if isinstance(leaf, Tensor) else np.asarray(leaf)
        if code := wanted[name].type.tensor_type.elem_type:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
            if "float" in array.dtype.name and "float" in dtype.name:
                array = array.astype(dtype)
        feeds[name] = array
    return feeds


def _module_of(node: Any) -> str | None:
    """The path of the torch module that the exporter made this node from."""
    for note in node.metadata_props:
        if note.key == "pkg.torch.onnx.name_scopes":  # ['', 'layer.0', 'layer.0.fc', 'linear']
            scopes = re.findall(r"'([^']*)'", note.value)
            return scopes[-2] if len(scopes) > 1 else None
    if not node.name.startswith("/"):
        return None
    parts: list[str] = []
    for part in node.name.split("/")[1:-1]:  # /encoder/layer.0/fc/MatMul
        if parts and part.startswith(parts[-1] + "."):  # a Sequential's child repeats its name
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _calls(nodes: list[Any], inputs: list[str], results: list[str]) -> dict[str, Call]:
    calls = dict.fromkeys(inputs, Call("", "input"))
    for node in nodes:
        if (module := _module_of(node)) is not None:
            calls |= dict.fromkeys(node.output, Call(module, "inner"))
    return calls | {name: Call("", "output", place=at) for at, name in enumerate(results)}


def record_onnx(model_location: str, inputs: str, out: str) -> int:
    """Returns how many values were recorded."""
    runtime = require("onnxruntime", "onnxruntime")
    import onnx

    model_path = local_input(model_location)
    refuse_inside(out, [model_path, inputs])
    # Our reader names the everyday faults, and refuses external data outside the model's folder.
    load_dump(model_location)
    given = load_dump(inputs)
    try:
        model = onnx.load(model_path, format="protobuf", load_external_data=False)
        feeds = _feeds(model, given)
        nodes = [node for node in model.graph.node if node.op_type != "Constant"]
        names = [name for node in nodes for name in node.output if name]
        declared = [value.name for value in model.graph.output]
        model.graph.output.extend(
            onnx.ValueInfoProto(name=name) for name in names if name not in declared
        )
        settings = runtime.SessionOptions()
        # Fusions would remove the very nodes that are to be seen.
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level = 4
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path",
            os.path.dirname(os.path.abspath(model_path)),
        )
        session = runtime.InferenceSession(
            model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
        )
        values = feeds | dict(zip(names, session.run(names, feeds), strict=True))
    except TensorDiffError:
        raise
    except Exception as error:  # onnxruntime's errors have no common base
        raise TensorDiffError(
            f"{model_path}: onnxruntime cannot run it: {cause_of(error)}"
        ) from error
    with writing(out, fresh=True) as writer:
        if any(attribute.HasField("g") for node in nodes for attribute in node.attribute):
            writer.note("not recorded: the nodes inside If, Loop and Scan bodies")
        calls = _calls(nodes, list(feeds), declared)
        for name, value in values.items():
            writer.write(name, value, call=calls.get(name))
    return len(values)
