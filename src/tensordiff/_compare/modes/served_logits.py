"""A server's completions against the logits of a reference."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted, some
from tensordiff._completions.agreement import Agreement
from tensordiff._completions.candidates import Choice, choice_of, tokens_in
from tensordiff._completions.reference import (
    Reference,
    choices_like,
    doubt_of_start,
    sequences_in,
    start_of,
    tokens_beyond,
)
from tensordiff._completions.vocabulary import is_spelled_out
from tensordiff._conventions import servers
from tensordiff._model.dump import Dump, Holds, Item, origins_of
from tensordiff._model.pair import Pair, Reason
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._tensor.logged import Completion, Token
from tensordiff._tensor.tensor import Tensor

from .completions import Completions
from .ruled import TOLD_BY_ANOTHER_PAIR, ids_in, tensor_of

_NOT_IN_THE_OTHER = Reason(
    Code.NOT_IN_THIS_FORMAT, "fields that only the response or only the reference has"
)


def logits_in(dump: Dump, options: Options) -> list[Item]:
    """Those of each call of the model, in order."""
    floats = [
        item
        for item in dump.items.values()
        if isinstance(leaf := item.leaf, Tensor) and leaf.element_type.kind == "float"
        if leaf.shape and leaf.size
    ]
    if options.logits:
        return [item for item in floats if any(keys.matches(g, item.key) for g in options.logits)]
    named = [item for item in floats if servers.LOGITS_OF_A_CALL.fullmatch(item.key)]
    is_a_lone_matrix = len(floats) == 1 and len(tensor_of(floats[0]).shape) > 1
    return named or (floats if is_a_lone_matrix else [])


class ServedLogits(Completions):
    def plan(self) -> Staged[Plan]:
        plan, notices = pair_by_name(self.request)
        self._is_served_first = self.request.expected.holds is Holds.COMPLETIONS
        other = self.request.actual if self._is_served_first else self.request.expected
        logits = logits_in(other, self.request.options)
        served = [p for p in plan.pairs if isinstance(p.items[0].leaf, Completion)]
        served = [pair for pair in served if not servers.is_of_a_prompt(pair.key)]
        if not served:
            raise TensorDiffError("the response has no logprobs; ask the server for top_logprobs")
        fed = ids_in(other)
        references = sequences_in(list(map(tensor_of, logits)), fed and tensor_of(fed), len(served))
        whole = logits[0]._replace(made_from=origins_of(logits))
        self._size_of_a_reference = other.tensor_elements // len(served)
        pairs: list[Pair] = []
        for pair, reference in zip(served, references, strict=True):
            with np.errstate(all="ignore"):
                pairs += self._against(pair, whole, reference)
        told = {f"{p.key.rpartition('/')[0]}/{part}" for p in served for part in servers.PARTS}
        told |= {item.key for item in logits}
        choices = {servers.choice_with(pair.key) for pair in served}
        for pair in plan.pairs:
            if any(item.error for item in pair.items) or _is_trouble(pair):
                pairs.append(pair)
            else:
                self._doubt_if_left_out(pair, choices)
                why = TOLD_BY_ANOTHER_PAIR if pair.key in told else _NOT_IN_THE_OTHER
                pairs.append(pair._replace(set_aside=why))
        return Staged(Plan(pairs, ordered=False), [*notices, *self._remarks()])

    def _doubt_if_left_out(self, pair: Pair, judged: set[str | None]) -> None:
        if isinstance(pair.items[0].leaf, Completion) and servers.is_of_a_prompt(pair.key):
            text = (
                "the log-probabilities of a prompt are not compared with logits; compare them"
                " with another server's, or leave them out with --exclude '*prompt/*'"
            )
        elif (choice := servers.choice_with(pair.key)) and choice not in judged:
            text = f"{choice} has no logprobs to compare with the logits; ask for them"
        else:
            return
        self._doubt(pair, Code.ANSWER_NOT_JUDGED, "a part of the response is not judged", text)

    def _against(self, pair: Pair, logits: Item, reference: Reference) -> list[Pair]:
        completion = pair.items[0].leaf
        assert isinstance(completion, Completion)
        self._notices += self._of_unknown_tokens(pair, completion)
        served = [_known_only(choice_of(each, self._name_of)) for each in completion.positions]
        start = start_of(served, reference)
        computed = choices_like(served, reference, start, self._spelled)
        # Only the number of the tokens that are not judged matters.
        if computed[-1].chosen != served[len(computed) - 1].chosen:
            computed += computed[-1:] * (len(served) - len(computed))
        else:
            computed += computed[-1:] * tokens_beyond(reference, start, len(served))
        if self._is_served_first:
            pairs = self._ruled(pair._replace(actual=logits), Agreement(served, computed))
        else:
            pairs = self._ruled(pair._replace(expected=logits), Agreement(computed, served))
        doubt = doubt_of_start(served, reference, start, completion.prompt_tokens)
        if doubt and self.rulings[pair.key].passes:
            self._doubt(pair, Code.ROWS_UNKNOWN, "the rows may be shifted", doubt)
        return pairs

    def _elements_of(self, pair: Pair, side: int) -> int:
        is_served = (side == 0) == self._is_served_first
        return super()._elements_of(pair, side) if is_served else self._size_of_a_reference

    def _name_of(self, token: Token) -> Hashable:
        if token.id is not None:
            return token.id
        if not self._vocabulary:
            raise TensorDiffError("to find the server's tokens among the logits, give --tokenizer")
        return token if (found := self._vocabulary.id_of(token)) is None else found

    def _spelled(self, token: int) -> str:
        return (self._vocabulary and self._vocabulary.spelling_of(token)) or f"#{token}"

    def _of_unknown_tokens(self, pair: Pair, completion: Completion) -> Iterator[Notice]:
        tokens = dict.fromkeys(filter(is_spelled_out, tokens_in(completion)))
        if unknown := [repr(t.text) for t in tokens if type(self._name_of(t)) is not int]:
            label = f"{counted(len(unknown), 'token')} not in the tokenizer"
            text = f"the tokenizer lacks the server's {some(unknown)}; give that of its model"
            yield Notice(Code.UNKNOWN_TOKENS, text, keys=(pair.key,), label=label)


def _is_trouble(pair: Pair) -> bool:
    return servers.is_an_error(pair.key) or servers.is_broken_off(pair.key, pair.items[0].leaf)


def _known_only(choice: Choice) -> Choice:
    """With a token that has no id, the list no longer says which tokens are unlikely."""
    known: dict[Hashable, float] = {k: v for k, v in choice.logprobs.items() if type(k) is int}
    unknown = [v for name, v in choice.logprobs.items() if name not in known]
    return choice._replace(logprobs=known, ceiling=max([choice.ceiling, *unknown]))
