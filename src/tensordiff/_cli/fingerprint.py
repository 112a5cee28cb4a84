"""`tensordiff fingerprint`."""

from __future__ import annotations

from typing import Any

import click

from . import console
from .parsing import LOCATION, SELECT, Command, given, one, section

_EXAMPLES = """\
tensordiff fingerprint checkpoint/ --out trainer.tdfp --dtype bfloat16
tensordiff compare trainer.tdfp engine.tdfp"""


@click.command("fingerprint", cls=Command, epilog=_EXAMPLES)
@click.argument("path", type=LOCATION)
@section(
    "Write",
    ("--out", "The file to write.", {**one("FILE.tdfp", LOCATION), "required": True}),
    ("--dtype", "Round floats to this type first.", one("DTYPE")),
)
@SELECT
@section(
    "Run",
    ("-j --jobs", "Threads; by default one per core, up to 8.", one("N", int)),
    ("--scheduler", "Run on this Dask cluster.", one("ADDRESS")),
)
def command(path: str, out: str, dtype: str | None, **flags: Any) -> int:
    """Write a small file that stands in for a dump.

    It takes under 2 KiB a tensor, and is either side of `compare`.
    """
    from tensordiff._base.phrases import counted
    from tensordiff._commands.fingerprint import write_fingerprint
    from tensordiff._options.checks import checked_options
    from tensordiff._options.options import Options
    from tensordiff._reports.text import prose, size_text

    written = write_fingerprint(path, out, dtype, Options(**checked_options(given(flags))))
    texts = [*written.warnings]
    texts += [f"Left out: {count:,} {why}." for why, count in written.left_out.items()]
    held = [counted(written.tensors, "tensor")]
    held += [counted(written.side_files, "side file")] if written.side_files else []
    texts.append(f"Wrote {out}: {', '.join(held)}, {size_text(written.size)}.")
    console.show([line for text in texts for line in prose(text, console.width())])
    return 0
