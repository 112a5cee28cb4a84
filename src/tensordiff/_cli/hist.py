"""`tensordiff hist`."""

from __future__ import annotations

from typing import Any

import click

from tensordiff._base.phrases import counted
from tensordiff._base.urls import redacted
from tensordiff._reports.text import Line

from . import console
from .parsing import LOCATION, SELECT, Command, given, one, section

_EXAMPLES = """\
tensordiff hist model.safetensors --out plots/
tensordiff hist before.pt after.pt --include '*.weight' --out plots/"""


@click.command("hist", cls=Command, epilog=_EXAMPLES)
@click.argument("path", type=LOCATION)
@click.argument("other", type=LOCATION, required=False)
@SELECT
@section(
    "Write",
    ("--out", "The folder for the pictures.", one("DIR", LOCATION) | {"required": True}),
    ("--bins", "How many bins (100).", one("N", int) | {"default": 100}),
)
def command(path: str, other: str | None, out: str, bins: int, **flags: Any) -> int:
    """Draw a PNG histogram of each tensor.

    With OTHER, the two are overlaid."""
    from tensordiff._commands.histograms import draw_histograms

    drawn = draw_histograms([path] if other is None else [path, other], out, bins, given(flags))
    summary = Line(f"Wrote {counted(len(drawn.files), 'histogram')} to {redacted(out)}", "bold")
    console.show([*(Line(note, "dim") for note in drawn.notes), summary])
    for error in dict.fromkeys(drawn.errors):
        console.complain(error)
    return 2 if drawn.errors else 0
