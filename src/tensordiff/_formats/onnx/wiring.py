"""The nodes of an ONNX model's main graph, with their names and their exporter's notes."""

from __future__ import annotations

from tensordiff._model.dump import Operation, Wiring
from tensordiff._tensor.source import Source

from . import schema
from .protobuf import Field, Wire


def wiring_of(source: Source) -> Wiring:
    wire, operations, notes = Wire(source), [], {}
    for graph in map(wire.grouped, wire.grouped(wire.whole)[schema.MODEL_GRAPH]):
        operations += [_operation(wire, node) for node in graph.get(schema.GRAPH_NODES, ())]
        for value in map(wire.grouped, graph.get(schema.GRAPH_VALUES, ())):
            if its_notes := _notes(wire, value.get(schema.VALUE_METADATA, [])):
                notes[wire.text(value.get(schema.VALUE_NAME))] = its_notes
    return Wiring(operations, notes)


def _operation(wire: Wire, message: Field) -> Operation:
    node = wire.grouped(message)
    numbers = {
        wire.text(attribute.get(schema.ATTRIBUTE_NAME)): number
        for attribute in map(wire.grouped, node.get(schema.NODE_ATTRIBUTES, ()))
        for number in wire.integers(attribute.get(schema.INT))
    }
    return Operation(
        wire.text(node.get(schema.NODE_OP)),
        wire.text(node.get(schema.NODE_NAME)),
        [wire.text([field]) for field in node.get(schema.NODE_INPUTS, ())],
        wire.text(node.get(schema.NODE_OUTPUTS, [])[:1]),
        numbers,
        _notes(wire, node.get(schema.NODE_METADATA, [])),
    )


def _notes(wire: Wire, entries: list[Field]) -> dict[str, str]:
    return {
        wire.text(entry.get(schema.METADATA_KEY)): wire.text(entry.get(schema.METADATA_VALUE))
        for entry in map(wire.grouped, entries)
    }
