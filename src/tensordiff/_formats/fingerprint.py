"""Fingerprint files: a JSON header, the sketches, and a SHA-256 of all that."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Leaf
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor import dtypes
from tensordiff._tensor.fingerprinted import FREQUENCIES, SMOOTH, Fingerprinted, Marks
from tensordiff._tensor.source import Source

from .interface import Contents, Reader, parse_json, read_header
from .recording import decode_value, encode_value

VERSION = 1
_MAGIC, _START, _SEAL = b"TDFP\r\n\0\0", 16, 32
_SKETCH = np.dtype([("pairs", "<c16", FREQUENCIES**2), ("smooth", "<c8", 2 * SMOOTH)])
_SPREAD = (int, int, int, int, float, float, float, float)
_LARGEST = 1 << 31


def encoded(leaves: Mapping[str, Leaf], warnings: Sequence[str]) -> bytes:
    entries, sketches = [], []
    for key, leaf in leaves.items():
        if isinstance(leaf, Fingerprinted):
            digest, checks, sketch, spread = leaf.marks
            dtype = leaf.dtype if leaf.element_type.numeric else leaf.element_type.storage.str
            described = {"dtype": dtype, "shape": leaf.shape, "digest": digest, "checks": checks}
            entries.append({"key": key, **described, "spread": list(map(str, spread))})
            with np.errstate(over="ignore"):
                sketches.append(
                    np.array(tuple(np.split(sketch, [FREQUENCIES**2])), _SKETCH).tobytes()
                )
        else:
            entries.append({"key": key, **encode_value(leaf)})
    document = {"version": VERSION, "warnings": list(warnings), "entries": entries}
    header = json.dumps(document, separators=(",", ":")).encode()
    body = b"".join([_MAGIC, len(header).to_bytes(8, "little"), header, *sketches])
    return body + hashlib.sha256(body).digest()


def _tensor(entry: dict[str, Any], sketch: Any) -> Fingerprinted:
    spread = tuple(kind(text) for kind, text in zip(_SPREAD, entry["spread"], strict=True))
    first, second = map(int, entry["checks"])
    name = entry["dtype"]
    element = dtypes.from_numpy(np.dtype(name)) if name[0] in "<>|" else dtypes.named(name)
    if not 0 <= min(first, second) <= max(first, second) < 1 << 25:
        raise FormatError(f"the checks of {entry['key']} are not valid")
    return Fingerprinted(
        entry["shape"], element, Marks(str(entry["digest"]), (first, second), sketch, spread)
    )


def _read(source: Source) -> Contents:
    if source.size > _LARGEST or source.read(0, len(_MAGIC)) != _MAGIC:
        raise FormatError("not a fingerprint")
    body = source.read(0, max(source.size - _SEAL, _START))
    if hashlib.sha256(body).digest() != source.read(len(body), _SEAL):
        raise FormatError("cut short or damaged: its checksum does not match")
    length = int.from_bytes(body[len(_MAGIC) : _START], "little")
    header = parse_json(read_header(source, _START, length))
    if header["version"] != VERSION:
        raise FormatError(f"a fingerprint of version {header['version']}; upgrade tensordiff")
    stored = np.frombuffer(body, _SKETCH, offset=_START + length)
    sketches = list(np.hstack([stored["pairs"], stored["smooth"]]))[::-1]
    root = {
        entry["key"]: _tensor(entry, sketches.pop()) if "digest" in entry else decode_value(entry)
        for entry in header["entries"]
    }
    if sketches or len(root) < len(header["entries"]):
        raise FormatError("its entries do not fit its sketches")
    notices = [Notice(Code.NOTE, str(text)) for text in header["warnings"]]
    return Contents(root, arbitrary_order=True, _notices=notices)


READER = Reader("fingerprint", _read, (".tdfp",), lambda source, head: head.startswith(_MAGIC))
