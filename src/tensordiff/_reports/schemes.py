"""What each quantization scheme cost."""

from __future__ import annotations

from tensordiff._base.phrases import counted
from tensordiff._model.comparison import Comparison

from .text import number


def scheme_texts(report: Comparison, most_hurt: int = 2) -> list[str]:
    """A line for each scheme, the coarsest first. Tensors that fail have their own section."""
    errors: dict[str, list[tuple[float, str]]] = {}
    for entry in report.entries:
        if entry.quantization and entry.stats and not entry.failed:
            found = errors.setdefault(entry.quantization.scheme, [])
            found.append((entry.stats.rel_l2 or 0.0, entry.key))
    rows = []
    for scheme, found in errors.items():
        found.sort(key=lambda each: -each[0])
        typical = found[len(found) // 2][0]
        text = f"{scheme}: {counted(len(found), 'tensor')}"
        if not found[0][0]:
            text += ", exact"
        elif len(found) == 1:
            text += f", rel L2 {number(typical)} ({found[0][1]})"
        else:
            worst = ", ".join(f"{key} ({number(error)})" for error, key in found[:most_hurt])
            text += f", typical rel L2 {number(typical)}; hurt most: {worst}"
        rows.append((typical, text))
    return [text for _, text in sorted(rows, reverse=True)]
