"""The marks of tensors: read from their values, or put together from those of their pieces."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import FormatError, TensorDiffError
from tensordiff._conventions.modules import fused_proportions
from tensordiff._kernel.native import Values
from tensordiff._kernel.spread import Spread, spread_of
from tensordiff._model.dump import Fault
from tensordiff._scan.jobs import Job, Workers
from tensordiff._tensor import dtypes
from tensordiff._tensor.boxes import Shape, boxes_of_range, c_strides, tiles
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.fingerprinted import SIGNS, Band, Fingerprinted, Marks, band_axis
from tensordiff._tensor.tensor import Tensor
from tensordiff._tensor.views import Mosaic, View, narrow

from .signs import signed_sums
from .sketch import NOTHING, Sums, sums_of

BLOCK = 1 << 22  # elements under one inner digest; part of the stored format
_TEXTS_AT_ONCE = 1 << 17  # also part of the stored format
_AT_ONCE, _MOST_ROWS = 1 << 19, 1 << 13


class _Block(NamedTuple):
    digest: bytes
    sums: Sums
    spread: Spread
    signed: Array


def _measure_block(tensor: Tensor, start: int, stop: int) -> _Block:
    element, shape = tensor.element_type, tensor.shape or (1,)
    digest, sums, spread, signed = hashlib.sha256(), NOTHING, Spread(), np.zeros(SIGNS**2)
    if not element.numeric:
        for first in range(start, stop, _TEXTS_AT_ONCE):
            texts = tensor.read(first, min(first + _TEXTS_AT_ONCE, stop))
            digest.update(ascii(texts.tolist()).encode())
        return _Block(digest.digest(), sums, spread, signed)
    most = min(_AT_ONCE, _MOST_ROWS * shape[-1])
    outer = boxes_of_range(shape, start, stop)
    boxes = [
        box.within(each) for each in outer for box in tiles(each.extents, most, range(len(shape)))
    ]
    done = 0
    for box, stored in zip(
        boxes, tensor.read_pieces(start, [box.size for box in boxes]), strict=True
    ):
        stored = np.ascontiguousarray(stored, stored.dtype.newbyteorder("<"))
        digest.update(stored.view(np.uint8).data)
        its_spread = spread_of(Values(element, stored))
        with np.errstate(all="ignore"):
            reals = _finite_reals(Values(element, stored), its_spread)
            sums, spread = sums.plus(sums_of(stored, reals, box)), spread.merge(its_spread)
            signed += signed_sums(reals, start // BLOCK, done, stop - start)
        done += box.size
    return _Block(digest.digest(), sums, spread, signed)


def _finite_reals(values: Values, spread: Spread) -> Values:
    """NaN and infinity count as 0, and a complex number as the sum of its parts."""
    is_complex = values.element_type.kind == "complex"
    if spread.finite == len(values.stored) and not is_complex:
        return values
    decoded = values.decoded()
    reals = (decoded.real + decoded.imag if is_complex else decoded).astype(np.float64)
    reals[~np.isfinite(reals)] = 0
    return Values(dtypes.named("float64"), reals)


def _marks(digest: str | None, sums: Sums, spread: Spread, signed: Array | None = None) -> Marks:
    checks = int(sums.checks[0]), int(sums.checks[1])
    return Marks(digest, checks, sums.sketch, tuple(spread), signed)


def marks_of(tensors: Sequence[Tensor], workers: Workers) -> Iterator[Marks | Fault]:
    """Of each in turn. Those that are or hold fingerprints are not read."""

    def starts(tensor: Tensor) -> range:
        return range(0, 0 if tensor.is_fingerprint else tensor.size, BLOCK)

    def jobs() -> Iterator[Job[_Block]]:
        for tensor in tensors:
            for start in starts(tensor):
                stop = min(start + BLOCK, tensor.size)
                yield Job(_measure_block, (tensor, start, stop), stop - start)

    results = workers.map(jobs())
    for tensor in tensors:
        digest, sums, spread, fault = hashlib.sha256(), NOTHING, Spread(), None
        signed = np.zeros(SIGNS**2)
        for block in (next(results) for _ in starts(tensor)):
            if isinstance(block, Fault):
                fault = fault or block
            else:
                digest.update(block.digest)
                sums, spread = sums.plus(block.sums), spread.merge(block.spread)
                with np.errstate(all="ignore"):
                    signed += block.signed
        try:
            yield (
                _derived(tensor)
                if tensor.is_fingerprint
                else fault or _marks(digest.hexdigest(), sums, spread, signed)
            )
        except FormatError as error:
            yield Fault(str(error))


def sums_in(marks: Marks) -> Sums:
    return Sums(marks.sketch, np.array(marks.checks, np.int64))


def spread_in(marks: Marks) -> Spread:
    return Spread._make(marks.spread)


def _derived(tensor: Tensor) -> Marks:
    if isinstance(tensor, Fingerprinted):
        return tensor.marks
    if isinstance(tensor, Mosaic):
        return _together([(corner, _derived(piece)) for corner, piece in tensor.pieces])
    if isinstance(tensor, View) and tensor.size == tensor.base.size:
        shape, base = tensor.shape, tensor.base.shape
        if tensor.straight and (
            shape[len(shape) - len(base) :] == base or base[len(base) - len(shape) :] == shape
        ):
            return _derived(tensor.base)  # only leading axes of one element have changed
        if len(base) == 2 and shape == base[::-1] and tensor.strides == c_strides(base)[::-1]:
            marks = _derived(tensor.base)
            return _marks(None, sums_in(marks).transposed(), spread_in(marks))
    if isinstance(tensor, View) and (marks_of_bands := _of_bands(tensor)):
        return marks_of_bands
    raise FormatError(
        "a fingerprint can be joined or transposed, and cut only between the parts of a fused qkv"
        " or gate_up; give other rules to the side with values"
    )


def _together(pieces: Sequence[tuple[Shape, Marks]]) -> Marks:
    sums = reduce(Sums.plus, (sums_in(marks).moved(corner) for corner, marks in pieces))
    return _marks(None, sums, reduce(Spread.merge, (spread_in(marks) for _, marks in pieces)))


def _of_bands(view: View) -> Marks | None:
    """None unless the view is some of a fingerprint's bands that follow each other."""
    base = view.base
    if not (isinstance(base, Fingerprinted) and base.marks.bands):
        return None
    axis, bands = band_axis(base.shape), base.marks.bands
    edges = [0, *(band.stop for band in bands)]
    start = view.offset // c_strides(base.shape)[axis]
    stop = start + view.shape[axis] if len(view.shape) == len(base.shape) else start
    if start == stop or start not in edges or stop not in edges:
        return None
    cut = narrow(base, axis, start, stop)
    assert isinstance(cut, View)
    if (cut.shape, cut.strides, cut.offset) != (view.shape, view.strides, view.offset):
        return None
    after = (0,) * (len(base.shape) - axis - 1)
    chosen = range(edges.index(start), edges.index(stop))
    return _together([((edges[at] - start, *after), bands[at].marks) for at in chosen])


def bands_of(key: str, tensor: Tensor, workers: Workers) -> tuple[Band, ...]:
    """A shard does not say how many queries share a key, so each possible cut gets its edge."""
    if not (tensor.shape and tensor.size and tensor.element_type.numeric):
        return ()
    extent = tensor.shape[axis := band_axis(tensor.shape)]
    stops = {
        extent // sum(blocks) * edge
        for blocks in fused_proportions(key, extent)
        for edge in itertools.accumulate(blocks)
    }
    spans = list(itertools.pairwise([0, *sorted(stops)]))
    found = list(marks_of([narrow(tensor, axis, *span) for span in spans], workers))
    bands = []
    for (_, stop), marks in zip(spans, found, strict=True):
        if isinstance(marks, Fault):
            raise TensorDiffError(f"{key}: {marks.cause}")
        bands.append(Band(stop, marks._replace(digest=None, signed=None)))
    return tuple(bands)
