"""The operators of an ONNX model, in words that leave out all names which do not matter."""

from __future__ import annotations

import hashlib
import itertools

import numpy as np

from tensordiff._tensor.source import Source

from . import schema
from .protobuf import Field, Wire


def steps_of(source: Source) -> list[str]:
    wire = Wire(source)
    model, program = wire.grouped(wire.whole), _Program(wire)
    steps = [step for graph in model[schema.MODEL_GRAPH] for step in program.graph(graph)]
    for function in model.get(schema.MODEL_FUNCTIONS, ()):
        steps += _Program(wire).function(function)
    for opset in map(wire.grouped, model[schema.MODEL_OPSETS]):
        domain = wire.text(opset.get(schema.OPSET_DOMAIN)) or "ai.onnx"
        steps.append(f"opset {domain} {wire.integers(opset.get(schema.OPSET_VERSION))}")
    return steps + [program.digest(each) for each in model.get(schema.MODEL_TRAINING, ())]


class _Program:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._numbers: dict[str, str] = {}  # for the values that nodes make
        self._count = itertools.count()  # two branches may use the same names

    def function(self, message: Field) -> list[str]:
        fields = self._wire.grouped(message)
        numbers = schema.FUNCTION_DOMAIN, schema.FUNCTION_NAME, schema.FUNCTION_OVERLOAD
        name, inputs = self._called(fields, numbers), self.names(fields, schema.FUNCTION_INPUTS)
        return [
            f"function {name} of {inputs}",
            *map(self.node, fields.get(schema.FUNCTION_NODES, ())),
            f"return {self.names(fields, schema.FUNCTION_OUTPUTS)}",
            # Its tensors are no entries, so their bytes count here.
            *(f"default {self.digest(each)}" for each in fields.get(schema.FUNCTION_DEFAULTS, ())),
        ]

    def _called(self, fields: dict[int, list[Field]], numbers: tuple[int, ...]) -> str:
        """A domain, a name and an overload."""
        return ".".join(filter(None, (self._wire.text(fields.get(number)) for number in numbers)))

    def graph(self, message: Field) -> list[str]:
        wire, fields = self._wire, self._wire.grouped(message)
        inputs = [self._end(value) for value in fields.get(schema.GRAPH_INPUTS, ())]
        nodes = [self.node(node) for node in fields.get(schema.GRAPH_NODES, ())]
        outputs = []
        for value in fields.get(schema.GRAPH_OUTPUTS, ()):
            name = wire.text(wire.grouped(value).get(schema.VALUE_NAME))
            outputs.append(f"output {self._end(value)} = {self._numbers.get(name, name)}")
        return [*(f"input {text}" for text in inputs), *nodes, *outputs]

    def _end(self, value: Field) -> str:
        """An input or output of a graph: its name, and a digest of its type and shape."""
        fields = self._wire.grouped(value)
        kinds = "".join(self.digest(field) for field in fields.get(schema.VALUE_TYPE, ()))
        return f"{self._wire.text(fields.get(schema.VALUE_NAME))} of type {kinds}"

    def names(self, fields: dict[int, list[Field]], number: int) -> str:
        given = (self._wire.text([field]) for field in fields.get(number, ()))
        return ", ".join(self._numbers.get(name, name) for name in given)

    def node(self, message: Field) -> str:
        wire, node = self._wire, self._wire.grouped(message)
        operator = self._called(node, (schema.NODE_DOMAIN, schema.NODE_OP, schema.NODE_OVERLOAD))
        arguments = [self.names(node, schema.NODE_INPUTS)]
        arguments += sorted(map(self.attribute, node.get(schema.NODE_ATTRIBUTES, ())))
        for field in node.get(schema.NODE_OUTPUTS, ()):
            # A constant's name is the key under which its value is compared.
            if (name := wire.text([field])) and wire.text(node.get(schema.NODE_OP)) != "Constant":
                self._numbers[name] = f"%{next(self._count)}"
        call = f"{operator}({', '.join(filter(None, arguments))})"
        return f"{self.names(node, schema.NODE_OUTPUTS)} = {call}"

    def attribute(self, message: Field) -> str:
        wire, fields = self._wire, self._wire.grouped(message)
        parts = []
        for number, values in sorted(fields.items()):
            if number in schema.GRAPHS:
                parts += ["{" + "; ".join(self.graph(graph)) + "}" for graph in values]
            elif number in (schema.INT, schema.INTS):
                parts += map(str, wire.integers(values))
            elif number in (schema.FLOAT, schema.FLOATS):
                parts += map(str, np.frombuffer(b"".join(map(wire.octets, values)), "<f4"))
            elif number not in schema.NOT_OF_THE_PROGRAM:
                parts += map(self.digest, values)
        return f"{wire.text(fields.get(schema.ATTRIBUTE_NAME))}={' '.join(parts)}"

    def digest(self, field: Field) -> str:
        return hashlib.sha256(self._wire.octets(field)).hexdigest()[:16]
