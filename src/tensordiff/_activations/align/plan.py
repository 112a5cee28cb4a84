"""From the pairs that names give to the two plans of --align: one on trial, and the final one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tensordiff._activations.outline import callers_in
from tensordiff._activations.travel import other_quantities
from tensordiff._activations.trial import Trial
from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._base.phrases import counted
from tensordiff._model.dump import Dump, Item
from tensordiff._model.pair import Pair, Reason
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request

from . import pairs
from .by_design import as_the_engine_has_them
from .inputs import of_the_ids_alone
from .leftovers import doubts_about_leftovers
from .line_up import line_up
from .proposal import propose
from .settle import settle
from .values import Value, is_a_value, values_of

_DESIGNS_OF_ONE_VALUE = 3  # a slice of a fused value may be interleaved, or have one token
_OTHER_OPTIONS = Reason(Code.OTHER_INTERFACE, "plain arguments that differ")


class Proposal:
    """`on_trial` has a pair for each value of the reference. Their trials give the final plan."""

    def __init__(self, by_name: Plan, request: Request) -> None:
        self._request = request
        self._set_aside = [pair for pair in by_name.pairs if pair.set_aside]
        by_name = by_name._replace(pairs=[pair for pair in by_name.pairs if not pair.set_aside])
        self._plain_values = _plain_values(by_name.pairs)
        expected, actual = _values(by_name, request)
        try:
            self._lined, of_lining_up = line_up(expected, actual)
            self._of_ids = of_the_ids_alone(self._lined, by_name) if self._lined.other_ids else None
            sides = ([], []) if self._of_ids else (self._lined.expected, self._lined.actual)
            self._matching = propose(*sides)
            for _ in range(_DESIGNS_OF_ONE_VALUE):
                if not (changed := as_the_engine_has_them(self._matching)):
                    break
                self._matching = propose(*changed.result)
                of_lining_up = [*of_lining_up, *changed.notices]
        except OSError as error:
            raise TensorDiffError(cause_of(error)) from error
        self._notices = [*_of_order(request), *of_lining_up]
        self._layouts = pairs.Layouts(self._matching.runs)
        proposed = list(pairs.pairs_of_expected(self._matching, self._layouts))
        self.on_trial = Plan(proposed, ordered=True, positions=self._lined.positions)

    def settled(self, trials: Sequence[Trial]) -> Staged[Plan]:
        """`trials` says how each pair of `on_trial` was judged."""
        if self._of_ids:
            return Staged(self._of_ids._replace(pairs=[*self._of_ids.pairs, *self._set_aside]))
        proposed = self.on_trial.pairs
        judged = [each for each in zip(proposed, trials, strict=True) if each[0].actual]
        forgiven = other_quantities(judged, callers_in(proposed))
        alignment = settle(
            self._matching, {at: trials[at] for at in self._matching.pairs}, forgiven
        )
        final = [
            *pairs.pairs_of_expected(alignment.matching, self._layouts, alignment.required),
            *pairs.pairs_of_actual(alignment.matching),
            *self._plain_values,
            *self._set_aside,
        ]
        results = {self._matching.runs.expected[at].key for at in alignment.not_returned}
        results |= {p.key for p in self._plain_values if p.expected and _is_a_result(p)}
        # A port may show as few values as it likes, unless --auto-pair stands in for --align.
        if self._request.options.align:
            final = [p._replace(is_optional=not (p.is_required or p.key in results)) for p in final]
        if self._lined.lacking:
            text = f"{counted(self._lined.lacking, 'token')} that actual was never fed"
            policy = self._request.options.policy
            final.append(Pair("(tokens)", Item("(tokens)", text, None), None, policy))
        first = alignment.first_failure
        first_key = None if first is None else self._matching.runs.expected[first].item.key
        plan = self.on_trial._replace(pairs=final, first_failure=first_key)
        notices = [*self._notices, *pairs.notices_of(alignment, self._request)]
        notices += doubts_about_leftovers(alignment.matching, self._plain_values)
        return Staged(plan, notices)


def _values(by_name: Plan, request: Request) -> tuple[list[Value], list[Value]]:
    def order_of(dump: Dump) -> Iterable[str]:
        if request.options.order is not None:
            return ()  # the pairs are in the listed order already
        return dump.items if dump.ordered else sorted(dump.items, key=keys.natural)

    return (
        values_of(((pair, pair.expected) for pair in by_name.pairs), order_of(request.expected)),
        values_of(((pair, pair.actual) for pair in by_name.pairs), order_of(request.actual)),
    )


def _of_order(request: Request) -> Iterator[Notice]:
    for side, dump in zip(SIDES, request.dumps, strict=True):
        if not (dump.ordered or request.options.order):
            text = (
                f"{side} does not record the order in which its values were computed, so --align"
                " sorts them by key; --order FILE gives another order"
            )
            yield Notice(Code.NOTE, text)


def _plain_values(by_name: Sequence[Pair]) -> list[Pair]:
    """Numbers and texts have no content to go by. Results pair by name, and else in their order."""
    found = []
    for pair in by_name:
        expected, actual = (
            i if i and not is_a_value(i) else None for i in (pair.expected, pair.actual)
        )
        if expected or actual:
            is_whole = (expected, actual) == (pair.expected, pair.actual)
            key = pair.key if is_whole else f"{pair.key} (not a tensor)"
            found.append(pair._replace(key=key, expected=expected, actual=actual))
    lone = [pair for pair in found if len(pair.items) == 1 and _is_a_result(pair)]
    in_order = zip((p for p in lone if p.expected), (p for p in lone if p.actual), strict=False)
    partners = {pair.key: other for pair, other in in_order}
    gone = {other.key for other in partners.values()}
    found = [
        pair._replace(actual=partners[pair.key].actual) if pair.key in partners else pair
        for pair in found
        if pair.key not in gone
    ]
    return [_unless_only_an_argument(pair) for pair in found]


def _is_a_result(pair: Pair) -> bool:
    call = pair.items[0].call or pair.call
    return call is not None and call.is_result


def _unless_only_an_argument(pair: Pair) -> Pair:
    """Two implementations may take other options. What those do is judged."""
    if not (pair.expected and pair.actual) or pair.call is None or _is_a_result(pair):
        return pair
    is_same = not pair.tensors and pair.expected.leaf == pair.actual.leaf
    return pair if is_same else pair._replace(set_aside=_OTHER_OPTIONS)
