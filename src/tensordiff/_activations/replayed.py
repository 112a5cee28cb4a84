"""The plan of a replay, which says itself which value of the other run each of its own met."""

from __future__ import annotations

from collections.abc import Iterator

from tensordiff._base.errors import TensorDiffError
from tensordiff._model.dump import Dump, Replay, Transform
from tensordiff._model.pair import Pair
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Match, Sides, members_of
from tensordiff._pairing.pairs import apply_rules
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request
from tensordiff._pairing.select import select
from tensordiff._tensor.digests import digest_of_tensors
from tensordiff._tensor.tensor import Tensor

# A rule that rearranges a tensor did so when the tensor was fed. Only these still apply.
_JUDGING = {"ignore", "rtol", "atol", "exact", "int_atol", "max_rel_l2", "min_cosine", "equal_nan"}


def pair_as_replayed(replay: Replay, request: Request) -> Staged[Plan]:
    expected, actual = request.dumps
    if replay.digest and digest_of_tensors(actual.tensors) != replay.digest:
        raise TensorDiffError(
            f"{expected.name} is a replay of other values than those of {actual.name}"
        )
    matches, of_selection = select(list(_matches(replay, expected, actual)), request)
    rules = [rule for rule in request.rules if rule.fields.keys() <= _JUDGING]
    pairs, of_rules = apply_rules(matches, Sides({}, {}), request._replace(rules=rules))
    required = _without_any_result(pairs) | replay.links.keys()
    pairs = [
        pair.as_required()
        if pair.key in required and not pair.actual
        else pair._replace(is_optional=True)
        for pair in pairs
    ]
    return Staged(Plan(pairs, ordered=True), [*of_selection, *of_rules])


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


def _without_any_result(pairs: list[Pair]) -> set[str]:
    """The first result of each call of the model of which actual has no result at all."""
    by_step: dict[int | None, list[Pair]] = {}
    for pair in pairs:
        call, leaf = pair.call, pair.expected and pair.expected.leaf
        if call and call.is_result and isinstance(leaf, Tensor):
            by_step.setdefault(call.step, []).append(pair)
    return {results[0].key for results in by_step.values() if not any(p.actual for p in results)}
