"""For `peek --stats`: where a recorded run first left the finite numbers, and what led up to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensordiff._activations.callers import Callers
from tensordiff._activations.overflow import Counted, Ruin
from tensordiff._model.calls import Call, is_gradient_key
from tensordiff._model.dump import Dump, Fault
from tensordiff._model.listing import FirstNonfinite, Peak, Profile
from tensordiff._tensor.fingerprinted import Fingerprinted
from tensordiff._tensor.tensor import Tensor

_PEAKS = 3  # that are listed


def first_nonfinite(dump: Dump, profiles: Mapping[str, Profile | Fault]) -> FirstNonfinite | None:
    """Only a recording has an order in which one value follows from another."""
    if not any(file.format == "recording" for file in dump.files.values()):
        return None
    calls = {key: item.call or Call.of_key(key) for key, item in dump.items.items()}
    read = {key: found for key, found in profiles.items() if isinstance(found, Profile)}
    values = [
        Counted(key, calls[key], item.leaf, read[key].nan, read[key].inf)
        for key, item in dump.items.items()
        if key in read
        and isinstance(item.leaf, Tensor)
        and not isinstance(item.leaf, Fingerprinted)
    ]
    ruin = Ruin(values)
    if (at := ruin.first()) is None:
        return None
    first, callers = values[at], Callers(calls.values())
    peaks = sorted(_peaks(values[:at], first, read), key=lambda peak: -peak.largest / peak.limit)
    before = list(dump.items)[: list(dump.items).index(first.key)]
    return FirstNonfinite(
        first.key,
        ruin.maker(at, callers),
        first.nan,
        first.inf,
        tuple(peaks[:_PEAKS]),
        _is_an_input=first.call is not None and first.call.role == "input",
        _has_read_all=all(key in read or not _is_float(dump.items[key].leaf) for key in before),
    )


def _is_float(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.element_type.inexact


def _peaks(
    before: Sequence[Counted], first: Counted, profiles: Mapping[str, Profile]
) -> Iterator[Peak]:
    """Of the same pass of the same call of the model. A value that is passed on is listed once."""
    import ml_dtypes

    seen: set[Tensor] = set()
    for value in before:
        tensor, profile = value.tensor, profiles[value.key]
        if _pass_of(value) != _pass_of(first) or tensor.element_type.kind != "float":
            continue
        if tensor in seen or profile.min is None or profile.max is None:
            continue
        seen.add(tensor)
        limit = float(ml_dtypes.finfo(tensor.dtype).max)
        largest = max(abs(profile.min), abs(profile.max))
        if largest and profile.min != -limit:  # the lowest number is what a mask is filled with
            yield Peak(value.key, largest, tensor.dtype, limit)


def _pass_of(value: Counted) -> object:
    call = value.call
    return (call.scope, call.step) if call else ("", None), is_gradient_key(value.key)
