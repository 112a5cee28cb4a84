"""Infers rename rules from the keys that are left over on both sides."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher

from tensordiff._base import keys
from tensordiff._conventions.modules import SAME_PARAMETER
from tensordiff._model.dump import UnreadableFile
from tensordiff._pairing.members import Members, first_item
from tensordiff._pairing.rules.rename import Rename

from .content import are_related, as_wholes, could_pair, pair_by_content
from .names import likeness

_ATTEMPTS = 100
_MOST_CANDIDATES = 300
_PAIRS_TRIED = 16  # of each rule, against their values
_SEGMENTS = re.compile(r"[^./]*[./]|[^./]+$")
_NUMBERS = re.compile(r"(?<![^./])[0-9]+(?![^./])")


def leftovers(own: Members, other: Members) -> Members:
    """The data that the other side has no key for."""
    lone = ((key, member) for key, member in own.items() if key not in other)
    return {
        key: member
        for key, member in lone
        if not isinstance(member, UnreadableFile) and first_item(member).owner is None
    }


def _words(key: str) -> list[str]:
    return [SAME_PARAMETER.get(word, word) for word in re.split(r"[./]", key)]


def is_obvious(key: str, partner: str) -> bool:
    """One name is the other with whole words added: a wrapper, not another tensor."""
    shorter, longer = sorted((_words(key), _words(partner)), key=len)
    rest = iter(longer)
    return shorter[-1] == longer[-1] and all(word in rest for word in shorter)


class _Inference:
    def __init__(self, expected: Members, actual: Members, may_read: bool) -> None:
        self.rules: list[Rename] = []
        missing, unexpected = leftovers(expected, actual), leftovers(actual, expected)
        if may_read:
            missing, unexpected = as_wholes(missing, unexpected), as_wholes(unexpected, missing)
        self.missing, self.unexpected = missing, unexpected
        self._settled = [key for key in actual if key in expected]
        self._numbers = {key: _NUMBERS.findall(key) for key in self.missing}
        self._may_read = may_read

    def run(self) -> None:
        tried: set[str] = set()
        templates = self._templates()
        for _ in range(_ATTEMPTS):
            template, key = next(
                (found for found in templates if found[0] not in tried), ("", None)
            )
            if key is None or not self.missing:
                return
            tried.add(template)
            if (partner := self._partner(key)) is not None and self._learn(key, partner):
                # Each rule leaves fewer candidates, so a key that was in doubt may no longer be.
                templates, tried = self._templates(), {template}

    def _templates(self) -> list[tuple[str, str]]:
        """One key for each pattern of key, the commonest first."""
        first, counts = dict[str, str](), Counter[str]()
        for key in self.unexpected:
            template = keys.DIGITS.sub("#", key)
            first.setdefault(template, key)
            counts[template] += 1
        return [(template, first[template]) for template, _ in counts.most_common()]

    def _partner(self, key: str) -> str | None:
        """By name where that is clear, so that swapped tensors stay swapped; else by content."""
        leaf, numbers, words = self.unexpected[key], _NUMBERS.findall(key), _words(key)
        candidates = [
            other
            for other, its_leaf in self.missing.items()
            if (key.endswith(other) or other.endswith(key) or self._numbers[other] == numbers)
            and (could_pair(leaf, its_leaf))
        ]
        candidates.sort(key=lambda other: not (key.endswith(other) or other.endswith(key)))
        scores = {
            other: (
                is_obvious(key, other),
                likeness(key, other),
                SequenceMatcher(None, words, _words(other)).ratio(),
            )
            for other in candidates[:_MOST_CANDIDATES]
        }
        top = max(scores.values(), default=(False, 0, 0.0))
        best = [other for other, score in scores.items() if score == top and top[2]]
        if len(best) > 1 and self._may_read:
            clear, _ = pair_by_content({other: self.missing[other] for other in best}, {key: leaf})
            best = [match.expected for match in clear]
        return best[0] if len(best) == 1 else None

    def _learn(self, key: str, partner: str) -> bool:
        """Adopt the rules that pair the most keys and disturb none that are paired."""
        best: tuple[list[Rename], Members] | None = None
        most = 0 if is_obvious(key, partner) else 1  # one odd name is no rule
        for rules in _candidate_rules(key, partner):
            if _apply(rules, key) != partner or any(_apply(rules, k) != k for k in self._settled):
                continue
            moved = {_apply(rules, name): leaf for name, leaf in self.unexpected.items()}
            if len(moved) < len(self.unexpected) or not moved.keys().isdisjoint(self._settled):
                continue
            fits = [
                could_pair(moved[k], self.missing[k]) for k in moved.keys() & self.missing.keys()
            ]
            if sum(fits) > most and 2 * sum(fits) > len(fits) and not self._is_refuted(rules):
                best, most = (rules, moved), sum(fits)
                if most == min(len(moved), len(self.missing)):
                    break
        if best is None:
            return False
        self.rules += best[0]
        self.unexpected = best[1]
        for name in self.unexpected.keys() & self.missing.keys():
            del self.unexpected[name], self.missing[name]
            self._settled.append(name)
        return True

    def _is_refuted(self, rules: list[Rename]) -> bool:
        """By the values of most pairs that it would make. A wrapper's name is beyond doubt."""
        moves = ((key, _apply(rules, key)) for key in self.unexpected)
        pairs = [
            (key, new) for key, new in moves if new in self.missing and not is_obvious(key, new)
        ]
        if not self._may_read:
            return False
        chosen = pairs[:: max(len(pairs) // _PAIRS_TRIED, 1)]
        votes = Counter(are_related(self.missing[new], self.unexpected[key]) for key, new in chosen)
        return votes[False] > 0 and votes[False] >= votes[True]


def _apply(rules: list[Rename], key: str) -> str:
    for rule in rules:
        key = rule(key)
    return key


def _candidate_rules(key: str, partner: str) -> Iterator[list[Rename]]:
    """Rules that turn `key` into `partner`, from the most general to the most particular."""
    for context in (0, 1, 100):
        if (rules := _edits(key, partner, context)) is not None:
            yield rules
        for old, new in ("/.", "./"):
            if old in key and old not in partner and not context:
                rest = _edits(key.replace(old, new), partner, 0)
                if rest is not None:
                    yield [Rename(re.compile(re.escape(old)), new), *rest]


def _edits(key: str, partner: str, context: int) -> list[Rename] | None:
    old, new = _SEGMENTS.findall(key), _SEGMENTS.findall(partner)
    rules = []
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(context):
        start, stop = group[0][1], group[-1][2]
        before, after = "".join(old[start:stop]), "".join(new[group[0][3] : group[-1][4]])
        if start and not before:
            return None  # an insertion needs context to say where
        pattern, replacement = re.escape(before), after.replace("\\", "\\\\")
        if (numbers := _NUMBERS.findall(before)) and numbers == _NUMBERS.findall(after):
            pattern = r"(\d+)".join(map(re.escape, _NUMBERS.split(before)))
            first, *rest = _NUMBERS.split(replacement)
            replacement = first + "".join(f"\\{n}{text}" for n, text in enumerate(rest, 1))
        anchored = ("^" if not start else r"\b") + pattern + ("$" if stop == len(old) else "")
        rules.append(Rename(re.compile(anchored), replacement))
    return rules


def infer_renames(expected: Members, actual: Members, may_read: bool) -> tuple[list[Rename], int]:
    """Rules for the keys of `actual`, and how many more keys they pair."""
    inference = _Inference(expected, actual, may_read)
    before = len(inference.missing)
    inference.run()
    return inference.rules, before - len(inference.missing)
