"""What every report says of a run: its problems in order, what was read, and the verdict."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordiff._base.phrases import counted, some
from tensordiff._model.history import Anomaly, FamilyHistory, History
from tensordiff._outcome.codes import Fate
from tensordiff._outcome.notices import sentences, warning_texts

from .folding import fold
from .text import number

_NAMED = 5  # patterns of keys in one sentence


class Problem(NamedTuple):
    title: str
    texts: Sequence[str]
    fails: bool = True  # or else it is undecided
    family: FamilyHistory | None = None
    keys: Sequence[str] = ()  # in that family


def problems(history: History) -> list[Problem]:
    """Anomalies in the order of the run, then the gate's, then what could not be judged."""
    found = [*_of_anomalies(history), *_of_the_gate(history)]
    if undecided := sentences(history.outcome.with_fate(Fate.UNDECIDED)):
        found.append(Problem("Could not be judged", undecided, fails=False))
    return found


def short_name(checkpoint: str) -> str:
    return posixpath.basename(checkpoint.rstrip("/"))


def described(checkpoint: str, history: History, is_short: bool = False) -> str:
    """A Trainer's final model has no name but that of the folder in which the others lie."""
    names = (name for family in history.families for name in family.checkpoints)
    if any(name.startswith(checkpoint.rstrip("/") + "/") and name != checkpoint for name in names):
        return "the final model" if is_short else f"the final model in {checkpoint}"
    return short_name(checkpoint) if is_short else checkpoint


def _of_anomalies(history: History) -> Iterator[Problem]:
    family_of = {anomaly: family for family in history.families for anomaly in family.anomalies}
    by_checkpoint: dict[str, list[Anomaly]] = {}
    for anomaly in history.anomalies:
        by_checkpoint.setdefault(anomaly.checkpoint, []).append(anomaly)
    for place, (checkpoint, anomalies) in enumerate(by_checkpoint.items()):
        alike: dict[tuple[str, str | None], list[Anomaly]] = {}
        for anomaly in anomalies:
            alike.setdefault((anomaly.kind, anomaly.earlier), []).append(anomaly)
        where = described(checkpoint, history)
        yield Problem(
            title=f"Also at {where}" if place else f"First anomaly, at {where}",
            texts=[_sentence(each) for each in alike.values()],
            family=family_of[anomalies[0]],
            keys=[anomaly.key for anomaly in anomalies],
        )


def _sentence(alike: Sequence[Anomaly]) -> str:
    """Of anomalies of one kind at one checkpoint: the worst, and then the others by name."""
    first, *others = alike
    if first.kind == "stalled":
        how = "no weight has moved" if first.scale is None else "the weights have only decayed"
        return f"nothing trains: {how} since {short_name(first.earlier or '')}"
    text = f"{first.key} {what_happened(first)}"
    if not others:
        return text
    names = _named([anomaly.key for anomaly in others], 3)
    return f"{text}; likewise {counted(len(others), 'other')}: {names}"


def what_happened(anomaly: Anomaly) -> str:
    """The words after the key."""
    earlier = short_name(anomaly.earlier or "")
    if anomaly.kind != "jump":
        return {
            "nonfinite": "has NaN or infinity",
            "lost": "is gone, or has another shape",
            "zeroed": "was set to zero, wholly or in part",
            "fell_back": f"fell back to its values in {earlier}",
            "remade": "is unrelated to its earlier values, as if it were initialised again",
            "stalled": f"has not trained since {earlier}",
        }[anomaly.kind]
    if anomaly.scale is not None:
        return f"is {number(anomaly.scale)} times as large as before"
    if anomaly.factor == math.inf:
        return "changed by over half of its norm, and in no other step"
    return f"moved {number(anomaly.factor)} times as far as it usually does"


def _named(keys: Sequence[str], most: int = _NAMED) -> str:
    return some(list(fold(keys)), most)


def _in_family(family: FamilyHistory, history: History) -> str:
    return "" if family is history.families[0] else f" in {family.name}"


def _of_the_gate(history: History) -> Iterator[Problem]:
    for family in history.families:
        for title, keys in (
            ("Frozen, but moved", family.moved_though_frozen),
            ("Not frozen, but never moved", family.still_though_trained),
        ):
            if keys:
                title = f"{title}{_in_family(family, history)} ({len(keys):,})"
                yield Problem(title, [_named(keys)], family=family, keys=keys)


def never_moved(history: History) -> Iterator[str]:
    """The weights that stayed as they were, where no problem has named them."""
    for family in history.families:
        still = [entry.key for entry in family.entries if entry.unchanged and entry.is_weight]
        if not family.is_stray and still and family.failing_keys.isdisjoint(still):
            yield f"Never moved{_in_family(family, history)} ({len(still):,}): {_named(still)}"


def notes(history: History) -> tuple[str, ...]:
    return warning_texts(history.outcome.remarks)


def coverage(history: History) -> list[str]:
    """What was read beside the main family, and what was left out."""
    texts = []
    if others := [_family_text(family) for family in history.families[1:]]:
        texts.append(f"Also read: {some(others, 6)}.")
    for why, count in history.left_out.items():
        names = history.not_selected.get(why)
        texts.append(f"Left out, {why} ({count:,}){f': {_named(names, 3)}' if names else ''}.")
    return texts


def _family_text(family: FamilyHistory) -> str:
    if not family.is_stray:
        return f"{family.name} ({len(family.checkpoints):,})"
    is_a_copy = not any(entry.has_moved for entry in family.entries if entry.is_weight)
    how = "the weights of" if is_a_copy else "nearest to"
    return f"{family.name} ({how} {short_name(family.checkpoints[0])})"


def verdict(history: History) -> str:
    outcome, reasons = history.outcome, []
    if history.anomalies:
        first = history.anomalies[0]
        where = described(first.checkpoint, history, is_short=True)
        is_idle = first.kind == "stalled"
        reasons.append(f"{'nothing trains' if is_idle else 'first anomaly'} at {where}")
    if moved := len(history.moved_though_frozen):
        reasons.append(f"{counted(moved, 'frozen tensor')} moved")
    if still := len(history.still_though_trained):
        reasons.append(f"{counted(still, 'weight')} should have moved and did not")
    reasons += outcome.labels(Fate.DIFFERS, Fate.UNDECIDED)
    return (
        f"{outcome.verdict.upper()}: {'; '.join([_counts(history), *(reasons or ['no anomaly'])])}"
    )


def _counts(history: History) -> str:
    main, *others = history.families
    families = [main, *(f for f in others if any(entry.is_weight for entry in f.entries))]
    checkpoints = {name for family in families for name in family.checkpoints}
    weights = [e for f in families if not f.is_stray for e in f.entries if e.is_weight]
    moved = sum(entry.has_moved for entry in weights)
    return (
        f"{counted(len(checkpoints), 'checkpoint')},"
        f" {moved:,} of {counted(len(weights), 'weight')} moved"
    )
