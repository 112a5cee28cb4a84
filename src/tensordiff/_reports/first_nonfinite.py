"""The lines with which `peek --stats` begins if a recorded run has NaN or infinity."""

from __future__ import annotations

from tensordiff._model.calls import is_gradient_key, split_key
from tensordiff._model.listing import FirstNonfinite

from .text import Line, number, prose

_FAR_FROM_OVERFLOW = 1e-4  # as a share of the dtype's largest number


def render(found: FirstNonfinite, width: int) -> list[Line]:
    counts = {"NaN": found.nan, "inf": found.inf}
    held = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    lines = prose(f"First NaN or infinity: {found.key}", width, style="bold red")
    lines += prose(f"It holds {held}. {_origin(found)}", width, 2, hang=0)
    if not found._has_read_all:
        lines += prose("Some values before it were not read.", width, 2)
    if found.nearest_overflow:
        lines.append(Line("  Nearest to overflow before it:"))
    for peak in found.nearest_overflow:
        share = peak.largest / peak.limit
        how_near = f"{100 * share:.3g}% of" if share >= _FAR_FROM_OVERFLOW else "far below"
        text = f"{peak.key}  {number(peak.largest, 4)}, {how_near} the largest {peak.dtype}"
        lines += prose(text, width, 4)
    return [*lines, Line()]


def _origin(found: FirstNonfinite) -> str:
    module = f"module {found.module}" if found.module else "the model itself"
    inputs = " from finite inputs" if found._has_read_all else ""
    if found.module is None:
        is_given = split_key(found.key).rest.split("/")[0] in ("input", "output.grad")
        return (
            "They are in the model's input, so look at the code that prepares it."
            if is_given
            else ""
        )
    if is_gradient_key(found.key):
        return f"The backward pass of {module} made them{inputs}."
    if found._is_an_input:
        return f"The code of {module} made them{inputs}, between the calls of its children."
    return f"They were made{inputs} by {module}, in its own code or from its weights."
