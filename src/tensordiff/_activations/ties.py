"""A near tie in a top-k or nearest choice may fall either way. That token then takes another path.

Where the scores show the tie, the token is left out from there on. Where they do not and it may
still be one, the same is done, and the run is undecided.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._conventions.modules import CHOOSER, FUSED_QKV, QKV
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.masks import RowMask
from tensordiff._tensor.boxes import whole
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .choices import (
    Both,
    Rows,
    are_near_ties,
    chosen_for_each_token,
    count_of_rows,
    tokens_that_flipped,
)
from .outline import Outline
from .rows import RowErrors
from .tokens import is_a_cache

_NOISE_OF_SCORES = 16  # units of rounding, at most
_MOST_EXPERTS = 1024
_KEPT_SCORES = 8  # the latest values that are narrow enough to be scores
# A choice flips about this many times as often as its scores' relative noise, in sound routers.
_FLIPS_PER_NOISE = 20
_PROJECTIONS = frozenset({*FUSED_QKV, *(name for names in QKV for name in names)})
_NO_CHANCE = 4  # tokens that are off and have flipped, and tokens that have not
_UNLIKELY = 0.01  # flips to be expected in all
_MOST_FLIPPED = 0.6  # share of the tokens
_ONE_ROUNDING = 0.5  # units; what is looked up in a table has no more error than that


class Tie(Enum):
    SHOWN = auto()
    POSSIBLE = auto()
    NONE = auto()


def _are_few_enough(count: int, tokens: int, noise: float) -> bool:
    """Whether noise of that size may flip so many choices."""
    to_be_expected = _FLIPS_PER_NOISE * noise * tokens
    most = min(1 + 2 * to_be_expected, max(_MOST_FLIPPED * tokens, 1))
    return to_be_expected > _UNLIKELY and count <= most


def _follow_no_pattern(off: Array) -> bool:
    """Ties fall anywhere. A kernel's fault is at an edge, or in a run of tokens."""
    tokens = np.flatnonzero(off)
    is_one_run = tokens[-1] - tokens[0] + 1 == len(tokens)
    is_at_an_edge = off[0] or off[-1]
    is_regular = len(tokens) > 3 and not np.diff(tokens, 2).any()
    return not (is_regular or (is_one_run and (is_at_an_edge or len(tokens) > 2)))


class Ties:
    """Keeps track of the tokens that near ties have sent another way."""

    def __init__(self, errors_travel: bool, outline: Outline) -> None:
        """In a replay both sides go on with the same choices, so no token stays rerouted."""
        self._errors_travel, self._outline = errors_travel, outline
        self._rerouted: dict[int | None, Array] = {}  # by step: a flag for each token
        self._mixtures: dict[str, int] = {}  # the modules in which ties fell, and their tokens
        self._scores: deque[Pair] = deque(maxlen=_KEPT_SCORES)
        self._scores_within: dict[str, deque[Pair]] = {}  # by the module around their own
        self._first: str | None = None
        self._unshown: dict[str, tuple[int, int]] = {}  # by key: tokens that are off, of how many

    @property
    def have_fallen(self) -> bool:
        return any(flags.any() for flags in self._rerouted.values())

    def rerouted(self, pair: Pair) -> Array | None:
        """The tokens that have no say in this value. With none left, all have."""
        call = pair.call if self._rerouted else None
        flags = self._rerouted.get(call and call.step)
        is_gradient = call is not None and call.is_gradient
        if flags is None or flags.all() or is_gradient:
            return None
        if pair.tensors and is_a_cache(pair.key, shape := pair.tensors[0].shape):
            # One with a sliding window holds the last tokens only.
            has_rows = len(flags) % shape[0] == 0
            return flags.reshape(shape[0], -1)[:, -shape[2] :].ravel() if has_rows else None
        return flags

    def note_scores(self, pair: Pair) -> None:
        """Of a value that passed. Any narrow one may turn out to be scores."""
        assert pair.tensors
        shape, call = pair.tensors[0].shape, pair.call
        if not (len(shape) > 1 and 1 < shape[-1] <= _MOST_EXPERTS):
            return
        if call is None:
            self._scores.append(pair)
        elif call.is_module_output and call.own_name not in _PROJECTIONS:
            for around in (call.parent, call.parent.rpartition(".")[0]):
                kept = self._scores_within.setdefault(around, deque())
                # The router comes first, and its experts' values would crowd it out.
                if len(kept) < _KEPT_SCORES:
                    kept.append(pair)

    def of_choices(
        self, pair: Pair, nearby: list[Both], padding: RowMask | None, unit: float, noise: float
    ) -> Tie:
        """For integers that differ. `noise` is the largest error of the values before them."""
        assert pair.tensors
        first = pair.tensors[0]
        for scores in nearby:
            if chosen := chosen_for_each_token(first, scores[0]):
                choices = Rows.of(pair.tensors, chosen)
                differ = self._differing_tokens(pair, choices, padding)
                near = not differ.any() or are_near_ties(
                    choices, differ, scores, unit, _NOISE_OF_SCORES * unit
                )
                if near is not None:
                    return self._noted(pair, Tie.SHOWN if near else Tie.NONE, choices, differ)
        choices = Rows.of(pair.tensors, self._likeliest_chosen(pair, nearby))
        differ = self._differing_tokens(pair, choices, padding)
        if not differ.any():
            return Tie.SHOWN
        # Routers return their choices in any order. In a result, the order counts.
        counted_tokens = differ if _may_be_a_result(pair) else differ & _other_sets(choices)
        chances = noise * choices.expected.shape[1]
        is_possible = _are_few_enough(int(counted_tokens.sum()), len(differ), chances)
        return self._noted(pair, Tie.POSSIBLE if is_possible else Tie.NONE, choices, differ)

    def of_padding(self, pair: Pair) -> None:
        """For choices that differ in the padding alone. That still shuffles the experts' rows."""
        assert pair.tensors
        if self._errors_travel and (mixture := _mixture_of_choices(pair)) is not None:
            if len(pair.tensors[0].shape) > 1 and pair.call and pair.call.is_module_output:
                self._mixtures[mixture] = count_of_rows(pair.tensors[0])

    def _likeliest_chosen(self, pair: Pair, nearby: list[Both]) -> int:
        assert pair.tensors
        first = pair.tensors[0]
        has_row_for_each_token = any(
            count_of_rows(first) == count_of_rows(s) > 1 for s, _ in nearby
        )
        is_elementwise = (
            any(first.shape == scores.shape for scores, _ in nearby) and first.shape[-1] > 16
        )
        return first.shape[-1] if has_row_for_each_token and not is_elementwise else 1

    def _differing_tokens(self, pair: Pair, choices: Rows, padding: RowMask | None) -> Array:
        differ: Array = (choices.expected != choices.actual).any(axis=1)
        if (earlier := self.rerouted(pair)) is not None and len(earlier) == len(differ):
            differ &= ~earlier
        if padding and len(kept := padding.kept(whole(padding.rows))) == len(differ):
            differ &= kept
        return differ

    def _noted(self, pair: Pair, tie: Tie, choices: Rows, differ: Array) -> Tie:
        mixture = _mixture_of_choices(pair) if self._errors_travel else None
        if tie is Tie.SHOWN:  # a near tie within the chosen ones changes next to nothing
            self._note(pair, tie, differ & _other_sets(choices), mixture)
        elif tie is Tie.POSSIBLE:
            self._note(pair, tie, differ, mixture)
        return tie

    def of_tokens(
        self, pair: Pair, maker: str | None, off: Array, rest: RowErrors, unit: float, noise: float
    ) -> Tie:
        """For a float value that is within the noise but for the tokens that are `off`.

        `maker` is the module whose own code computed it, and `rest` has the other tokens' errors.
        """
        assert pair.tensors
        call, width = pair.call, pair.tensors[0].shape[-1]
        if call and (call.is_operation or call.is_gradient):
            return Tie.NONE
        earlier = self._scores if maker is None else self._scores_within.get(maker, ())
        scores = [
            each.tensors
            for each in earlier
            if each.tensors
            and each.tensors[0] not in self._outline.taken_by_layers
            and count_of_rows(each.tensors[0]) == len(off)
            and 2 * each.tensors[0].shape[-1] <= width
        ]
        for both in scores:
            if (flipped := tokens_that_flipped(both, off)) is not None:
                # Any values flip at some rank now and then, so one or two tokens may be chance.
                is_sure = (
                    maker in self._outline.uneven or min(off.sum(), (~flipped).sum()) >= _NO_CHANCE
                )
                return self._note(pair, Tie.SHOWN if is_sure else Tie.POSSIBLE, flipped, maker)
        is_looked_up = rest.median < min(_ONE_ROUNDING * unit, 0.9 * noise)
        may_choose = scores or is_looked_up or CHOOSER.search(maker or pair.key)
        if may_choose and _follow_no_pattern(off):
            if _are_few_enough(int(off.sum()), len(off), 2 * noise):
                return self._note(pair, Tie.POSSIBLE, off, maker if scores else None)
        return Tie.NONE

    def _note(self, pair: Pair, tie: Tie, tokens: Array, mixture: str | None) -> Tie:
        call = pair.call
        if tie is Tie.POSSIBLE:
            self._unshown[pair.key] = int(tokens.sum()), len(tokens)
        if mixture is not None:
            self._mixtures[mixture] = len(tokens)
        if self._errors_travel:
            earlier = self._rerouted.get(step := call and call.step)
            fits = earlier is not None and len(earlier) == len(tokens)
            self._rerouted[step] = earlier | tokens if earlier is not None and fits else tokens
            self._first = self._first or pair.key
        return tie

    def is_within_experts(self, pair: Pair) -> bool:
        """Whether its rows follow a routing that ties have changed, and not the tokens."""
        call = pair.call if self._mixtures else None
        if call is None or call.role == "parameter" or any(item.error for item in pair.items):
            return False
        leaves = [item.leaf for item in pair.items]
        return any(
            len(leaves) == 1
            or not all(_has_rows_for(self._mixtures[name], leaf) for leaf in leaves)
            for name in call.enclosing
            if name in self._mixtures
        )

    def notices(self) -> Iterator[Notice]:
        for key, (count, tokens) in list(self._unshown.items())[:1]:
            text = (
                f"{count:,} of {counted(tokens, 'token')} differ at {key}, which near ties in a"
                " router or a top-k could explain, but its scores were not recorded; trace both"
                " runs in float32, as tensordiff.compare_models does"
            )
            label = "a few tokens may have been routed differently"
            yield Notice(Code.TIES_NOT_SHOWN, text, keys=tuple(self._unshown), label=label)
        if self._first is None:
            return
        flags = np.concatenate(list(self._rerouted.values()))
        if not (count := int(flags.sum())):
            yield Notice(Code.NOTE, f"near ties reorder the choices at {self._first}")
            return
        text = (
            f"near ties rerouted {count:,} of {counted(len(flags), 'token')},"
            f" first at {self._first}; they are left out downstream"
        )
        if 2 * count > len(flags):
            text += "; tensordiff.compare_models judges them all"
            yield Notice(Code.MOSTLY_REROUTED, text, label="most tokens rerouted")
        elif not self._unshown:
            yield Notice(Code.NOTE, text)


def _other_sets(choices: Rows) -> Array:
    found: Array = (np.sort(choices.expected) != np.sort(choices.actual)).any(axis=1)
    return found


def _may_be_a_result(pair: Pair) -> bool:
    return pair.call is None or pair.call.is_result


def _mixture_of_choices(pair: Pair) -> str | None:
    """The module around the router that returned them, or around the experts that took them."""
    return pair.call.parent if pair.call and pair.call.module else None


def _has_rows_for(tokens: int, leaf: object) -> bool:
    return isinstance(leaf, Tensor) and tokens in (count_of_rows(leaf), *leaf.shape[:1])
