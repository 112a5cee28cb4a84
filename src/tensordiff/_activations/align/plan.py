"""From the pairs that names give to the two plans of --align: one on trial, and the final one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.phrases import counted
from tensordiff._model.dump import Dump, Item
from tensordiff._model.pair import Pair
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request

from . import pairs
from .line_up import line_up
from .proposal import propose
from .settle import settle
from .trial import Trial
from .values import Value, is_a_value, values_of


class Proposal:
    """`on_trial` has a pair for each value of the reference. Their trials give the final plan."""

    def __init__(self, by_name: Plan, request: Request) -> None:
        self._request = request
        expected, actual = _values(by_name, request)
        try:
            self._lined, of_lining_up = line_up(expected, actual)
            self._matching = propose(self._lined.expected, self._lined.actual)
        except OSError as error:
            raise TensorDiffError(cause_of(error)) from error
        self._notices = [*_before_pairing(by_name, request), *of_lining_up]
        self._layouts = pairs.Layouts(self._matching.runs)
        proposed = list(pairs.pairs_of_expected(self._matching, self._layouts))
        self.on_trial = Plan(proposed, ordered=True, positions=self._lined.positions)

    def settled(self, trials: Sequence[Trial]) -> Staged[Plan]:
        """`trials` says how each pair of `on_trial` was judged."""
        alignment = settle(self._matching, {at: trials[at] for at in self._matching.pairs})
        final = [
            *pairs.pairs_of_expected(alignment.matching, self._layouts, alignment.required),
            *pairs.pairs_of_actual(alignment.matching),
        ]
        # A port may show as few values as it likes, unless --auto-pair stands in for --align.
        if self._request.options.align:
            final = [pair._replace(is_optional=not pair.is_required) for pair in final]
        if self._lined.lacking:
            text = f"{counted(self._lined.lacking, 'token')} that actual was never fed"
            policy = self._request.options.policy
            final.append(Pair("(tokens)", Item("(tokens)", text, None), None, policy))
        first = alignment.first_failure
        first_key = None if first is None else self._lined.expected[first].item.key
        plan = self.on_trial._replace(pairs=final, first_failure=first_key)
        return Staged(plan, [*self._notices, *pairs.notices_of(alignment, self._request)])


def _values(by_name: Plan, request: Request) -> tuple[list[Value], list[Value]]:
    def order_of(dump: Dump) -> Iterable[str]:
        if request.options.order is not None:
            return ()  # the pairs are in the listed order already
        return dump.items if dump.ordered else sorted(dump.items, key=keys.natural)

    return (
        values_of(((pair, pair.expected) for pair in by_name.pairs), order_of(request.expected)),
        values_of(((pair, pair.actual) for pair in by_name.pairs), order_of(request.actual)),
    )


def _before_pairing(by_name: Plan, request: Request) -> Iterator[Notice]:
    for side, dump in zip(SIDES, request.dumps, strict=True):
        if not (dump.ordered or request.options.order):
            text = f"{side} has no order of its own, so --align takes that of its keys; see --order"
            yield Notice(Code.NOTE, text)
    for side, dump in zip(SIDES, request.dumps, strict=True):
        items = (getattr(pair, side) for pair in by_name.pairs)
        if plain := [item for item in items if item and not is_a_value(item)]:
            yield dump.left_out(Code.NOT_JUDGED, "plain values", plain)
