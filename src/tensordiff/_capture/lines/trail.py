"""The steps that lead to a wrong value, back to the values that both sides share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .counterparts import Counterparts
from .frames import Line
from .log import OVERWRITE, Step, Value
from .runs import Run

Patches = Mapping[Value, torch.Tensor]


class Trail:
    """One side's. It holds the values that `end` comes from, and that have no twin on the other."""

    def __init__(self, run: Run, end: Value, other_side: Counterparts) -> None:
        self.run, self.end, self.other_side = run, end, other_side
        self.values, pending = {end}, [end]
        while pending:
            step = pending.pop().step
            for value in step.reads if step else ():
                if value not in self.values and not other_side.twins(value):
                    self.values.add(value)
                    pending.append(value)
        self.steps = [step for step in run.steps if self.values.intersection(step.results)]

    def steps_of(self, line: Line) -> list[Step]:
        """With those of the functions that the line calls, and of each time that it ran."""
        return [step for step in self.steps if step.frame_at(line)]

    def results_of(self, line: Line, as_whole: bool = False) -> list[Value]:
        """What the line leaves for the rest; `as_whole`, the tensors whose slices it wrote."""
        own = self.steps_of(line)
        if as_whole:
            own += [s for s in self.steps if s.name == OVERWRITE and s.reads[1].step in own]
        read = {value for step in set(self.steps).difference(own) for value in step.reads}
        made = (value for step in own for value in step.results if value in self.values)
        return [value for value in made if value in read or value is self.end]

    def operands_of(self, line: Line) -> list[Value]:
        """What the line takes from elsewhere. In a loop, not what follows from an earlier turn."""
        own, following = set(self.steps_of(line)), set[Value]()
        operands: list[Value] = []
        for step in self.steps:
            if step in own:
                operands += [value for value in step.reads if value not in following]
            if step in own or following.intersection(step.reads):
                following.update(self.values.intersection(step.results))
        return list(dict.fromkeys(operands))

    def steps_towards(self, wanted: Value) -> list[Step]:
        return steps_towards(self.steps, wanted)

    def redone(self, patches: Patches, wanted: Value) -> torch.Tensor | None:
        return redone(self.steps, patches, wanted)


def redone(
    steps: Iterable[Step], patches: Patches, wanted: Value, adapt: Any = None
) -> torch.Tensor | None:
    """What a value would have been with the patches in place of others. None if they do not fit.

    Only the logged operations are done again, never the user's code. `adapt` changes a step's
    arguments.
    """
    changed = dict(patches)

    def now(value: Value) -> torch.Tensor:
        return changed.get(value, value.tensor)

    for step in steps:
        if wanted in changed:
            break
        is_patched = all(value in patches for value in step.results)
        if step.function is None or is_patched or not any(v in changed for v in step.reads):
            continue
        arguments = tree_map_only(Value, now, step.arguments)
        args, kwargs = adapt(arguments) if adapt else arguments
        try:
            results = tree_leaves(step.function(*args, **kwargs))
        except (RuntimeError, IndexError, ValueError):
            return None
        for value, tensor in zip(step.results, results, strict=False):
            changed.setdefault(value, tensor)
    return now(wanted)


def steps_towards(steps: Sequence[Step], wanted: Value) -> list[Step]:
    """Those of them that a value comes from."""
    needed, found = {wanted}, []
    for step in reversed(steps):
        if needed.intersection(step.results):
            needed.update(step.reads)
            found.append(step)
    return found[::-1]


def lines_of(steps: Iterable[Step]) -> list[Line]:
    """In the order in which they first ran, and a function's line before the line that calls it."""
    return list(dict.fromkeys(frame.line for step in steps for frame in step.stack))
