"""Records every node's output of an ONNX model, with stock onnxruntime."""

from __future__ import annotations

import os
import tempfile
from typing import Any, NamedTuple

import numpy as np

from tensordiff._base.errors import TensorDiffError, cause_of, require
from tensordiff._base.phrases import some
from tensordiff._loading.load import load_dump
from tensordiff._model.dump import Dump, Fault
from tensordiff._storage.locate import local_input
from tensordiff._storage.output import refuse_inside
from tensordiff._tensor.tensor import Tensor

from . import onnx_nodes, onnx_optimized, precision
from .writer import writing


class _Run(NamedTuple):
    graph: Any
    values: dict[str, Any]
    notes: list[str]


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


def _load(path: str) -> Any:
    import onnx

    return onnx.load(path, format="protobuf", load_external_data=False)


def _session(runtime: Any, model: str | bytes, settings: Any = None) -> Any:
    settings = settings or runtime.SessionOptions()
    settings.log_severity_level = 4
    return runtime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])


def _run_exposed(runtime: Any, model: Any, path: str, feeds: dict[str, Any]) -> _Run:
    """The graph just as it is, with every node among its outputs for the while."""
    import onnx

    graph = model.graph
    declared = [value.name for value in graph.output]
    made = [name for node in graph.node if node.op_type != "Constant" for name in node.output]
    graph.output.extend(onnx.ValueInfoProto(name=n) for n in made if n and n not in declared)
    exposed = model.SerializeToString()
    del graph.output[len(declared) :]
    settings = runtime.SessionOptions()
    # Fusions would remove the very nodes that are to be seen.
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path",
        os.path.dirname(os.path.abspath(path)),
    )
    names = list(dict.fromkeys(filter(None, made + declared)))
    outputs = _session(runtime, exposed, settings).run(names, feeds)
    return _Run(graph, dict(zip(names, outputs, strict=True)), [])


def _run_optimized(runtime: Any, path: str, results: list[str], feeds: dict[str, Any]) -> _Run:
    true = dict(zip(results, _session(runtime, path).run(results, feeds), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        saved = os.path.join(folder, "optimized.onnx")
        _session(runtime, path, onnx_optimized.settings_to_save(runtime, saved))
        graph, values, _ = _run_exposed(runtime, _load(saved), saved, feeds)
    for name in onnx_optimized.blocked_values(graph):
        if (value := values[name]).ndim == 4:
            unblock = _session(runtime, onnx_optimized.unblocking(value.shape[1]))
            (values[name],) = unblock.run(None, {"x": value})
        else:  # a step in the middle of a change of layout
            del values[name]
    return _Run(graph, values | true, [onnx_optimized.effect_of_exposing(true, values)])


def record_onnx(
    model_location: str, inputs: str, out: str, optimize: bool = False
) -> tuple[int, list[str]]:
    """Returns how many values were recorded, and what the user should know of them."""
    runtime = require("onnxruntime", "onnxruntime")
    model_path = local_input(model_location)
    refuse_inside(out, [model_path, inputs])
    # Our reader names the everyday faults, and refuses external data outside the model's folder.
    load_dump(model_location)
    given = load_dump(inputs)
    try:
        model = _load(model_path)
        feeds = _feeds(model, given)
        if optimize:
            results = [value.name for value in model.graph.output]
            graph, values, notes = _run_optimized(runtime, model_path, results, feeds)
        else:
            graph, values, notes = _run_exposed(runtime, model, model_path, feeds)
    except TensorDiffError:
        raise
    except Exception as error:  # onnxruntime's errors have no common base
        raise TensorDiffError(
            f"{model_path}: onnxruntime cannot run it: {cause_of(error)}"
        ) from error
    values = feeds | values
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        notes.append("not recorded: the nodes inside If, Loop and Scan bodies")
    calls = onnx_nodes.calls(graph, model.graph, list(feeds))
    precisions = onnx_nodes.precisions(graph, values)
    with writing(out, fresh=True) as writer:
        for note in notes:
            writer.note(note)
        for name, value in values.items():
            with writer.noting(precision.field(precisions.get(name))):
                writer.write(name, value, call=calls.get(name))
    return len(values), notes
