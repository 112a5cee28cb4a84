"""What the terminal report says to do next: rules for a config, and arguments to add."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._model.comparison import Comparison
from tensordiff._outcome.codes import Code

from . import summary
from .fitting import cut_at
from .text import Cut, Line, prose, shell


def rule_lines(rule: Sequence[str], is_first: bool, width: int) -> list[Line]:
    if not rule:
        return []
    lines = [Line("    if that is intended, accept it in a --config file:")]
    lines += [Line(f"      {text}", "cyan") for text in rule]
    if is_first:
        return lines
    fields = [text for text in rule if " = " in text and not text.startswith(("match", " "))]
    brief = prose(f"if that is intended, its rule is: {', '.join(fields)}", width, 4)
    return cut_at(Cut.LATER_RULES, lines, instead=brief)


def suggestions(report: Comparison, width: int) -> list[Line]:
    lines = []
    for suggestion in summary.next_steps(report):
        lines += prose(f"{suggestion.text}:", width, 2) + _arguments(suggestion.args, width)
    return lines


def what_to_accept(report: Comparison, width: int) -> list[Line]:
    for notice in report._outcome.notices:
        if notice.code is Code.NOT_ACCEPTED:
            found, _, to_do = notice.text.rpartition(". ")
            lines = prose(found and f"{found}.", width, style="bold", hang=0)
            if len(one_line := f"{to_do}: {shell(notice.args)}") <= width:
                return [*lines, Line(one_line, "cyan")]
            return [*lines, Line(f"{to_do}:", "cyan"), *_arguments(notice.args, width)]
    return []


def _arguments(args: Sequence[str], width: int) -> list[Line]:
    """On lines that a shell takes as one."""
    parts = [""]
    for arg in args:
        is_full = arg.startswith("--") and len(parts[-1]) > width // 2
        if is_full and len(shell(args)) + 4 > width:
            parts.append("")
        parts[-1] += f" {shell([arg])}"
    return [
        *(Line(f"   {part} \\", "cyan") for part in parts[:-1]),
        Line(f"   {parts[-1]}", "cyan"),
    ]
