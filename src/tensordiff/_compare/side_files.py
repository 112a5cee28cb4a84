"""Compares the files that lie beside the weights: JSON by key, and others by their bytes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._base.glob_index import GlobIndex
from tensordiff._formats.interface import parse_json
from tensordiff._model.dump import Dump, Fault
from tensordiff._model.results import Change, SideFile
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._scan.jobs import Job, Workers
from tensordiff._tensor.source import SLOW_SEEK, Source, same_bytes

LARGEST_READ = 64 << 20  # unless --strict is given
LARGEST_JSON = 16 << 20
_MOST_CHANGES = 200
_STAMP = re.compile(
    r"(^|[_/.-])(versions?|name_or_path|paths?|dir|file|url|date|time|timestamp|commit|hash|runtime)($|/)",
    re.IGNORECASE,
)


def compare_side_files(
    expected: Dump, actual: Dump, options: Options, workers: Workers
) -> Staged[tuple[SideFile, ...]]:
    """Those most likely to change a model's results come first."""
    excluded, files, jobs = GlobIndex(options.exclude), [], {}
    for name in sorted(expected.side_files.keys() | actual.side_files.keys(), key=keys.natural):
        ours, theirs = expected.side_files.get(name), actual.side_files.get(name)
        if excluded.matching([name]):
            continue
        if name not in actual.side_files:
            files.append(SideFile(name, "missing"))
        elif name not in expected.side_files:
            files.append(SideFile(name, "unexpected"))
        elif ours is None or theirs is None:
            files.append(SideFile(name, "unread"))
        else:
            is_light = ours.size < SLOW_SEEK and max(ours.seek_cost, theirs.seek_cost) < SLOW_SEEK
            jobs[name] = Job(_compare, (name, ours, theirs, options.strict), ours.size, is_light)
    for name, result in zip(jobs, workers.map(jobs.values()), strict=True):
        files.append(SideFile(name, "unread") if isinstance(result, Fault) else result)
    things = tuple(d.inventory.things(Kind.FILE, d.side_files) for d in (expected, actual))
    code = Code.SIDE_FILE_DIFFERS if any(file.status != "equal" for file in files) else Code.AGREES
    return Staged(tuple(sorted(files, key=_importance)), [Notice(code, settles=things)])


def _importance(file: SideFile) -> tuple[int, bool]:
    is_no_config = not file.file.endswith("config.json")
    if file.changes:
        return (3 if _is_a_stamp(file.changes[0]) else 0), is_no_config
    return {"different": 1, "equal": 4}.get(file.status, 2), is_no_config


def _is_a_stamp(change: Change) -> bool:
    """It says when, where or by what the file was written."""
    return bool(_STAMP.search(change.key))


def _compare(name: str, expected: Source, actual: Source, strict: bool) -> SideFile:
    if expected.size == actual.size > LARGEST_READ and not strict:
        return SideFile(name, "unread")
    if same_bytes(expected, actual):
        return SideFile(name, "equal")
    if not name.lower().endswith(".json") or max(expected.size, actual.size) > LARGEST_JSON:
        return SideFile(name, "different")
    texts = [source.read(0, source.size) for source in (expected, actual)]
    try:
        changes = sorted(_changes("", *map(parse_json, texts)), key=_is_a_stamp)
    except (FormatError, RecursionError):
        return SideFile(name, "different")
    listed = tuple(changes[:_MOST_CHANGES])
    return SideFile(name, "different" if changes else "equal", listed, len(changes) - len(listed))


def _changes(key: str, expected: Any, actual: Any) -> Iterator[Change]:
    if isinstance(expected, dict) and isinstance(actual, dict):
        for name in expected | actual:
            below = keys.join(key, name)
            if name not in actual:
                yield Change(below, expected[name], None, absent="actual")
            elif name not in expected:
                yield Change(below, None, actual[name], absent="expected")
            else:
                yield from _changes(below, expected[name], actual[name])
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for place, (ours, theirs) in enumerate(zip(expected, actual, strict=True)):
            yield from _changes(keys.join(key, str(place)), ours, theirs)
    elif not _are_equal(expected, actual):
        yield Change(key, expected, actual)


def _are_equal(expected: Any, actual: Any) -> bool:
    """JSON has one kind of number, so 1 equals 1.0; but it does not equal true."""
    if isinstance(expected, bool) != isinstance(actual, bool):
        return False
    return bool(expected == actual or (expected != expected and actual != actual))
