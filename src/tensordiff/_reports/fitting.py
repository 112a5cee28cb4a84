"""Shortens a terminal report until it fits one screen. No problem or warning is ever cut."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .text import Cut, Line

SCREEN_LINES = 24


def cut_at(cut: Cut, lines: Iterable[Line], instead: Iterable[Line] = ()) -> list[Line]:
    """Marks lines that a long report does without, and any that then take their place."""
    return [
        *(line._replace(gone_at=cut) for line in lines),
        *(line._replace(shown_from=cut) for line in instead),
    ]


def joined(sections: Sequence[Sequence[Line]], cut: Cut = Cut.NOTHING) -> list[Line]:
    """With an empty line between the sections that have anything left."""
    lines: list[Line] = []
    for section in sections:
        if left := [line for line in section if line.shown_from <= cut < line.gone_at]:
            lines += [Line(), *left]
    return lines[1:]


def fitted(sections: Sequence[Sequence[Line]]) -> list[Line]:
    """With as few cuts as make it fit, or else with all of them."""
    for cut in (Cut.NOTHING, Cut.ASIDES, Cut.CHARTS, Cut.LATER_RULES):
        if len(lines := joined(sections, cut)) <= SCREEN_LINES:
            break
    return lines
