"""The TOML file of defaults and per-key rules."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensordiff._base import keys, urls
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.records import NamedTuple
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.locate import local_input
from tensordiff._storage.text_files import read_text

from .checks import checked_options, did_you_mean
from .options import SIDES, Options, Policy

VERSION = 2  # version 1 lacks [pairs]
NUMBER = "{n}"  # in a `stack`, where the parts' number is


class Rule(NamedTuple):
    place: str
    globs: tuple[str, ...]
    sides: tuple[str, ...]
    fields: dict[str, Any]


def _whole(value: Any, least: int = -64) -> bool:
    return type(value) is int and least <= value < 1 << 62


def _wholes(value: Any, least: int) -> bool:
    return isinstance(value, list) and all(_whole(number, least) for number in value)


def _is_permutation(value: Any) -> bool:
    return _wholes(value, 0) and bool(value) and sorted(value) == list(range(len(value)))


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(text) is str for text in value)


def _is_slice(value: Any) -> bool:
    part = r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*"
    return type(value) is str and bool(re.fullmatch(f"{part}(,{part})*", value))


_Check = tuple[Callable[[Any], bool], str]
_FLAG: _Check = (lambda value: type(value) is bool, "true or false")
_AXIS: _Check = (_whole, "an axis number")
_NUMBER: _Check = (lambda value: type(value) in (int, float) and abs(value) < 1e308, "a number")
_ORDER: _Check = (_is_permutation, "a reordering of 0, 1, 2..., such as [0, 2, 1]")
_JUDGING = (*Policy._fields, "exact")
_FIELDS: dict[str, _Check] = {
    "match": (lambda value: type(value) is str or _is_texts(value), "a glob or a list of globs"),
    "side": (lambda value: value in (*SIDES, "both"), '"expected", "actual" or "both"'),
    "ignore": _FLAG,
    "rename": (lambda value: type(value) is str, "the new key, with the wildcards of `match`"),
    "concat": (_is_texts, "a list of keys, with the wildcards of `match`"),
    "stack": (lambda value: type(value) is str, f"the parts' key, with {NUMBER} for their number"),
    "rescaled": _FLAG,
    "calibrated": _FLAG,
    "axis": _AXIS,
    "slice": (_is_slice, 'ranges for the leading axes, such as ":50257" or ":, 8:16"'),
    "transpose": _FLAG,
    "permute": _ORDER,
    "flip": (lambda value: _wholes(value, -64) and bool(value), "a list of axes"),
    "reshape": (lambda value: _wholes(value, -1), "a list of sizes, of which one may be -1"),
    "regroup": (lambda value: _wholes(value, -1) and len(value) == 4, "a list of four sizes"),
    "blocks": _ORDER,
    "scale": _NUMBER,
    "offset": _NUMBER,
    "shard_axis": _AXIS,
    "shard_sum": _FLAG,
    "shard_blocks": (
        lambda value: (_whole(value, 1) and value <= 4096) or (_wholes(value, 1) and bool(value)),
        "a number of equal blocks, or a list of their proportions",
    ),
}
PATHS = ("tokenizer", "order", "baseline")
_TOLERANCES = {"rtol", "atol"}
_NORM_GATES = {"max_rel_l2", "min_cosine"}


def settings(keywords: Mapping[str, Any], inputs: Inputs) -> tuple[Options, list[Rule]]:
    """The options as given, over the defaults of the config file that they name; and its rules."""
    given, rules = checked_options(keywords), list[Rule]()
    if "config" in given:
        defaults, rules = _read(given["config"], inputs)
        given = _over(defaults, given)
    return _with_what_follows(Options(**given)), rules


def with_arguments(options: Options, args: Sequence[str]) -> Options:
    """As if these flags, and the values of those that can be repeated, had been given too."""
    changes: dict[str, Any] = {}
    words = iter(args)
    for word in words:
        name = word.removeprefix("--").replace("-", "_")
        before = changes.get(name, getattr(options, name))
        changes[name] = (*before, next(words)) if isinstance(before, tuple) else True
    return _with_what_follows(replace(options, **changes))


def _with_what_follows(options: Options) -> Options:
    if options.trace or options.align:
        options = replace(options, trace=True, ignore_dtype=True)
    options.check()
    return options


def _over(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    overruled: set[str] = set()
    if given.get("exact") or given.get("trace") or given.get("align"):
        overruled = {"exact", *_TOLERANCES, *_NORM_GATES}
    elif _TOLERANCES & given.keys():
        overruled = {"exact", *_NORM_GATES}
    elif _NORM_GATES & given.keys():
        overruled = {"exact", *_TOLERANCES}
    merged = {name: value for name, value in defaults.items() if name not in overruled} | given
    for name, value in defaults.items():
        if isinstance(value, tuple):
            merged[name] = value + given.get(name, ())
    return merged


def _read(location: str, inputs: Inputs) -> tuple[dict[str, Any], list[Rule]]:
    import tomllib

    path = urls.redacted(location)  # as messages name it
    try:
        document = tomllib.loads(read_text(location, inputs))
    except (ValueError, RecursionError) as error:
        raise TensorDiffError(f"{path}: not valid TOML: {error}") from None
    _refuse_unknown(document, ("version", "defaults", "pairs", "rule"), path)
    if document.get("version", VERSION) not in range(1, VERSION + 1):
        raise TensorDiffError(
            f"{path}: version {document['version']!r} is unknown; this release reads 1 to {VERSION}"
        )
    defaults, tables = document.get("defaults", {}), document.get("rule", [])
    if not isinstance(defaults, dict):
        raise TensorDiffError(f"{path}: write the defaults under [defaults]")
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise TensorDiffError(f"{path}: write each rule under [[rule]], with double brackets")
    for name in {"config", "scheduler", "write_config"} & defaults.keys():
        raise TensorDiffError(f"{path}, [defaults]: {name} can be given only as a flag")
    if "\0" in str(baseline := defaults.get("baseline", "")) or not isinstance(baseline, str):
        raise TensorDiffError(f"{path}, [defaults]: baseline must be a path")
    defaults = _checked(defaults, f"{path}, [defaults]")
    for name in PATHS:
        if name in defaults and not urls.is_url(defaults[name]):
            defaults[name] = os.path.join(os.path.dirname(local_input(location)), defaults[name])
            with suppress(OSError):  # known from now on, though it is read only later
                inputs.add(os.stat(defaults[name]))
    defaults["pairs"] = _pairs(document.get("pairs", {}), f"{path}, [pairs]")
    return defaults, [_rule(table, f"{path}, rule {n}") for n, table in enumerate(tables, 1)]


def _pairs(table: Any, place: str) -> tuple[tuple[str, str], ...]:
    if not (isinstance(table, dict) and all(type(name) is str for name in table.values())):
        raise TensorDiffError(f'{place}: write each as "key of actual" = "key of expected"')
    for glob, name in table.items():
        if keys.has_wildcards(name) and _wildcards(name) != _wildcards(glob):
            raise TensorDiffError(f"{place}: {name!r} needs the same wildcards as {glob!r}")
    return tuple(table.items())


def _checked(options: Mapping[str, Any], place: str) -> dict[str, Any]:
    try:
        return checked_options(options)
    except TensorDiffError as error:
        raise TensorDiffError(f"{place}: {error}") from None


def _refuse_unknown(table: Mapping[str, Any], known: Sequence[str], place: str) -> None:
    for name in table:
        if name not in known:
            raise TensorDiffError(f"{place}: unknown field {name!r}{did_you_mean(name, known)}")


def _rule(table: dict[str, Any], place: str) -> Rule:
    _refuse_unknown(table, (*_FIELDS, *_JUDGING), place)
    for name, (is_valid, wanted) in _FIELDS.items():
        if name in table and not is_valid(table[name]):
            raise TensorDiffError(f"{place}: {name} must be {wanted}, not {table[name]!r}")
    if "match" not in table:
        raise TensorDiffError(f"{place}: it has no `match`")
    if "axis" in table and not {"concat", "stack", "regroup", "blocks"} & table.keys():
        raise TensorDiffError(f"{place}: axis goes with concat, stack, regroup or blocks")
    if {"concat", "stack"} <= table.keys():
        raise TensorDiffError(f"{place}: give concat and stack a rule each")
    fields = table | _checked({name: table[name] for name in _JUDGING if name in table}, place)
    match = fields.pop("match")
    globs = (match,) if isinstance(match, str) else tuple(match)
    others = [*fields.get("concat", ()), *([fields["rename"]] if "rename" in fields else ())]
    if "stack" in fields:
        fields["stack"] = _with_its_number(fields["stack"], globs[0], place)
        others.append(fields["stack"])
    for other in others:
        if len(globs) > 1 or _wildcards(other) != _wildcards(globs[0]):
            raise TensorDiffError(f"{place}: {other!r} needs the same wildcards as one `match`")
    side = fields.pop("side", "both" if {"concat", "stack"} & fields.keys() else "actual")
    return Rule(place, globs, SIDES if side == "both" else (side,), fields)


def _with_its_number(parts: str, whole: str, place: str) -> str:
    """Without the mark, the number is the last `*`, if `match` has one fewer."""
    if NUMBER not in parts and parts.count("*") == whole.count("*") + 1:
        before, _, after = parts.rpartition("*")
        parts = before + NUMBER + after
    if parts.count(NUMBER) != 1:
        raise TensorDiffError(f"{place}: stack needs {NUMBER} once, where the parts' number is")
    return parts


def _wildcards(glob: str) -> list[str]:
    return [char for char in glob if char in "*?"]
