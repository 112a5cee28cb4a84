"""Runs a module or a function under the log, with the children that both sides have as one step."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._decomp import get_decompositions
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensordiff._capture.record.nests import visited, visited_arguments
from tensordiff._capture.record.torch_modules import called_modules
from tensordiff._capture.replay.untouched import same_random_state, same_state

from .frames import Assignment, Frame
from .log import CALL, OperationLog, Step, Value
from .variables import Variables

# The reference does these in their steps, since a suspect may have written those out.
_FUSED = (
    *("native_layer_norm", "native_group_norm", "_softmax", "_safe_softmax", "_log_softmax"),
    *("addmm", "baddbmm", "silu", "gelu"),
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Run(NamedTuple):
    steps: list[Step]
    values: list[Value]
    # What the code passed to a child or returned, in order, under the keys of a recording.
    handed_over: dict[str, Value]
    from_children: dict[str, Value]
    assignments: dict[tuple[str, str, int], Assignment]

    @property
    def frames(self) -> Iterator[Frame]:
        for step in self.steps:
            yield from step.stack
        for assignment in self.assignments.values():
            yield from assignment.stack

    def values_apart_from(self, handed_over: Collection[Value]) -> list[Value]:
        """Without those that follow from them."""
        following = set(handed_over)
        for step in self.steps:
            if following.intersection(step.reads):
                following.update(step.results)
        return [value for value in self.values if value not in following or value in handed_over]


def children_of(callee: Any) -> dict[str, Any]:
    modules = called_modules(callee) if isinstance(callee, torch.nn.Module) else {}
    return {name: module for name, module in modules.items() if name}


@contextmanager
def without_trace_of_the_run(callee: Any) -> Iterator[None]:
    """A compiled function that the code calls runs eagerly, so the compiler never sees a hook."""
    with ExitStack() as cleanup:
        if isinstance(callee, torch.nn.Module):
            cleanup.enter_context(same_state(callee))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        with same_random_state(), torch.inference_mode(False), torch.no_grad():
            yield


def logged_run(
    callee: Any, given: Arguments, shared: Collection[str], suspect: Run | None = None
) -> Run:
    """With a `suspect`, this is the reference, and its `shared` children return what those did."""
    fused = [getattr(torch.ops.aten, name).default for name in _FUSED] if suspect else []
    log = OperationLog(sys._getframe(), get_decompositions(fused))
    borders = _Borders(log, suspect.from_children if suspect else {})
    variables = Variables(log)
    with ExitStack() as cleanup:
        for name, child in children_of(callee).items():
            if name in shared:
                borders.attach(name, child, cleanup)
        if suspect:
            cleanup.enter_context(sdpa_kernel(SDPBackend.MATH))
        with torch._C.DisableTorchFunction():
            visited("", given, partial(borders.take_in, log.add("input", None, ((), {}), [])))
        with log:
            with variables.followed():
                result = callee(*given[0], **given[1])
            visited("output", result, partial(borders.hand_over, "result"))
    return Run(
        log.steps, log.values, borders.handed_over, borders.from_children, variables.assignments
    )


class _Borders:
    """Logs the values that leave a module's own code, and those that come back from a child."""

    def __init__(self, log: OperationLog, fed: Mapping[str, Value]) -> None:
        self._log, self._fed = log, fed
        self._counts = Counter[str]()
        self._depth = 0
        self._to_child: list[Value] = []
        self.handed_over: dict[str, Value] = {}
        self.from_children: dict[str, Value] = {}

    def attach(self, name: str, child: Any, cleanup: ExitStack) -> None:
        base = torch.nn.Module  # a scripted module refuses hooks, but does run them
        before, after = partial(self._before, name), partial(self._after, name)
        # The child's own hooks are a part of it, so ours lie around them.
        hook = base.register_forward_pre_hook(child, before, with_kwargs=True, prepend=True)
        cleanup.callback(hook.remove)
        cleanup.callback(base.register_forward_hook(child, after).remove)

    def _call(self, name: str) -> str:
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"

    def _before(self, name: str, _: Any, args: Any, kwargs: Any) -> None:
        self._counts[name] += 1
        if not self._depth:
            key, earlier = f"{self._call(name)}.input", len(self.handed_over)
            visited_arguments(key, args, kwargs, partial(self.hand_over, CALL))
            self._to_child = list(self.handed_over.values())[earlier:]
        self._depth += 1
        self._log.pauses += 1

    def _after(self, name: str, _: Any, __: Any, output: Any) -> Any:
        self._depth -= 1
        if not self._depth:
            step = self._log.add(CALL, None, ((), {}), self._to_child)
            output = visited(f"{self._call(name)}.output", output, partial(self._returned, step))
        self._log.pauses -= 1
        return output

    def take_in(self, step: Step, _: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            self._log.bind(leaf, step)
        return leaf

    def hand_over(self, name: str, key: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            with self._log.paused(), torch._C.DisableTorchFunction():
                value = self._log.value_of(leaf)
                step = self._log.add(name, torch.clone, ((value,), {}), [value])
                self.handed_over[key] = self._log.bind(leaf.detach(), step)
        return leaf

    def _returned(self, step: Step, key: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        with torch._C.DisableTorchFunction():
            fed = self._fed.get(key)
            if fed and fed.tensor.shape == leaf.shape and _is_alike(fed.tensor, leaf):
                is_same = torch.equal(leaf, fed.tensor.to(leaf))
                leaf = leaf if is_same else torch.empty_like(leaf).copy_(fed.tensor)
            leaf = leaf.detach()  # a dropout returns its input, which the caller may still hold
            self.from_children[key] = self._log.bind(leaf, step)
        return leaf


def _is_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype or (one.is_floating_point() and other.is_floating_point())
