"""Optimizer state as its owner thinks of it: whose it is, and why a resumed run went astray."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import counted, some
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump
from tensordiff._model.results import Entry, Finding
from tensordiff._outcome.notices import Discrepancy
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

_TELLING_TURNS = 3
_STATE = re.compile(r"((?:.*/)?)state/(\d+)/[^/]+")
_OWN_STEP = re.compile(r"(.*/)?(state|optimizer)/.+/step")
_COUNTER = re.compile(r"(.*/)?((global_|completed_)?steps?|iter(ation|_num)?|last_epoch)")
_RANDOM = re.compile(r"(.*[/_])?(rng|random)[^/]*(/.*)?")
_RATE = re.compile(r"(.*/)?param_groups/\d+/lr")
_MOMENT = re.compile(r".*/(exp_avg(_sq)?|momentum_buffer|max_exp_avg_sq)")


def is_optimizer_state(key: str) -> bool:
    return bool(
        _MOMENT.fullmatch(key)
        or _STATE.fullmatch(key)
        or re.match(r"(.*/)?(optim(izer)?|opt_state)/", key)
    )


def parameter_names(dump: Dump) -> dict[str, str]:
    """By keys such as `optimizer/state/9`, where the checkpoint leaves no doubt."""
    names: dict[str, str] = {}
    for key, item in dump.items.items():
        if key.endswith("/params") and (
            found := re.fullmatch(r"((?:.*/)?)param_groups/\d+/params", key)
        ):
            numbers = item.leaf if isinstance(item.leaf, list) else []
            states = [f"{found[1]}state/{number}" for number in numbers]
            listed = dump.items.get(key.removesuffix("params") + "param_names")
            if listed and isinstance(listed.leaf, list) and len(listed.leaf) == len(states):
                names |= zip(states, map(str, listed.leaf), strict=True)
            else:
                names |= _by_shapes(dump, states)
    return names


def _by_shapes(dump: Dump, states: list[str]) -> Iterator[tuple[str, str]]:
    """A group lists parameters in the model's order. A name holds if every fit gives the same."""
    shapes: dict[str, Shape] = {}
    for state in states:
        moments = (dump.items.get(f"{state}/{name}") for name in ("exp_avg", "momentum_buffer"))
        if tensor := next((m.leaf for m in moments if m and isinstance(m.leaf, Tensor)), None):
            shapes[state] = tensor.shape
    weights = [
        (item, item.leaf.shape)
        for key, item in dump.items.items()
        if isinstance(item.leaf, Tensor)
        and item.leaf.element_type.inexact
        and not is_optimizer_state(key)
    ]
    files = {item.file for item, _ in weights}
    # Where the shapes hardly vary, any order of the parameters would fit them as well.
    turns = sum(first != second for first, second in itertools.pairwise(shapes.values()))
    if len(files) > 1 or files & dump.unordered_files or turns < _TELLING_TURNS:
        by_shape: dict[Shape, list[str]] = {}
        for item, shape in weights:
            by_shape.setdefault(shape, []).append(item.key)
        yield from (
            (s, by_shape[shape][0])
            for s, shape in shapes.items()
            if len(by_shape.get(shape, ())) == 1
        )
        return

    def fit(wanted: list[Shape], offered: list[tuple[Any, Shape]]) -> list[str | None]:
        rest = iter(offered)
        return [next((item.key for item, its in rest if its == shape), None) for shape in wanted]

    wanted = list(shapes.values())
    earliest, latest = fit(wanted, weights), fit(wanted[::-1], weights[::-1])[::-1]
    if None not in earliest:
        yield from (
            (s, first)
            for s, first, last in zip(shapes, earliest, latest, strict=True)
            if first and first == last
        )


def _values(entry: Entry) -> tuple[Any, Any]:
    if entry.stats and entry.stats.worst and entry.stats.count == 1:
        return entry.stats.worst.expected, entry.stats.worst.actual
    return entry.expected and entry.expected.value, entry.actual and entry.actual.value


def _change(entry: Entry) -> str:
    ours, theirs = (
        f"{value:g}" if isinstance(value, float) else str(value) for value in _values(entry)
    )
    return f"{theirs}, not {ours}"


def _trainer_step(dump: Dump) -> Any:
    """A Trainer's scheduler starts again with its optimizer, so only this file has the step."""
    if source := dump.side_files.get("trainer_state.json"):
        with suppress(FormatError, OSError, AttributeError):
            return parse_json(read_header(source, 0, source.size)).get("global_step")
    return None


def explain_resume(
    entries: tuple[Entry, ...], dumps: Sequence[Dump]
) -> tuple[tuple[Entry, ...], tuple[str, ...]]:
    """The entries with their parameters' names, and what to say before all else."""
    if not any("param_groups/" in entry.key for entry in entries):
        return entries, ()
    ours, theirs = map(parameter_names, dumps)
    differing = [entry for entry in entries if entry.status == "different"]
    steps = [entry for entry in differing if _OWN_STEP.fullmatch(entry.key)]
    counters = [e for e in entries if _COUNTER.fullmatch(e.key) and not _OWN_STEP.fullmatch(e.key)]
    moved = [entry for entry in counters if entry.status == "different"]
    leads, restarted = [], set[str]()
    is_same_step = (step := _trainer_step(dumps[0])) is not None and step == _trainer_step(dumps[1])
    if (
        moved
        and not is_same_step
        and len(moved) == sum(bool(entry.expected and entry.actual) for entry in counters)
    ):
        leads.append(f"these are different steps of the run: {moved[0].key} is {_change(moved[0])}")
    elif steps:
        first, second = _values(steps[0])
        if all(isinstance(n, int | float) for n in (first, second)) and (
            counters or second < first
        ):
            restarted = {entry.key for entry in steps}
            doubt = "" if counters else ", or is from an earlier step"
            side = "actual" if second < first else "expected"
            counts = f"its step is {min(first, second):g}, not {max(first, second):g}"
            leads.append(f"the optimizer of {side} began again{doubt}: {counts}")
    elif moved:
        leads.append(f"{moved[0].key} is {_change(moved[0])}")
    if not leads or restarted:
        leads += [
            f"the learning rate is {_change(e)}" for e in differing if _RATE.fullmatch(e.key)
        ][:1]
        leads += [
            f"the random state differs: {e.key}" for e in differing if _RANDOM.fullmatch(e.key)
        ][:1]

    def explained(entry: Entry) -> Entry:
        state = entry.key.rpartition("/")[0]
        if (name := ours.get(state) or theirs.get(state)) and name == theirs.get(state, name):
            entry = replace(entry, parameter=name)
        if entry.key in restarted:
            entry = replace(
                entry, findings=(Finding("restarted", "the optimizer's state began again"),)
            )
        return entry

    return tuple(map(explained, entries)), tuple(leads)


def zeroed_moments(entries: Sequence[Entry]) -> Iterator[Discrepancy]:
    """A second moment lies far below the default atol, so zeros in its place would pass."""
    zeroed = [
        entry.key
        for entry in entries
        if entry.status == "close" and entry.stats and _MOMENT.fullmatch(entry.key)
        if any(finding.kind == "below_atol" for finding in entry.findings)
        and entry.stats.actual_mean == 0
    ]
    if zeroed:
        text = f"optimizer moments are all zeros, and pass only through atol: {some(zeroed)}"
        yield Discrepancy(text, label=f"{counted(len(zeroed), 'moment')} zeroed")
