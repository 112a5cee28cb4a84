"""What a checkpoint's name says: its family, its training step, and its place in the run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tensordiff._conventions import checkpoints

_TOKEN = re.compile(
    r"(?P<hash>(?<![a-z0-9])(?=[0-9]+[a-f]|[a-f]+[0-9]+[a-f])[0-9a-f]{7,}(?![a-z0-9]))"
    r"|(?P<real>(?:(?<==)-)?(?:[0-9]+\.[0-9]+(?![0-9]|\.[0-9])(?:e[+-]?[0-9]+)?|[0-9]e-[0-9]+"
    r"|(?<=[=_-])(?:nan|inf)(?![a-z])))"
    r"|(?P<whole>[0-9]+)"
    r"|(?P<word>[a-z]+)"
)


class Meaning(Enum):
    """What a number in a name stands for."""

    EPOCH = auto()
    STEP = auto()
    BARE = auto()  # no word explains it, as in `model_300.pt`
    VERSION = auto()
    PART = auto()  # a rank or a shard
    METRIC = auto()  # or a hash


class Number(NamedTuple):
    text: str
    meaning: Meaning


class Name(NamedTuple):
    pattern: str  # with `*` for each number
    words: tuple[str, ...]
    numbers: tuple[Number, ...]

    def texts_of(self, *meanings: Meaning) -> tuple[str, ...]:
        """The numbers that have these meanings, in the order of the meanings."""
        return tuple(n.text for meaning in meanings for n in self.numbers if n.meaning is meaning)

    @property
    def _counting(self) -> tuple[Meaning, ...]:
        """The meanings of the numbers that count the run's progress."""
        for meanings in ((Meaning.EPOCH, Meaning.STEP), (Meaning.BARE,)):
            if self.texts_of(*meanings):
                return meanings
        if self.texts_of(Meaning.METRIC) or self.has_word(checkpoints.LAST_WORDS):
            return ()
        return (Meaning.VERSION,)

    @property
    def progress(self) -> tuple[float, ...]:
        """It sorts the names of one pattern in the order of the run. Empty if the name has none."""
        return tuple(map(float, self.texts_of(*self._counting)))

    @property
    def other_numbers(self) -> tuple[str, ...]:
        return tuple(n.text for n in self.numbers if n.meaning not in self._counting)

    @property
    def variant(self) -> tuple[str, ...]:
        """The rank, shard or version, which sets it apart from others of its pattern."""
        meanings = {Meaning.PART, Meaning.VERSION}.difference(self._counting)
        return tuple(n.text for n in self.numbers if n.meaning in meanings)

    def has_word(self, words: Iterable[str]) -> bool:
        return any(word in self.words for word in words)


def parsed(name: str) -> Name:
    words: list[str] = []
    numbers: list[Number] = []
    pattern, end, label = "", 0, ""
    for token in _TOKEN.finditer(name.lower()):
        if token.lastgroup == "word":
            words.append(label := token[0])
            continue
        numbers.append(Number(token[0], _meaning(token, label)))
        pattern, end, label = f"{pattern}{name[end : token.start()]}*", token.end(), ""
    return Name(pattern + name[end:], tuple(words), tuple(numbers))


def _meaning(number: re.Match[str], label: str) -> Meaning:
    """`label` is the word just before the number."""
    if number.lastgroup == "hash" or not number[0][0].isdigit():
        return Meaning.METRIC
    if label in checkpoints.EPOCH_WORDS:
        return Meaning.EPOCH
    if label in checkpoints.STEP_WORDS:
        return Meaning.STEP
    if number.lastgroup == "real" or checkpoints.METRIC_WORD.fullmatch(label):
        return Meaning.METRIC
    if label in checkpoints.PART_WORDS or number.string.startswith("-of-", number.end()):
        return Meaning.PART
    return Meaning.VERSION if label == checkpoints.VERSION_WORD else Meaning.BARE


def grouped(names: Iterable[str]) -> list[list[str]]:
    """The names that differ only in their step and their metrics, each group in its order."""
    by_name = {name: parsed(name) for name in names}
    groups: dict[object, list[str]] = {}
    for name, parts in by_name.items():
        groups.setdefault(_family_of(parts), []).append(name)
    found = [part for group in groups.values() for part in _separated(group, by_name)]
    return [sorted(group, key=lambda name: by_name[name].progress) for group in found]


def _family_of(name: Name) -> tuple[str, tuple[str, ...]]:
    """A version after a step is another run's. After a metric, it only keeps a tie apart."""
    if name.texts_of(Meaning.METRIC) and not name.progress:
        untied = name.pattern.replace(f"-{checkpoints.VERSION_WORD}*", "")
        return untied, name.texts_of(Meaning.PART)
    return name.pattern, name.variant


def _separated(group: list[str], by_name: dict[str, Name]) -> list[list[str]]:
    """Where a step occurs twice, the other numbers tell runs apart: `ema_0.99_300.pt`."""
    steps = [by_name[name].progress for name in group]
    if not steps[0] or len(set(steps)) == len(steps):
        return [group]
    parts: dict[tuple[str, ...], list[str]] = {}
    for name in group:
        parts.setdefault(by_name[name].other_numbers, []).append(name)
    return list(parts.values())


def training_steps(group: Sequence[str]) -> list[float | None]:
    """The training step of each name of a group, by a number that rises through all of them."""
    names = [parsed(name) for name in group]
    columns = [
        column for column in zip(*(n.progress for n in names), strict=True) if len(set(column)) > 1
    ]
    # A step is finer than the epoch before it. Of bare numbers, only the first is trusted.
    is_labelled = bool(names[0].texts_of(Meaning.EPOCH, Meaning.STEP))
    for column in reversed(columns) if is_labelled else columns[:1]:
        if list(column) == sorted(set(column)):
            return list(column)
    return [None] * len(group)


def without_step(name: str) -> str:
    """With `*` for each number that a word marks as a step or an epoch."""
    parts = parsed(name)
    pattern, *pieces = parts.pattern.split("*")
    for number, piece in zip(parts.numbers, pieces, strict=False):
        is_a_step = number.meaning in (Meaning.EPOCH, Meaning.STEP)
        pattern += ("*" if is_a_step else number.text) + piece
    return pattern if parts.texts_of(Meaning.EPOCH, Meaning.STEP) else name


def is_an_average(name: str) -> bool:
    """Whether a file or a key is named as a moving average of the weights is."""
    return parsed(name).has_word(checkpoints.AVERAGE_WORDS)
