"""A plain dump does not say which of its values are results, so one that is left over may be."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensordiff._base.phrases import some
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .proposal import Matching
from .samples import Run


def _left_over(run: Run, paired: set[int], may_be_alone: str) -> tuple[list[str], list[str]]:
    """The keys without a partner: all of them, and those after the last that has one."""
    has_partner = {run.first_copies[at] for at in paired}
    places = [at for at in range(len(run)) if run.first_copies[at] in has_partner]
    first, last = (places[0], max(has_partner)) if places else (0, len(run))
    lone = [
        at
        for at, value in enumerate(run.values)
        if run.first_copies[at] == at
        and at not in has_partner
        and not (value.is_stray or value.is_gradient)
        and (value.is_float or at > first)  # ids and masks come first, and are no results
        and not getattr(value.by_name.policy, may_be_alone)
    ]
    return [run[at].key for at in lone], [run[at].key for at in lone if at > last]


def doubts_about_leftovers(matching: Matching, plain_values: Sequence[Pair]) -> Iterator[Notice]:
    """`plain_values` are the pairs of numbers and texts, which have no place in the matching."""
    runs, pairs = matching
    if runs.knows_results and runs.actual_tells_results:
        return
    in_expected, after_expected = _left_over(runs.expected, set(pairs), "allow_missing")
    in_actual, after_actual = _left_over(runs.actual, matching.taken, "allow_unexpected")
    lone = [pair for pair in plain_values if len(pair.items) == 1 and not pair.is_allowed_alone]
    lost = [pair.key for pair in lone if pair.expected and pair.call is None]
    in_actual += [pair.key for pair in lone if pair.actual and pair.call is None]
    if runs.knows_results:
        in_expected = after_expected = lost = []
    if (in_expected or lost) and in_actual:
        found = (*in_expected, *lost, *in_actual)
        text = (
            f"{some([*in_expected, *lost], 2)} of expected and {some(in_actual, 2)} of actual"
            " pair with nothing"
        )
    elif found := (*after_expected, *lost):
        text = f"expected has more values after the last pair: {some(found, 2)}"
    elif found := tuple(after_actual):
        text = f"actual has more values after the last pair: {some(found, 2)}"
    else:
        return
    text += (
        ". One of those may be an output of the model, which only a recording would show. Give"
        " each output the same name on both sides, and --exclude the values that are not outputs"
    )
    yield Notice(Code.LEFT_OVER, text, keys=found, label="an unpaired value may be an output")
