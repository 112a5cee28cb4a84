"""What an ONNX graph says of its nodes' outputs: their torch modules, and their precision."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tensordiff._model.calls import Call

from .precision import coarsest, of_bits

_QUANTIZED = re.compile(
    r"(MatMul|Conv)Integer.*|DynamicQuantize.*|(De|)[qQ]uantizeLinear|Q(Linear|Ordered).*"
    r"|Q(Attention|Gemm|EmbedLayerNormalization)"
)
_PACKED = ("MatMulNBits", "MatMulBnb4", "MatMulFpQ4", "GatherBlockQuantized", "QMoE")
_CODES = re.compile(r"(?:u?int|float)([248])(?!\d)")


def _module_in_path(name: str) -> str | None:
    if not name.startswith("/"):
        return None
    parts: list[str] = []
    for part in name.split("/")[1:-1]:  # /encoder/layer.0/fc/MatMul
        if parts and part.startswith(parts[-1] + "."):  # a Sequential's child repeats its name
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _module_of(node: Any, output: str) -> str | None:
    """The path of the torch module that the exporter made this node from."""
    for note in node.metadata_props:
        if note.key == "pkg.torch.onnx.name_scopes":  # ['', 'layer.0', 'layer.0.fc', 'linear']
            scopes = re.findall(r"'([^']*)'", note.value)
            return scopes[-2] if len(scopes) > 1 else None
    # A fused node has a new name, but keeps that of the last output that it replaces.
    return _module_in_path(node.name if node.name.startswith("/") else output)


def _modules(graph: Any) -> dict[str, str]:
    found = {name: _module_of(node, name) for node in graph.node for name in node.output}
    return {name: module for name, module in found.items() if module is not None}


def calls(graph: Any, original: Any, inputs: list[str]) -> dict[str, Call]:
    """`graph` is the one that runs, and `original` the one that it was optimized from."""
    modules = _modules(original)
    known = {"", *modules.values()}
    for name, module in _modules(graph).items():
        while module not in known:  # a fusion appends to the name: /fc/MatMul/MatMulAddFusion
            module = module.rpartition(".")[0]
        modules.setdefault(name, module)
    found = dict.fromkeys(inputs, Call("", "input"))
    found |= {name: Call(module, "inner") for name, module in modules.items()}
    results = enumerate(original.output)
    return found | {result.name: Call("", "output", place=at) for at, result in results}


def _weights(graph: Any) -> Iterator[tuple[str, int]]:
    yield from ((tensor.name, tensor.data_type) for tensor in graph.initializer)
    for node in graph.node:
        if node.op_type == "Constant":
            yield from ((node.output[0], a.t.data_type) for a in node.attribute if a.HasField("t"))


def _of_codes(dtype: str) -> str | None:
    if dtype.startswith("float8"):
        return "float8"
    return of_bits(int(found[1])) if (found := _CODES.match(dtype)) else None


def _precision(node: Any, weights: Mapping[str, str], dtypes: Mapping[str, str]) -> str | None:
    if node.op_type in _PACKED:
        stated = (a.i for a in node.attribute if a.name in ("bits", "expert_weight_bits"))
        return of_bits(next(stated, 4))
    if _QUANTIZED.fullmatch(node.op_type):
        ends = (dtypes.get(name, "") for name in (*node.input, *node.output))
        return coarsest(map(_of_codes, ends)) or "int8"
    return coarsest(t for t in map(weights.get, node.input) if t in ("float16", "bfloat16"))


def precisions(graph: Any, values: Mapping[str, Any]) -> dict[str, str | None]:
    """For each output, the arithmetic that its own node brings, if it is coarser than float32."""
    import onnx

    weights = {name: onnx.TensorProto.DataType.Name(code).lower() for name, code in _weights(graph)}
    dtypes = {name: str(getattr(value, "dtype", "")) for name, value in values.items()} | weights
    return {name: _precision(node, weights, dtypes) for node in graph.node for name in node.output}
