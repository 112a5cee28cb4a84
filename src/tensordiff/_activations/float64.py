"""A float64 run is judged by the limits of float32, since models often compute a norm in that.

So what lies between the two types' rounding is undecided: it may be such a step, or a small fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensordiff._model.results import Entry
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

LIMIT = 1e-10  # far above its own rounding, and far below that of float32


def doubts_about_float64(entries: Sequence[Entry]) -> Iterator[Notice]:
    """For runs whose dtypes are the model's own, and whose precision nobody has stated."""
    traced = [entry for entry in entries if entry.trace]
    wide = [entry for entry in traced if _is_float64(entry)]
    if 2 * len(wide) <= len(traced) or any(entry.failed for entry in entries):
        return
    for entry in wide:
        if entry.trace and (error := max(entry.trace.error, entry.trace.worst_row)) > LIMIT:
            text = (
                f"both runs are float64, but {entry.key} is off by {error:.2g}, which is the size"
                " of float32's rounding; if either computes a step in float32, give --precision"
                " float32"
            )
            label = "the precision is unknown"
            yield Notice(Code.PRECISION_UNKNOWN, text, keys=(entry.key,), label=label)
            return


def _is_float64(entry: Entry) -> bool:
    return all(
        side and side.dtype in ("float64", "complex128") for side in (entry.expected, entry.actual)
    )
