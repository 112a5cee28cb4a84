"""Numbers and users' text as every renderer shows them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from tensordiff._base.phrases import shell_word
from tensordiff._base.records import NamedTuple

if TYPE_CHECKING:  # the command line imports this before NumPy may be
    from tensordiff._model.results import Side

VERDICT_STYLES = {
    "pass": "bold green",
    "undecided": "bold yellow",
    "fail": "bold red",
    "error": "bold red",
}


class Cut(IntEnum):
    """What a report that is longer than a screen gives up, in this order."""

    NOTHING = 0
    ASIDES = 1  # figures of what passed, and accounts of how keys were paired
    CHARTS = 2  # a trace's goes, and a curve's gets lower
    LATER_RULES = 3  # each but the first shrinks to one line
    NEVER = 4


class Line(NamedTuple):
    text: str = ""
    style: str = ""
    shown_from: Cut = Cut.NOTHING
    gone_at: Cut = Cut.NEVER


def safe(text: str) -> str:
    """Control, invisible and unencodable characters as escapes, so that text stays text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def prose(text: str, width: int, indent: int = 0, style: str = "", hang: int = 2) -> list[Line]:
    """Wrapped at spaces only, so a key is never cut."""
    rows = textwrap.wrap(
        safe(text),
        width,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Line(row, style) for row in rows]


def as_text(lines: Iterable[Line]) -> str:
    return "".join(f"{safe(line.text).rstrip()}\n" for line in lines)


def number(value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def rounded_up(value: float) -> str:
    """Three digits that are not below `value`, so that they work as a tolerance."""
    text = number(value)
    last_digit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return text if float(text) >= value else number(float(text) + last_digit)


def distinct(first: Any, second: Any) -> tuple[str, str]:
    """Two values with enough digits to tell them apart."""
    if not (isinstance(first, float) and isinstance(second, float)):
        return value_text(first), value_text(second)
    digits = next((n for n in range(5, 17) if number(first, n) != number(second, n)), 16)
    digits = 6 if first == second or math.isnan(first) else digits + 1
    return number(first, digits), number(second, digits)


def value_text(value: Any, most: int = 60) -> str:
    text = repr(value[:most] if isinstance(value, list) else value)
    if len(text) <= most:
        return text
    size = f" ({len(value):,} long)" if isinstance(value, list | str | bytes) else ""
    return f"{text[: most - 3]}...{size}"


def percent(share: float) -> str:
    """Never 100% unless all, and never 0% unless none."""
    if 0 < share < 1e-4:
        return "<0.01%"
    return ">99.9%" if 0.999 < share < 1 else f"{share * 100:.3g}%"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1000 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def type_text(side: Side) -> str:
    if side.shape is None:
        return value_text(side.value)
    encoding = f" ({side.encoding})" if side.encoding else ""
    return f"{side.dtype}{encoding} {list(side.shape)}"


def shell(args: Sequence[str]) -> str:
    return " ".join(map(shell_word, args))
