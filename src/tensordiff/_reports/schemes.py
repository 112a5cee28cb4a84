"""What each quantization scheme cost."""

from __future__ import annotations

from tensordiff._base.phrases import counted
from tensordiff._model.comparison import Comparison

from .text import number


def scheme_texts(report: Comparison, most_hurt: int = 1) -> list[str]:
    """A line for each scheme, the coarsest first. Tensors that fail have their own section."""
    errors: dict[str, list[tuple[float, str]]] = {}
    for entry in report.entries:
        if entry.quantization and entry.stats and not entry.failed:
            found = errors.setdefault(entry.quantization.scheme, [])
            found.append((entry.stats.rel_l2 or 0.0, entry.key))
    rows = []
    for scheme, found in errors.items():
        sizes = sorted(error for error, _ in found)
        if sizes[-1]:
            typical = sizes[(len(sizes) - 1) // 2]
            how = f"{'typical ' if sizes[1:] else ''}rel L2 {number(typical)}"
            rows.append((typical, f"{scheme}: {counted(len(sizes), 'tensor')}, {how}"))
    texts = [text for _, text in sorted(rows, reverse=True)]
    hurt = sorted((each for found in errors.values() for each in found if each[0]), reverse=True)
    if len(hurt) > 1:
        worst = ", ".join(f"{key} ({number(error)})" for error, key in hurt[:most_hurt])
        texts.append(f"largest error: {worst}")
    return texts
