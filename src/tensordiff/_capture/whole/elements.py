"""A kernel's results element by element, since a few wrong ones hardly move a long row."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensordiff._activations.limits import unit_of
from tensordiff._base.precisions import PRECISIONS
from tensordiff._commands.compare import Examination, examine
from tensordiff._loading.load import load_dump
from tensordiff._model.results import Divergence
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .judge import Recordings, joined

# An element may be off by the larger of these. Sound kernels reach about a third of that.
_OVER_BASELINE = 4.0  # times the baseline's largest error in the tensor
_UNITS = 4.0  # of rounding, of the tensor's typical element; and on top, of the element itself


def with_elements_judged(found: Examination, runs: Recordings) -> Examination:
    """Fails the first value that passed as a whole and has an element far off."""
    choices = (e for e in found.entries if e.actual and "int" in (e.actual.dtype or ""))
    chose_alike = all(entry.status == "equal" for entry in choices)
    if found.has_failed or not chose_alike:  # after a near tie, whole rows differ and may do so
        return found
    reference, suspect = load_dump(runs.reference).items, load_dump(runs.suspect).items
    baseline = load_dump(runs.baseline).items if runs.baseline else {}
    assert found.trace
    for entry in found.entries:
        if not (entry.status == "close" and entry.trace and entry.expected and entry.actual):
            continue
        true, judged = reference[entry.expected.key], suspect[entry.actual.key].leaf
        if not (isinstance(true.leaf, Tensor) and isinstance(judged, Tensor)):
            continue
        if entry.actual.transforms or entry.expected.transforms:
            continue
        rounded = baseline[true.key].leaf if true.key in baseline else None
        rtol = _UNITS * unit_of(max(PRECISIONS[found.trace.precision].eps, judged.element_type.eps))
        limits = {"rtol": rtol, "atol": _absolute_limit(true.leaf, rounded, rtol)}
        sides = ({entry.key: tensor} for tensor in (true.leaf, judged))
        strict = examine(next(sides), next(sides), limits, with_pictures=True)
        if strict.has_failed:
            is_result = true.call is not None and true.call.is_result
            divergence = Divergence(
                entry.key,
                module="",
                input_ok=is_result or None,
                last_good=None,
                downstream=0,
                actual_key=entry.actual.key,
                findings=strict.entries[0].findings,
            )
            return joined(found, replace(strict, divergences=(divergence,)))
    return found


def _absolute_limit(true: Tensor, rounded: object, rtol: float) -> float:
    values = _finite(true.values(0, true.size))
    if not (isinstance(rounded, Tensor) and rounded.shape == true.shape):
        return rtol * float(np.abs(values).max())
    errors = np.abs(_finite(rounded.values(0, rounded.size) - values))
    typical = float(np.sqrt(np.square(np.abs(values), dtype=np.float64).mean()))
    return max(_OVER_BASELINE * float(errors.max()), rtol * typical)


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
