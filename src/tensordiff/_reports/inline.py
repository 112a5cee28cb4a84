"""A report where Python shows it: printed, or in a notebook."""

from __future__ import annotations

from html import escape

from tensordiff._model.results import Report

from . import html, terminal, text


def as_text(report: Report) -> str:
    return text.as_text(terminal.render(report, terminal.View())).rstrip("\n")


def for_a_notebook(report: Report) -> str:
    """In a frame, so that the page's styles and the notebook's stay apart."""
    page = escape(html.render(report))
    style = "width: 100%; height: 44em; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
