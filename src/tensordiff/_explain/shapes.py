"""Diagnoses in which the values are right and their arrangement in axes is not."""

from __future__ import annotations

from .._core import views
from .._core.boxes import Shape
from .._core.results import Finding
from .._core.tensor import Tensor, value_chunks
from .._pairing.content import orientations
from .._scan.task import agree
from .reordered import slices_name
from .suspect import Suspect

_LAYOUTS: dict[Shape, str] = {(0, 3, 1, 2): " (NHWC for NCHW)", (0, 2, 3, 1): " (NCHW for NHWC)"}


def reshaped(suspect: Suspect) -> Finding | None:
    expected, actual = suspect.expected, suspect.actual
    if expected.shape == actual.shape or expected.size != actual.size or not expected.size:
        return None
    if not suspect.is_explained_by(views.reshape(actual, expected.shape)):
        return None
    return Finding(
        "reshaped", "the same data in another shape", f"reshape = {list(expected.shape)}"
    )


def transposed(suspect: Suspect) -> Finding | None:
    expected, actual = suspect.expected, suspect.actual
    if expected.shape == actual.shape and not suspect.may_be_rearranged:
        return None
    if len(expected.shape) != len(actual.shape) or len(actual.shape) < 2 or not actual.size:
        return None
    for axes in orientations(actual.shape)[1:]:
        if suspect.is_explained_by(views.permute(actual, axes)):
            if len(axes) == 2:
                return Finding("transposed", "transposed", "transpose = true")
            text = f"axes permuted{_LAYOUTS.get(axes, '')}: {list(axes)} restores them"
            return Finding("transposed", text, f"permute = {list(axes)}")
    if len(actual.shape) == 2 and expected.size == actual.size:
        # reshape() where transpose() was meant, before or after one.
        flipped = views.transpose(views.reshape(actual, expected.shape[::-1]))
        if expected.shape == actual.shape and suspect.is_explained_by(flipped):
            return Finding("transposed", "transposed, then reshaped to the old shape")
    return None


def padded(suspect: Suspect) -> Finding | None:
    expected, actual, bounds = suspect.expected, suspect.actual, suspect.bounds
    if expected.shape == actual.shape or len(expected.shape) != len(actual.shape):
        return None
    side, large, small = "actual", actual, expected
    if expected.size > actual.size:
        side, large, small = "expected", expected, actual
    spare = [big - little for big, little in zip(large.shape, small.shape, strict=True)]
    if min(spare) < 0 or not small.size:
        return None
    for at_end in (True, False):
        first = tuple(0 if at_end else extra for extra in spare)
        inner = _box(large, first, small.shape)
        if agree(*((expected, inner) if large is actual else (inner, actual)), bounds):
            where = ", ".join(
                f"{n:,} more {slices_name(axis, len(spare))}" for axis, n in enumerate(spare) if n
            )
            filling = "zeros" if _is_zero_padding(large, small.shape, at_end) else "other values"
            text = f"equal but for padding: {side} has {where}, {filling} at the"
            ranges = ", ".join(
                (f":{n}" if at_end else f"{extra}:") if extra else ":"
                for n, extra in zip(small.shape, spare, strict=True)
            )
            rule = (
                f'slice = "{ranges}"'
                if large is actual
                else f'side = "expected"\nslice = "{ranges}"'
            )
            return Finding("padded", f"{text} {'end' if at_end else 'start'}", rule)
    return None


def _box(tensor: Tensor, first: Shape, extents: Shape) -> Tensor:
    for axis, (start, extent) in enumerate(zip(first, extents, strict=True)):
        tensor = views.narrow(tensor, axis, start, start + extent)
    return tensor


def _is_zero_padding(large: Tensor, inner: Shape, at_end: bool) -> bool:
    for axis, (big, little) in enumerate(zip(large.shape, inner, strict=True)):
        margin = views.narrow(large, axis, *((little, big) if at_end else (0, big - little)))
        if not large.element_type.numeric or any(chunk.any() for chunk in value_chunks(margin)):
            return False
    return True
