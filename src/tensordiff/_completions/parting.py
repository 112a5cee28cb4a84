"""Why two texts go on differently."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from .agreement import Agreement
from .candidates import Choice
from .limits import FLOAT16, Judgement


class Why(Enum):
    NEAR_TIE = auto()  # each took its best, and noise explains that these are two tokens
    OTHER_SCORES = auto()  # each took its best, and they rank the two tokens far apart
    OTHER_SAMPLER = auto()  # expected always takes its best, and actual did not
    SAMPLED = auto()  # expected draws by chance
    NOT_SHOWN = auto()  # a list of candidates is absent, or too short
    OTHER_PROMPT = auto()  # the tokens were given, and not chosen


class Parting(NamedTuple):
    why: Why
    text: str


def parting_of(found: Agreement, judgement: Judgement, is_a_prompt: bool) -> Parting | None:
    if (at := found.parts_at) is None:
        return None
    expected, actual = found.expected[at], found.actual[at]
    tokens = found.parting_tokens
    text = (
        f"the texts diverge at position {at}, where expected has {tokens[0]!r} and actual has"
        f" {tokens[1]!r}"
    )
    if is_a_prompt:
        return Parting(Why.OTHER_PROMPT, f"{text}; so the servers were given different prompts")
    if not (expected.has_a_list and actual.has_a_list):
        why = "without top_logprobs, a near tie would not show; ask for them"
        return Parting(Why.NOT_SHOWN, f"{text}; {why}")
    if expected.took_the_best and actual.took_the_best:
        leads = _lead(expected, actual), _lead(actual, expected)
        margins = (
            f"the chosen token leads by {leads[0]:.2g} in expected, and by {leads[1]:.2g} in actual"
        )
        # Where the rest is noise, each of the two tokens may be off by the limit.
        if sum(leads) <= (judgement.limits or FLOAT16).worst * (2 if judgement.passes else 1):
            if actual.chosen in expected.logprobs and expected.chosen in actual.logprobs:
                return Parting(Why.NEAR_TIE, f"{text}; that is a near tie: {margins}")
            why = "a side does not list the other's token, so ask for more top_logprobs"
            return Parting(Why.NOT_SHOWN, f"{text}; {why}")
        return Parting(Why.OTHER_SCORES, f"{text}; that is not a near tie: {margins}")
    # The reference alone says whether chance had a part.
    if not all(choice.took_the_best for choice in found.expected):
        return Parting(
            Why.SAMPLED,
            f"{text}; expected was sampled, since it does not always take its likeliest token",
        )
    behind = actual.best - actual.logprobs[actual.chosen]
    return Parting(
        Why.OTHER_SAMPLER,
        f"{text}; actual took a token that is {behind:.2g} behind its own likeliest, so look at"
        " its temperature, penalties and grammar",
    )


def _lead(own: Choice, other: Choice) -> float:
    """Of its token over the other side's; at least this much, if its list lacks that one."""
    return own.best - own.logprobs.get(other.chosen, own.ceiling)
