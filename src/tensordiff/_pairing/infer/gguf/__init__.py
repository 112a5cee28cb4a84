"""A Hugging Face model against its GGUF: llama.cpp's names, transforms and fields are required."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._model.dump import Dump, Item
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Members, Sides
from tensordiff._pairing.request import Request
from tensordiff._tensor.tensor import Tensor


def gguf_fields(members: Members, dump: Dump) -> dict[str, Item]:
    """The plain values of a side's GGUF files."""
    files = dump.files_of("GGUF")
    return {
        key: item
        for key, item in (members.items() if files else ())
        if isinstance(item, Item) and item.file in files and not item.error
        if not isinstance(item.leaf, Tensor)
    }


def pair_gguf(sides: Sides, request: Request) -> Staged[Sides]:
    """--auto-pair pairs the tensors. --dequantize alone also checks the fields, since it leaves
    out those that stay unpaired."""
    if not (request.options.uses_known_layouts or request.options.dequantize):
        return Staged(sides)
    in_expected = gguf_fields(sides.expected, request.expected)
    in_actual = gguf_fields(sides.actual, request.actual)
    if bool(in_expected) == bool(in_actual):
        return Staged(sides)
    from .conversion import Conversion
    from .stage import pair

    expected, actual = dict(sides.expected), dict(sides.actual)
    conversion = Conversion(expected, actual, request, in_expected or in_actual, bool(in_actual))
    notices = list(pair(conversion))
    notes = {**sides.notes, **conversion.notes}
    paired = replace(sides, expected=expected, actual=actual, notes=notes, has_fixed_names=True)
    return Staged(paired, notices)
