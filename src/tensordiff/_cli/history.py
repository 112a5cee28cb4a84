"""`tensordiff history`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import click

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.urls import redacted

from . import console
from .parsing import LOCATION, SELECT, SWITCH, Command, given, many, section

_EXAMPLES = """\
tensordiff history output_dir/
tensordiff history step100.pt step200.pt step300.pt --report html=history.html
tensordiff history base/ tuned/ --frozen '*embed*' --frozen '*.layers.0.*'"""


@click.command("history", cls=Command, epilog=_EXAMPLES)
@click.argument("paths", type=LOCATION, nargs=-1, required=True)
@SELECT
@section(
    "Judge",
    (
        "--frozen",
        "Fail if a matching weight changes, or if any other does not; '' for none.",
        many("GLOB"),
    ),
    ("--allow-undecided", "Exit 0 if nothing is wrong but something could not be judged.", SWITCH),
)
@section(
    "Show",
    ("--all everything", "List every tensor, also the optimizer's.", SWITCH),
    ("--report reports", "json or html; to stdout without PATH.", many("FORMAT[=PATH]")),
    ("--json as_json", "The same as --report json.", SWITCH),
)
def command(
    paths: tuple[str, ...],
    frozen: tuple[str, ...],
    everything: bool,
    reports: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> int:
    """Show how each tensor moves along a run.

    Give a run's folder, or its checkpoints in order. Exits 1 on an anomaly or if --frozen is
    untrue, and 3 if something could not be judged.
    """
    from tensordiff._commands.history import history_of
    from tensordiff._options.checks import checked_options
    from tensordiff._options.options import Options
    from tensordiff._reports import history
    from tensordiff._storage.inputs import Inputs

    from .destinations import Destinations

    requests, inputs = [*reports, "json"] if as_json else reports, Inputs()
    ends = redacted(paths[0]), redacted(paths[-1])
    with ExitStack() as cleanup:
        destinations = Destinations(requests, paths, inputs, cleanup)
        destinations.refuse_if_any_is_bad(*ends)
        try:
            if others := destinations.formats - {"json", "html"}:
                raise TensorDiffError(f"history writes json and html, not {others.pop()}")
            options = Options(**checked_options(given(flags)))
            with console.progress_bar("Comparing") as progress:
                found = history_of(paths, frozen, options, inputs, progress)
        except Exception as error:
            destinations.write_trouble(*ends, cause_of(error))
            raise
        destinations.write(found, None)
    if not destinations.on_stdout:
        console.show(history.render(found, everything, console.width()))
    return found.outcome.exit_code
