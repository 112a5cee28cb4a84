"""Finds each result's partner by its name or its position, and never by its content."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tensordiff._model.calls import split_key

from .samples import Likeness, Run
from .values import Value

CouldPair = Callable[[int, int], bool]


def _name_of(value: Value) -> str:
    """`logits` of `1/output/logits`, and of an ONNX output that is called so."""
    rest = split_key(value.key).rest
    return (rest.removeprefix("output/") if value.is_result else rest).replace("/", ".")


def _has_only_a_position(value: Value) -> bool:
    return value.is_result and _name_of(value).replace(".", "").isdigit()


def partners_of_results(expected: Run, actual: Run, could_pair: CouldPair) -> dict[int, int]:
    """Within each call of the model: first by name, and the rest in their order.

    A plain dump has no order of results, so there it goes by name alone.
    """
    found: dict[int, int] = {}
    offers = _by_model_call(actual, actual.results or range(len(actual)))
    for call, results in _by_model_call(expected, expected.results).items():
        free = offers.get(call, [])
        named = {_name_of(actual[other]): other for other in free}
        for at in results:
            other = named.get(_name_of(expected[at]))
            if other is not None and could_pair(at, other):
                found[at] = actual.originals[other]
                free.remove(other)
        for at in results if actual.results else ():
            other = next(
                (other for other in free if at not in found and could_pair(at, other)), None
            )
            if other is not None:
                found[at] = other
                # Two tuples must keep their order. Names have none.
                in_order = _has_only_a_position(expected[at]) and _has_only_a_position(
                    actual[other]
                )
                free = (
                    free[free.index(other) + 1 :] if in_order else [o for o in free if o != other]
                )
    return found


def _by_model_call(run: Run, places: Sequence[int]) -> dict[str, list[int]]:
    def returned_order(at: int) -> int:
        call = run[at].call
        return call.place if call else 0

    groups: dict[str, list[int]] = {}
    for at in sorted(places, key=returned_order):
        groups.setdefault(run[at].model_call, []).append(at)
    return groups


def partners_of_weight_gradients(
    expected: Run, actual: Run, pairs: Mapping[int, Likeness], could_pair: CouldPair
) -> Iterator[tuple[int, int]]:
    """By name; or as the same parameter of the module that returned the same values."""
    in_actual = {
        (value.call.name if value.call else "", _parameter_of(value)): at
        for at, value in enumerate(actual.values)
        if value.is_of_a_parameter
    }
    named = {actual[at].key: at for at in in_actual.values()}
    returned_by: dict[int, list[str]] = {}
    for value, first in zip(actual.values, actual.first_copies, strict=True):
        if value.call and value.call.is_module_output:
            returned_by.setdefault(first, []).append(value.call.name)
    modules = {
        value.call.name: returned_by.get(actual.first_copies[pairs[original].actual], [])
        for value, original in zip(expected.values, expected.originals, strict=True)
        if value.call and value.call.is_module_output and original in pairs
    }
    for at, value in enumerate(expected.values):
        if value.is_of_a_parameter:
            alike = modules.get(value.call.name, []) if value.call else []
            offers = [
                named.get(value.key),
                *(in_actual.get((m, _parameter_of(value))) for m in alike),
            ]
            other = next((o for o in offers if o is not None and could_pair(at, o)), None)
            if other is not None:
                yield at, actual.originals[other]


def _parameter_of(gradient: Value) -> str:
    return gradient.key.split(".")[-2]
