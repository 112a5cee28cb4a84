"""The ranks and steps of a run, and the pieces that they hold of each value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._model.calls import (
    RANK_FOLDER,
    Call,
    is_gradient_key,
    is_gradient_of_a_parameter,
    split_key,
)
from tensordiff._model.dump import Dump, Item, Leaf, Transform, origins_of
from tensordiff._tensor.tensor import Tensor


class Part(NamedTuple):
    rank: str  # empty in a run of one process
    step: int


class Scattered(NamedTuple):
    """One value of the whole run, as the parts hold it."""

    key: str  # the one that it has in the whole run
    call: Call | None
    items: dict[Part, Item]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Empty unless every piece is a tensor of numbers."""
        leaves = [item.leaf for item in self.items.values()]
        found = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.element_type.numeric]
        return tuple(found) if len(found) == len(leaves) else ()

    @property
    def is_gradient(self) -> bool:
        return is_gradient_key(self.key)

    @property
    def is_of_a_parameter(self) -> bool:
        return is_gradient_of_a_parameter(self.key, self.call)

    @property
    def is_result(self) -> bool:
        return self.call is not None and self.call.is_result

    def as_item(self, leaf: Leaf, how: str) -> Item:
        first = next(iter(self.items.values()))
        call = self.call if first.call else None
        item = first._replace(key=self.key, call=call, made_from=origins_of(self.items.values()))
        return item.after(Transform("ranks", how), leaf)


def ranks_of(dump: Dump, globs: Sequence[str]) -> list[str]:
    """In their order. Without globs, those that are named as a recording names them."""
    heads = {key.partition("/")[0] for key in dump.items if "/" in key}
    if globs:
        found = [head for head in heads if any(keys.matches(glob, head) for glob in globs)]
    else:
        found = [head for head in heads if RANK_FOLDER.fullmatch(head)]
    return sorted(found, key=keys.natural)


def with_step(step: int, rest: str) -> str:
    return f"{step}/{rest}" if step else rest


def located(key: str, ranks: Iterable[str]) -> tuple[Part, str]:
    """The part that holds a key, and the rest of the key."""
    rank, _, rest = key.partition("/")
    if rank not in ranks:
        rank, rest = "", key
    scope, step, within = split_key(rest)
    return (Part(rank, 0), rest) if scope else (Part(rank, step or 0), within)


def gathered(dump: Dump, ranks: Sequence[str], step_of: Callable[[Part], int]) -> list[Scattered]:
    """In the run's order. `step_of` says to which step of the whole run a part belongs."""
    places, values = {rank: at for at, rank in enumerate(ranks)}, dict[str, Scattered]()
    for key, item in dump.items.items():
        part, rest = located(key, places)
        name = with_step(step := step_of(part), rest)
        if name not in values:
            call = item.call._replace(scope="", step=step or None) if item.call else None
            values[name] = Scattered(name, call or Call.of_key(name), {})
        values[name].items[part] = item

    def place(entry: tuple[Part, Item]) -> tuple[int, int]:
        return entry[0].step, places.get(entry[0].rank, -1)

    return [v._replace(items=dict(sorted(v.items.items(), key=place))) for v in values.values()]


def first_input(values: Iterable[Scattered]) -> Scattered | None:
    """The first tensor that the model, or the first recorded module, was given."""
    for value in values:
        call, tensors = value.call, value.tensors
        if call and call.role == "input" and not call.is_gradient:
            if tensors and all(tensor.shape for tensor in tensors):
                return value
    return None


def names_of(parts: Sequence[Part]) -> list[str]:
    has_steps = len({part.step for part in parts}) > 1
    steps = (f"step {part.step}" if has_steps else "" for part in parts)
    return [f"{part.rank} {step}".strip() for part, step in zip(parts, steps, strict=True)]
