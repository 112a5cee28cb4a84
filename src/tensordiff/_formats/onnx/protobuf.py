"""Finds the fields of a protobuf message without loading their contents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import read_header
from tensordiff._tensor.source import Source

VARINT, BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int  # of the payload
    stop: int
    value: int = 0  # of a varint


class Wire:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.whole = Field(0, BYTES, 0, source.size)
        self._block, self._block_start = b"", 0

    def _peek(self, offset: int, length: int) -> bytes:
        length = min(length, self.source.size - offset)
        if not 0 <= offset - self._block_start <= len(self._block) - length:
            ahead = min(max(length, 4096, self.source.seek_cost // 16), self.source.size - offset)
            self._block, self._block_start = read_header(self.source, offset, ahead), offset
        first = offset - self._block_start
        return self._block[first : first + length]

    def _varint(self, offset: int) -> tuple[int, int]:
        value = 0
        for place, byte in enumerate(self._peek(offset, 10)):
            value |= (byte & 127) << (7 * place)
            if byte < 128:
                return value, offset + place + 1
        raise FormatError(f"cut short or damaged: no protobuf number at byte {offset:,}")

    def fields(self, message: Field) -> Iterator[Field]:
        offset = message.start
        while offset < message.stop:
            tag, start = self._varint(offset)
            wire_type, value = tag & 7, 0
            if wire_type == VARINT:
                value, stop = self._varint(start)
            elif wire_type == BYTES:
                length, start = self._varint(start)
                stop = start + length
            elif wire_type in _FIXED_SIZES:
                stop = start + _FIXED_SIZES[wire_type]
            if tag < 8 or wire_type not in (VARINT, BYTES, *_FIXED_SIZES):
                raise FormatError(f"not protobuf, or damaged at byte {offset:,}")
            self.source.check_range(start, stop - start)
            if stop > message.stop:
                raise FormatError(f"damaged: the field at byte {offset:,} overruns its message")
            yield Field(tag >> 3, wire_type, start, stop, value)
            offset = stop

    def grouped(self, message: Field) -> dict[int, list[Field]]:
        groups: dict[int, list[Field]] = {}
        for field in self.fields(message):
            groups.setdefault(field.number, []).append(field)
        return groups

    def octets(self, field: Field) -> bytes:
        return self._peek(field.start, field.stop - field.start)

    def text(self, fields: list[Field] | None) -> str:
        return self.octets(fields[-1]).decode(errors="backslashreplace") if fields else ""

    def integers(self, fields: list[Field] | None) -> list[int]:
        """A repeated int64, packed or not."""
        values = []
        for field in fields or ():
            offset = field.start
            while offset < field.stop:
                value, offset = self._varint(offset)
                values.append((value + (1 << 63)) % (1 << 64) - (1 << 63))
        return values
