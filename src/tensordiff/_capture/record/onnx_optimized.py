"""The graph that ONNX Runtime makes of a model, and what it takes to read its values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

_BLOCKED = "com.microsoft.nchwc"
_ROUNDINGS = 16  # in units of the result's epsilon


def settings_to_save(runtime: Any, path: str) -> Any:
    """A session with these writes its graph, with the weights beside it: they may pass 2 GB."""
    settings = runtime.SessionOptions()
    settings.optimized_model_filepath = path
    settings.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", os.path.basename(path) + ".data"
    )
    return settings


def blocked_values(graph: Any) -> list[str]:
    """Those whose channels lie in blocks, as around convolutions. Their shapes do not show it."""
    blocked: dict[str, None] = {}
    for node in graph.node:
        if node.domain == _BLOCKED:
            is_blocked = node.op_type != "ReorderOutput"
        else:
            is_blocked = node.op_type != "Shape" and any(name in blocked for name in node.input)
        blocked |= dict.fromkeys(node.output if is_blocked else ())
    return list(blocked)


def unblocking(channels: int) -> bytes:
    """A model that undoes the blocks, whose size depends on the CPU."""
    from onnx import TensorProto, helper

    node = helper.make_node("ReorderOutput", ["x"], ["y"], domain=_BLOCKED, channels=channels)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy"]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_BLOCKED, 1)]
    graph = helper.make_graph([node], "unblock", *ends)
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def _change(true: Any, exposed: Any) -> tuple[float, bool]:
    """The relative error, and whether it is more than rounding."""
    if isinstance(true, dict):
        true, exposed = list(true.values()), list(exposed.values())
    if isinstance(true, list):
        if len(true) != len(exposed):
            return np.inf, True
        return max(map(_change, true, exposed), default=(0.0, False))
    true, exposed = np.asarray(true), np.asarray(exposed)
    is_float = true.dtype.kind == "f"
    if np.array_equal(true, exposed, equal_nan=is_float):
        return 0.0, False
    if not is_float or true.shape != exposed.shape:
        return np.inf, True
    finite = np.isfinite(true)
    if not np.array_equal(true[~finite], exposed[~finite], equal_nan=True):
        return np.inf, True
    kept = true[finite].astype(np.float64)
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(kept - exposed[finite]) / np.linalg.norm(kept))
    error = np.inf if np.isnan(error) else error
    return error, error > _ROUNDINGS * float(np.finfo(true.dtype).eps)


def effect_of_exposing(true: Mapping[str, Any], exposed: Mapping[str, Any]) -> str:
    """One sentence on the results of a plain session against those with every node exposed."""
    changes = {name: _change(value, exposed[name]) for name, value in true.items()}
    name = max(changes, key=lambda name: changes[name][::-1])
    error, matters = changes[name]
    if not error:
        return "exposing the nodes did not change the outputs"
    if not matters:
        return f"exposing the nodes changed the outputs by rounding only ({error:.1e})"
    size = f" by {error:.1e}" if np.isfinite(error) else ""
    return (
        f"exposing the nodes changed {name}{size}; the recorded outputs come from a session in"
        " which no node is exposed"
    )
