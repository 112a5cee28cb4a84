"""A kernel's results element by element, since a few wrong ones hardly move a long row."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensordiff._activations.limits import unit_of
from tensordiff._base.precisions import PRECISIONS
from tensordiff._commands.compare import Examination, examine
from tensordiff._kernel.rows import FILL_IN_FLOAT16
from tensordiff._loading.load import load_dump
from tensordiff._model.dump import Item
from tensordiff._model.results import Divergence, Entry
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .judge import Recordings, joined

_OVER_BASELINE = 4.0  # times its largest error in the tensor, any element may be off
# So it may by these units of rounding of the tensor's typical element, if that is more.
_UNITS = 16.0  # a plain attention in bfloat16 reaches 8 against a fused one
_UNITS_FOR_A_ZERO = 2.0  # rounding seldom gives exactly 0, and an element that was skipped does


class Elements(NamedTuple):
    """Which of them count."""

    is_a_kernel: bool
    padding: Array | None  # [batch, tokens], true where anything may stand


def with_elements_judged(found: Examination, runs: Recordings, elements: Elements) -> Examination:
    """Fails the first value that passed as a whole and has an element far off.

    A deep model amplifies single elements, so there only a 0 in a parameter's gradient counts.
    """
    choices = (e for e in found.entries if e.actual and "int" in (e.actual.dtype or ""))
    if found.has_failed or any(entry.status != "equal" for entry in choices):
        return found  # after a near tie, whole rows differ and may do so
    assert found.trace
    reference, suspect = load_dump(runs.reference).items, load_dump(runs.suspect).items
    baseline = load_dump(runs.baseline).items if runs.baseline else {}
    for entry in found.entries:
        if not (entry.status == "close" and entry.trace and entry.expected and entry.actual):
            continue
        true, judged = reference[entry.expected.key], suspect[entry.actual.key].leaf
        is_of_a_parameter = true.call is not None and true.call.role == "parameter"
        is_rearranged = entry.expected.transforms or entry.actual.transforms
        if is_rearranged or not (elements.is_a_kernel or is_of_a_parameter):
            continue
        assert isinstance(true.leaf, Tensor)
        assert isinstance(judged, Tensor)
        unit = unit_of(max(PRECISIONS[found.trace.precision].eps, judged.element_type.eps))
        padding = None if is_of_a_parameter else elements.padding
        if padding is not None and true.leaf.shape[: padding.ndim] != padding.shape:
            continue  # nothing says where its padding is
        counted = elements._replace(padding=padding)
        atol = _broken_limit(true.leaf, baseline.get(true.key), judged, unit, counted)
        if atol is not None:
            return joined(found, _failing(entry, true, judged, _UNITS * unit, atol))
    return found


def _broken_limit(
    true: Tensor, baseline: Item | None, judged: Tensor, unit: float, elements: Elements
) -> float | None:
    """The absolute tolerance that some element is past, if there is one."""
    wanted, found = _finite(true), _finite(judged)
    # Masked scores would widen the limits of the others without end.
    is_left_out = (wanted.real < FILL_IN_FLOAT16) & (found.real < FILL_IN_FLOAT16)
    if elements.padding is not None:
        is_left_out |= np.repeat(elements.padding.reshape(-1), true.size // elements.padding.size)
    wanted, found = np.where(is_left_out, 0, wanted), np.where(is_left_out, 0, found)
    sizes, noise = np.abs(wanted), 0.0
    typical = float(sizes.max())  # without a baseline, nobody knows what large elements leave
    if baseline and isinstance(baseline.leaf, Tensor) and baseline.leaf.shape == true.shape:
        errors = np.where(is_left_out, 0, _finite(baseline.leaf) - wanted)
        noise = _OVER_BASELINE * float(np.abs(errors).max())
        typical = float(np.sqrt(np.square(sizes, dtype=np.float64).mean()))
    excess = np.abs(found - wanted) - _UNITS * unit * np.maximum(sizes, np.abs(found))
    for_any, for_a_zero = (max(noise, n * unit * typical) for n in (_UNITS, _UNITS_FOR_A_ZERO))
    if elements.is_a_kernel and (excess > for_any).any():
        return for_any
    return for_a_zero if (excess[found == 0] > for_a_zero).any() else None


def _finite(tensor: Tensor) -> Array:
    values = tensor.values(0, tensor.size)
    return np.where(np.isfinite(values), values, 0)


def _failing(entry: Entry, true: Item, judged: Tensor, rtol: float, atol: float) -> Examination:
    """The entry again, with the figures and causes of a comparison by elements."""
    limits = {"rtol": rtol, "atol": atol, "ignore_dtype": True}
    found = examine({entry.key: true.leaf}, {entry.key: judged}, limits, with_pictures=True)
    failed = replace(
        found.entries[0], expected=entry.expected, actual=entry.actual, _offers_tolerance=False
    )
    divergence = Divergence(
        entry.key,
        module=true.call.module if true.call else "",
        input_ok=(true.call is not None and true.call.is_result) or None,
        last_good=None,
        downstream=0,
        actual_key=entry.actual.key if entry.actual else None,
        findings=failed.findings,
    )
    return replace(found, entries=(failed,), divergences=(divergence,) if failed.failed else ())
