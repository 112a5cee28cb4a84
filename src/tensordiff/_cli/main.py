"""The `tensordiff` command, and the exit code of everything that can go wrong."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import click

from tensordiff import __version__
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.urls import redacted_text
from tensordiff._storage import system, temporary

from . import compare, fingerprint, git_diff, hist, history, peek, record
from .console import complain
from .parsing import ExamplesFirst

TROUBLE, INTERRUPTED = 2, 130


def _print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not context.resilient_parsing:
        from tensordiff._kernel.native import IN_USE

        kernel = "NumPy kernel" if IN_USE == "numpy" else f"C kernel, {IN_USE}"
        click.echo(f"tensordiff {__version__} ({kernel})")
        context.exit()


class _Group(ExamplesFirst, click.Group):
    pass


@click.group(
    "tensordiff",
    cls=_Group,
    commands=[
        compare.command,
        peek.command,
        history.command,
        fingerprint.command,
        hist.command,
        record.command,
        git_diff.command,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="tensordiff compare model.safetensors converted/\ntensordiff peek checkpoint.pt --stats",
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and the kernel in use.",
)
def cli() -> None:
    """The diff for tensor dumps. Exits 0 pass, 1 fail, 2 trouble, 3 undecided."""


def main(args: Sequence[str], was_interrupted: Callable[[], bool] = bool) -> int:
    """The exit code. Click's own loop is not used, since it exits 1, which means "different"."""
    try:
        with cli.make_context("tensordiff", list(args)) as context:
            return int(cli.invoke(context))
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        complain(f"{redacted_text(error.format_message(), args)} (see --help)")
    except (KeyboardInterrupt, Exception) as error:
        # An interrupt in the middle of an import can come out as any error.
        if isinstance(error, KeyboardInterrupt) or was_interrupted():
            complain("interrupted")
            return INTERRUPTED
        if isinstance(error, TensorDiffError):
            complain(str(error))
            return TROUBLE
        if os.environ.get("TENSORDIFF_DEBUG"):
            import traceback

            print(redacted_text(traceback.format_exc(), args), end="", file=sys.stderr)
        inner = (
            ""
            if isinstance(error, OSError)
            else "internal error (TENSORDIFF_DEBUG=1 shows where): "
        )
        complain(inner + cause_of(error))
    return TROUBLE


def _stand_in_for_closed_streams() -> None:
    """Or the next file that is opened would get their number, and what is written to them."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def run() -> NoReturn:
    if "_TENSORDIFF_COMPLETE" in os.environ:
        cli.main(prog_name="tensordiff")
    # Nothing here uses BLAS's threads, and starting them takes longer than a small comparison.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The scan's threads need the interpreter between reads, and would wait 5 ms for it.
    sys.setswitchinterval(2e-4)
    _stand_in_for_closed_streams()
    signals: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        signals.append(number)
        temporary.remove_all()  # here, since a second signal would cut the unwinding short
        raise KeyboardInterrupt

    system.on_termination(interrupt)
    code = main(sys.argv[1:], was_interrupted=lambda: bool(signals))
    if code == INTERRUPTED:
        os._exit(code)  # without waiting for threads that are in the middle of a read
    gc.freeze()
    sys.exit(code)
