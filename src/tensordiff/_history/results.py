"""From measurements and findings to the plain data that reports show."""

from __future__ import annotations

import math
import typing
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._model.history import Anomaly, AnomalyKind, Course, FamilyHistory

from .gate import Breaches
from .measuring import Series, Track
from .names import is_an_average
from .steps import Finding

_KINDS = typing.get_args(AnomalyKind)


class Judged(NamedTuple):
    series: Series
    findings: Sequence[Finding]
    breaches: Breaches


def family_histories(run: Sequence[Judged]) -> tuple[FamilyHistory, ...]:
    """The main family first: the longest with weights, and the model before its average."""

    def rank(judged: Judged) -> tuple[bool, bool, int, bool]:
        series = judged.series
        is_stray = series.home is not None
        return not series.weights, is_stray, -len(series.visits), is_an_average(series.name)

    main = min(run, key=rank)
    others = (each for each in run if each is not main and (each.series.tracks or each.findings))
    return tuple(map(_family_history, (main, *others)))


def anomalies_in_order(run: Sequence[Judged]) -> tuple[Anomaly, ...]:
    """Of all families, by the steps in their names. Those without a step come last."""
    found: list[tuple[float, Anomaly]] = []
    for judged in run:
        steps = {visit.name: visit.checkpoint.step for visit in judged.series.visits}
        reached = -math.inf  # a family's own order stands, whatever its names say
        for anomaly in _anomalies(judged):
            step = steps[anomaly.checkpoint]
            reached = max(reached, math.inf if step is None else step)
            found.append((reached, anomaly))
    return tuple(anomaly for _, anomaly in sorted(found, key=lambda each: each[0]))


def _family_history(judged: Judged) -> FamilyHistory:
    series = judged.series
    failing = {finding.key for finding in judged.findings}.union(*judged.breaches)
    courses = {key: _course(track, len(series.visits)) for key, track in series.tracks.items()}
    # A replica that only repeats the first rank's copy needs no entry of its own.
    listed = (
        key
        for key, track in series.tracks.items()
        if not track.replica_of
        or key in failing
        or courses[key].rel_l2 != courses[track.replica_of].rel_l2
    )
    return FamilyHistory(
        name=series.name,
        checkpoints=tuple(visit.name for visit in series.visits),
        entries=tuple(courses[key] for key in sorted(listed, key=keys.natural)),
        anomalies=_anomalies(judged),
        moved_though_frozen=judged.breaches.moved_though_frozen,
        still_though_trained=judged.breaches.still_though_trained,
        is_stray=series.home is not None,
    )


def _course(track: Track, checkpoints: int) -> Course:
    return Course(
        key=track.key,
        rel_l2=tuple(_change(track, place) for place in range(1, checkpoints)),
        unchanged=bool(track.moves) and not track.has_moved,
        is_weight=track.role.is_weight,
    )


def _change(track: Track, place: int) -> float | None:
    if place not in track.moves:
        return None
    before, after = track.states[place - 1].nonfinite, track.states[place].nonfinite
    has_no_number = any(after) and not track.states[place].spread.finite
    if after.nan > before.nan or after.inf > before.inf or has_no_number:
        return math.nan
    return track.moves[place].relative


def _anomalies(judged: Judged) -> tuple[Anomaly, ...]:
    """By checkpoint. At each, NaN comes first, then weights, then the gravest and largest."""
    series, at_place = judged.series, Counter(finding.place for finding in judged.findings)

    def rank(finding: Finding) -> tuple[int, bool, bool, int, float, str]:
        track = series.tracks.get(finding.key)
        return (
            finding.place,
            finding.kind != "nonfinite",
            not (track and track.role.is_weight),
            _KINDS.index(finding.kind),
            -(finding.factor or 0.0),
            keys.natural(finding.key),
        )

    return tuple(
        Anomaly(
            checkpoint=series.visits[finding.place].name,
            key=finding.key,
            kind=finding.kind,
            factor=finding.factor,
            others=at_place[finding.place] - 1,
            earlier=None if finding.earlier is None else series.visits[finding.earlier].name,
            scale=finding.scale,
        )
        for finding in sorted(judged.findings, key=rank)
    )
