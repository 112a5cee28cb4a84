"""TensorBoard's event files as series. Its own package decodes the events."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError, require
from tensordiff._base.phrases import some
from tensordiff._formats.interface import Contents, read_header
from tensordiff._formats.text.curves import check_size, contents_of
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source

_FRAME = struct.Struct("<QI")  # a record's length, and the checksum of that length
_CHECKSUM = struct.Struct("<I")


def read_events(sources: Sequence[Source]) -> Contents:
    """The files of one run, the oldest first. A resumed run has several."""
    events = require("tensorboard.compat.proto.event_pb2", "tensorboard")
    checksum = require("tensorboard.summary.writer.record_writer", "tensorboard").masked_crc32c
    metrics: dict[str, tuple[list[int], list[float]]] = {}
    others, warnings, count = dict[str, None](), list[str](), 0
    for source in sources:
        for data, stated in _records(source, checksum, warnings):
            event = events.Event.FromString(data)
            for value in event.summary.value:
                if not (figures := _figures(value)):
                    others[value.tag] = None
                elif checksum(data) != stated:  # it is slow, so pictures go unchecked
                    raise FormatError(f"its event for step {event.step:,} is damaged")
                for name, figure in figures.items():
                    steps, values = metrics.setdefault(name, ([], []))
                    steps.append(event.step)
                    values.append(figure)
                check_size(count := count + len(figures))
    text = f"text, images and audio are not compared: {some(list(others))}"
    notices = [Notice(Code.NOTE, text)] if others else []
    contents = contents_of(metrics, "step", {}) if metrics else Contents({})
    return replace(contents, warnings=warnings, _notices=notices)


def _records(source: Source, checksum: Any, warnings: list[str]) -> Iterator[tuple[bytes, int]]:
    offset = 0
    while offset + _FRAME.size <= source.size:
        frame = source.read(offset, _FRAME.size)
        length, of_the_length = _FRAME.unpack(frame)
        if checksum(frame[:8]) != of_the_length:
            raise FormatError(f"its record at byte {offset:,} is damaged")
        end = offset + _FRAME.size + length + _CHECKSUM.size
        if end > source.size:
            break
        record = read_header(source, offset + _FRAME.size, length + _CHECKSUM.size)
        yield record[:length], _CHECKSUM.unpack(record[length:])[0]
        offset = end
    if offset < source.size:
        warnings.append("its last event is cut short; is the run still writing?")


def _figures(value: Any) -> dict[str, float]:
    """A scalar, or a few figures that stand for a histogram or a tensor."""
    tag = value.tag
    if value.HasField("simple_value"):
        return {tag: _shortest(np.float32(value.simple_value))}
    if value.HasField("histo"):
        return _outline(tag, value.histo.min, value.histo.max, value.histo.sum_squares)
    if not value.HasField("tensor"):
        return {}
    _check_tensor(value.tensor)
    array = require("tensorboard.util.tensor_util", "tensorboard").make_ndarray(value.tensor)
    if array.dtype.kind not in "biuf" or not array.size:
        return {}
    if array.size == 1:
        return {tag: _shortest(array.reshape(-1)[0])}
    values = array.astype(np.float64).reshape(-1)
    by_position = {f"{tag}/sum_by_position": values @ np.linspace(0, 1, len(values))}
    return _outline(tag, values.min(), values.max(), values @ values) | by_position


def _check_tensor(tensor: Any) -> None:
    """One stored number may stand for a tensor of any size."""
    size = 1
    for axis in tensor.tensor_shape.dim:
        check_size(size := size * max(axis.size, 1))


def _outline(tag: str, low: float, high: float, squares: float) -> dict[str, float]:
    return {f"{tag}/min": low, f"{tag}/max": high, f"{tag}/sum_squares": squares}


def _shortest(number: np.generic) -> float:
    """2.3456 in float32 is 2.3456 again, so that its digits show how it was rounded."""
    return float(str(number)) if isinstance(number, np.floating) else float(number.item())
