"""--dequantize: what a quantizer has added to one side, such as the scales of activations.

Where both sides have such a tensor, it is compared like any other. Alone, it has to be sound.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Addition, Dump
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Staged
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor, value_chunks

from .members import Match, Member, Members, Sides, items_of
from .request import Request

_NAMES = {
    Addition.SCALE: "positive scales of activations",
    Addition.ZERO_POINT: "zero points of activations",
    Addition.ZERO_BIAS: "biases of zeros",
    Addition.SHAPE: "shapes that the quantizer added to the graph",
}
_FLAWS = {
    Addition.SCALE: "a scale has to be finite and positive, and this one holds {}",
    Addition.ZERO_POINT: "a zero point has to be finite, and this one holds {}",
}


def against_a_source(sides: Sides, request: Request) -> Staged[Sides]:
    """Where only one side has any, they need not wait for names to be inferred, and disturb it."""
    if request.expected.additions and request.actual.additions:
        return Staged(sides)
    # A bias may yet find its partner under another name.
    return _checked(sides, request, set(Addition) - {Addition.ZERO_BIAS})


def without_a_partner(sides: Sides, request: Request) -> Staged[Sides]:
    return _checked(sides, request, set(Addition))


def _checked(sides: Sides, request: Request, kinds: set[Addition]) -> Staged[Sides]:
    """Takes the sound ones out. The others stay, and fail as keys that only one side has."""
    if not (request.expected.additions or request.actual.additions):
        return Staged(sides)
    sound: dict[Addition, list[Match]] = {}
    notes = dict(sides.notes)

    def rest(own: Members, other: Members, dump: Dump, others_dump: Dump) -> Members:
        kept, kept_by_other = dict(own), set(map(_last_word, others_dump.additions))
        for key, member in own.items():
            kind = None if key in other else _kind_of(member, dump)
            if kind is None or kind not in kinds:
                continue
            if kind in _FLAWS and _last_word(key) in kept_by_other:
                continue  # the other side has them for other layers, so it has lost this one
            if (flaw := _first_flaw(member, kind)) is None:
                match = Match(key, sides.expected.get(key), sides.actual.get(key))
                sound.setdefault(kind, []).append(match)
                del kept[key]
            elif kind in _FLAWS:
                notes[key] = Finding("bad_scale", _FLAWS[kind].format(flaw))
        return kept

    expected = rest(sides.expected, sides.actual, request.expected, request.actual)
    actual = rest(sides.actual, sides.expected, request.actual, request.expected)
    notices = [
        request.left_out(Code.ADDED_BY_THE_QUANTIZER, f"{_NAMES[kind]} on one side only", matches)
        for kind, matches in sound.items()
    ]
    return Staged(replace(sides, expected=expected, actual=actual, notes=notes), notices)


def _last_word(key: str) -> str:
    return key.rpartition(".")[2]


def _kind_of(member: Member, dump: Dump) -> Addition | None:
    kinds = {dump.additions.get(item.key) for item in items_of(member)}
    return kinds.pop() if len(kinds) == 1 else None


def _first_flaw(member: Member, kind: Addition) -> str | None:
    """Words for the first value that a sound one would not hold."""
    for item in items_of(member):
        tensor = item.leaf
        if not (isinstance(tensor, Tensor) and tensor.element_type.numeric and tensor.size):
            return "no number"
        try:
            for values in value_chunks(tensor):
                if len(wrong := values[~_are_sound(values, kind)]):
                    return f"{wrong[0]:g}"
        except FormatError as error:
            return f"nothing that can be read ({error})"
    return None


def _are_sound(values: Array, kind: Addition) -> Array:
    if kind is Addition.ZERO_BIAS:
        return values == 0
    return np.isfinite(values) & (values > 0 if kind is Addition.SCALE else True)
