"""`tensordiff compare`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import click

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.urls import redacted
from tensordiff._options.options import (
    Judging,
    Pairing,
    ReadingLogits,
    Running,
    Tracing,
    named_inputs,
)

from . import console
from .parsing import LOCATION, SELECT, SWITCH, Command, flags_of, given, many, section, short_help

_EXAMPLES = """\
tensordiff compare model.safetensors converted/
tensordiff compare step100.pt step100_resumed.pt --exact
tensordiff compare model.safetensors model.onnx --auto-pair --allow-unexpected
tensordiff compare run_fp32/ run_bf16/ --trace --report html=report.html"""
_SORTS = click.Choice(["key", "max-abs", "mean-rel", "rel-l2"])


@click.command("compare", cls=Command, epilog=_EXAMPLES)
@click.argument("expected", type=LOCATION)
@click.argument("actual", type=LOCATION)
@SELECT
@flags_of("Pair", Pairing)
@flags_of("Judge", Judging)
@flags_of("Judge activations", Tracing)
@flags_of("Judge and show logits", ReadingLogits)
@section(
    "Show",
    ("-d --diff differences", "Show what differs, folded to one screen (the default).", SWITCH),
    ("--all everything", "List every entry with its statistics.", SWITCH),
    ("--sort", "Rank the entries by a figure, the worst first.", {"type": _SORTS}),
    ("-q --quiet", "Print the verdict alone.", SWITCH),
    ("-i --interactive", "Then open a Python shell with expected, actual and report.", SWITCH),
)
@section(
    "Write",
    (
        "--report reports",
        "json, tsv, junit, markdown or html; to stdout without PATH.",
        many("FORMAT[=PATH]"),
    ),
    ("--json as_json", "The same as --report json.", SWITCH),
)
@flags_of("Run", Running)
@short_help(
    "--include",
    "--exclude",
    "--dequantize",
    "--rename",
    "--auto-pair",
    "--rtol",
    "--atol",
    "--exact",
    "--ignore-dtype",
    "--config",
    "--trace",
    "--align",
    "--all",
    "--report",
)
def command(
    expected: str,
    actual: str,
    differences: bool,
    everything: bool,
    sort: str | None,
    quiet: bool,
    interactive: bool,
    reports: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> int:
    """Compare two files, folders or URLs. EXPECTED is the reference.

    Exits 0 if they agree, 1 if they differ, 2 on trouble, 3 if it cannot be decided.
    """
    from tensordiff._commands.answer import answer
    from tensordiff._reports import terminal
    from tensordiff._storage.inputs import Inputs

    from .destinations import Destinations

    named = named_inputs(expected, actual, flags)
    requests, inputs = [*reports, "json"] if as_json else reports, Inputs()
    with ExitStack() as cleanup:
        destinations = Destinations(requests, named, inputs, cleanup)
        destinations.refuse_if_any_is_bad(redacted(expected), redacted(actual))
        try:
            if differences and everything:
                raise TensorDiffError("--diff cannot be combined with --all")
            with console.progress_bar("Comparing", not quiet) as progress:
                with_pictures = "html" in destinations.formats
                report = answer(
                    expected, actual, given(flags), progress, with_pictures, inputs, not quiet
                )
        except Exception as error:
            # An earlier run's report must not be left to say that all is well.
            destinations.write_trouble(redacted(expected), redacted(actual), cause_of(error))
            raise
        destinations.write(report, sort)
    if not destinations.on_stdout:
        console.show(
            terminal.render(report, terminal.View(everything, sort, quiet, console.width()))
        )
    if report.trouble:
        console.complain(report.trouble)
    if interactive:
        from .shell import open_on_comparison

        open_on_comparison(expected, actual, flags, report)
    return report.exit_code
