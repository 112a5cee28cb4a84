"""Two servers' completions: paired by position and token, and judged up to where they part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Ruling
from tensordiff._compare.logits import load_tokenizer
from tensordiff._completions.agreement import Agreement
from tensordiff._completions.candidates import choices_of
from tensordiff._completions.limits import Judgement, judge
from tensordiff._completions.parting import Parting, Why, parting_of
from tensordiff._completions.vocabulary import Vocabulary
from tensordiff._conventions import servers
from tensordiff._model.dump import Item
from tensordiff._model.pair import Pair, Reason
from tensordiff._model.partings import Candidates
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._tensor.logged import Completion
from tensordiff._tensor.tensor import Tensor

from .ruled import TOLD_BY_ANOTHER_PAIR, Ruled, is_the_same, on_one_side, with_arrays
from .weights import Means

_HARMLESS = Reason(Code.HARMLESS_DIFFERENCE, "ids, times and usage")
_AFTER_THE_PARTING = Reason(Code.AFTER_THE_PARTING, "the tokens after the texts diverge")
_FEWEST_BEFORE_A_TIE = 4  # positions; fewer say too little of the two models
_ENOUGH_COMPLETIONS = 3  # that get further; beside them, an early tie leaves enough to judge
_LONGEST_STOP = 32  # characters of a stop string
_CAUSES = 3  # completions whose parting is told


class Completions(Ruled):
    def __init__(self, request: Request, means: Means) -> None:
        super().__init__(request, means)
        self._notices: list[Notice] = []
        self._causes: list[str] = []
        self._doubts: dict[tuple[Code, str, str], list[str]] = {}  # the keys of each
        self._cut_choices: dict[str, str] = {}  # each with the text that both sides share
        self._early_ties: list[tuple[Pair, str]] = []
        self._judged_far_enough = 0  # completions

    @cached_property
    def _tokenizer(self) -> Any:
        location = self.request.options.tokenizer
        return load_tokenizer(location, self._means.inputs) if location else None

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        return Vocabulary(self._tokenizer.get_vocab()) if self._tokenizer else None

    def plan(self) -> Staged[Plan]:
        plan, notices = pair_by_name(self.request)
        pairs, others, told = list[Pair](), list[Pair](), set[str]()
        for pair in plan.pairs:
            sides = [item.leaf for item in pair.items if isinstance(item.leaf, Completion)]
            if len(sides) < 2:
                others.append(pair)
                continue
            with np.errstate(all="ignore"):
                pairs += self._ruled(pair, Agreement(*choices_of(sides, self._vocabulary)))
            told |= {f"{_choice_of(pair)}/{part}" for part in servers.PARTS}
            if any(each.prompt_tokens is None for each in sides):
                continue
            if (counts := [each.prompt_tokens for each in sides])[0] != counts[1]:
                text = f"the prompt has {counts[0]} tokens in expected, and {counts[1]} in actual"
                self._causes.append(f"{text}; look at the chat template and the BOS token")
        pairs += [self._field(pair, pair.key in told) for pair in others]
        return Staged(Plan(pairs, ordered=False), [*notices, *self._remarks()])

    def _field(self, pair: Pair, is_told: bool) -> Pair:
        if is_told:
            return pair._replace(set_aside=TOLD_BY_ANOTHER_PAIR)
        if servers.is_harmless_field(pair.key, len(pair.items) == 2):
            return pair._replace(set_aside=TOLD_BY_ANOTHER_PAIR if is_the_same(pair) else _HARMLESS)
        if _says_trouble(pair) and is_the_same(pair):
            text = "both servers give an error or break off, so there is no answer to judge"
            self._doubt(pair, Code.ANSWER_NOT_JUDGED, "both servers report trouble", text)
        shared = self._cut_choices.get(servers.choice_with(pair.key) or "")
        if shared is not None and _follows_from_the_parting(pair, shared):
            return pair._replace(set_aside=_AFTER_THE_PARTING)
        return pair

    def _ruled(self, pair: Pair, found: Agreement) -> list[Pair]:
        """A pair for the candidates, and one for the tokens."""
        judgement = judge(found, self.request.options, pair.policy)
        parting = parting_of(found, judgement, servers.is_of_a_prompt(pair.key))
        self.rulings[pair.key] = Ruling(
            judgement.passes,
            findings=(found.temperature,) if found.temperature and not judgement.passes else (),
            parting=_figures(found, judgement, parting),
        )
        shares = (found.positions / len(side) for side in (found.expected, found.actual))
        elements = [next(shares) * self._elements_of(pair, side) for side in range(2)]
        pair = pair._replace(stands_for=(elements[0], elements[1]))
        pairs = [with_arrays(pair, *found.tables())]
        self._note(pair, found, judgement, parting)
        choice, key = _choice_of(pair), f"{_choice_of(pair)}/{servers.TOKENS}"
        if parting and _is_a_fault(parting, judgement):
            at = found.positions - 1
            texts = (Item(f"{key}/{at}", text, None) for text in found.parting_tokens)
            pairs.append(Pair(f"{key}/{at}", next(texts), next(texts), pair.policy))
        if more := 0 if parting else len(found.expected) - len(found.actual):
            text = counted(abs(more), "token")
            pairs.append(on_one_side(pair, f"{key} from {found.positions} on", text, more > 0))
        if parting or more:
            shared = found.expected[: found.positions - bool(parting)]
            self._cut_choices[choice] = "".join(each.text for each in shared)
        if parting and found.has_a_later_nan:
            text = f"in {choice}, a log-probability after the texts diverge is NaN or null"
            self._doubt(pair, Code.NAN_IN_A_RESULT, "a log-probability is NaN", text)
        return pairs

    def _elements_of(self, pair: Pair, side: int) -> int:
        """All that a dump holds of one completion."""
        items, choice = self.request.dumps[side].items, pair.items[side].key.rpartition("/")[0]
        parts = (items.get(f"{choice}/{part}") for part in servers.PARTS)
        return sum(each.leaf.size for each in parts if each and isinstance(each.leaf, Tensor))

    def _note(
        self, pair: Pair, found: Agreement, judgement: Judgement, parting: Parting | None
    ) -> None:
        told = f"in {_choice_of(pair)}, {parting.text}" if parting else ""
        is_early = parting and found.positions < _FEWEST_BEFORE_A_TIE
        self._judged_far_enough += not (is_early or servers.is_of_a_prompt(pair.key))
        if not judgement.passes or (parting and _is_a_fault(parting, judgement)):
            self._causes += [told] if told else []
        elif parting and parting.why is Why.SAMPLED:
            self._doubt(
                pair, Code.SAMPLED, "the texts were sampled", f"{told}; ask with temperature 0"
            )
        elif parting and parting.why is Why.NOT_SHOWN:
            self._doubt(pair, Code.TIES_NOT_SHOWN, "the texts diverge", told)
        elif is_early:
            self._early_ties.append((pair, told))
        elif parting:
            text = f"{told}. Nothing after it is judged"
            label = "the texts diverge" + " at a near tie" * (parting.why is Why.NEAR_TIE)
            self._notices.append(Notice(Code.NOTE, text, label=label))
        if judgement.doubt == "precision":
            text = (
                "the log-probabilities differ by more than float16's rounding, and no more than"
                " bfloat16's; if a side ran in that, give --precision bfloat16"
            )
            self._doubt(pair, Code.PRECISION_UNKNOWN, "the precision is unknown", text)
        elif judgement.doubt == "uneven":
            text = (
                f"in {_choice_of(pair)}, position {found.worst_position} is off by"
                f" {found.worst:.2g} while most others are almost identical; batching can do that,"
                " and --precision accepts it"
            )
            self._doubt(pair, Code.TOO_NOISY, "a few positions stand out", text)

    def _doubt(self, pair: Pair, code: Code, label: str, text: str) -> None:
        self._doubts.setdefault((code, label, text), []).append(pair.key)

    def _remarks(self) -> Iterator[Notice]:
        yield from self._notices
        for pair, told in self._early_ties:
            label = "the texts diverge at once"
            if self._judged_far_enough >= _ENOUGH_COMPLETIONS:
                yield Notice(Code.NOTE, f"{told}. Nothing after it is judged", label=label)
            else:
                text = f"{told}. That leaves too few positions to judge; try more prompts"
                yield Notice(Code.EARLY_TIE, text, keys=(pair.key,), label=label)
        for (code, label, text), keys in self._doubts.items():
            yield Notice(code, text, keys=tuple(keys), label=label)

    def with_causes(self, notices: list[Notice], cases: Sequence[Case]) -> list[Notice]:
        texts = list(dict.fromkeys(self._causes)) if any(case.failed for case in cases) else []
        if texts[_CAUSES:]:
            texts[_CAUSES:] = [f"and {counted(len(texts) - _CAUSES, 'more cause')} of that kind"]
        return [*(Notice(Code.CAUSE, text) for text in texts), *notices]


def _is_a_fault(parting: Parting, judgement: Judgement) -> bool:
    """Limits of the user's may accept scores that rank two tokens otherwise."""
    if parting.why is Why.OTHER_SCORES:
        return not judgement.passes
    return parting.why in (Why.OTHER_SAMPLER, Why.OTHER_PROMPT)


def _says_trouble(pair: Pair) -> bool:
    ends = (servers.is_broken_off(pair.key, item.leaf) for item in pair.items)
    return servers.is_an_error(pair.key) or any(ends)


def _follows_from_the_parting(pair: Pair, shared: str) -> bool:
    """Whether other tokens after the `shared` text can explain that this field differs."""
    name = pair.key.rpartition("/")[2]
    if name == servers.FINISH_REASON:  # a stream that was cut off has none
        return len(pair.items) == 2 and not _says_trouble(pair)
    if name == servers.TEXT:
        # A server may strip the spaces around its text, and the stop string from its end.
        texts, shared = (str(item.leaf).strip() for item in pair.items), shared.strip()
        return len({text.startswith(shared) or _is_cut_from(shared, text) for text in texts}) == 1
    return not _says_trouble(pair)


def _is_cut_from(shared: str, text: str) -> bool:
    return bool(text) and shared.startswith(text) and len(shared) - len(text) <= _LONGEST_STOP


def _choice_of(pair: Pair) -> str:
    return pair.key.rpartition("/")[0]


def _figures(found: Agreement, judgement: Judgement, parting: Parting | None) -> Candidates:
    return Candidates(
        positions=found.positions,
        parts_at=found.parts_at,
        near_tie=parting.why is Why.NEAR_TIE if parting else None,
        median=found.median,
        worst=found.worst,
        worst_position=found.worst_position,
        kl_max=found.kl_max,
        top1_agreement=found.top1,
        median_limit=judgement.limits.median if judgement.limits else None,
        worst_limit=judgement.limits.worst if judgement.limits else None,
    )
