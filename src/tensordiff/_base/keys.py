"""Keys: globs over them and their natural order."""

from __future__ import annotations

import re
from functools import cache
from operator import methodcaller

BARE_KEY = "tensor"
DIGITS = re.compile(r"([0-9]+)")


@cache
def glob_pattern(glob: str) -> re.Pattern[str]:
    """`*` is any text and `?` one character; each is a group. All else is literal."""
    wildcards = {"*": "(.*)", "?": "(.)"}
    return re.compile("".join(wildcards.get(char) or re.escape(char) for char in glob), re.DOTALL)


def numbered_pattern(before: str, after: str) -> re.Pattern[str]:
    """Two globs with a whole number between them, which is a group too."""
    number = "(?<![0-9])([0-9]{1,9})(?![0-9])"
    return re.compile(
        glob_pattern(before).pattern + number + glob_pattern(after).pattern, re.DOTALL
    )


def has_wildcards(glob: str) -> bool:
    return "*" in glob or "?" in glob


def matches(glob: str, key: str) -> bool:
    return glob_pattern(glob).fullmatch(key) is not None


def wildcard_texts(glob: str, key: str) -> tuple[str, ...]:
    """What each wildcard stands for in a key that the glob matches."""
    found = glob_pattern(glob).fullmatch(key) if has_wildcards(glob) else None
    return found.groups() if found else ()


_padded = methodcaller("zfill", 20)


def natural(key: str) -> str:
    """A sort key under which `layer2` comes before `layer10`."""
    parts = DIGITS.split(key)
    parts[1::2] = map(_padded, parts[1::2])
    return "".join(parts) + "\0" + key


def join(prefix: str, rest: str) -> str:
    return f"{prefix}/{rest}" if prefix and rest else prefix or rest


def is_below(key: str, branch: str) -> bool:
    return key.startswith(branch) and key[len(branch) : len(branch) + 1] in ("", "/", ".")
