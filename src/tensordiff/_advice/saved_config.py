"""--write-config: the options, and what was inferred, as TOML that needs no inference."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import tomli_w

from tensordiff._base import keys, urls
from tensordiff._base.errors import TensorDiffError
from tensordiff._model.results import Entry
from tensordiff._options.config import PATHS, VERSION, Rule
from tensordiff._options.options import Options
from tensordiff._pairing.members import Inferred
from tensordiff._pairing.rules.rename import filled

HEADER = "# Written by tensordiff compare --write-config, which may replace this file.\n"
_NOT_SAVED = ("config", "write_config", "scheduler", "jobs", "explain", "pairs", "auto_pair")
_TOKEN = re.compile(r"[0-9]+|[^0-9./]+|[./]")
_MOST_NUMBERS = 5  # in a key, that are tried as wildcards
_MOST_PATTERNS = 500  # past these, each key is listed


def config_text(
    options: Options,
    rules: Sequence[Rule],
    inferred: Inferred | None,
    entries: Sequence[Entry],
    path: str,
) -> str:
    document: dict[str, Any] = {"version": VERSION, "defaults": _defaults(options, path)}
    pairs = dict(options.pairs) | (_patterns(inferred) if inferred else {})
    tables = [*map(_as_table, rules), *(_of_axes(inferred.axes, entries) if inferred else ())]
    parts = [document, {"pairs": pairs} if pairs else {}]
    texts = [tomli_w.dumps(part) for part in parts if part]
    texts += [f"[[rule]]\n{tomli_w.dumps(table)}" for table in tables]
    return HEADER + "\n".join(texts)


def _defaults(options: Options, path: str) -> dict[str, Any]:
    given = {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if field.name not in _NOT_SAVED and getattr(options, field.name) is not field.default
    }
    given = {name: value for name, value in given.items() if value != ()}
    if options.auto_pair:
        is_aligned = options.trace and not options.shards
        given["align" if is_aligned else "known_layouts"] = True
    if options.trace:
        del given["ignore_dtype"]
    for name in given.keys() & PATHS:  # a config's paths count from its own folder
        if not isinstance(given[name], str | os.PathLike):
            raise TensorDiffError(f"--write-config cannot save a {name} that lies in memory")
        if not urls.is_url(location := os.fspath(given[name])):
            location = os.path.relpath(location, os.path.dirname(os.path.abspath(path)))
        given[name] = urls.redacted(location)
    return given


def _as_table(rule: Rule) -> dict[str, Any]:
    side = "both" if len(rule.sides) > 1 else rule.sides[0]
    return {"match": _one_or_all(rule.globs), **rule.fields, "side": side}


def _one_or_all(globs: Sequence[str]) -> str | list[str]:
    return globs[0] if len(globs) == 1 else list(globs)


def _of_axes(
    axes: Mapping[str, tuple[int, ...]], entries: Sequence[Entry]
) -> Iterator[dict[str, Any]]:
    for order in dict.fromkeys(axes.values()):
        chosen = {key for key in axes if axes[key] == order}
        # A rule is held against each side's own key too.
        others = {
            named.key
            for entry in entries
            if entry.key not in chosen
            for named in (entry, entry.expected, entry.actual)
            if named
        }
        globs: list[str] = []
        for family, members in itertools.groupby(sorted(chosen, key=_starred), _starred):
            is_exact = not any(keys.matches(family, other) for other in others)
            globs += [family] if is_exact else sorted(members, key=keys.natural)
        how = {"transpose": True} if len(order) == 2 else {"permute": list(order)}
        yield {"match": _one_or_all(globs), **how}


def _starred(key: str) -> str:
    return keys.DIGITS.sub("*", key)


def _patterns(inferred: Inferred) -> dict[str, str]:
    """Few globs that give these names. Each is right for every key that it matches."""
    names = {key: key for key in inferred.unpaired} | dict(inferred.names)
    left, patterns = set(inferred.names), dict[str, str]()
    # In the last keys, two numbers are least likely to be equal by chance.
    for key in sorted(inferred.names, key=keys.natural, reverse=True):
        if key not in left:
            continue
        best, covered = (key, names[key]), {key}
        for glob, name in _generalized(key, names[key]) if len(patterns) < _MOST_PATTERNS else ():
            matched = {each for each in names if keys.matches(glob, each)}
            if len(matched & left) > len(covered) and all(
                filled(name, keys.wildcard_texts(glob, each)) == names[each] for each in matched
            ):
                best, covered = (glob, name), matched & left
        patterns[best[0]] = best[1]
        left -= covered
    return dict(reversed(patterns.items()))


def _generalized(key: str, name: str) -> Iterator[tuple[str, str]]:
    """With wildcards for the end that the two share, or its last word, and for shared numbers."""
    own, theirs = _TOKEN.findall(key), _TOKEN.findall(name)
    shared = sum(itertools.takewhile(bool, map(str.__eq__, own[::-1], theirs[::-1])))
    for length in dict.fromkeys([0, min(shared, 1), shared]):
        while length and own[len(own) - length] in "./":
            length -= 1
        heads, ending = (
            (own[: len(own) - length], theirs[: len(theirs) - length]),
            "*" * bool(length),
        )
        numbers = [
            [at for at, word in enumerate(head) if word.isdigit()][:_MOST_NUMBERS] for head in heads
        ]
        for count in range(min(map(len, numbers)) + 1):
            for places in itertools.product(*(itertools.combinations(n, count) for n in numbers)):
                if all(heads[0][a] == heads[1][e] for a, e in zip(*places, strict=True)):
                    glob, new = (
                        "".join("*" if at in wild else word for at, word in enumerate(head))
                        + ending
                        for head, wild in zip(heads, places, strict=True)
                    )
                    yield glob, new
