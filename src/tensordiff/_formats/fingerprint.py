"""Fingerprint files: a JSON header, the sketches, and a SHA-256 of all that."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import UNKNOWN_FORMAT, FilePrint, Leaf, Packaging, Program
from tensordiff._model.original import Original
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import Notice, warning_texts
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.fingerprinted import (
    FREQUENCIES,
    SIGNS,
    SMOOTH,
    Band,
    Fingerprinted,
    Marks,
    band_axis,
)
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import checked_shape

from .built_in import FINGERPRINT_MAGIC
from .interface import Contents, parse_json, read_header
from .recording import decode_value, encode_value

VERSION = 2
_START, _SEAL = 16, 32
_SKETCHES = {
    1: np.dtype([("pairs", "<c16", FREQUENCIES**2), ("smooth", "<c8", 2 * SMOOTH)]),
    2: np.dtype([("sketch", "<c8", FREQUENCIES**2 + 2 * SMOOTH), ("signed", "<f8", SIGNS**2)]),
}
_OF_A_BAND = np.dtype([("sketch", "<c8", FREQUENCIES**2 + 2 * SMOOTH)])
_SPREAD = (int, int, int, int, float, float, float, float)
# The files of diffusers once added their name to their keys.
_PREFIX_OF_VERSION_1 = re.compile(r"(^|/)diffusion_pytorch_model/")
_LARGEST = 1 << 31


def encoded(
    leaves: Mapping[str, Leaf],
    metadata: Mapping[str, str],
    original: Original,
    notices: Sequence[Notice],
) -> bytes:
    entries, sketches, of_bands = [], [], list[bytes]()
    for about, leaf in _with_replicas(leaves, original):
        if isinstance(leaf, Fingerprinted):
            entries.append(about | _entry_of(leaf))
            sketches.append(_sketches_of(leaf.marks))
            of_bands += (_sketch_of_band(band.marks) for band in leaf.marks.bands)
        else:
            entries.append(about | encode_value(leaf))
    doubts = [notice for notice in notices if notice.code.fate is Fate.UNDECIDED]
    document = {
        "version": VERSION,
        "warnings": warning_texts(notice for notice in notices if notice not in doubts),
        "undecided": [
            {"code": each.code, "text": each.text, "keys": each.keys, "label": each.label}
            for each in doubts
        ],
        "entries": entries,
        "metadata": dict(sorted(metadata.items())),
        "side_files": {path: kept._asdict() for path, kept in sorted(original.file_prints.items())},
        "programs": {key: [each.kind, each.digest] for key, each in original.programs.items()},
        "weight_files": sorted(original.packaging.weight_files),
        # Only where it matters, so that the same values give the same file.
        "formats": sorted(original.packaging.formats) if metadata else [],
    }
    header = json.dumps(document, separators=(",", ":")).encode()
    body = b"".join(
        [FINGERPRINT_MAGIC, len(header).to_bytes(8, "little"), header, *sketches, *of_bands]
    )
    return body + hashlib.sha256(body).digest()


def _with_replicas(
    leaves: Mapping[str, Leaf], original: Original
) -> Iterator[tuple[dict[str, Any], Leaf]]:
    for key, leaf in leaves.items():
        about = {"key": key, "owner": original.owners.get(key), "extra": original.extras.get(key)}
        yield {name: value for name, value in about.items() if value is not None}, leaf
        for rank, copy in original.replicas.get(key, {}).items():
            yield {"key": key, "replica": rank}, copy


def _entry_of(tensor: Fingerprinted) -> dict[str, Any]:
    marks = tensor.marks
    bands = [{"stop": band.stop, **_exact_parts_of(band.marks)} for band in marks.bands]
    return {
        "dtype": tensor.dtype if tensor.element_type.numeric else tensor.element_type.storage.str,
        "shape": tensor.shape,
        "digest": marks.digest,
        **_exact_parts_of(marks),
        **({"bands": bands} if bands else {}),
    }


def _exact_parts_of(marks: Marks) -> dict[str, Any]:
    return {"checks": marks.checks, "spread": list(map(str, marks.spread))}


def _unit_of(spread: Sequence[float]) -> float:
    """The power of two in which a sketch is stored, so that complex64 has the range for it."""
    peak = max(abs(spread[4]), abs(spread[5]))
    return math.ldexp(1, max(math.frexp(peak)[1] - 1, -1000)) if 0 < peak < math.inf else 1.0


def _sketches_of(marks: Marks) -> bytes:
    if marks.signed is None:
        raise FormatError(
            "a version 1 fingerprint cannot be upgraded; fingerprint its source again"
        )
    with np.errstate(all="ignore"):
        both = marks.sketch / _unit_of(marks.spread), marks.signed
        return np.array(both, _SKETCHES[VERSION]).tobytes()


def _sketch_of_band(marks: Marks) -> bytes:
    with np.errstate(all="ignore"):
        return np.array((marks.sketch / _unit_of(marks.spread),), _OF_A_BAND).tobytes()


def _exact_parts_in(
    entry: dict[str, Any], key: str, shape: Shape, is_numeric: bool = True
) -> tuple[tuple[int, int], tuple[float, ...]]:
    spread = tuple(kind(text) for kind, text in zip(_SPREAD, entry["spread"], strict=True))
    first, second = map(int, entry["checks"])
    if not 0 <= min(first, second) <= max(first, second) < 1 << 25:
        raise FormatError(f"the checks of {key} are not valid")
    finite, nan, inf, zeros = spread[:4]
    counted = math.prod(shape) if is_numeric else 0
    if min(spread[:4]) < 0 or zeros > finite or finite + nan + inf != counted:
        raise FormatError(f"the counts of {key} do not fit its shape, {list(shape)}")
    return (first, second), spread


def _bands(entry: dict[str, Any], shape: Shape, sketches: list[Any]) -> Iterator[Band]:
    axis, start = band_axis(shape), 0
    for band in entry.get("bands", ()):
        stop = band["stop"]
        if not (shape and type(stop) is int and start < stop <= shape[axis]):
            raise FormatError(f"the bands of {entry['key']} do not fit its shape, {list(shape)}")
        its_shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
        checks, spread = _exact_parts_in(band, entry["key"], its_shape)
        with np.errstate(all="ignore"):
            sketch = sketches.pop()["sketch"].astype(complex) * _unit_of(spread)
        yield Band(stop, Marks(None, checks, sketch, spread))
        start = stop


def _tensor(entry: dict[str, Any], stored: Any, of_bands: list[Any], version: int) -> Fingerprinted:
    name, shape = entry["dtype"], checked_shape(entry["shape"])
    element = dtypes.from_numpy(np.dtype(name)) if name[0] in "<>|" else dtypes.named(name)
    checks, spread = _exact_parts_in(entry, entry["key"], shape, element.numeric)
    with np.errstate(all="ignore"):
        if version == 1:
            sketch, signed = np.hstack([stored["pairs"], stored["smooth"]]), None
        else:
            sketch, signed = stored["sketch"].astype(complex) * _unit_of(spread), stored["signed"]
    bands = tuple(_bands(entry, shape, of_bands))
    marks = Marks(str(entry["digest"]), checks, sketch, spread, signed, bands)
    return Fingerprinted(shape, element, marks)


def read(source: Source) -> Contents:
    if source.size > _LARGEST or source.read(0, len(FINGERPRINT_MAGIC)) != FINGERPRINT_MAGIC:
        raise FormatError("not a fingerprint")
    body = source.read(0, max(source.size - _SEAL, _START))
    if hashlib.sha256(body).digest() != source.read(len(body), _SEAL):
        raise FormatError("cut short or damaged: its checksum does not match")
    length = int.from_bytes(body[len(FINGERPRINT_MAGIC) : _START], "little")
    header = parse_json(read_header(source, _START, length))
    if (version := header["version"]) not in _SKETCHES:
        raise FormatError(f"a fingerprint of version {version}; upgrade tensordiff")
    tensors = [entry for entry in header["entries"] if "digest" in entry]
    start = _START + length
    middle = start + len(tensors) * _SKETCHES[version].itemsize
    if len(body) != middle + sum(len(t.get("bands", ())) for t in tensors) * _OF_A_BAND.itemsize:
        raise FormatError("its entries do not fit its sketches")
    sketches = list(np.frombuffer(body, _SKETCHES[version], len(tensors), start))[::-1]
    of_bands = list(np.frombuffer(body[middle:], _OF_A_BAND))[::-1]
    root: dict[str, Leaf] = {}
    original = _original_in(header) if version > 1 else Original(Packaging(is_known=False))
    for entry in header["entries"]:
        key = entry["key"] if version > 1 else _PREFIX_OF_VERSION_1.sub(r"\1", entry["key"])
        is_tensor = "digest" in entry
        leaf = (
            _tensor(entry, sketches.pop(), of_bands, version) if is_tensor else decode_value(entry)
        )
        if "replica" in entry and key in root:
            original.replicas.setdefault(key, {})[str(entry["replica"])] = leaf
        elif key in root:
            raise FormatError(f"it holds {key} twice")
        else:
            root[key] = leaf
            original.owners |= {key: str(entry["owner"])} if "owner" in entry else {}
            original.extras |= {key: str(entry["extra"])} if "extra" in entry else {}
    notices = [Notice(Code.NOTE, str(text)) for text in header["warnings"]]
    notices += map(_doubt, header.get("undecided", ()))
    metadata = {key: str(value) for key, value in header.get("metadata", {}).items()}
    return Contents(
        root, metadata=metadata, arbitrary_order=True, _notices=notices, _original=original
    )


def _original_in(header: dict[str, Any]) -> Original:
    return Original(
        Packaging(
            frozenset(map(str, header["weight_files"])),
            frozenset(map(str, header["formats"] or [UNKNOWN_FORMAT])),
        ),
        file_prints={
            path: FilePrint(int(kept["size"]), str(kept["digest"]), kept["document"])
            for path, kept in header["side_files"].items()
        },
        programs={
            key: Program(str(kind), None, str(digest))
            for key, (kind, digest) in header["programs"].items()
        },
    )


def _doubt(stored: dict[str, Any]) -> Notice:
    """It stays undecided, also if this release does not know its code."""
    known = (code for code in Code if code == stored["code"] and code.fate is Fate.UNDECIDED)
    keys = tuple(map(str, stored["keys"]))
    code = next(known, Code.PARTLY_READ) if keys else Code.PARTLY_READ
    return Notice(code, str(stored["text"]), keys=keys, label=str(stored["label"]))
