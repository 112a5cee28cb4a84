"""The tokens of two completions under names that mean the same on both sides."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from tensordiff._base.errors import TensorDiffError
from tensordiff._conventions.servers import SPECIAL_TOKEN, TOKEN_BY_ID
from tensordiff._tensor.logged import Completion, Position, Token

from .vocabulary import NAMELESS, Vocabulary, as_if_decoded

Namer = Callable[[Token], Hashable]
_LEAST_REST = 0.01  # of the probability; in half precision, the rounding of the best may hide that


class Choice(NamedTuple):
    """One side's position: the token that it went on with, and what else it thought likely."""

    chosen: Hashable
    text: str  # of that token
    logprobs: dict[Hashable, float]
    # No token that is not listed is likelier than this. It is infinite where there is no list.
    ceiling: float = math.inf

    @property
    def has_a_list(self) -> bool:
        return self.ceiling != math.inf

    @property
    def best(self) -> float:
        return max(self.logprobs.values(), default=0.0)

    @property
    def took_the_best(self) -> bool:
        return self.logprobs.get(self.chosen, self.best) >= self.best


def choice_of(position: Position, name_of: Namer) -> Choice:
    logprobs: dict[Hashable, float] = {}
    for token, logprob in position.top:
        name = name_of(token)
        while name in logprobs:  # tokens that are spelled alike go by rank
            name = name, "again"
        logprobs[name] = logprob
    chosen = name_of(position.token)
    # Some servers add the chosen token to the list, however unlikely it was.
    others = [logprob for name, logprob in logprobs.items() if name != chosen]
    ceiling = min(others, default=_ceiling_beside(logprobs.get(chosen)))
    if position.logprob is not None:
        # Where the list and the token's own figure disagree, both are judged.
        if logprobs.setdefault(chosen, position.logprob) != position.logprob:
            logprobs[chosen, "as listed"], logprobs[chosen] = logprobs[chosen], position.logprob
    return Choice(chosen, position.token.text, logprobs, ceiling)


def _ceiling_beside(only_listed: float | None) -> float:
    """Beside a token of 99%, no other has more than 1%."""
    if only_listed is None:
        return math.inf
    rest = -math.expm1(min(only_listed, 0.0))
    return min(only_listed, math.log(max(rest, _LEAST_REST)))


def tokens_in(completion: Completion) -> Iterator[Token]:
    for position in completion.positions:
        yield position.token
        yield from (token for token, _ in position.top)


def choices_of(
    completions: Sequence[Completion], vocabulary: Vocabulary | None
) -> list[list[Choice]]:
    tokens = (token for each in completions for token in tokens_in(each))
    if any(token.id is None and NAMELESS.spelling in token.spelling for token in tokens):
        completions = [Completion(list(map(_whole_only, each.positions))) for each in completions]
    name_of = _namer([token for each in completions for token in tokens_in(each)], vocabulary)
    return [[choice_of(position, name_of) for position in each.positions] for each in completions]


def _whole_only(position: Position) -> Position:
    """Servers merge the candidates that they spell alike: one keeps the first, one the last."""
    top = [(token, value) for token, value in position.top if as_if_decoded(token) is not NAMELESS]
    return position._replace(token=as_if_decoded(position.token), top=top)


def _namer(tokens: Sequence[Token], vocabulary: Vocabulary | None) -> Namer:
    if all(token.id is not None for token in tokens):
        return lambda token: token.id
    if vocabulary:
        return lambda token: token if (found := vocabulary.id_of(token)) is None else found
    if any(TOKEN_BY_ID.fullmatch(token.spelling) for token in tokens):
        raise TensorDiffError("one side gives tokens by id and the other as text; give --tokenizer")
    if all(token.spelling for token in tokens):
        return lambda token: token.spelling
    return lambda token: b"" if SPECIAL_TOKEN.fullmatch(token.spelling) else token.spelling
