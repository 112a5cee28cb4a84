"""A comparison as Python users hold it: it prints itself, and is true only if it passed."""

from __future__ import annotations

from dataclasses import fields

from tensordiff._model.comparison import Comparison


class Report(Comparison):
    @classmethod
    def _of(cls, comparison: Comparison) -> Report:
        return cls(**{each.name: getattr(comparison, each.name) for each in fields(comparison)})

    def __bool__(self) -> bool:
        # `assert compare(...)` must not pass just because a report exists.
        return self.ok

    def __str__(self) -> str:
        """What the terminal shows."""
        from tensordiff._reports import terminal
        from tensordiff._reports.text import as_text

        return as_text(terminal.render(self, terminal.View())).rstrip("\n")

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's stay apart."""
        from html import escape

        from tensordiff._reports import html

        style = "width: 100%; height: 44em; border: 0"
        page = escape(html.render(self))
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.summary.items() if count)
        return f"<Report {self.verdict}, ok={self.ok}: {counts or 'no entries'}>"
