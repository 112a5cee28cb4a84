"""Finds the weight of a checkpoint that each part of an adapter changes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from tensordiff._base.errors import FormatError
from tensordiff._conventions import peft
from tensordiff._tensor.boxes import Shape

from .adapter import Adapter, Factors
from .merged import Product


class SavedNames:
    """A checkpoint's keys, looked up by the names that their weights have in memory."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = set(keys)

    def find(self, name: str) -> str | None:
        """None unless one key fits."""
        # A base checkpoint may lack the model's outermost name, such as `transformer.`.
        for key in (name, name.partition(".")[2]):
            if key in self._keys:
                return key
        words = _respelled(name)
        for wrappers, index in zip(peft.WRAPPERS, self._indices, strict=True):
            if found := index.get(_without(wrappers, words)):
                return found[0] if len(found) == 1 else None
        found = self._indices[0].get(_without(peft.WRAPPERS[0], words[1:]), [])
        return found[0] if len(found) == 1 else None

    @cached_property
    def _indices(self) -> list[dict[str, list[str]]]:
        indices: list[dict[str, list[str]]] = [{} for _ in peft.WRAPPERS]
        for key in self._keys:
            words = _respelled(key)
            for wrappers, index in zip(peft.WRAPPERS, indices, strict=True):
                index.setdefault(_without(wrappers, words), []).append(key)
        return indices


def _respelled(name: str) -> list[str]:
    for pattern, spelling in peft.RESPELLINGS:
        name = pattern.sub(spelling, name)
    return name.split(".")


def _without(wrappers: frozenset[str], words: list[str]) -> str:
    return ".".join(word for word in words if word not in wrappers)


class Target(NamedTuple):
    """What is added to one weight: a matrix, or one for each of the experts that it stacks."""

    key: str
    updates: list[Product]
    is_stacked: bool = False


class _Update(NamedTuple):
    """An update whose orientation is still open."""

    name: str
    shape: Shape  # of the matrix to which each product is added
    products: list[Product]
    keys: list[list[str]]  # for each product, the weights that share its rows; or one for all
    is_stacked: bool
    is_transposed_if_square: bool
    kind: str  # updates of one kind lie the same way round

    @property
    def is_oblong(self) -> bool:
        return self.shape[0] != self.shape[1]

    @property
    def fits_as_it_is(self) -> bool:
        return self.products[0].shape == self.shape


def targets_of(adapter: Adapter, shapes: Mapping[str, Shape]) -> Iterator[Target]:
    """`shapes` are those of the base's float weights."""
    updates = list(_Finder(adapter, shapes).updates())
    # peft turns fan_in_fan_out on by itself, so the shapes of the oblong weights are surer.
    turned = {
        kind: all(not u.fits_as_it_is for u in updates if u.kind == kind and u.is_oblong)
        for kind in {update.kind for update in updates if update.is_oblong} - {"embedding"}
    }
    for update in updates:
        is_transposed = not update.fits_as_it_is
        if not update.is_oblong:
            is_transposed = turned.get(update.kind, update.is_transposed_if_square)
        products = [each.transposed() if is_transposed else each for each in update.products]
        if products[0].shape != update.shape:
            shape = list(update.shape)
            raise FormatError(f"its update of {update.name} does not fit the shape {shape}")
        if update.is_stacked:
            yield Target(update.keys[0][0], products, is_stacked=True)
            continue
        for product, keys in zip(products, update.keys, strict=True):
            edges = itertools.accumulate((shapes[key][0] for key in keys), initial=0)
            for key, span in zip(keys, itertools.pairwise(edges), strict=True):
                yield Target(key, [product.rows(*span)])


class _Finder:
    def __init__(self, adapter: Adapter, shapes: Mapping[str, Shape]) -> None:
        self._adapter, self._shapes, self._names = adapter, shapes, SavedNames(shapes)

    def updates(self) -> Iterator[_Update]:
        for module, all_factors in self._adapter.factors.items():
            if parameters := self._parameters(module):
                if len(parameters) != len(all_factors):
                    raise FormatError(
                        f"it changes {len(all_factors)} of the parameters of {module},"
                        f" and target_parameters names {len(parameters)}"
                    )
                for parameter, factors in zip(parameters, all_factors, strict=True):
                    yield self._of_parameter(module, parameter, factors)
            elif (key := self._names.find(f"{module}.weight")) and len(all_factors) == 1:
                yield self._of_matrix(key, module, all_factors[0])
            else:
                raise FormatError(
                    f"it changes {module}, and expected has no float weight for that module;"
                    " is expected the base that it was trained on?"
                )

    def _parameters(self, module: str) -> list[str]:
        """Those of the module that were targeted, in the order in which peft wraps them."""
        names = [
            name
            for name in sorted(self._adapter.targeted_parameters(module))
            if self._names.find(f"{module}.{name}") or self._experts(module, name)
        ]
        known = [name for name in peft.EXPERT_PARAMETERS if name in names]
        if "gate_up_proj" in known:  # the experts that are saved apart only seem to have these
            known = [name for name in known if name not in peft.EXPERT_PARAMETERS["gate_up_proj"]]
        return known + [name for name in names if name not in peft.EXPERT_PARAMETERS]

    def _experts(self, module: str, parameter: str) -> list[list[str]]:
        """The keys of each expert, where transformers saves the parameter's experts apart."""
        experts: list[list[str]] = []
        while parts := peft.EXPERT_PARAMETERS.get(parameter):
            names = (f"{module}.{len(experts)}.{part}.weight" for part in parts)
            keys = [key for name in names if (key := self._names.find(name))]
            if len(keys) < len(parts):
                break
            experts.append(keys)
        return experts

    def _of_matrix(self, key: str, target: str, factors: Factors, kind: str = "module") -> _Update:
        product = self._adapter.update(target, factors)
        rows, *rest = self._shapes[key]
        shape = rows, math.prod(rest)
        is_transposed = kind == "module" and bool(self._adapter.config.get("fan_in_fan_out"))
        if factors.is_embedding:
            is_transposed, kind = True, "embedding"
        return _Update(key, shape, [product], [[key]], False, is_transposed, kind)

    def _of_parameter(self, module: str, parameter: str, factors: Factors) -> _Update:
        target = f"{module}.{parameter}"
        if key := self._names.find(target):
            if len(self._shapes[key]) != 3:
                return self._of_matrix(key, target, factors, "parameter")
            keys, count, shape = [[key]], self._shapes[key][0], self._shapes[key][1:]
        else:
            keys = self._experts(module, parameter)
            parts = [self._shapes[part] for part in keys[0]]
            if any([self._shapes[part] for part in each] != parts for each in keys):
                raise FormatError(f"the experts of {module} differ in shape")
            count, shape = len(keys), (sum(part[0] for part in parts), parts[0][-1])
        products = self._adapter.updates_of_experts(target, factors, count)
        is_transposed = bool(self._names.find(f"{module}.{peft.MARK_OF_TRANSPOSED_EXPERTS}"))
        return _Update(target, shape, products, keys, bool(key), is_transposed, "experts")
