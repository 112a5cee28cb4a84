"""A pair's errors, held against the steps of its quantization: in all, and in the worst group."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np

from tensordiff._kernel.groups import group_sums
from tensordiff._kernel.native import Values
from tensordiff._scan.chunk import Accumulator, Chunk
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.grid import Grid

_WINDOWS = (128, 64, 32, 16, 8)
# One wrong weight is diluted in a long window, so a fifth of its error counts for the whole.
_SHARE_OF_ONE = 0.2
# GPTQ puts the errors of important inputs into others, in every row alike, and the error of an
# outlier into all of its row. There, a window is excused by as much as its peers are off.
_USUAL_AMONG_PEERS = 0.35  # steps
_MOST_EXCUSED = 8.0  # times its limit
_FEWEST_PEERS = 8  # rows
Grids = tuple[Grid | None, Grid | None]


class Window(NamedTuple):
    """A run of weights. Its squared step lacks the part that follows from the tensor's peak."""

    start: int  # in C order; along a reordered axis, in the grid's order
    length: int
    error: float  # the mean square
    step: float


_NO_WINDOW = Window(0, 0, 0.0, 0.0)


def _scope(grid: Grid, line: int) -> int | None:
    """Among how many neighbours to look for the largest weight; None for the whole tensor."""
    if grid.group is None or (grid.is_flat and line % grid.group):
        return None
    return grid.group if grid.group and line % grid.group == 0 else line


class StepErrors(Accumulator):
    """The groups lie along the last axis.

    A window's step is not known until the tensor's peak is. But the window that is most over
    `limit` is the same for any peak, so that one is kept. All else goes by the peak so far.
    """

    in_order = whole_rows = True

    def __init__(self, grids: Grids, line: int, limit: float) -> None:
        self._line, self._limit = line, limit
        present = [grid for grid in grids if grid]
        self._order = present[-1].order
        # Each side's groups are neighbours only in its own order.
        self._parts = [
            (side, grid, _scope(grid, line) if _same(grid.order, self._order) else line)
            for side, grid in enumerate(grids)
            if grid
        ]
        common = math.gcd(line, *(scope or line for _, _, scope in self._parts))
        self._length = next((length for length in _WINDOWS if common % length == 0), common)
        self._count, self._error, self._step = 0, 0.0, 0.0
        self._peaks = np.zeros(2)
        self._most_over = self._largest = _NO_WINDOW
        self._over = 0
        self.worst_among_peers = (0.0, _NO_WINDOW)
        self.latest = np.zeros(
            (0, 0)
        )  # the last chunk's squared errors in steps, by row and window

    def feed(self, chunk: Chunk) -> None:
        expected, actual = map(self._in_group_order, chunk.sides)
        moments = chunk.tally.moments
        all_finite = moments is not None and moments.pairs == chunk.tally.pairs
        errors, energy, largest, *peaks = group_sums(expected, actual, self._length, all_finite)
        self._peaks = np.maximum(self._peaks, [side.max() for side in peaks])
        errors /= self._length
        steps = energy * (sum(grid.of_value**2 for _, grid, _ in self._parts) / self._length)
        for side, grid, scope in self._parts:
            reaches = grid.reach * peaks[side], peaks[1 - side]
            if grid.of_group and scope:
                self._add(steps, grid.of_group, *reaches, scope)
            if grid.of_line:
                self._add(steps, grid.of_line, *reaches, self._line)
        self._count += len(errors)
        self._error += float(errors.sum())
        self._step += float(steps.sum())

        whole_steps = steps + (self._step_of_peak() or 1e-200)
        # A float code has a wider step at the window's largest weight.
        largest -= sum(grid.of_value for _, grid, _ in self._parts) * peaks[0]
        np.maximum(errors, (_SHARE_OF_ONE * largest.clip(0)) ** 2, out=errors)

        def window(at: np.intp) -> Window:
            start = chunk.start + int(at) * self._length
            return Window(start, self._length, float(errors[at]), float(steps[at]))

        most_over = window((errors - self._limit**2 * steps).argmax())
        squares = errors / whole_steps
        self._keep_worst(most_over, window(squares.argmax()))
        by_row = (-1, self._line // self._length)
        self.latest = squares.reshape(by_row).copy()
        self._over += int(np.count_nonzero(squares > self._limit**2))
        if squares.max() > 1:
            _excuse_by_peers(squares.reshape(by_row), steps.reshape(by_row))
        at = squares.argmax()
        self.worst_among_peers = max(self.worst_among_peers, (math.sqrt(squares[at]), window(at)))

    def _in_group_order(self, side: Values) -> Values:
        if self._order is None:
            return side
        return side._replace(
            stored=side.stored.reshape(-1, self._line).take(self._order, 1).ravel()
        )

    def _add(self, steps: Array, share: float, own: Array, other: Array, scope: int) -> None:
        windows = scope // self._length
        if windows > 1:
            own, other = (peaks.reshape(-1, windows).max(axis=1) for peaks in (own, other))
        steps.reshape(-1, windows)[:] += ((share * _reach(own, other)) ** 2)[:, None]

    def _keep_worst(self, most_over: Window, largest: Window) -> None:
        def excess(window: Window) -> float:
            return window.error - self._limit**2 * window.step if window.length else -math.inf

        self._most_over = max(self._most_over, most_over, key=excess)
        self._largest = max(self._largest, largest, key=self._in_steps)

    def merge(self, later: Self) -> None:
        self._count += later._count
        self._error += later._error
        self._step += later._step
        self._peaks = np.maximum(self._peaks, later._peaks)
        self._over += later._over
        self._keep_worst(later._most_over, later._largest)
        self.worst_among_peers = max(self.worst_among_peers, later.worst_among_peers)

    def _step_of_peak(self) -> float:
        """The part of every squared step that follows from the tensor's largest weight."""
        total = 0.0
        for side, grid, scope in self._parts:
            peak = float(_reach(grid.reach * self._peaks[side], self._peaks[1 - side]))
            total += (grid.of_tensor * peak) ** 2 + grid.least**2
            total += (grid.of_group * peak) ** 2 if scope is None else 0.0
        return total

    def _in_steps(self, window: Window) -> float:
        step = window.step + self._step_of_peak()
        return math.sqrt(window.error / step) if step else math.inf if window.error else 0.0

    @property
    def share_over(self) -> float:
        """Of the windows, over the limit."""
        return self._over / self._count

    @property
    def overall(self) -> float:
        """The root mean square error, in steps."""
        return self._in_steps(Window(0, 0, self._error / self._count, self._step / self._count))

    @property
    def worst(self) -> tuple[float, Window]:
        """An error in steps, and its window. If any window is over the limit, this one is."""
        window = max(self._most_over, self._largest, key=self._in_steps)
        return self._in_steps(window), window


def _excuse_by_peers(squares: Array, steps: Array) -> None:
    def excuse(peers: Array, axis: int) -> Array:
        median = np.median(peers, axis=axis, keepdims=True)
        return np.nan_to_num(median / _USUAL_AMONG_PEERS**2).clip(1, _MOST_EXCUSED**2)

    if len(squares) >= _FEWEST_PEERS:
        squares /= excuse(squares, axis=0)
        # A row is excused only as far as its largest step stands out, among the rows or in its own.
        far_off, largest = squares.max(axis=1) > 1, steps.max(axis=1)
        with np.errstate(all="ignore"):
            among_rows = (largest[far_off] / np.median(largest)) ** 2
            in_its_row = largest[far_off] / np.median(steps[far_off], axis=1)
        standing = np.nan_to_num(np.fmax(among_rows, in_its_row)).clip(1)
        squares[far_off] /= np.minimum(excuse(squares[far_off], axis=1), standing[:, None])


def _reach(own: Array, other: Array) -> Array:
    """The largest weight, as the other side has it. Values that were lost explain no error."""
    return np.minimum(other, own)


def _same(first: Array | None, second: Array | None) -> bool:
    return first is second or (
        first is not None and second is not None and np.array_equal(first, second)
    )
