"""Recordings: files of tensors, and a manifest that lists them in the order they were made."""

from __future__ import annotations

import math
from typing import Any

from .._core.dump import Fault, Symbol
from .._core.errors import FormatError, cause_of
from .._core.source import Source
from . import numpy, safetensors
from .damage import explained
from .interface import Contents, Reader, parse_json, read_header

MANIFEST = "tensordiff.jsonl"
FORMAT = "tensordiff-recording"
VERSION = 1
_DECODERS: dict[str, Any] = {
    "symbol": Symbol,
    "bytes": bytes.fromhex,
    "complex": complex,
    "float": float,
}


def read_events(source: Source) -> tuple[list[dict[str, Any]], bool]:
    """The lines after the first, and whether the writer got to its end."""
    *lines, torn = read_header(source, 0, source.size).split(b"\n")
    if torn.rstrip().endswith(b"}"):
        lines, torn = [*lines, torn], b""
    header, *events = [parse_json(line) for line in lines if line.strip()] or [{}]
    if (
        not all(isinstance(line, dict) for line in (header, *events))
        or header.get("format") != FORMAT
    ):
        raise FormatError("not the manifest of a recording")
    if header.get("version") != VERSION:
        raise FormatError(f"a recording of version {header.get('version')}; upgrade tensordiff")
    complete = bool(events) and not torn.strip() and events[-1].get("complete") is True
    return events, complete


def _read(source: Source) -> Contents:
    events, complete = read_events(source)
    root: dict[str, Any] = {}
    claims, warnings = [], []
    for event in events:
        if "warning" in event:
            warnings.append(str(event["warning"]))
        if "key" not in event:
            continue
        if event["key"] in root:
            raise FormatError(f"it lists {event['key']} twice")
        if "file" in event:
            claims.append(event["file"])
        root[event["key"]] = (
            _tensor(source, event["file"]) if "file" in event else _decode_value(event)
        )
    if not complete:
        warnings.append("the recording is incomplete: the run stopped before its end")
    return Contents(root, ordered=True, claims=claims, name="", warnings=warnings)


def encode_value(value: Any) -> dict[str, Any]:
    """A plain value as JSON, with a `type` where JSON has none for it."""
    if isinstance(value, Symbol):
        return {"type": "symbol", "value": str(value)}
    if isinstance(value, bytes):
        return {"type": "bytes", "value": value.hex()}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {"type": type(value).__name__, "value": repr(value)}
    if isinstance(value, list):
        return {"type": "list", "value": [encode_value(child) for child in value]}
    return {"value": value}


def _decode_value(event: dict[str, Any]) -> Any:
    if event.get("type") == "list":
        return [_decode_value(child) for child in event["value"]]
    return _DECODERS[event["type"]](event["value"]) if "type" in event else event["value"]


def _tensor(manifest: Source, file: str) -> Any:
    try:
        if file.endswith(".npy"):
            return explained(numpy.NPY, manifest.sibling(file)).root
        tensors = explained(safetensors.READER, manifest.sibling(file)).root
        if len(tensors) != 1:
            raise FormatError("it should hold one tensor")
        return next(iter(tensors.values()))
    except (FormatError, OSError) as error:
        return Fault(f"{file}: {cause_of(error)}")


READER = Reader("recording", _read, filenames=(MANIFEST,), gathers=True)
