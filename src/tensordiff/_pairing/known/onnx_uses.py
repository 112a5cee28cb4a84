"""Reads from an exported graph which module uses each of its tensors, and as what."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tensordiff._conventions import onnx_export
from tensordiff._conventions.modules import is_derived_buffer
from tensordiff._model.dump import Operation, Wiring

_QUOTED = re.compile(r"'([^']*)'")  # the exporter's notes are Python's lists of names


class Use(NamedTuple):
    tensor: str  # its name in the graph
    operator: str
    module: str | None  # None where the node does not say
    role: str  # torch's name for the parameter
    is_transposed: bool  # by the exporter


class Export:
    def __init__(self, wiring: Wiring, tensors: Collection[str]) -> None:
        self._wiring, self._tensors = wiring, tensors
        self._literals = {each.output for each in wiring.operations if each.operator == "Constant"}
        self._passed_on: dict[str, str] = {}
        for operation in wiring.operations:  # they are in the order in which they run
            if operation.operator in onnx_export.PASS_THROUGH and operation.inputs:
                if tensor := self._tensor_behind(operation.inputs[0]):
                    self._passed_on[operation.output] = tensor

    @property
    def is_from_torch(self) -> bool:
        return any(name.startswith("onnx::") for name in self._tensors) or any(
            operation.name.startswith("/") or onnx_export.SCOPES_OF_A_NODE in operation.notes
            for operation in self._wiring.operations
        )

    def has(self, operators: Collection[str]) -> bool:
        return any(operation.operator in operators for operation in self._wiring.operations)

    def _tensor_behind(self, value: str) -> str | None:
        for name in (value, onnx_export.QUANTIZED_ENDING.sub("", value)):
            if name in self._tensors:
                return name
        return self._passed_on.get(value)

    def parameter_name(self, tensor: str) -> str | None:
        """The name that it had in the model, where the graph has kept that."""
        if not onnx_export.COMPUTED.fullmatch(tensor):
            return tensor
        sources = self._sources_of(tensor)
        return sources[0] if len(sources) == 1 else None

    def _sources_of(self, tensor: str) -> list[str]:
        note = self._wiring.notes.get(tensor, {}).get(onnx_export.SOURCES_OF_A_CONSTANT, "")
        return _QUOTED.findall(note)

    def is_made_by_code(self, tensor: str) -> bool:
        """Whether no parameter went into it, as none does into a mask or a rotary table."""
        if tensor in self._literals or is_derived_buffer(tensor, ()):
            return True
        # Of the names of values, only those of a module's tensors have a dot.
        sources = self._sources_of(tensor)
        return bool(sources) and all("." not in s or is_derived_buffer(s, ()) for s in sources)

    def copies(self) -> Iterator[tuple[str, str]]:
        """Equal parameters are stored once. Yields each other one's name, and the stored tensor."""
        for operation in self._wiring.operations:
            if operation.operator == "Identity" and operation.output in self._passed_on:
                yield operation.output, self._passed_on[operation.output]

    def uses(self) -> Iterator[Use]:
        for operation in self._wiring.operations:
            operator = operation.operator
            for place, role in onnx_export.PARAMETERS.get(operator, {}).items():
                tensor = self._tensor_behind("".join(operation.inputs[place : place + 1]))
                if tensor is None:
                    continue
                is_transposed = (
                    operator in onnx_export.PRODUCTS
                    and role == "weight"
                    and not operation.numbers.get("transB")
                    and onnx_export.COMPUTED.fullmatch(tensor) is not None
                )
                yield Use(tensor, operator, _module_of(operation), role, is_transposed)


def _module_of(operation: Operation) -> str | None:
    if scopes := _QUOTED.findall(operation.notes.get(onnx_export.SCOPES_OF_A_NODE, "")):
        return scopes[-2] if len(scopes) > 1 else None  # the last is the node's own name
    if not operation.name.startswith("/"):
        return None
    path: list[str] = []
    for scope in operation.name.split("/")[1:-1]:
        # A numbered child repeats its parent's name: `mlp/mlp.0`.
        if path and re.fullmatch(rf"{re.escape(path[-1])}(\.\d+)+(_\d+)?", scope):
            path.pop()
        path.append(scope)
    return ".".join(path)
