"""The trainable tensors that a function holds on to, as a closure or a method does."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tensordiff._storage import temporary

from .runs import Run, Tensors, called, is_module, parameters_of


class Weights(NamedTuple):
    """Partners have the same name on both sides."""

    of_expected: Tensors
    of_actual: Tensors
    lone: list[str]


def held_by(run: Run) -> Tensors:
    """By name. Only a run shows them, as the leaves of its graph."""
    named = dict(_named_in(run.model))
    with temporary.folder() as folder:
        first = torch._C._autograd._get_sequence_nr()
        with called(run, Path(folder), with_gradients=True) as call:
            leaves = list(map(weakref.ref, _leaves_under(call.results, first, named.values())))
        del call  # and with it the arguments' copies, and what the call itself has made
    names = {id(tensor): name for name, tensor in named.items()}
    found = (tensor for leaf in leaves if (tensor := leaf()) is not None)
    return {names.get(id(tensor), f"weight {at}"): tensor for at, tensor in enumerate(found)}


def _leaves_under(
    results: Tensors, first: int, known: Collection[torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Nodes from before the `first` belong to a graph of the user's, which must not be run.

    What such a node has made counts as a leaf, if it is among the `known` tensors.
    """
    pending: list[Any] = [result.grad_fn for result in results.values()]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        elif node._sequence_nr() >= first:
            pending += (each for each, _ in node.next_functions)
        else:
            yield from (tensor for tensor in known if tensor.grad_fn is node)


def _named_in(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    yield from parameters_of(getattr(model, "__self__", model)).items()
    with suppress(TypeError, ValueError):  # it is not written in Python, or has an empty cell
        variables = inspect.getclosurevars(inspect.unwrap(model))
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            if is_module(value):
                yield from ((f"{name}.{own}", p) for own, p in parameters_of(value).items())
            elif isinstance(value, torch.Tensor):
                yield name, value


def paired(of_expected: Tensors, of_actual: Tensors) -> Weights:
    """A partner is the same tensor, or has the same values and is the only such or a namesake."""
    found, left = Weights({}, {}, []), dict(of_actual)
    for name, weight in of_expected.items():
        equal = [other for other in left if _are_equal(weight, left[other])]
        same = [other for other in equal if left[other] is weight]
        namesakes = [other for other in equal if _are_namesakes(name, other)]
        twins = [each for each in of_expected.values() if _are_equal(weight, each)]
        partners = same or namesakes or (equal if len(twins) == 1 else [])
        if len(partners) == 1:
            found.of_expected[name], found.of_actual[name] = weight, left.pop(partners[0])
        else:
            found.lone.append(name)
    found.lone.extend(name for name in left if name not in found.lone)
    return found


def _are_namesakes(first: str, second: str) -> bool:
    """A name may begin with the variable that holds the module, which the sides need not share."""
    spellings = [{name, name.partition(".")[2] or name} for name in (first, second)]
    return bool(spellings[0] & spellings[1])


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """In the second's dtype."""
    if first.shape != second.shape:
        return False
    return first is second or torch.equal(first.detach().to(second), second.detach())
