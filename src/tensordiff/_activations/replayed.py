"""The plan of a replay, which says itself which value of the other run each of its own met."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensordiff._base.errors import TensorDiffError
from tensordiff._model.dump import Dump, Replay, Transform
from tensordiff._model.pair import Pair, Reason
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Match, Sides, members_of
from tensordiff._pairing.pairs import apply_rules
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request
from tensordiff._pairing.select import select
from tensordiff._tensor.digests import digest_of_tensors
from tensordiff._tensor.tensor import Tensor

from .interfaces import (
    in_one_spelling,
    without_a_cache_that_stays_inside,
    without_unrecorded_results,
)

# A rule that rearranges a tensor did so when the tensor was fed. Only these still apply.
_JUDGING = {"ignore", "rtol", "atol", "exact", "int_atol", "max_rel_l2", "min_cosine", "equal_nan"}


_NOT_REACHED = Reason(Code.WITHIN_EXPERTS, "values that only the replay reached")


def pair_as_replayed(replay: Replay, request: Request) -> Staged[Plan]:
    expected, actual = request.dumps
    if replay.digest and digest_of_tensors(actual.tensors) != replay.digest:
        raise TensorDiffError(
            f"{expected.name} is a replay of other values than those of {actual.name}"
        )
    matches, of_selection = select(list(_matches(replay, expected, actual)), request)
    rules = [
        rule._replace(fields={name: rule.fields[name] for name in judging})
        for rule in request.rules
        if (judging := _JUDGING & rule.fields.keys())
    ]
    pairs, of_rules = apply_rules(matches, Sides({}, {}), request._replace(rules=rules))
    pairs = without_a_cache_that_stays_inside(
        without_unrecorded_results(pairs, request.dumps), actual
    )
    required = _results_that_cannot_be_allowed(pairs) | replay.links.keys()
    pairs = [
        pair.as_required()
        if pair.key in required and not pair.actual
        else in_one_spelling(pair)._replace(is_optional=not _is_a_result_of_expected(pair))
        for pair in pairs
    ]
    return Staged(Plan(pairs, ordered=True), [*of_selection, *of_rules])


def as_untouched(pairs: Sequence[Pair], replay: Replay) -> Iterator[Pair]:
    """The same pairs, with the values that the reference has when nothing is overwritten."""
    for pair in pairs:
        if not (pair.expected and pair.tensors) or pair.expected.transforms:
            yield pair
        elif (untouched := replay.links[pair.expected.key].untouched) is None:
            yield pair._replace(set_aside=_NOT_REACHED)
        else:
            yield pair._replace(expected=pair.expected._replace(leaf=untouched))


def _is_a_result_of_expected(pair: Pair) -> bool:
    return pair.expected is not None and pair.call is not None and pair.call.is_result


def _matches(replay: Replay, expected: Dump, actual: Dump) -> Iterator[Match]:
    taken = set()
    for key, item in expected.items.items():
        link = replay.links.get(key)
        partner = actual.items.get(link.partner) if link else None
        if link and partner:
            taken.add(link.partner)
            if link.fed is not None:
                partner = partner.after(Transform("part", "as it was fed"), link.fed)
        yield Match(key, item, partner)
    for key, member in members_of(actual).items():
        if key not in taken:
            yield Match(f"{key} (actual)" if key in expected.items else key, None, member)
    for key, file in expected.unreadable.items():
        yield Match(key, file, None)


def _results_that_cannot_be_allowed(pairs: list[Pair]) -> set[str]:
    """A port may be meant to return fewer results, but not none, and not others in their place."""
    by_step: dict[int | None, list[Pair]] = {}
    for pair in pairs:
        call = pair.items[0].call or pair.call
        if (
            call
            and call.is_result
            and isinstance(pair.items[0].leaf, Tensor)
            and not pair.set_aside
        ):
            by_step.setdefault(call.step, []).append(pair)
    found = set()
    for results in by_step.values():
        lacking = [pair.key for pair in results if not pair.actual]
        if len(lacking) == len(results) or any(not pair.expected for pair in results):
            found.update(lacking[:1])
    return found
