"""The formats of --report. Each renderer is imported when it is asked for."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from tensordiff._model.comparison import Comparison

if TYPE_CHECKING:
    from tensordiff._model.history import History

FORMATS = ("json", "tsv", "junit", "markdown", "html")


def json_text(document: dict[str, Any]) -> str:
    """One line for each entry, so that line tools work and 100,000 entries are quick."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def member(name: str, value: Any) -> str:
        if isinstance(value, list) and value:
            return f'  "{name}": [\n    ' + ",\n    ".join(map(encode, value)) + "\n  ]"
        return f'  "{name}": {encode(value)}'

    return "{\n" + ",\n".join(member(*pair) for pair in document.items()) + "\n}\n"


def render(name: str, report: Comparison | History, sort: str | None) -> str:
    if name == "json":
        return json_text(report.to_dict())
    if not isinstance(report, Comparison):
        from . import history_html

        return history_html.render(report)
    if name == "html":
        from . import html

        return html.render(report)
    from . import junit, markdown, tsv

    if name == "tsv":
        return tsv.render(report, sort)
    return junit.render(report) if name == "junit" else markdown.render(report)
