"""The formats of --report. Each renderer is imported when it is asked for."""

from __future__ import annotations

import importlib
import json
from typing import Any

from tensordiff._base import keys
from tensordiff._model.history import History
from tensordiff._model.results import Entry, Report

from .groups import ranked

FORMATS = ("json", "tsv", "junit", "markdown", "html")


def json_text(document: dict[str, Any]) -> str:
    """One line for each entry, so that line tools work and 100,000 entries are quick."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def member(name: str, value: Any) -> str:
        if isinstance(value, list) and value:
            return f'  "{name}": [\n    ' + ",\n    ".join(map(encode, value)) + "\n  ]"
        return f'  "{name}": {encode(value)}'

    return "{\n" + ",\n".join(member(*pair) for pair in document.items()) + "\n}\n"


def render(name: str, report: Report | History, sort: str | None) -> str:
    if name == "json":
        return json_text(report.to_dict())
    if isinstance(report, History):
        return str(importlib.import_module(".html", __package__).render_history(report))
    renderer = importlib.import_module(f".{name}", __package__)
    if name != "tsv":
        return str(renderer.render(report))
    entries = list(report.entries)
    if sort == "key":
        entries.sort(key=lambda entry: keys.natural(entry.key))
    elif sort:
        entries = ranked(entries, sort)
    if report.fails_strictly:
        entries.append(Entry("--strict", "different", True, None, None, ("strict",)))
    return str(renderer.render(entries, report.trouble))
