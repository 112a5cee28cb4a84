"""A replay says itself which value of the other run each of its own was held against."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._base.errors import TensorDiffError
from tensordiff._model.dump import Transform
from tensordiff._model.pair import Pair
from tensordiff._outcome.notices import Staged
from tensordiff._pairing.members import Match, Sides, members_of
from tensordiff._pairing.pairs import apply_rules
from tensordiff._pairing.request import Request
from tensordiff._pairing.select import select
from tensordiff._tensor.digests import digest_of_tensors
from tensordiff._tensor.tensor import Tensor


def replayed_pairs(request: Request) -> Staged[list[Pair]]:
    expected, actual, options = request[:3]
    replay = expected.replay
    assert replay
    tensors = (item.leaf for item in actual.items.values() if isinstance(item.leaf, Tensor))
    if replay.digest and digest_of_tensors(tensors) != replay.digest:
        raise TensorDiffError(
            f"{expected.name} is a replay of other values than those of {actual.name}"
        )
    matches, taken = [], set()
    for key, item in expected.items.items():
        link = replay.links.get(key)
        theirs = actual.items.get(link.partner) if link else None
        if link and theirs and link.fed is not None:
            theirs = theirs.after(Transform("part", "as it was fed"), link.fed)
        taken.add(link and link.partner)
        matches.append(Match(key, item, theirs))
    lone = {key: member for key, member in members_of(actual).items() if key not in taken}
    for key, member in lone.items():
        matches.append(Match(f"{key} (actual)" if key in expected.items else key, None, member))
    matches += [Match(key, file, None) for key, file in expected.unreadable.items()]
    matches, notices = select(matches, options, request[:2])
    lenient = replace(options, allow_missing=True, allow_unexpected=True)
    # Whatever rearranged a tensor did so when it was fed.
    rules = [rule for rule in request.rules if rule.fields.keys() <= _JUDGING]
    pairs, more = apply_rules(matches, Sides({}, {}), Request(expected, actual, lenient, rules))
    return Staged(_with_required(pairs, request), [*notices, *more])


_JUDGING = {"ignore", "rtol", "atol", "exact", "int_atol", "max_rel_l2", "min_cosine", "equal_nan"}


def _with_required(pairs: list[Pair], request: Request) -> list[Pair]:
    """What was fed must be there, and so must one result of each call of the model."""
    links = request.expected.replay.links if request.expected.replay else {}
    results: dict[int | None, list[Pair]] = {}
    for pair in pairs:
        call, leaf = pair.call, pair.expected and pair.expected.leaf
        if call and call.is_result and isinstance(leaf, Tensor):
            results.setdefault(call.step, []).append(pair)
    required = {ones[0].key for ones in results.values() if not any(pair.actual for pair in ones)}
    return [
        pair.as_required()
        if not pair.actual and (pair.key in required or pair.key in links)
        else pair
        for pair in pairs
    ]
