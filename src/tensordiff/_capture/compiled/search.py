"""Finds the operation at which a compiler goes wrong, by compiling ever shorter parts of a graph.

The model is captured again, for a backend of ours. That backend searches each graph with the
user's own, and then lets the graph run eagerly, so that the next one gets sound inputs.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule, Node

from tensordiff._base.errors import cause_of
from tensordiff._capture.whole.cotangents import Cotangents
from tensordiff._capture.whole.runs import Run, with_strides_of
from tensordiff._model.results import Source

from .graphs import CapturedGraph
from .judging import Judging
from .places import module_of, operation_of, source_of
from .regions import Region, Watcher

_QUIET_SECONDS = 2.0  # a search that is over by then shows no progress


@dataclass(frozen=True)
class Fault:
    """Compiling these operations too is what makes the result wrong."""

    module: str
    operations: tuple[str, ...]
    source: Source | None
    is_in_a_fusion: bool  # it vanishes if their inputs are returned too


class Search(Watcher):
    """While it watches, a run of the model is the search. It ends at the first fault."""

    def __init__(self, judging: Judging, names: Mapping[int, str], slanted: bool) -> None:
        """`names` are those of the model's modules, by their ids."""
        self.fault: Fault | None = None
        self.trouble: str | None = None  # why a graph could not be searched
        self.backend_name = ""
        self._judging, self._names, self._is_slanted = judging, names, slanted
        self._callbacks: dict[int, Any] = {}  # by the id of the user's backend
        self._started, self._compilations = time.monotonic(), 0
        numbers = getattr(eval_frame, "_next_isolate_recompiles_id", None)
        self._own_cache = next(numbers) if numbers else None

    def wants_it_compiled(self, region: Region) -> bool:
        return True

    def before(self, region: Region) -> None:
        backend = region.backend
        if id(backend) not in self._callbacks:
            context: Any = torch._dynamo.optimize(partial(self._as_a_backend, backend))
            self._callbacks[id(backend)] = context.callback
        region.callback = self._callbacks[id(backend)]
        if self._own_cache is not None:  # or our graphs would use up the user's recompilations
            torch._C._dynamo.eval_frame.set_eval_frame_isolate_recompiles_id(self._own_cache)

    def _as_a_backend(self, backend: Any, module: GraphModule, inputs: list[Any]) -> Any:
        if self.fault is None:
            self.backend_name = str(getattr(backend, "compiler_name", ""))
            try:
                with _backward_compiled_at_once():
                    self.fault = self._fault_in(module, inputs, backend)
            except RestartAnalysis:  # the backend asks for the graph to be captured again
                raise
            except Exception as error:  # the verdict stands without a place
                self.trouble = cause_of(error)
        return module.forward

    def _fault_in(self, module: GraphModule, inputs: list[Any], backend: Any) -> Fault | None:
        graph, eager = CapturedGraph(module), _as_a_run(module, inputs)
        cuts, cotangents = graph.cuts(), None
        if torch.is_grad_enabled() and _has_gradients(module):
            cotangents = Cotangents(self._judging.dtype, slanted=self._is_slanted)
        with self._judging.against_eager(eager, cotangents) as judged:

            def is_wrong(cut: int, exposed: Sequence[Node] = ()) -> bool:
                self._show_progress(cut, len(graph.operations))
                partly = graph.compiled_up_to(cut, lambda part: backend(part, [*inputs]), exposed)
                return judged(
                    replace(eager, model=partial(eager.model, function=partly))
                ).has_failed

            if not (graph.operations and is_wrong(cuts[-1])):
                return None
            start, cut = _first_wrong(cuts, is_wrong)
            hidden = graph.hidden_inputs(start, cut)
            is_in_a_fusion = bool(hidden) and not is_wrong(cut, hidden)
        culprits = graph.operations[start:cut]
        sources = {source and (source.file, source.line) for source in map(source_of, culprits)}
        return Fault(
            module_of(culprits[0], self._names),
            tuple(dict.fromkeys(map(operation_of, culprits))),
            source_of(culprits[0]) if len(sources) == 1 else None,
            is_in_a_fusion,
        )

    def _show_progress(self, cut: int, total: int) -> None:
        self._compilations += 1
        if time.monotonic() - self._started > _QUIET_SECONDS:
            steps = math.ceil(math.log2(total)) + 2
            print(
                f"tensordiff: looking for the compiler's fault; compilation {self._compilations}"
                f" takes {cut} of a graph's {total} operations (up to {steps} for this graph)",
                file=sys.stderr,
                flush=True,
            )


def _backward_compiled_at_once() -> Any:
    """torch compiles it when it first runs, which it cannot do in the midst of a compilation."""
    name, config = "force_non_lazy_backward_lowering", torch._functorch.config
    return config.patch({name: True} if hasattr(config, name) else {})


def _first_wrong(cuts: Sequence[int], is_wrong: Callable[[int], bool]) -> tuple[int, int]:
    """Two cuts in a row, the first right and the second wrong. The last of all is wrong."""
    right, wrong = 0, len(cuts) - 1
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if is_wrong(cuts[middle]) else (middle, wrong)
    return cuts[right], cuts[wrong]


def _has_gradients(module: GraphModule) -> bool:
    (output,) = (node for node in module.graph.nodes if node.op == "output")
    examples = (node.meta.get("example_value") for node in output.all_input_nodes)
    return any(getattr(example, "requires_grad", False) for example in examples)


def _as_a_run(module: GraphModule, inputs: Sequence[Any]) -> Run:
    """Its model takes no arguments, so that the weights among the inputs are never copied."""
    leaves = [_as_a_leaf(value) for value in inputs]

    def call(function: Callable[..., Any] = module.forward) -> Any:
        with torch._C.DisableTorchFunction():  # the graph may write to its inputs
            copies = [with_strides_of(x, x) if type(x) is torch.Tensor else x for x in leaves]
        return function(*copies)

    tensors = {f"graph.{at}": x for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    return Run(call, ((), {}), parameters=tensors)


def _as_a_leaf(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.hint
    if type(value) is torch.Tensor:
        return value.detach().requires_grad_(value.requires_grad)
    return value
