"""What can be said of a pair without reading tensor data."""

from __future__ import annotations

from tensordiff._model.dump import Fault
from tensordiff._model.pair import Pair
from tensordiff._model.results import Status
from tensordiff._options.options import Options
from tensordiff._tensor.printed import lacks_a_dtype
from tensordiff._tensor.tensor import Tensor

from .case import Case
from .criteria.plain import judge_plain


def by_structure(pair: Pair, options: Options) -> Case:
    if error := _error_in(pair):
        return Case(pair, "error", failed=True, error=error)
    if pair.expected is None or pair.actual is None:
        failed = not (pair.is_optional or pair.is_allowed_alone)
        return Case(pair, "missing" if pair.expected else "unexpected", failed, findings=pair.notes)
    if tensors := pair.tensors:
        reasons = structural_reasons(pair, *tensors, options)
        status: Status = "different" if reasons else "equal"
    elif any(isinstance(item.leaf, Tensor) for item in pair.items):
        status, reasons = "different", ("type",)
    else:
        status, reasons = judge_plain(pair.expected.leaf, pair.actual.leaf, pair.policy)
    return Case(pair, status, failed=bool(reasons), reasons=reasons, findings=pair.notes)


def structural_reasons(
    pair: Pair, expected: Tensor, actual: Tensor, options: Options
) -> tuple[str, ...]:
    reasons: tuple[str, ...] = () if expected.shape == actual.shape else ("shape",)
    if expected.dtype == actual.dtype or pair.policy.ignore_dtype:
        return reasons
    are_numbers = expected.element_type.numeric and actual.element_type.numeric
    if are_numbers and (lacks_a_dtype(expected) or lacks_a_dtype(actual)):
        return reasons
    is_cast = (
        options.dequantize and expected.element_type.kind == actual.element_type.kind == "float"
    )
    return reasons if is_cast else (*reasons, "dtype")


def _error_in(pair: Pair) -> str | None:
    places: dict[str, dict[str, None]] = {}
    for item in pair.items:
        if isinstance(item.leaf, Fault):
            places.setdefault(item.leaf.cause, {})[item.file or item.key] = None
    return "; ".join(f"{' and '.join(files)}: {cause}" for cause, files in places.items()) or None
