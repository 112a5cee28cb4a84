"""Judges a run against the reference's in a finer arithmetic.

The reference also runs in the suspect's own arithmetic. How far that run is off shows how much
rounding the computation has, and sets the limits, as `--baseline` does in a trace.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._commands.compare import Examination, examine
from tensordiff._loading.load import load_dump
from tensordiff._model.calls import is_gradient_key
from tensordiff._model.dump import Dump
from tensordiff._options.checks import checked_options
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor, value_chunks

from .dtypes import with_dtypes_judged

# A gradient is 0 but for rounding if the baseline's is this many times as large as the true one.
_ONLY_ROUNDING = 4.0
_MOST_OVER_ROUNDING = 16.0  # times the baseline's; a real gradient would be a hundred times more
_ZERO_IN_FLOAT64 = 1e-13  # of the largest gradient
_PROBLEMS = (Fate.DIFFERS, Fate.UNDECIDED, Fate.HARMLESS_DIFFERENCE)


class Recordings(NamedTuple):
    reference: Path
    baseline: Path | None  # None if the reference runs in one arithmetic only
    suspect: Path
    alike: Path | None  # whichever of the first two is in the suspect's arithmetic


def judge(runs: Recordings, keywords: Mapping[str, Any], dtypes_count: bool = True) -> Examination:
    # The arithmetic of a live model is known, and is not to be inferred from its errors.
    options = {"precision": "float32", **keywords, "trace": True}
    if runs.baseline is None:
        found = examine(runs.reference, runs.suspect, options, with_pictures=True)
    else:
        found = _with_baseline(runs, options)
    if runs.alike:
        is_allowed = keywords.get("ignore_dtype") or keywords.get("precision") or not dtypes_count
        found = with_dtypes_judged(found, load_dump(runs.alike), bool(is_allowed))
    for notice in found.notices:
        if notice.code is Code.TROUBLE:
            raise TensorDiffError(notice.text)
    return replace(found, notices=[_in_a_live_model(notice) for notice in found.notices])


def _with_baseline(runs: Recordings, options: Mapping[str, Any]) -> Examination:
    excluded = checked_options({"exclude": options.get("exclude", ())})["exclude"]
    decided = _decided_by_rounding(*map(load_dump, (runs.reference, runs.baseline, runs.suspect)))
    options = {**options, "exclude": [*excluded, *decided]}
    try:
        with_it = {"baseline": runs.baseline, **options}
        return examine(runs.reference, runs.suspect, with_it, with_pictures=True)
    except TensorDiffError:  # the baseline has overflowed too, or lacks the values that differ
        return examine(runs.reference, runs.suspect, options, with_pictures=True)


def _decided_by_rounding(reference: Dump, baseline: Dump, suspect: Dump) -> Iterator[str]:
    """The values of which the finer arithmetic says nothing, and that agree with the baseline."""
    sizes = {
        key: _norm(item.leaf)
        for key, item in reference.items.items()
        if is_gradient_key(key) and isinstance(item.leaf, Tensor)
    }
    largest = max(sizes.values(), default=0.0)
    for key, item in reference.items.items():
        others = [dump.items[key].leaf for dump in (baseline, suspect) if key in dump.items]
        if type(item.leaf) is float and len(others) == 2 and others[0] == others[1] != item.leaf:
            yield key  # such as what `item()` returns
        tensors = [leaf for leaf in (item.leaf, *others) if isinstance(leaf, Tensor)]
        if len(tensors) < 3 or len({tensor.shape for tensor in tensors}) > 1:
            continue
        true, rounded, found = tensors
        if true.element_type.kind in ("int", "bool"):  # such as the codes of a quantizer
            if _are_equal(rounded, found) and not _are_equal(true, found):
                yield key
        elif is_gradient_key(key):  # such as that of the keys' bias, which a softmax cancels
            noise = _norm(rounded)
            if found.dtype == "float64":  # nothing is finer, so only its size tells
                if 0 < max(sizes[key], _norm(found)) < _ZERO_IN_FLOAT64 * largest < np.inf:
                    yield key
            elif _ONLY_ROUNDING * sizes[key] < noise < np.inf:
                if _norm(found) <= _MOST_OVER_ROUNDING * noise:
                    yield key


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return np.array_equal(first.numpy(), second.numpy())


def _norm(tensor: Tensor) -> float:
    def energy(part: Array) -> float:
        return float(np.square(np.abs(part), dtype=np.float64).sum())

    return float(np.sqrt(sum(map(energy, value_chunks(tensor)))))


def _in_a_live_model(notice: Notice) -> Notice:
    """A trace advises `compare_models`, which is what the user has called."""
    if notice.code is not Code.TOO_NOISY:
        return notice
    text = (
        f"rounding alone changes {notice.keys[0]} so much that it could hide a fault;"
        " compare in float32, or on other inputs"
    )
    return replace(notice, text=text)


def problems_in(found: Examination) -> list[Notice]:
    """What may keep it from passing, as notices that can join those of another examination."""
    notices = found.concluded()._outcome.notices
    return [notice for notice in notices if notice.code.fate in _PROBLEMS]


def joined(first: Examination, second: Examination) -> Examination:
    """Both, under the names and the trace of the first. A key keeps the entry that failed."""
    entries = {entry.key: entry for entry in first.entries}
    taken = {
        entry.key: entry
        for entry in second.entries
        if entry.key not in entries or (entry.failed and not entries[entry.key].failed)
    }
    pictures = {key: picture for key, picture in second.pictures.items() if key in taken}
    divergences = (*first.divergences, *(each for each in second.divergences if each.key in taken))
    # Only a replay can name several faults, since in any other run the first one travels.
    return replace(
        first,
        notices=[*first.notices, *problems_in(second)],
        entries=tuple((entries | taken).values()),
        divergences=divergences if first.is_a_replay else divergences[:1],
        pictures={**first.pictures, **pictures},
    )
