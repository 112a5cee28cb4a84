"""Gives the faulty modules of two models their lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tensordiff._capture.record.nests import visited_arguments
from tensordiff._capture.record.torch_modules import named_modules, named_weights, weight_types
from tensordiff._capture.replay.causes import causes
from tensordiff._capture.replay.untouched import copied
from tensordiff._commands.compare import Examination
from tensordiff._model.results import Divergence

from .find import as_reference, find_line, is_scripted, widened
from .runs import Arguments, without_trace_of_the_run
from .search import Lines

_AT_ONCE = 8  # modules whose inputs are kept from one run of each model
_MOST_IN_VAIN = 2  # searches in modules of one class, after which its others are left alone


class _Call(NamedTuple):
    module: str
    repeat: int  # 1 for the module's first call


class _Suspect(NamedTuple):
    in_expected: _Call
    in_actual: _Call
    key: str  # of the wrong value, within the module


def with_lines(found: Examination, expected: Any, actual: Any, given: Arguments) -> Examination:
    """Runs nothing unless a module differs in a way that no setting or weight explains."""
    if not found.divergences or not all(isinstance(m, torch.nn.Module) for m in (expected, actual)):
        return found
    models = _Models(expected, actual, given)
    suspects = {each: suspect for each in found.divergences if (suspect := models.suspect(each))}
    lines = models.lines(list(suspects.values()))
    divergences = (
        replace(each, **lines[suspects[each]]._asdict()) if suspects.get(each) in lines else each
        for each in found.divergences
    )
    return replace(found, divergences=tuple(divergences))


class _Models:
    def __init__(self, expected: Any, actual: Any, given: Arguments) -> None:
        self._expected, self._actual, self._given = expected, actual, given
        self._in_expected, self._in_actual = named_modules(expected), named_modules(actual)
        self._is_scripted = is_scripted(expected) or is_scripted(actual)

    def suspect(self, found: Divergence) -> _Suspect | None:
        if found.module is None or found.source or self._is_scripted:
            return None
        name = found.module
        own_name = name if name in self._in_actual else _maker_in_actual(found)
        if name not in self._in_expected or own_name not in self._in_actual:
            return None
        expected, actual = self._in_expected[name], self._in_actual[own_name]
        is_renamed = type(expected).__name__ != type(actual).__name__  # that is one of the causes
        if len(causes(expected, actual)) > is_renamed:
            return None
        place = re.fullmatch(rf"{re.escape(name)}(?:#(\d+))?\.(.*)", found.key)
        repeat, key = (int(place[1] or 1), place[2]) if place else (1, found.key)
        return _Suspect(_Call(name, repeat), _Call(own_name, repeat), key)

    def lines(self, pending: list[_Suspect]) -> dict[_Suspect, Lines]:
        found, in_vain = {}, Counter[type]()

        def is_hopeful(suspect: _Suspect) -> bool:
            return in_vain[type(self._in_actual[suspect.in_actual.module])] < _MOST_IN_VAIN

        while pending := list(filter(is_hopeful, pending)):
            batch, pending = pending[:_AT_ONCE], pending[_AT_ONCE:]
            to_expected, to_actual = self._inputs(batch)
            for suspect in filter(is_hopeful, batch):
                own, other = to_actual.get(suspect.in_actual), to_expected.get(suspect.in_expected)
                actual = self._in_actual[suspect.in_actual.module]
                if own and other:
                    expected, fed = self._in_expected[suspect.in_expected.module], _fed(other, own)
                    found[suspect] = find_line(
                        expected, actual, *own, given_to_expected=fed, key=suspect.key
                    )
                in_vain[type(actual)] += not any(found.get(suspect, ()))
        return found

    def _inputs(self, batch: list[_Suspect]) -> tuple[dict[_Call, Arguments], ...]:
        """What each model passes to those modules."""
        dtype = getattr(torch, weight_types(self._actual)[""])
        arithmetic = as_reference(self._expected, self._actual)
        return (
            _inputs(self._expected, self._given, dtype, {s.in_expected for s in batch}, arithmetic),
            _inputs(self._actual, self._given, dtype, {s.in_actual for s in batch}, None),
        )


def _maker_in_actual(found: Divergence) -> str | None:
    """Under other names: the module that returned the value, or that passed it to a child."""
    if found.actual_module is None or found.unexposed:
        return None
    name = found.actual_module.partition("#")[0]
    return name.rpartition(".")[0] if found.input_ok is False else name


class _AllSeenError(Exception):
    """Ends a run that has nothing more to show."""


def _inputs(
    model: Any,
    given: Arguments,
    dtype: torch.dtype,
    calls: Collection[_Call],
    arithmetic: AbstractContextManager[None] | None,
) -> dict[_Call, Arguments]:
    """Copies, from before each call. With no `arithmetic`, the model runs as it is."""
    found: dict[_Call, Arguments] = {}
    counts, modules = Counter[str](), named_modules(model)
    device = next((weight.device for _, weight in named_weights(model)), None)

    def keep(name: str, _: Any, args: Any, kwargs: Any) -> None:
        counts[name] += 1
        if (call := _Call(name, counts[name])) in calls:
            with torch._C.DisableTorchFunction():
                found[call] = copied((args, kwargs))
            if len(found) == len(calls):
                raise _AllSeenError

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)
        return widened(tensor) if arithmetic else tensor

    with ExitStack() as cleanup:
        for name in {call.module for call in calls}:
            hook = partial(keep, name)
            handle = modules[name].register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
            cleanup.callback(handle.remove)
        cleanup.enter_context(without_trace_of_the_run(model))
        args, kwargs = copied(given, moved)
        if arithmetic:
            cleanup.enter_context(arithmetic)
        with suppress(Exception):  # also where an argument cannot be copied, which gets no line
            model(*args, **kwargs)
    return found


def _fed(to_expected: Arguments, to_actual: Arguments) -> Arguments:
    """The reference's arguments, with the suspect's tensors wherever one has the same place."""
    tensors: dict[str, torch.Tensor] = {}

    def note(key: str, leaf: Any) -> Any:
        return tensors.setdefault(key, leaf) if isinstance(leaf, torch.Tensor) else leaf

    def feed(key: str, leaf: Any) -> Any:
        other = tensors.get(key)
        if other is None or not isinstance(leaf, torch.Tensor) or leaf.shape != other.shape:
            return leaf
        return other.to(leaf) if leaf.is_floating_point() == other.is_floating_point() else leaf

    visited_arguments("input", *to_actual, note)
    return visited_arguments("input", *to_expected, feed)
