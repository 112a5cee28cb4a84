"""Grouped help that starts with examples, and the options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from tensordiff._options.options import Selecting, flag, specs

Function = TypeVar("Function", bound=Callable[..., Any])
LOCATION = click.Path(readable=False)  # for the shell's completion; the readers name what is wrong
_USUAL_FLAGS = "tensordiff.usual_flags"  # in the context, while a short help is written


class ExamplesFirst(click.Command):
    """The epilog holds the examples, one a line."""

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for example in (self.epilog or "").split("\n"):
                formatter.write(f"  {example}\n")
        formatter.write_paragraph()
        super().format_help(ctx, formatter)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        pass


class _Option(click.Option):
    def __init__(self, *args: Any, section: str, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.section = section


class Command(ExamplesFirst):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        usual = ctx.meta.get(_USUAL_FLAGS)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                if usual is None:
                    sections.setdefault(getattr(parameter, "section", "Help"), []).append(row)
                elif usual.intersection(parameter.opts):
                    sections.setdefault("Usual options (--help shows all)", []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, self._with_each_attribute_flagged(args))

    def _with_each_attribute_flagged(self, args: list[str]) -> list[str]:
        """`--attributes a b` as `--attributes a --attributes b`, leaving the paths alone."""
        valued = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        needed = sum(isinstance(p, click.Argument) and p.required for p in self.params)
        following, in_run, is_value = [], False, False
        for at, arg in enumerate(args):
            if is_value:
                is_value = False
            elif arg == "--":
                needed -= len(args) - at - 1
                break
            elif arg.startswith("-") and arg != "-":
                is_value, in_run = arg in valued, arg.partition("=")[0] == "--attributes"
            elif in_run:
                following.append(at)
            else:
                needed -= 1
        flagged = list(args)
        for at in reversed(following[: max(len(following) - max(needed, 0), 0)]):
            flagged.insert(at, "--attributes")
        return flagged


def section(
    title: str, *options: tuple[str, str, dict[str, Any]]
) -> Callable[[Function], Function]:
    """Adds options, each given as (flags, help, click's settings), under one title of the help."""

    def decorate(function: Function) -> Function:
        for flags, text, settings in reversed(options):
            add = click.option(*flags.split(), cls=_Option, section=title, help=text, **settings)
            function = add(function)
        return function

    return decorate


SWITCH: dict[str, Any] = {"is_flag": True}


def short_help(*usual_flags: str) -> Callable[[Function], Function]:
    """Makes `-h` show these flags alone."""

    def show(context: click.Context, _: click.Parameter, wanted: bool) -> None:
        if wanted and not context.resilient_parsing:
            context.meta[_USUAL_FLAGS] = set(usual_flags)
            click.echo(context.get_help())
            context.exit()

    settings = SWITCH | {"is_eager": True, "expose_value": False, "callback": show}
    return section("Help", ("-h", "Show only the usual options.", settings))


def one(metavar: str, kind: Any = str) -> dict[str, Any]:
    return {"metavar": metavar, "type": kind}


def many(metavar: str) -> dict[str, Any]:
    return {"metavar": metavar, "multiple": True}


_CLICK_TYPES = {"whole": int, "number": float, "text": str, "path": LOCATION, "dump": LOCATION}


def flags_of(title: str, group: type[Any]) -> Callable[[Function], Function]:
    """A section with a flag for each option of a group."""
    options = []
    for name, spec in specs(group).items():
        if spec.kind in _CLICK_TYPES:
            settings = one(spec.metavar, _CLICK_TYPES[spec.kind])
        else:
            settings = SWITCH if spec.kind == "switch" else many(spec.metavar)
        options.append((f"{spec.short} {flag(name)}", spec.help, settings))
    return section(title, *options)


SELECT = flags_of("Select", Selecting)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Those on the command line; the others must not hide a config file's defaults."""
    source = click.get_current_context().get_parameter_source
    return {
        name: value for name, value in flags.items() if source(name) is ParameterSource.COMMANDLINE
    }
