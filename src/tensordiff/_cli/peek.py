"""`tensordiff peek`."""

from __future__ import annotations

from typing import Any

import click

from . import console
from .parsing import LOCATION, SELECT, SWITCH, Command, given, section

_EXAMPLES = """\
tensordiff peek checkpoint.pt
tensordiff peek checkpoint.pt --attributes optimizer/state/0 args --stats
tensordiff peek dumps/ --json"""


@click.command("peek", cls=Command, epilog=_EXAMPLES)
@click.argument("path", type=LOCATION)
@SELECT
@section(
    "Show",
    ("--stats", "Read the values: range, mean, std, NaN, inf and a sparkline.", SWITCH),
    ("--all everything", "List each entry, without folding similar ones.", SWITCH),
    ("--json as_json", "Print JSON.", SWITCH),
    ("-i --interactive", "Then open a Python shell with the contents as checkpoint.", SWITCH),
)
def command(
    path: str, stats: bool, everything: bool, as_json: bool, interactive: bool, **flags: Any
) -> int:
    """Show what a file, folder or URL holds."""
    from tensordiff._commands.peek import listing_of
    from tensordiff._loading.load import load_dump
    from tensordiff._options.checks import checked_options
    from tensordiff._options.options import Options
    from tensordiff._reports import formats, tree

    options = Options(**checked_options(given(flags)))
    dump = load_dump(path, options)
    with console.progress_bar("Reading") as progress:
        listing = listing_of(dump, options, stats, progress)
    if as_json:
        console.write(formats.json_text(listing.to_dict()).encode())
    else:
        console.show(tree.render(listing, everything, console.width()))
    error = next((entry.error for entry in listing.entries if entry.error), None)
    if error:
        console.complain(error)
    if interactive:
        from .shell import open_on_checkpoint

        open_on_checkpoint(dump, listing)
    return 2 if error else 0
