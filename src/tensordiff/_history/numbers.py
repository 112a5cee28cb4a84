"""The plain numbers of a checkpoint, such as its loss, and those of a Trainer's state file."""

from __future__ import annotations

import cmath
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tensordiff._conventions import checkpoints
from tensordiff._conventions.training import LEARNING_RATE
from tensordiff._model.dump import Dump
from tensordiff._tensor.tensor import Tensor


class NonFinite(NamedTuple):
    """How many values are NaN, and how many infinite."""

    nan: int = 0
    inf: int = 0


_ALL_FINITE = NonFinite()


def nonfinite_in(value: object) -> NonFinite:
    """Of a plain value, or of a list of them."""
    if isinstance(value, list):
        return NonFinite(*map(sum, zip(*map(nonfinite_in, value), strict=True)))
    if isinstance(value, float | complex) and not cmath.isfinite(value):
        return NonFinite(int(cmath.isnan(value)), int(cmath.isinf(value)))
    return _ALL_FINITE


def losses_in_metadata(dump: Dump) -> dict[str, float]:
    """A safetensors header can hold a number only as text."""
    found = {}
    for key, text in dump.metadata.items():
        if checkpoints.LOSS.fullmatch(key.rpartition("/")[2]):
            with suppress(ValueError, TypeError):
                found[key] = float(text)
    return found


def logged_losses(trainer_state: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Each loss that the Trainer has logged, with all its values so far."""
    log, found = trainer_state.get(checkpoints.TRAINER_LOG), dict[str, list[Any]]()
    for record in log if isinstance(log, list) else ():
        for name, value in record.items() if isinstance(record, dict) else ():
            if checkpoints.LOSS.fullmatch(name.rpartition("/")[2]):
                found.setdefault(name, []).append(value)
    return found


def best_checkpoint(trainer_state: Mapping[str, Any]) -> str | None:
    path = trainer_state.get(checkpoints.TRAINER_BEST)
    return posixpath.basename(path.replace("\\", "/")) if isinstance(path, str) else None


def own_step(dump: Dump, trainer_state: Mapping[str, Any]) -> float | None:
    """How far the run had come, by the checkpoint's own count."""
    leaves = [dump.items[key].leaf for key in checkpoints.PROGRESS_KEYS if key in dump.items]
    for leaf in (trainer_state.get(checkpoints.TRAINER_STEP), *leaves):
        if isinstance(leaf, Tensor) and leaf.size == 1 and leaf.element_type.numeric:
            leaf = leaf.values(0, 1)[0].item()
        if isinstance(leaf, int | float) and 0 <= leaf < 1 << 63:
            return float(leaf)
    return None


def has_no_learning_rate(dump: Dump) -> bool:
    """Whether its optimizer says that the schedule has come to zero."""
    rates = [item.leaf for key, item in dump.items.items() if LEARNING_RATE.fullmatch(key)]
    return bool(rates) and all(rate == 0 for rate in rates)
