"""Recordings of version 1 hold no gradients of inputs. They still equal later ones."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._model.calls import Call
from tensordiff._outcome.notices import LeftOut, Staged

from .members import Members, Sides
from .request import Request


def _gradients(members: Members, role: str) -> list[str]:
    calls = ((key, Call.of_key(key)) for key in members if key.endswith(".grad"))
    return [key for key, call in calls if call and call.role == role]


def leave_out_if_one_sided(sides: Sides, request: Request) -> Staged[Sides]:
    if not (request.expected.ordered and request.actual.ordered):
        return Staged(sides)
    for side, other, other_dump in (
        ("expected", sides.actual, request.actual),
        ("actual", sides.expected, request.expected),
    ):
        members: Members = getattr(sides, side)
        if _gradients(other, "output") and not _gradients(other, "input"):
            if not any(item.call for item in other_dump.items.values()):
                lone = set(_gradients(members, "input"))
                kept = {key: member for key, member in members.items() if key not in lone}
                why = "gradients of inputs, which the older recording lacks"
                if lone:
                    return Staged(replace(sides, **{side: kept}), [LeftOut(why, len(lone))])  # type: ignore[arg-type]
    return Staged(sides)
