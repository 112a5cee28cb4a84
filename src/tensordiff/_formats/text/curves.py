"""The log of a training run as series: a trainer_state.json, JSON Lines, or a table with steps."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from tensordiff._base import limits
from tensordiff._base.errors import FormatError, LimitError
from tensordiff._conventions.checkpoints import TRAINER_LOG
from tensordiff._conventions.metrics import (
    LINES_WITHOUT_A_STEP,
    LOSS_OF_EACH_STEP,
    STEP_COLUMNS,
    TRAINER_BEST_METRIC,
)
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Holds
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.logged import Series, Steps
from tensordiff._tensor.printed import EXACT, Digits, PrintedTensor

from .fields import fields_of
from .parsed import Document, Parsed, Table

Points = tuple[Sequence[Any] | Array, Sequence[Any] | Array]  # steps, and the values at them
_MOST_ROUNDED_DIGITS = 6  # a number with more was not rounded for a log
_FEWEST_NULLS = 2  # one may be the row of a final evaluation
_NOT_FINITE = ("nan", "inf", "-inf", "infinity", "-infinity")  # JSON has no number for these


def read(parsed: Parsed) -> Contents | None:
    if isinstance(parsed, Table):
        return _of_a_table(parsed.columns)
    if not isinstance(parsed, Document):
        return None
    value = parsed.value
    if isinstance(value, dict) and _are_records(value.get(TRAINER_LOG)):
        return _of_a_trainers_state(value)
    if not _are_records(value):
        return None
    rows = list(map(_flat, value))
    holds_tensors = any(isinstance(field, list) for row in rows for field in row.values())
    return None if holds_tensors else _of_rows(rows, {})


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    return dict(fields_of(row)) | {name: None for name, value in row.items() if value is None}


def _is_a_number(value: Any) -> bool:
    return type(value) in (int, float) or (type(value) is str and value.lower() in _NOT_FINITE)


def _step_column(names: Collection[str]) -> str | None:
    by_lower_case = {name.strip().lower(): name for name in names}
    return next((by_lower_case[name] for name in STEP_COLUMNS if name in by_lower_case), None)


def _of_a_trainers_state(state: dict[str, Any]) -> Contents | None:
    settings = dict(fields_of({key: value for key, value in state.items() if key != TRAINER_LOG}))
    rows = list(map(_flat, state[TRAINER_LOG]))
    if _is_a_number(settings.get(TRAINER_BEST_METRIC)):  # it was measured, as a curve's points were
        best = settings.pop(TRAINER_BEST_METRIC)
        rows.append({"step": rows[-1].get("step"), TRAINER_BEST_METRIC: best})
    return _of_rows(rows, settings)


def _of_rows(rows: Sequence[dict[str, Any]], settings: dict[str, Any]) -> Contents | None:
    step = _step_column({name for row in rows for name in row})
    if step is None:
        return None
    columns: dict[str, tuple[list[Any], list[Any]]] = {}
    without_a_step, at, nulls = [], None, dict[str, list[Any]]()
    for with_nulls in rows:
        row = {name: value for name, value in with_nulls.items() if value is not None}
        if type(row.get(step)) in (int, float):
            at = row[step]
            for name in with_nulls.keys() - row.keys():
                nulls.setdefault(name, []).append(at)
        else:  # a number that is logged once the run has begun, as a final score is, was measured
            is_measured = at is not None and step not in row
            results = {k: v for k, v in row.items() if is_measured and _is_a_number(v)}
            without_a_step.append({k: v for k, v in row.items() if k not in results})
            row = results
        for name, value in row.items():
            if name != step:
                steps, values = columns.setdefault(name, ([], []))
                steps.append(at)
                values.append(value)
    numeric = {name: each for name, each in columns.items() if all(map(_is_a_number, each[1]))}
    for name, (steps, values) in columns.items():
        if name not in numeric:
            settings[name] = [list(point) for point in zip(steps, values, strict=True)]
        elif LOSS_OF_EACH_STEP.fullmatch(name) and _turns_null(steps, nulls.get(name, [])):
            values += [np.nan] * len(nulls[name])
            steps += nulls[name]
    for number, row in enumerate(filter(None, without_a_step)):
        for name, value in row.items():
            # By name, so that a line of text before it does not move a setting.
            key = f"{LINES_WITHOUT_A_STEP}/{name}"
            settings[f"{key}#{number + 1}" if key in settings else key] = value
    return contents_of(numeric, step, settings) if numeric else None


def _turns_null(steps: Sequence[Any], null_at: Sequence[Any]) -> bool:
    """A null is a step that was not logged, or a NaN, which JSON lacks. Only NaN comes to stay."""
    return len(set(null_at)) >= _FEWEST_NULLS and len(steps) > 1 and min(null_at) > max(steps)


def _of_a_table(columns: Mapping[str, PrintedTensor | list[str]]) -> Contents | None:
    step = _step_column(columns)
    if step is None or not isinstance(steps := columns[step], PrintedTensor):
        return None
    if steps.blank is not None and steps.blank.any():
        raise FormatError(f"row {int(steps.blank.argmax()) + 1:,} of its numbers has no {step}")
    numeric, texts, digits = dict[str, Points](), dict[str, Any](), dict[str, Digits]()
    for name, column in columns.items():
        if not isinstance(column, PrintedTensor) or column.printed.dtype.kind == "c":
            cells = column if isinstance(column, list) else map(str, column.printed)
            points = zip(steps.printed.tolist(), cells, strict=True)
            texts[name] = [[at, cell] for at, cell in points if cell]
        elif name != step:
            is_logged = slice(None) if column.blank is None else ~column.blank
            if len(values := column.printed[is_logged]):
                numeric[name] = steps.printed[is_logged], values
                digits |= {name: column.digits} if isinstance(column.digits, Digits) else {}
    return contents_of(numeric, step, texts, digits) if numeric else None


def contents_of(
    metrics: Mapping[str, Points],
    step_column: str,
    settings: Mapping[str, Any],
    digits: Mapping[str, Digits] | None = None,
) -> Contents:
    check_size(sum(len(steps) for steps, _ in metrics.values()))
    unit = "epoch" if step_column.lower() == "epoch" else "step"
    series = {
        name: _series(*points, (digits or {}).get(name), unit) for name, points in metrics.items()
    }
    usual = max((each.steps for each in series.values()), key=len)
    root: dict[str, Any] = {step_column: Steps(usual), **series}
    for name, each in series.items():
        if not np.array_equal(each.steps, usual):
            root[f"{step_column} of {name}"] = Steps(each.steps)
    root |= {f"last {key}" if key in root else key: value for key, value in settings.items()}
    return Contents(root, _holds=Holds.CURVES)


def check_size(points: int) -> None:
    if points > limits.LOGGED_NUMBERS:
        raise LimitError(f"it logs over {limits.LOGGED_NUMBERS:,} numbers, past the limit")


def _series(at: Any, logged: Any, digits: Digits | None, unit: str) -> Series:
    steps, values = np.asarray(at, np.float64), np.asarray(logged, np.float64)
    if not np.isfinite(steps).all():
        raise FormatError(f"one of its {unit}s is not a finite number")
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order]
    # A Trainer logs `epoch` with each kind of line, and a resumed run logs some steps again.
    is_new = np.append(True, (steps[1:] != steps[:-1]) | (values[1:] != values[:-1]))
    steps, values = steps[is_new], values[is_new]
    if (steps == np.round(steps)).all() and np.abs(steps).max() < 2**53:
        steps = steps.astype(np.int64)
    return Series(steps, values, _digits_of(values) if digits is None else digits, unit)


def _digits_of(values: Array) -> Digits:
    """The format that rounded them, as far as the longest of them shows it."""
    decimals = significant = 0
    for value in values[np.isfinite(values)].tolist():
        _, figures, exponent = Decimal(repr(value)).normalize().as_tuple()
        decimals, significant = max(decimals, -int(exponent)), max(significant, len(figures))
        if significant > _MOST_ROUNDED_DIGITS:
            return EXACT
    return Digits(decimals, significant) if decimals else EXACT
