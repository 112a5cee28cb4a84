"""Why a resumed run went astray, told from its optimizer's state and its counters."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._conventions.checkpoints import TRAINER_STATE
from tensordiff._conventions.training import (
    GROUPS,
    LEARNING_RATE,
    OPTIMIZER_STEP,
    RANDOM_STATE,
    RUN_STEP,
)
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump
from tensordiff._model.results import Entry, Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged

from .parameters import parameter_names


def _values(entry: Entry) -> tuple[Any, Any]:
    if entry.stats and entry.stats.worst and entry.stats.count == 1:
        return entry.stats.worst.expected, entry.stats.worst.actual
    return entry.expected and entry.expected.value, entry.actual and entry.actual.value


def _trainer_step(dump: Dump) -> Any:
    """A Trainer's scheduler starts again with its optimizer, so only this file has the step."""
    if source := dump.side_files.get(TRAINER_STATE):
        with suppress(FormatError, OSError, AttributeError):
            return parse_json(read_header(source, 0, source.size)).get("global_step")
    return None


def _change(entry: Entry) -> str:
    expected, actual = (f"{v:g}" if isinstance(v, float) else str(v) for v in _values(entry))
    return f"{actual}, not {expected}"


def explain_resume(
    entries: tuple[Entry, ...], expected: Dump, actual: Dump
) -> Staged[tuple[Entry, ...]]:
    """The entries with their parameters' names, and the causes to give before all else."""
    if not any(GROUPS in entry.key for entry in entries):
        return Staged(entries)
    differing = [entry for entry in entries if entry.status == "different"]
    cause, restarted = _of_steps(entries, expected, actual)
    causes = [cause] if cause else []
    if restarted or not cause:  # at another step, these would differ anyway
        if rate := next((e for e in differing if LEARNING_RATE.fullmatch(e.key)), None):
            causes.append(f"the learning rate is {_change(rate)}")
        if state := next((e for e in differing if RANDOM_STATE.fullmatch(e.key)), None):
            causes.append(f"the random state differs: {state.key}")
    in_expected, in_actual = parameter_names(expected), parameter_names(actual)

    def explained(entry: Entry) -> Entry:
        state = entry.key.rpartition("/")[0]
        name = in_expected.get(state) or in_actual.get(state)
        if name and name == in_actual.get(state, name):
            entry = replace(entry, parameter=name)
        if entry.key in restarted:
            finding = Finding("restarted", "the optimizer's state was reset")
            entry = replace(entry, findings=(finding,))
        return entry

    return Staged(tuple(map(explained, entries)), [Notice(Code.CAUSE, text) for text in causes])


def _of_steps(
    entries: Sequence[Entry], expected: Dump, actual: Dump
) -> tuple[str | None, set[str]]:
    """What the counters tell, and the keys of those that began again."""
    of_optimizer = [
        e for e in entries if e.status == "different" and OPTIMIZER_STEP.fullmatch(e.key)
    ]
    of_run = [
        e for e in entries if RUN_STEP.fullmatch(e.key) and not OPTIMIZER_STEP.fullmatch(e.key)
    ]
    moved = [entry for entry in of_run if entry.status == "different"]
    all_moved = len(moved) == sum(bool(entry.expected and entry.actual) for entry in of_run)
    trainer_step = _trainer_step(expected)
    is_same_step = trainer_step is not None and trainer_step == _trainer_step(actual)
    if moved and all_moved and not is_same_step:
        return f"these are different steps of the run: {moved[0].key} is {_change(moved[0])}", set()
    if not of_optimizer:
        return (f"{moved[0].key} is {_change(moved[0])}" if moved else None), set()
    in_expected, in_actual = _values(of_optimizer[0])
    if not (isinstance(in_expected, int | float) and isinstance(in_actual, int | float)):
        return None, set()
    if not of_run and in_actual >= in_expected:  # it may simply be a later checkpoint
        return None, set()
    side = "actual" if in_actual < in_expected else "expected"
    doubt = "" if of_run else ", or is from an earlier step"
    counts = f"its step is {min(in_expected, in_actual):g}, not {max(in_expected, in_actual):g}"
    return f"the optimizer of {side} was reset{doubt}: {counts}", {e.key for e in of_optimizer}
