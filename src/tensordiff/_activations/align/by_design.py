"""What engines do by design: interleave q and k, fuse projections, pad, and drop early tokens.

Where values are left over on both sides, such views of them are tried. One that pairs in some layer
is then made in all like layers, so that a wrong value is judged in the same form.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensordiff._base.phrases import counted, some
from tensordiff._conventions.tokens import CACHE
from tensordiff._model.dump import Transform
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .matrices import Places
from .proposal import BY_PLACE, Matching
from .samples import Run, near_in_stored_order
from .values import Value

_HEAD_SIZES = range(4, 257, 2)
_MOST_PADDING = 1.25  # factor on the width of a vocabulary
_NEAR = 0.35  # distance of samples; nearer than a plain pair must be, since many views are tried
_LAYERS_TRIED = 3


@dataclass(frozen=True)
class Interleaved:
    """Each head holds the two halves that a rotary embedding turns side by side."""

    head_size: int

    def parts(self, tensor: Tensor) -> list[tuple[str, Tensor]]:
        width, axis = tensor.shape[-1], len(tensor.shape) - 1
        order = np.arange(width).reshape(-1, self.head_size // 2, 2).swapaxes(1, 2).ravel()
        return [("de-interleaved", views.Reordered(tensor, axis, order))]


@dataclass(frozen=True)
class Sliced:
    """Several values side by side on the last axis; or one, and padding."""

    widths: tuple[int, ...]

    @property
    def is_padding(self) -> bool:
        return len(self.widths) == 1

    def parts(self, tensor: Tensor) -> list[tuple[str, Tensor]]:
        edges = itertools.pairwise(itertools.accumulate(self.widths, initial=0))
        axis = len(tensor.shape) - 1
        return [(f"columns {a} to {b - 1}", views.narrow(tensor, axis, a, b)) for a, b in edges]


@dataclass(frozen=True)
class LastRow:
    """After the last attention, an engine goes on with the token that it samples from."""

    def parts(self, tensor: Tensor) -> list[tuple[str, Tensor]]:
        rows = _rows_of(tensor.shape)
        matrix = views.reshape(tensor, (rows, tensor.shape[-1]))
        return [(f"the last of {rows} tokens", views.narrow(matrix, 0, rows - 1, rows))]


Design = Interleaved | Sliced | LastRow
_Designer = Callable[[Shape, Sequence[Shape]], Iterator[Design]]
_Kind = tuple[str, Shape]  # a key's pattern, and its value's shape


def _rows_of(shape: Shape) -> int:
    return int(np.prod(shape[:-1]))


def _is_one_sequence(shape: Shape) -> bool:
    return sum(extent > 1 for extent in shape[:-1]) == 1


def _kind(value: Value) -> _Kind:
    return value.pattern, value.tensor.shape


def _left_over(run: Run, paired: set[int]) -> list[int]:
    has_partner = {run.first_copies[at] for at in paired}
    lone = (at for at in sorted(run.distinctive) if run.first_copies[at] not in has_partner)
    return [
        at for at in lone if run[at].is_float and not run[at].is_gradient and run[at].tensor.shape
    ]


def _designs_of_actual(shape: Shape, wanted: Sequence[Shape]) -> Iterator[Design]:
    """`wanted` has the shapes of the reference's lone values, in their order."""
    width = shape[-1]
    if any(np.prod(each) == np.prod(shape) for each in wanted):
        yield from (Interleaved(size) for size in _HEAD_SIZES if width % size == 0)
    widths = [each[-1] for each in wanted if _rows_of(each) == _rows_of(shape) and each[-1] < width]
    for first in dict.fromkeys(widths):
        if width <= _MOST_PADDING * first:
            yield Sliced((first,))
        if 2 * first == width:
            yield Sliced((first, first))
        if (width - first) % 2 == 0 and (width - first) // 2 in widths:
            yield Sliced((first, (width - first) // 2, (width - first) // 2))


def _designs_of_expected(shape: Shape, wanted: Sequence[Shape]) -> Iterator[Design]:
    if _is_one_sequence(shape) and any(
        each[-1] == shape[-1] and _rows_of(each) == 1 for each in wanted
    ):
        yield LastRow()


def _in_parts(value: Value, design: Design) -> list[Value]:
    parts, by_name = design.parts(value.tensor), value.by_name
    if isinstance(design, LastRow):  # a replay must know where they lie in the whole
        whole = by_name.picked or Places(value.tensor.shape, "int64")
        by_name = by_name._replace(picked=design.parts(whole)[0][1])
    return [
        value._replace(
            key=f"{value.key} ({'abc'[number]})" if parts[1:] else value.key,
            item=value.item.after(Transform("part", text), tensor),
            tensor=tensor,
            by_name=by_name,
        )
        for number, (text, tensor) in enumerate(parts)
    ]


def _designs_that_pair(
    own: Run, lone: Sequence[int], others: Sequence[Value], designs_of: _Designer
) -> dict[int, Design]:
    """For each lone value that has one."""
    wanted = list(dict.fromkeys(value.tensor.shape for value in others))
    by_kind: dict[_Kind, list[int]] = {}
    for at in lone:
        by_kind.setdefault(_kind(own[at]), []).append(at)
    tried = [
        (at, design, part)
        for (_, shape), places in by_kind.items()
        for at in _some_of(places, own)
        for design in designs_of(shape, wanted)
        for part in _in_parts(own[at], design)
    ]
    if not (tried and others):
        return {}
    offers = near_in_stored_order([part for _, _, part in tried], others, _NEAR)
    votes: dict[int, Counter[Design]] = {}
    for number in offers:
        votes.setdefault(tried[number][0], Counter())[tried[number][1]] += 1
    found = {at: counts.most_common(1)[0][0] for at, counts in votes.items()}
    usual = {_kind(own[at]): design for at, design in reversed(found.items())}
    return {at: usual[kind] for at in lone if (kind := _kind(own[at])) in usual} | found


def _some_of(places: list[int], run: Run) -> list[int]:
    """Keys that only count their values say nothing of layers, so all of those are tried."""
    is_a_counter = (
        sum(value.pattern == run[places[0]].pattern for value in run.values) > len(run) / 2
    )
    return (
        places
        if is_a_counter
        else [*places[: _LAYERS_TRIED - 1], *places[_LAYERS_TRIED - 1 :][-1:]]
    )


def _with_designs(run: Run, designs: dict[int, Design]) -> list[Value]:
    """Copies change alike, and stay copies."""
    of_tensors = {run[at].tensor: design for at, design in designs.items()}
    made: dict[Tensor, list[Value]] = {}
    values = []
    for value in run.values:
        if (design := of_tensors.get(value.tensor)) is None:
            values.append(value)
            continue
        parts = _in_parts(value, design)
        first = made.setdefault(value.tensor, parts)
        values += [p._replace(tensor=f.tensor) for p, f in zip(parts, first, strict=True)]
    return values


def as_the_engine_has_them(matching: Matching) -> Staged[tuple[list[Value], list[Value]]] | None:
    """Both runs' values, some in another form. None if no such form pairs."""
    runs, pairs = matching
    near = {at: pair for at, pair in pairs.items() if pair.distance < BY_PLACE}
    in_expected = _left_over(runs.expected, set(near))
    in_actual = _left_over(runs.actual, {pair.actual for pair in near.values()})
    wanted, offered = (
        [runs.expected[at] for at in in_expected],
        [runs.actual[at] for at in in_actual],
    )
    widths = [value.tensor.shape[-1] for value in offered if _rows_of(value.tensor.shape) == 1]
    narrower = (value for value in wanted if value.tensor.shape[-1] < max(widths, default=0))
    wanted += [
        _in_parts(value, LastRow())[0] for value in narrower if _is_one_sequence(value.tensor.shape)
    ]
    of_actual = _designs_that_pair(runs.actual, in_actual, wanted, _designs_of_actual)
    of_actual = _not_on_results(runs.actual, of_actual)
    of_expected = _designs_that_pair(runs.expected, in_expected, offered, _designs_of_expected)
    if not (of_actual or of_expected):
        of_expected = _results_cut_to_one_row(matching, in_expected, in_actual)
    if not (of_actual or of_expected):
        return None
    values = _with_designs(runs.expected, of_expected), _with_designs(runs.actual, of_actual)
    return Staged(values, list(_notices(runs.actual, of_actual, bool(of_expected))))


def _not_on_results(run: Run, designs: dict[int, Design]) -> dict[int, Design]:
    """A caller takes a result as it is, less a vocabulary's padding. Only a cache is the port's."""
    results = [at for at, value in enumerate(run.values) if value.is_result] or range(len(run))[-1:]
    returned = {run.first_copies[at] for at in results if not CACHE.search(run[at].key)}
    return {
        at: design
        for at, design in designs.items()
        if run.first_copies[at] not in returned
        or (isinstance(design, Sliced) and design.is_padding)
    }


def _results_cut_to_one_row(
    matching: Matching, in_expected: Sequence[int], in_actual: Sequence[int]
) -> dict[int, Design]:
    """Wrong logits of the last token resemble nothing, and still stand for the last row."""
    runs, pairs = matching
    last = [runs.actual[at].tensor.shape for at in in_actual if at == len(runs.actual) - 1]
    lone = (at for at in in_expected if at in runs.results and at not in pairs)
    return {
        at: d for at in lone for d in _designs_of_expected(runs.expected[at].tensor.shape, last)
    }


def _notices(actual: Run, designs: dict[int, Design], has_last_rows: bool) -> Iterator[Notice]:
    for kind, how in ((Interleaved, "de-interleaved"), (Sliced, "sliced")):
        if names := [actual[at].key for at, design in designs.items() if isinstance(design, kind)]:
            text = f"--align {how} {counted(len(names), 'value')} of actual: {some(names, 2)}"
            yield Notice(Code.INFERRED, text)
    if has_last_rows:
        yield Notice(
            Code.INFERRED,
            "for some values actual has only the last token, so only that token is compared",
        )
