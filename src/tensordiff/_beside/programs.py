"""Compares the graphs and code that files hold beside their weights.

Two programs that differ may still compute the same, and only a run can tell. So that is undecided.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.phrases import some
from tensordiff._model.dump import Program
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

from .choices import Choices

_LONGEST_STEP = 70  # characters


def compare_programs(request: Request) -> Iterator[Notice]:
    expected, actual, options = request.expected, request.actual, request.options
    choices, is_a_copy = Choices(request), expected.packaging.is_like(actual.packaging)
    for kind in dict.fromkeys(p.kind for dump in request.dumps for p in dump.programs.values()):
        sides = [
            {key: p for key, p in dump.programs.items() if p.kind == kind} for dump in request.dumps
        ]
        things = tuple(
            d.inventory.things(Kind.PROGRAM, side)
            for d, side in zip(request.dumps, sides, strict=True)
        )
        sides = [
            {key: p for key, p in side.items() if choices.is_selected(f"{key}/" if key else "")}
            for side in sides
        ]
        if not any(sides):
            yield Notice(Code.ALLOWED, settles=things)
        elif not (all(sides) or is_a_copy) or options.uses_known_layouts or options.dequantize:
            names = tuple(
                dump.name for dump, side in zip((expected, actual), sides, strict=True) if side
            )
            text = f"the weights are compared, and not the {kind}"
            yield Notice(Code.PROGRAM_CONVERTED, text, names, settles=things)
        elif (difference := _difference(*sides)) is None:
            yield Notice(Code.AGREES, settles=things)
        else:
            text = (
                f"the {kind} differs{difference}. Only a run can tell whether that matters:"
                " record both, and compare the recordings with --align"
            )
            yield Notice(Code.PROGRAMS_DIFFER, text, label=f"the {kind} differs", settles=things)


def steps_in(program: Program) -> Sequence[str]:
    try:
        return program.steps() if program.steps else ()
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TensorDiffError(f"the {program.kind} is damaged ({cause_of(error)})") from error


def digest_of_program(program: Program) -> str:
    return program.digest or hashlib.sha256(json.dumps(steps_in(program)).encode()).hexdigest()


def _difference(expected: Mapping[str, Program], actual: Mapping[str, Program]) -> str | None:
    """Words for where they first differ, if that can be told. None where they do not."""
    if len(expected) == len(actual) == 1:
        actual = dict(zip(expected, actual.values(), strict=True))
    # Of those under other names, nobody knows which is which.
    only_expected, only_actual = (
        Counter(digest_of_program(own[key]) for key in own.keys() - other.keys())
        for own, other in ((expected, actual), (actual, expected))
    )
    if only_expected != only_actual:
        lone = sorted(filter(None, expected.keys() ^ actual.keys()))
        return f" in {some(lone)}, which only one side has" if lone else ""
    for key, program in expected.items():
        if key not in actual:
            continue
        if program.digest or actual[key].digest:
            if digest_of_program(program) != digest_of_program(actual[key]):
                return f" in {key}" if key else ""
            continue
        for before, after in itertools.zip_longest(
            steps_in(program), steps_in(actual[key]), fillvalue="(end)"
        ):
            if before != after:
                steps = " against ".join(
                    f"`{step.strip()[:_LONGEST_STEP]}`" for step in (before, after)
                )
                return f"{f' in {key}' if key else ''}, first at {steps}"
    return None
