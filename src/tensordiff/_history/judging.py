"""The anomalies of one family of checkpoints, and what could not be judged in it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tensordiff._base import keys
from tensordiff._base.phrases import counted, some
from tensordiff._conventions import checkpoints
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged

from . import limits
from .damage import damage_in, usual_moves
from .jumps import Jumps, find_jumps, is_too_far, pace_of
from .measuring import Series, Track
from .names import is_an_average
from .nonfinite import first_nonfinite
from .roles import Role
from .sketch import are_same
from .stalls import stalls_in
from .steps import Finding, Step, steps_of


def judge(series: Series, is_gated: bool) -> Staged[list[Finding]]:
    """A tensor gets its first NaN and its first other anomaly; later ones are their echo."""
    damaged, courses = _damage(series)
    jumps = _jumps(series, courses)
    findings = [Finding(key, place, "nonfinite") for key, place in first_nonfinite(series)]
    spoiled = {(finding.key, finding.place) for finding in findings}
    others = [*_lost(series), *damaged, *jumps.findings, *stalls_in(series, is_gated)]
    findings += [each for each in others if (each.key, each.place) not in spoiled]
    if series.home:  # its first checkpoint was judged at home
        findings = [finding for finding in findings if finding.place]
    # A doubt about a checkpoint that has failed would only distract.
    failed = {finding.place for finding in findings}
    unjudged = [step for step in jumps.unjudged if step.place not in failed]
    notices = [
        Notice(Code.ANOMALY if findings else Code.AGREES, settles=tuple(series.things)),
        *_too_little_past(series, unjudged, is_gated),
        *_doubts(series),
        *_new_weights(series),
    ]
    return Staged(findings, notices)


def _damage(series: Series) -> tuple[list[Finding], list[list[Step]]]:
    """The first damage to each weight, and the steps of each before that."""
    usual, restored = usual_moves(series), _place_of_restored_best(series)
    findings, courses = [], []
    for track in series.weights:
        courses.append(course := list[Step]())
        for step in steps_of(track):
            if step.place == restored:
                continue
            finding = damage_in(step, usual.get(step.place, 0.0))
            if finding and (series.is_ordered or finding.kind != "fell_back"):
                findings.append(finding)
                break
            course.append(step)
    return findings, courses


def _place_of_restored_best(series: Series) -> int | None:
    """Of a final model that is the very checkpoint that the trainer has named as the best."""
    last, visits = len(series.visits) - 1, series.visits
    best = next((visit.best for visit in reversed(visits) if visit.best), None)
    places = [place for place, visit in enumerate(visits) if visit.checkpoint.name == best]
    if not (places and visits[last].checkpoint.is_last):
        return None
    return last if all(_is_same_in(track, places[0], last) for track in series.weights) else None


def _is_same_in(track: Track, *places: int) -> bool:
    """Whether a weight is the same in two checkpoints, or is not in both."""
    first, second = (track.states[at].sketch if at in track.states else None for at in places)
    return first is None or second is None or are_same(first, second)


def _jumps(series: Series, courses: Sequence[Sequence[Step]]) -> Jumps:
    if not series.is_ordered:
        return Jumps()
    if series.home is None:
        return find_jumps(courses, series.gaps())
    steps = (step for course in courses for step in course)
    return Jumps(unjudged=[step for step in steps if _is_far_from(series.home, step)])


def _is_far_from(home: Series, step: Step) -> bool:
    """Whether a stray's weight is further from its family than that weight ever moved there."""
    pace = pace_of(steps_of(home.tracks[step.track.key]), gaps={})
    return is_too_far(step, pace, gap=None) if pace.moves else not step.is_negligible


def _lost(series: Series) -> Iterator[Finding]:
    """What is gone from a checkpoint, or has another shape there."""
    for track in series.tracks.values():
        if track.replica_of or not (track.role.is_weight or track.role is Role.CODES):
            continue
        following = (place + 1 for place in track.states if place + 1 < len(series.visits))
        gone = (place for place in following if place not in track.moves)
        place = next((at for at in gone if _is_expected_in(series, at, track)), None)
        if place is not None:
            yield Finding(track.key, place, "lost")


def _is_expected_in(series: Series, place: int, track: Track) -> bool:
    """A model that was saved alone lacks the rest of a checkpoint, such as its moving average."""
    checkpoint = series.visits[place].checkpoint
    if checkpoint.branch:
        return keys.is_below(track.key, checkpoint.branch)
    has_no_step = checkpoint.is_last or series.home is not None
    is_a_copy = is_an_average(track.key) or bool(checkpoints.COPY_FOR_RESUMING.fullmatch(track.key))
    return place in track.states or not (has_no_step and is_a_copy)


def _too_little_past(series: Series, unjudged: Sequence[Step], is_gated: bool) -> Iterator[Notice]:
    if not unjudged:
        return
    places = {step.place for track in series.weights for step in steps_of(track)}
    moved_once = len(places) == 1 and series.home is None
    if moved_once and is_gated:
        # The user has asked only what moved. What stands out among its peers is still in doubt.
        yield Notice(Code.ONLY_THE_GATE, "the weights moved only once, so no jump could be judged")
        usual = usual_moves(series)
        unjudged = [step for step in unjudged if _stands_out(step, usual.get(step.place, 0.0))]
        if not unjudged:
            return
    names = tuple(step.track.key for step in unjudged)
    where = series.visits[unjudged[0].place].short_name
    if series.home:
        text = (
            f"{where} is far from every numbered checkpoint, in {some(names, 2)}, and its name"
            " does not say where it belongs; give the checkpoints in their order"
        )
    elif moved_once and not is_gated:
        text = (
            f"the weights moved only once, to {where}, so nothing tells how far they usually move;"
            " give one more checkpoint, such as the model that the run began with"
        )
    else:
        text = (
            f"{counted(len(names), 'weight')} first moved at {where}, and much further than any"
            f" later move or other weight: {some(names)}; give more checkpoints around that one"
        )
    yield Notice(
        Code.TOO_LITTLE_PAST, text, keys=names, label="too few checkpoints to judge a jump"
    )


def _stands_out(step: Step, usual_move: float) -> bool:
    """Whether it moved by over half of its size, and far further than the other weights."""
    is_large = limits.HALF < step.move.relative < math.inf
    return is_large and step.move.size > limits.OVER_PEERS * usual_move


def _doubts(series: Series) -> Iterator[Notice]:
    """What else keeps the family from a pass."""
    if len(series.visits) == 1 and series.weights:
        yield _lone_weights(series)
    if series.weights and not any(0 in track.states for track in series.weights):
        text = "it holds no weights, although the later checkpoints do; fix it, or --exclude it"
        label = "a checkpoint has no weights"
        yield Notice(Code.NOT_A_CHECKPOINT, text, (series.visits[0].name,), label=label)
    if not series.is_ordered:
        text = "their order is unknown; give them one by one, in the order of the run"
        names = tuple(visit.name for visit in series.visits)
        yield Notice(Code.ORDER_UNKNOWN, text, names, label="the order is unknown")
    tracks = series.tracks.values()
    if codes := tuple(t.key for t in tracks if t.role is Role.CODES and t.has_moved):
        text = (
            f"integers that may be quantized weights have changed: {some(codes)}; decode them with"
            " --dequantize, or leave them out with --exclude"
        )
        yield Notice(Code.CODES_CHANGED, text, keys=codes, label="integer matrices changed")
    if apart := tuple(track.key for track in tracks if _is_apart_from_first_rank(track, series)):
        text = (
            f"replicas differ from the first rank's: {some(apart)}; if each rank keeps its own,"
            " leave them out with --exclude"
        )
        yield Notice(Code.REPLICAS_DIFFER, text, keys=apart, label="replicas differ")


def _lone_weights(series: Series) -> Notice:
    names = tuple(track.key for track in series.weights)
    text = (
        f"no other checkpoint has its tensors ({some(names, 2)}), so they were checked for NaN"
        " only; if they are not of this run, leave them out with --exclude"
    )
    label = "tensors that are in no other checkpoint"
    return Notice(Code.NOT_A_CHECKPOINT, text, (series.visits[0].name,), label=label)


def _is_apart_from_first_rank(track: Track, series: Series) -> bool:
    if track.replica_of is None or track.role is not Role.WEIGHT:
        return False
    first = series.tracks[track.replica_of]
    pairs = ((state.sketch, first.states[at].sketch) for at, state in track.states.items())
    return any(own is not None and its is not None and not are_same(own, its) for own, its in pairs)


def _new_weights(series: Series) -> Iterator[Notice]:
    by_place: dict[int, list[str]] = {}
    for track in series.weights:
        if place := min(track.states):
            by_place.setdefault(place, []).append(track.key)
    for place, names in sorted(by_place.items()):
        yield Notice(Code.NOTE, f"{series.visits[place].short_name} has new tensors: {some(names)}")
