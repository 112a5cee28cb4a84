"""ONNX tensor files, and the initializers and constants of ONNX models."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Annotated, Node, Program, Symbol
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source

from . import schema
from .program import steps_of
from .protobuf import VARINT, Field, Wire
from .tensor import DATA_TYPE, read_tensor
from .wiring import wiring_of

_MOST_AXES = 16  # a longer list of a custom operator's integers is a table
_QUANTIZED_OPERATOR = re.compile(
    "[Qq]uantize|^QLinear|^QGemm|^QAttention|^QEmbed|Integer|NBits|Bnb4"
)


class _Model:
    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.found: dict[str, Any] = {}
        self.claims: list[str] = []
        self.nodes: list[Node] = []
        self._repeats: dict[str, int] = {}

    def add(self, key: str, value: Any) -> None:
        while key in self.found:
            self._repeats[key] = self._repeats.get(key, 1) + 1
            key = f"{key}#{self._repeats[key]}"
        self.found[key] = value

    def graph(self, message: Field, scope: str, depth: int) -> None:
        if depth > limits.NESTING:
            raise FormatError(f"its graphs are nested past the limit of {limits.NESTING} levels")
        for field in self.wire.fields(message):
            if field.number == schema.GRAPH_NODES:
                self.node(field, scope, depth)
            elif field.number in (schema.GRAPH_INITIALIZERS, schema.GRAPH_SPARSE):
                name, tensor = self._tensor(field, field.number == schema.GRAPH_SPARSE)
                self.add(scope + name, tensor)

    def _tensor(self, message: Field, sparse: bool) -> tuple[str, Any]:
        if not sparse:
            return read_tensor(self.wire, message, self.claims)
        fields = self.wire.grouped(message)
        name, values = read_tensor(self.wire, fields[1][-1], self.claims)
        _, indices = read_tensor(self.wire, fields[2][-1], self.claims)
        parts = {"size": self.wire.integers(fields.get(3)), "indices": indices, "values": values}
        return name, Annotated(parts, {}, "sparse tensor")

    def node(self, message: Field, scope: str, depth: int) -> None:
        wire = self.wire
        node = wire.grouped(message)
        name = scope + (
            wire.text(node.get(schema.NODE_OUTPUTS, [])[:1])
            or wire.text(node.get(schema.NODE_NAME))
        )
        operator = wire.text(node.get(schema.NODE_OP))
        constant = operator == "Constant"
        if _QUANTIZED_OPERATOR.search(operator):
            self._note(operator, node, scope)
        # The operators of ONNX-ML hold their trees and coefficients in attributes.
        domain = wire.text(node.get(schema.NODE_DOMAIN))
        all_are_data = constant or domain == "ai.onnx.ml"
        for attribute in map(wire.grouped, node.get(schema.NODE_ATTRIBUTES, ())):
            key = name if constant else f"{name}/{wire.text(attribute.get(schema.ATTRIBUTE_NAME))}"
            for number, fields in attribute.items():
                if number in schema.GRAPHS:
                    for field in fields:
                        self.graph(field, f"{key}/", depth + 1)
                elif number in schema.TENSORS + schema.SPARSE:
                    for field in fields:
                        self.add(key, self._tensor(field, number in schema.SPARSE)[1])
                elif number == schema.TEXT and key.endswith(
                    "/ep_cache_context"
                ):  # a compiled model
                    self.add(key, np.frombuffer(wire.octets(fields[-1]), np.uint8))
                elif number == schema.INTS and domain and not all_are_data:
                    if len(table := self._literal(number, fields)) > _MOST_AXES:
                        self.add(key, table)
                elif all_are_data or number == schema.FLOATS:
                    if (literal := self._literal(number, fields)) is not None:
                        self.add(key, literal)

    def _note(self, operator: str, node: dict[int, list[Field]], scope: str) -> None:
        wire = self.wire
        inputs = [wire.text([field]) for field in node.get(schema.NODE_INPUTS, ())]
        numbers = {
            wire.text(attribute.get(schema.ATTRIBUTE_NAME)): wire.integers(attribute[schema.INT])[
                -1
            ]
            for attribute in map(wire.grouped, node.get(schema.NODE_ATTRIBUTES, ()))
            if schema.INT in attribute
        }
        self.nodes.append(Node(operator, [name and scope + name for name in inputs], numbers))

    def _literal(self, number: int, fields: list[Field]) -> Any:
        if number in (schema.FLOAT, schema.FLOATS):
            values: Any = np.frombuffer(b"".join(map(self.wire.octets, fields)), "<f4")
        elif number in (schema.INT, schema.INTS):
            values = np.array(self.wire.integers(fields), np.int64)
        elif number in (schema.TEXT, schema.TEXTS):
            values = np.array([self.wire.text([field]) for field in fields], object)
        else:
            return None
        return values.reshape(()) if number in (schema.FLOAT, schema.INT, schema.TEXT) else values


def read_model(source: Source) -> Contents:
    wire = Wire(source)
    fields, model = wire.grouped(wire.whole), _Model(wire)
    if schema.MODEL_GRAPH not in fields or schema.MODEL_OPSETS not in fields:
        raise FormatError("cut short, or not an ONNX model: it lacks a graph or an opset")
    for graph in fields[schema.MODEL_GRAPH]:
        model.graph(graph, "", 0)
    for function in map(wire.grouped, fields.get(schema.MODEL_FUNCTIONS, ())):
        for node in function.get(schema.FUNCTION_NODES, ()):
            model.node(node, f"{wire.text(function.get(schema.FUNCTION_NAME))}/", 1)
    notices = []
    if any(isinstance(value, Symbol) for value in model.found.values()):
        text = "the values of its external data are not compared here; see that file's own diff"
        notices.append(Notice(Code.PARTLY_READ, text))
    notes = map(wire.grouped, fields.get(schema.MODEL_METADATA, ()))
    return Contents(
        model.found,
        claims=model.claims,
        metadata={
            wire.text(n.get(schema.METADATA_KEY)): wire.text(n.get(schema.METADATA_VALUE))
            for n in notes
        },
        _notices=notices,
        _nodes=model.nodes,
        _program=Program(
            "ONNX graph", partial(steps_of, source), wiring=partial(wiring_of, source)
        ),
    )


def read_tensor_file(source: Source) -> Contents:
    wire, claims = Wire(source), list[str]()
    fields = wire.grouped(wire.whole)
    # Tensors and sequences have their element type where a model has its producer's name.
    typed = DATA_TYPE in fields and fields[DATA_TYPE][0].wire_type == VARINT
    if not typed and schema.MODEL_GRAPH in fields:
        return read_model(source)
    if typed and max(fields) == schema.SEQUENCE_TENSORS:
        tensors = [read_tensor(wire, field, claims)[1] for field in fields[schema.SEQUENCE_TENSORS]]
        return Contents(tensors, claims=claims)
    return Contents(read_tensor(wire, wire.whole, claims)[1], claims=claims)
