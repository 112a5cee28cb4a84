"""Diagnoses in which the values are right and their arrangement in axes is not."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensordiff._kernel.tally import Bounds
from tensordiff._model.results import Finding
from tensordiff._pairing.infer.content import orientations
from tensordiff._scan.task import agree
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape, tiles
from tensordiff._tensor.tensor import Tensor, value_chunks

from . import values
from .chance import Samples
from .evidence import SlicePrints
from .reordered import permuted, slices_name
from .suspect import Fit, Suspect

_LAYOUTS: dict[Shape, str] = {(0, 3, 1, 2): " (NHWC for NCHW)", (0, 2, 3, 1): " (NCHW for NHWC)"}
_MOST_FLIPPED_AXES = 5
_LARGEST_SEARCH = 1 << 22
_SHORTEST_CONSTANT = 256  # a shorter vector of zeros may just be sparse


def reshaped(suspect: Suspect) -> Finding | None:
    expected, actual = suspect.expected, suspect.actual
    if expected.shape == actual.shape or expected.size != actual.size or not expected.size:
        return None
    # The sizes point to this one claim, so even a single value can show it.
    fit = suspect.match(views.reshape(actual, expected.shape), expected)
    text, rule = "the same data in another shape", f"reshape = {list(expected.shape)}"
    return fit and suspect.found(fit, "reshaped", text, rule)


def _turns(suspect: Suspect) -> Iterator[tuple[Shape, Tensor]]:
    """Each order of actual's axes that gives the expected shape, its own order first."""
    expected, actual = suspect.expected, suspect.actual
    if actual.size and (suspect.may_be_rearranged or expected.shape != actual.shape):
        for axes in orientations(actual.shape):
            if tuple(actual.shape[axis] for axis in axes) == expected.shape:
                yield axes, views.permute(actual, axes)


def _is_turned(axes: Shape) -> bool:
    return list(axes) != sorted(axes)


def _turned(suspect: Suspect, fit: Fit, axes: Shape) -> Finding:
    if len(axes) == 2:
        return suspect.found(fit, "transposed", "transposed", "transpose = true")
    text = f"axes permuted{_LAYOUTS.get(axes, '')}: {list(axes)} restores them"
    return suspect.found(fit, "transposed", text, f"permute = {list(axes)}")


def _in_two_steps(suspect: Suspect, axes: Shape, second: Finding) -> list[Finding]:
    """One rule accepts both."""
    first = _turned(suspect, "exact", axes)
    rule = second.rule and f"{first.rule}\n{second.rule}"
    return [replace(first, rule=None), replace(second, rule=rule)]


def transposed(suspect: Suspect) -> Finding | None:
    expected, actual = suspect.expected, suspect.actual
    for axes, turned in _turns(suspect):
        if not _is_turned(axes):
            continue
        # Shapes that differ already point to a transpose.
        if fit := suspect.fit(turned) if suspect.tally else suspect.match(turned, expected):
            return _turned(suspect, fit, axes)
    if len(actual.shape) == 2 and suspect.may_be_rearranged:
        # reshape() where transpose() was meant, before or after one.
        if fit := suspect.fit(views.transpose(views.reshape(actual, expected.shape[::-1]))):
            return suspect.found(fit, "transposed", "transposed, then reshaped to the old shape")
    return None


def flipped(suspect: Suspect) -> list[Finding]:
    long_axes = [axis for axis, extent in enumerate(suspect.expected.shape) if extent > 1]
    if len(long_axes) > _MOST_FLIPPED_AXES or suspect.expected.size < 3:
        return []
    if not (turns := list(_turns(suspect))):
        return []
    counts = range(1, len(long_axes) + 1)
    choices = [choice for count in counts for choice in itertools.combinations(long_axes, count)]
    for (axes, turned), mirrored in itertools.product(turns, choices):
        if fit := suspect.fit(views.flip(turned, mirrored)):
            text = f"mirrored along {'axis' if len(mirrored) == 1 else 'axes'} {list(mirrored)}"
            finding = suspect.found(fit, "flipped", text, f"flip = {list(mirrored)}")
            return _in_two_steps(suspect, axes, finding) if _is_turned(axes) else [finding]
    return []


def transposed_and_more(suspect: Suspect) -> list[Finding]:
    """Its axes are in another order; and one of them is reordered, or all is scaled."""
    turns = (turn for turn in _turns(suspect) if _is_turned(turn[0]))
    for axes, turned in itertools.islice(turns, 2):
        if suspect.tally and len(axes) == 2:  # a square, whose prints need no other scan
            prints = suspect.evidence(SlicePrints, always=True).with_actual_transposed()
            second = permuted(replace(suspect, actual=turned, gathered=(prints,)))
        else:
            rest = suspect.with_actual(turned, SlicePrints)
            second = permuted(rest) or values.scaled(rest)
            if second and second.kind == "scaled":
                second = replace(second, rule=None)  # its rule is for the other side
        if second:
            return _in_two_steps(suspect, axes, second)
    return []


def _larger_and_smaller(suspect: Suspect) -> tuple[str, Tensor, Tensor]:
    if suspect.expected.size > suspect.actual.size:
        return "expected", suspect.expected, suspect.actual
    return "actual", suspect.actual, suspect.expected


def _fit_of_part(suspect: Suspect, side: str, part: Tensor) -> Fit | None:
    return suspect.fit(part) if side == "actual" else suspect.fit(suspect.actual, expected=part)


def _fit_of_constants(suspect: Suspect, part: Tensor, small: Tensor) -> Fit | None:
    """A fresh bias or norm is padded along with its matrix, though it proves nothing alone."""
    if len(small.shape) > 1 or small.size < _SHORTEST_CONSTANT or not small.element_type.inexact:
        return None
    is_constant = Samples.of(small, part).is_constant and agree(small, part, Bounds(0.0, 0.0))
    return "exact" if is_constant else None


def _slice_rule(side: str, ranges: list[str]) -> str:
    rule = f'slice = "{", ".join(ranges)}"'
    return rule if side == "actual" else f'side = "expected"\n{rule}'


def padded(suspect: Suspect) -> Finding | None:
    side, large, small = _larger_and_smaller(suspect)
    if large.shape == small.shape or len(large.shape) != len(small.shape):
        return None
    spare = [big - little for big, little in zip(large.shape, small.shape, strict=True)]
    if min(spare) < 0 or not small.size:
        return None
    for at_end in (True, False):
        first = tuple(0 if at_end else extra for extra in spare)
        part = _box(large, first, small.shape)
        if fit := _fit_of_part(suspect, side, part) or _fit_of_constants(suspect, part, small):
            where = ", ".join(
                f"{n:,} more {slices_name(axis, len(spare))}" for axis, n in enumerate(spare) if n
            )
            filling = "zeros" if _is_zero_padding(large, small.shape, at_end) else "other values"
            end = "end" if at_end else "start"
            text = f"{side} is padded with {where} at the {end} ({filling}); the rest is equal"
            ranges = [
                (f":{n}" if at_end else f"{extra}:") if extra else ":"
                for n, extra in zip(small.shape, spare, strict=True)
            ]
            return suspect.found(fit, "padded", text, _slice_rule(side, ranges))
    return None


def sliced(suspect: Suspect) -> Finding | None:
    """The smaller side is one index of an axis of the larger, or a range in the middle of one."""
    side, large, small = _larger_and_smaller(suspect)
    if not (
        3 <= small.size < large.size and large.element_type.numeric and small.element_type.numeric
    ):
        return None
    for axis in range(len(large.shape)):
        is_index = len(small.shape) < len(large.shape)
        shape = (*small.shape[:axis], 1, *small.shape[axis:]) if is_index else small.shape
        if shape[:axis] + shape[axis + 1 :] != large.shape[:axis] + large.shape[axis + 1 :]:
            continue
        start = (
            _likeliest_start(large, views.reshape(small, shape), axis)
            if len(shape) == len(large.shape)
            else None
        )
        if start is None:
            continue
        stop = start + shape[axis]
        part = views.reshape(views.narrow(large, axis, start, stop), small.shape)
        if fit := _fit_of_part(suspect, side, part):
            rule = _slice_rule(side, [":"] * axis + [f"{start}:{stop}"])
            rule += f"\nreshape = {list(small.shape)}" if is_index else ""
            which = f"index {start}" if is_index else f"{start}:{stop}"
            other = "expected" if side == "actual" else "actual"
            return suspect.found(fit, "sliced", f"{other} is {which} of {side}'s axis {axis}", rule)
    return None


def _likeliest_start(large: Tensor, small: Tensor, axis: int) -> int | None:
    """Where along that axis a corner of the small tensor is most like the large one."""
    corner = next(tiles(small.shape, 64))
    along = (*corner.extents[:axis], large.shape[axis], *corner.extents[axis + 1 :])
    if large.shape[axis] * corner.size > _LARGEST_SEARCH:
        return None
    with np.errstate(all="ignore"):
        wanted, line = (
            np.moveaxis(
                tensor.element_type.decode(tensor.read_box(corner.first, extents)), axis, 0
            ).real.astype(float)
            for tensor, extents in ((small, corner.extents), (large, along))
        )
        count = large.shape[axis] - small.shape[axis] + 1
        gaps = ((line[at : at + count] - row) ** 2 for at, row in enumerate(wanted))
        distances = sum(gap.reshape(count, -1).sum(axis=1) for gap in gaps)
    return int(np.nan_to_num(distances, nan=np.inf).argmin())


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
