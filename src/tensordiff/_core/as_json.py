"""Results as strict JSON values."""

from __future__ import annotations

import math
from typing import Any

from .results import Entry, Listed, Listing, Report, Side

SCHEMA_VERSION = 1
_AS_IS = frozenset({type(None), bool, int, str})


def as_json(value: Any) -> Any:
    kind = type(value)
    if kind in _AS_IS:
        return value
    if kind is float:
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [as_json(child) for child in value]
    if isinstance(value, dict):
        return {str(key): as_json(child) for key, child in value.items()}
    if hasattr(kind, "__dataclass_fields__"):
        return {name: as_json(getattr(value, name)) for name in kind.__slots__}
    return repr(value) if isinstance(value, bytes) else str(value)


def _side(side: Side | None, unreadable: bool) -> dict[str, Any] | None:
    if side is None:
        return None
    fields: dict[str, Any] = {"key": side.key, "file": side.file}
    if side.shape is not None:
        fields |= {"dtype": side.dtype, "shape": list(side.shape)}
    elif not unreadable:
        fields["value"] = as_json(side.value)
    if side.encoding:
        fields["encoding"] = side.encoding
    if side.transforms:
        fields["transforms"] = list(side.transforms)
    if side.mean is not None:
        fields["mean"] = as_json(side.mean)
    return fields


def _entry(entry: Entry) -> dict[str, Any]:
    fields = {"key": entry.key, "status": entry.status, "failed": entry.failed}
    fields["expected"] = _side(entry.expected, entry.error is not None)
    fields["actual"] = _side(entry.actual, entry.error is not None)
    for name in ("reasons", "tolerance", "stats", "logits", "trace", "findings", "error"):
        fields[name] = as_json(getattr(entry, name))
    return fields


def report_as_json(report: Report) -> dict[str, Any]:
    names = (
        *("skipped", "suggestions", "first_divergence", "trace"),
        *("warnings", "left_out", "structure_only", "trouble"),
    )
    return {
        "schema_version": SCHEMA_VERSION,
        "ok": report.ok,
        "expected": report.expected,
        "actual": report.actual,
        "summary": report.summary,
        "entries": [_entry(entry) for entry in report.entries],
        **{name: as_json(getattr(report, name)) for name in names},
    }


def _listed(entry: Listed) -> dict[str, Any]:
    fields = _side(entry.side, entry.error is not None) or {}
    extras = {"nbytes": entry.nbytes, "stats": as_json(entry.stats), "error": entry.error}
    return fields | {name: value for name, value in extras.items() if value is not None}


def listing_as_json(listing: Listing) -> dict[str, Any]:
    names = ("skipped", "warnings", "left_out", "metadata")
    return {
        "schema_version": SCHEMA_VERSION,
        "entries": [_listed(entry) for entry in listing.entries],
        **{name: as_json(getattr(listing, name)) for name in names},
    }
