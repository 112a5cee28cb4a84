"""Where a tensor or a plain number first holds a NaN or an infinity that it should not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .limits import MASKED_SHARE
from .measuring import Series, State, Track
from .numbers import NonFinite
from .reading import REPLICA_MARK
from .roles import Role, role_of_number


def first_nonfinite(series: Series) -> Iterator[tuple[str, int]]:
    """Each such key, with the place of the checkpoint."""
    for track in series.tracks.values():
        counts = {place: state.nonfinite for place, state in track.states.items()}
        place = _first_place(counts, track.role, _is_a_mask(track))
        if place is not None:
            yield track.key, place
    suspects = (key for visit in series.visits for key, n in visit.numbers.items() if any(n))
    for key in dict.fromkeys(suspects):
        counts = {at: v.numbers[key] for at, v in enumerate(series.visits) if key in v.numbers}
        place = _first_place(
            counts, role_of_number(key.partition(REPLICA_MARK)[0]), is_a_mask=False
        )
        if place is not None:
            yield key, place


def _first_place(counts: Mapping[int, NonFinite], role: Role, is_a_mask: bool) -> int | None:
    if role is Role.GRADIENT_NORM:
        return None
    # Only what it holds from the start can be meant.
    first = next(iter(counts.values()))
    may_be_infinite = is_a_mask or role in (Role.BOOKKEEPING, Role.SETTING)
    allowed = NonFinite(
        nan=first.nan if role is Role.SETTING else 0, inf=first.inf if may_be_infinite else 0
    )
    for place, count in counts.items():
        if count.nan > allowed.nan or count.inf > allowed.inf:
            return place
        allowed = count
    return None


def _is_a_mask(track: Track) -> bool:
    """Whether it begins as a mask of -inf does, and its finite values never move."""
    is_constant = not any(move.size for move in track.moves.values())
    return is_constant and _looks_like_a_mask(next(iter(track.states.values())))


def _looks_like_a_mask(state: State) -> bool:
    spread = state.spread
    if state.has_positive_infinity or not spread.inf:
        return False
    if not spread.finite:
        return spread.inf == 1  # the value with which a model masks
    # Its other values are one number, or a bias by position under a causal mask.
    return spread.min == spread.max or spread.inf >= MASKED_SHARE * (spread.inf + spread.finite)
