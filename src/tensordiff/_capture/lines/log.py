"""A log of torch's operations: what each read, what it made, and which lines were running."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .frames import Assignment, Frame, Line, stack_below

# A search is given up beyond these, so that it cannot cost more than the comparison did.
_MOST_STEPS = 20_000
_MOST_BYTES = 2**31

# Their first argument is only written to.
_FIRST_IS_UNREAD = {"copy_", "fill_", "zero_"}
# These take only a shape or a dtype from it.
_LIKE = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")

# The names of steps in which Python only hands a tensor on.
ARGUMENT, ASSIGNMENT, RETURN = "argument", "assignment", "return"
CALL = "call"  # of a child module
OVERWRITE = "overwrite"  # a tensor changes, since another view of its storage was written to


class TooLongError(Exception):
    """The log has passed one of its limits."""


@dataclass(eq=False)
class Value:
    """A tensor as it was at one time. One with no step was given: an input or a weight."""

    tensor: torch.Tensor
    step: Step | None = None

    @property
    def original(self) -> Value:
        """The value of which this is an alias, or else itself."""
        return self.step.reads[0].original if self.step and self.step.is_alias else self


@dataclass(eq=False)
class Step:
    index: int
    name: str
    function: Callable[..., Any] | None  # does it again, and changes no argument
    arguments: Any  # positional and named, with a `Value` for each tensor
    reads: list[Value]
    stack: tuple[Frame, ...]
    results: list[Value] = field(default_factory=list)
    variable: tuple[str, str] | None = None  # the function and the variable that it sets

    @property
    def is_alias(self) -> bool:
        return self.name in (ARGUMENT, ASSIGNMENT, RETURN)

    def frame_at(self, line: Line) -> Frame | None:
        return next((frame for frame in self.stack if frame.line == line), None)


class _Region(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Region:
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def places(self) -> torch.Tensor:
        last = self.offset + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        return torch.arange(max(last, self.offset) + 1).as_strided(*self)


class _Known(NamedTuple):
    tensor: torch.Tensor  # kept alive, or a later tensor could get its id
    value: Value
    writes: int  # how many writes to its storage the value includes


class OperationLog(TorchDispatchMode):
    """Values share memory with the running code, and are copied only before it overwrites them."""

    def __init__(self, top: FrameType, decompositions: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self.values: list[Value] = []
        self.variables: dict[FrameType, dict[str, Assignment]] = {}  # of the running functions
        self.pauses = 0  # while it is positive, operations are not logged
        self._top, self._decompositions = top, decompositions
        self._known: dict[int, _Known] = {}
        self._sharing: dict[int, list[Value]] = {}  # by storage
        self._writes: dict[int, list[tuple[Value, _Region]]] = defaultdict(list)
        self._bytes = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.pauses and func in self._decompositions:
            with self:
                return self._decompositions[func](*args, **kwargs)
        # What only the caller would have seen of a paused operation is what it overwrites.
        arguments = (
            None if self.pauses else tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        )
        changed = [each for each in _written(func, args, kwargs) if _storage(each) in self._sharing]
        for tensor in changed:
            self._keep_old_values(tensor)
        result = func(*args, **kwargs)
        if arguments is None:
            for tensor in changed:
                self._writes[_storage(tensor)].append((self._new(tensor), _Region.of(tensor)))
            return result
        name = func.overloadpacket.__name__
        reads = [each for each in tree_leaves(arguments) if isinstance(each, Value)]
        is_a_literal = name == "lift_fresh" and not args[0].ndim  # as by torch.tensor(0.5)
        if is_a_literal or name in _FIRST_IS_UNREAD or name.startswith(_LIKE):
            reads = reads[1:]
        step = self.add(name, partial(_on_copies, func), arguments, reads)
        for tensor in _made(result, changed):
            value = self.bind(tensor, step)
            if any(tensor is each for each in changed) and torch.Tag.inplace_view not in func.tags:
                self._writes[_storage(tensor)].append((value, _Region.of(tensor)))
                self._remember(tensor, value)
        return result

    def add(self, name: str, function: Any, arguments: Any, reads: list[Value]) -> Step:
        if len(self.steps) >= _MOST_STEPS or self._bytes > _MOST_BYTES:
            raise TooLongError
        step = Step(len(self.steps), name, function, arguments, reads, self.stack())
        self.steps.append(step)
        return step

    def stack(self) -> tuple[Frame, ...]:
        return stack_below(self._top, self.variables)

    def alias(
        self,
        name: str,
        value: Value,
        tensor: torch.Tensor,
        stack: tuple[Frame, ...],
        variable: tuple[str, str] | None = None,
    ) -> Value:
        step = self.add(name, torch.detach, ((value,), {}), [value])
        step.stack, step.variable = stack, variable
        return self.bind(tensor, step)

    def computed(self, held: Any) -> Value | None:
        """None for a weight, and for what is no tensor."""
        known = self._known.get(id(held))
        return self.value_of(held) if known and known.value.step else None

    def bind(self, tensor: torch.Tensor, step: Step | None) -> Value:
        """From now on, whatever reads the tensor reads this result of the step."""
        value = self._new(tensor, step)
        self._remember(tensor, value)
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        if (known := self._known.get(id(tensor))) is None:
            return self.bind(tensor, None)
        value = known.value
        # It was changed through another view. That step belongs to no line.
        for written, region in self._writes.get(_storage(tensor), [])[known.writes :]:
            overwrite = partial(_overwritten, _Region.of(tensor), region)
            step = self.add(OVERWRITE, overwrite, ((value, written), {}), [value, written])
            step.stack = ()
            value = Value(overwrite(value.tensor, written.tensor), step)
            step.results.append(value)
            self.values.append(value)
            self._bytes += value.tensor.nbytes
        self._remember(tensor, value)
        return value

    def _new(self, tensor: torch.Tensor, step: Step | None = None) -> Value:
        value = Value(tensor.detach(), step)
        if step and _storage(tensor) not in self._sharing:
            self._bytes += tensor.untyped_storage().nbytes()
        self._sharing.setdefault(_storage(tensor), []).append(value)
        self.values.append(value)
        if step:
            step.results.append(value)
        return value

    def _remember(self, tensor: torch.Tensor, value: Value) -> None:
        self._known[id(tensor)] = _Known(tensor, value, len(self._writes.get(_storage(tensor), ())))

    def _keep_old_values(self, tensor: torch.Tensor) -> None:
        sharing = self._sharing[_storage(tensor)]
        for value in sharing:
            value.tensor = value.tensor.clone()
            self._bytes += value.tensor.nbytes
        sharing.clear()


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _made(result: Any, changed: list[torch.Tensor]) -> list[torch.Tensor]:
    """An operation that returns nothing, as many custom kernels do, makes what it writes to."""
    return [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)] or changed


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    found = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [each for each in tree_leaves(found) if isinstance(each, torch.Tensor)]


def _on_copies(func: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    if func in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        func = torch.ops.aten.reshape.default  # another tensor may have other strides
    copies = {id(each): each.clone() for each in _written(func, args, kwargs)}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: copies.get(id(x), x), (args, kwargs))
    return _made(func(*args, **kwargs), list(copies.values()))


def _overwritten(own: _Region, other: _Region, old: torch.Tensor, written: torch.Tensor) -> Any:
    """What a tensor holds after another view of its storage was written to."""
    own_places, other_places = own.places(), other.places()
    size = max(own_places.untyped_storage().nbytes(), other_places.untyped_storage().nbytes())
    storage = old.new_empty(size // own_places.element_size())
    storage[own_places] = old
    storage[other_places] = written.to(old.dtype)
    return storage[own_places]
