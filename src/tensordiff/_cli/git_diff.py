"""`tensordiff git-diff`: a diff driver, in the calling convention of git."""

from __future__ import annotations

import os
from dataclasses import replace

import click

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._reports.text import Line

from . import console
from .parsing import Command

_EXAMPLES = """\
git config diff.tensordiff.command 'tensordiff git-diff'
echo '*.safetensors diff=tensordiff' >> .gitattributes"""


@click.command(
    "git-diff", cls=Command, epilog=_EXAMPLES, context_settings={"ignore_unknown_options": True}
)
@click.argument("path")
@click.argument("versions", nargs=-1, metavar="[OLD HEX MODE NEW HEX MODE]")
def command(path: str, versions: tuple[str, ...]) -> int:
    """Show a tracked file's exact changes; for git to call.

    Exits 0 whatever it finds, since git stops at any other code. Gate with `compare`.
    """
    from tensordiff._commands.compare import run_comparison
    from tensordiff._commands.peek import listing_of
    from tensordiff._loading.load import load_dump
    from tensordiff._options.options import Options
    from tensordiff._reports import terminal, tree

    if 0 < len(versions) < 6:
        raise click.UsageError("git passes 1, 7 or 9 arguments")
    lines = [Line(f"tensordiff {path}", "bold")]
    try:
        if not versions:
            lines.append(Line("unmerged"))
        elif os.devnull in (old := versions[0], new := versions[3]):
            change, file = ("added", new) if old == os.devnull else ("deleted", old)
            listing = listing_of(load_dump(_detached(file)), Options(), stats=False)
            lines += tree.render(replace(listing, name=change), False, console.width())
        else:
            report = run_comparison(_detached(old), _detached(new), {"exact": True})
            named = replace(report, expected=f"a/{path}", actual=f"b/{(*versions[6:], path)[0]}")
            lines += terminal.render(named, terminal.View(width=console.width()))
    except (TensorDiffError, OSError) as error:
        lines.append(Line(f"ERROR: {cause_of(error)}", "bold red"))
    console.show([*lines, Line()])
    return 0


def _detached(path: str) -> object:
    """git hands over one file at a time, so the files beside it may be of another revision."""
    from tensordiff._storage.local import FileSource
    from tensordiff._tensor.source import Detached

    return Detached(FileSource(path))
