"""Small pieces of wording that findings, warnings and reports share."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    """`a, b, c and 4 more`."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Rising numbers as (first, last) of each unbroken run."""
    found: list[tuple[int, int]] = []
    for number in numbers:
        if found and found[-1][1] == number - 1:
            found[-1] = found[-1][0], number
        else:
            found.append((number, number))
    return found


def spans(numbers: Iterable[int]) -> list[str]:
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs(numbers)]


def shell_word(text: str) -> str:
    """Quoted so that a shell gives back this very text, and so that all of it can be printed."""
    if text.isprintable():
        return shlex.quote(text)
    octets = text.encode(errors="surrogateescape" if _is_a_path(text) else "surrogatepass")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\x{b:02x}" for b in octets)
    return f"$'{''.join(plain)}'"


def _is_a_path(text: str) -> bool:
    """Whether its surrogates, if any, stand for bytes that were not UTF-8."""
    return not re.search("[\ud800-\udc7f\udd00-\udfff]", text)
