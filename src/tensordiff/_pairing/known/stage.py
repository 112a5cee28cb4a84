"""The stage that applies each framework's table, to whichever side is of that framework."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Sides
from tensordiff._pairing.request import Request


def apply_known_layouts(sides: Sides, request: Request) -> Staged[Sides]:
    if not request.options.uses_known_layouts or sides.expected.keys() == sides.actual.keys():
        return Staged(sides)
    from . import diffusers, flax, keras, megatron, onnx, reference_llama
    from .side import Side

    expected = Side("expected", dict(sides.expected), request.expected, request.options)
    actual = Side("actual", dict(sides.actual), request.actual, request.options)
    notices: list[Notice] = []
    # Each leaves its side in torch's terms, so that a later one can be held against it.
    for framework in (flax, keras, diffusers, megatron, reference_llama, onnx):
        in_expected, in_actual = framework.recognises(expected), framework.recognises(actual)
        if in_expected != in_actual:
            own, other = (expected, actual) if in_expected else (actual, expected)
            notices += framework.convert(own, other)
    return Staged(replace(sides, expected=expected.members, actual=actual.members), notices)
