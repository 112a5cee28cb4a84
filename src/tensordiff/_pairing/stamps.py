"""Takes out the plain values that differ harmlessly, such as a Trainer's `output_dir`."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._base.phrases import some
from tensordiff._conventions import harmless
from tensordiff._model.dump import Fault, Item
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Staged
from tensordiff._tensor.tensor import Tensor

from .members import Match, items_of
from .request import Request


def without_harmless_values(matches: list[Match], request: Request) -> Staged[list[Match]]:
    """Under --strict they stay, and fail as any value does."""
    if request.options.strict:
        return Staged(matches)
    kept, minor = list[Match](), list[Match]()
    for match in matches:
        (minor if _differs_harmlessly(match) else kept).append(match)
    if not minor or not kept:
        return Staged(matches)
    names = tuple(dict.fromkeys(match.key.rpartition("/")[2].rpartition(".")[2] for match in minor))
    notice = request.left_out(
        Code.HARMLESS_DIFFERENCE, some([match.key for match in minor], 8), minor
    )
    return Staged(kept, [replace(notice, keys=names, label="harmless values differ")])


def _differs_harmlessly(match: Match) -> bool:
    member = match.expected or match.actual
    if isinstance(member, Item) and isinstance(member.leaf, Tensor):  # nearly every match
        return False
    values = [item.leaf for member in match.members for item in items_of(member)]
    if any(isinstance(value, Tensor | Fault) for value in values):
        return False
    differs = len(match.members) == 1 or any(value != values[0] for value in values)
    is_an_attribute = isinstance(member, Item) and member.owner is not None
    is_repeated = is_an_attribute and harmless.OF_A_LIVE_CONFIG.fullmatch(match.key) is not None
    is_noted = is_repeated or (is_an_attribute and harmless.is_bookkeeping(match.key))
    return differs and (is_noted or harmless.is_harmless_value(match.key, *values))
