"""`tensordiff compare`."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import click

from .._core.errors import TensorDiffError, cause_of
from .._core.urls import redacted
from . import console
from .parsing import LOCATION, SELECT, SWITCH, Command, given, many, one, section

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
@section(
    "Judge",
    ("--rtol", "Relative tolerance; by default, that of the dtype.", one("X", float)),
    ("--atol", "Absolute tolerance; by default, that of the dtype.", one("X", float)),
    ("--exact", "Set both tolerances to 0.", SWITCH),
    ("--int-atol", "Let integers differ by N.", one("N", int)),
    ("--no-equal-nan", "Fail NaN even where both sides have it.", SWITCH),
    ("--ignore-dtype", "Judge values alone.", SWITCH),
    ("--allow-missing", "Pass keys that ACTUAL lacks.", SWITCH),
    ("--allow-unexpected", "Pass keys that only ACTUAL has.", SWITCH),
    (
        "--min-top1",
        "Judge logits by the share of positions whose top token agrees.",
        one("SHARE", float),
    ),
    ("--max-kl", "Judge logits by the KL divergence of their worst position.", one("NATS", float)),
    ("--structure-only", "Compare keys, shapes and dtypes; read no tensor data.", SWITCH),
    ("--fail-fast", "Stop at the first failure.", SWITCH),
    ("--config", "A TOML file of defaults and per-key rules.", one("FILE", LOCATION)),
)
@section(
    "Pair",
    ("--rename", "Rewrite the keys of ACTUAL; repeatable, in order.", many("'REGEX=>TEXT'")),
    ("--rename-expected", "The same for EXPECTED.", many("'REGEX=>TEXT'")),
    ("--auto-pair", "Pair leftover keys by inferred renames, then by content.", SWITCH),
    ("--shards", "Path parts that are ranks, such as 'mp_rank_*'.", many("GLOB")),
)
@section(
    "Explain",
    ("--logits", "More keys to treat as logits.", many("GLOB")),
    ("--top-k", "How many tokens to compare and show (5).", one("N", int)),
    ("--tokenizer", "A tokenizer.json, to show tokens as text.", one("FILE", LOCATION)),
    ("--no-explain", "Do not look for causes.", SWITCH),
    ("--trace", "Judge activations against rounding noise; name the first to diverge.", SWITCH),
    ("--trace-threshold", "A fixed limit on the median row error.", one("X", float)),
    ("--order", "Keys in execution order, one a line.", one("FILE", LOCATION)),
    ("--baseline", "A known-good run that sets the noise level.", one("PATH", LOCATION)),
    ("--mask", "The key of a mask whose zeros are padding.", one("KEY")),
)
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
@section(
    "Run",
    ("-j --jobs", "Threads; by default one a core, up to 8.", one("N", int)),
    ("--scheduler", "Run on this Dask cluster.", one("ADDRESS")),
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

    Exits 0 if every entry passes, 1 on differences, 2 on trouble.
    """
    from .._core.results import Report
    from .._engine.compare import run_comparison
    from .._reports import terminal
    from .destinations import Destinations

    inputs = [
        expected,
        actual,
        *(flags[name] for name in ("config", "tokenizer", "order", "baseline")),
    ]
    with ExitStack() as cleanup:
        destinations = Destinations([*reports, *["json"] * as_json], inputs, cleanup)
        try:
            if differences and everything:
                raise TensorDiffError("--diff cannot be combined with --all")
            with console.progress_bar("Comparing", not quiet) as progress:
                report = run_comparison(
                    expected, actual, given(flags), progress, "html" in destinations.formats
                )
        except Exception as error:
            # An earlier run's report must not be left to say that all is well.
            destinations.write(
                Report(redacted(expected), redacted(actual), trouble=cause_of(error)), sort
            )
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

        open_on_comparison(expected, actual, flags["raw"], report)
    return report.exit_code
