"""A captured graph of which only the first operations are compiled."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

_CALLS = ("call_function", "call_method", "call_module")
_CAN_BE_RETURNED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
# These only switch autocast or autograd on and off, so both parts of a graph run all of them.
_SWITCHES = ("_enter_autocast", "_exit_autocast", "_set_grad_enabled")
# What the compiler's front end leaves on a graph and on its inputs, for a backend to read.
_OF_A_GRAPH = ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason")
_OF_AN_INPUT = "_dynamo_source"


def _is_a_switch(node: Node) -> bool:
    return getattr(node.target, "__name__", "") in _SWITCHES


class CapturedGraph:
    """A cut is a number of operations. Those before it are compiled, and the rest run eagerly."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self.operations = [n for n in module.graph.nodes if n.op in _CALLS and not _is_a_switch(n)]

    def _live_at(self, cut: int) -> list[Node]:
        """The values from before the cut that are used after it."""
        before = set(self.operations[:cut])
        return [node for node in self.operations[:cut] if not before.issuperset(node.users)]

    def cuts(self) -> list[int]:
        """Where only tensors and sizes cross, in order, from none of the graph to all of it."""
        places = {node: at for at, node in enumerate(self.operations)}
        possible = set(range(len(places) + 1))
        for node, at in places.items():
            if not isinstance(node.meta.get("example_value"), _CAN_BE_RETURNED):
                last_use = max((places.get(user, at) for user in node.users), default=at)
                possible.difference_update(range(at + 1, last_use + 1))
        return sorted(possible)

    def hidden_inputs(self, start: int, cut: int) -> list[Node]:
        """What the operations from `start` to `cut` take in, and nothing after them needs."""
        live = set(self._live_at(cut))
        return [node for node in self._live_at(start) if node not in live]

    def compiled_up_to(
        self, cut: int, compile: Callable[[GraphModule], Any], exposed: Sequence[Node] = ()
    ) -> Callable[..., Any]:
        """It returns only what the rest needs, and `exposed`, so the compiler fuses as it would."""
        returned = [*self._live_at(cut), *exposed]
        first_part = compile(self._prefix(cut, returned))

        def run(*inputs: Any) -> Any:
            known: dict[Node, Any] = dict.fromkeys(self.operations[:cut])
            known.update(zip(returned, first_part(*inputs), strict=True))
            return Interpreter(self._module).run(*inputs, initial_env=known)

        return run

    def _prefix(self, cut: int, returned: Sequence[Node]) -> GraphModule:
        """A copy, since a backend may rewrite the graph that it is given."""
        graph, copies, later = Graph(), dict[Node, Node](), set(self.operations[cut:])
        for node in self._module.graph.nodes:
            if node.op != "output" and node not in later:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if hasattr(node, _OF_AN_INPUT):
                    setattr(copies[node], _OF_AN_INPUT, getattr(node, _OF_AN_INPUT))
        graph.output(tuple(copies[node] for node in returned))
        prefix = GraphModule(self._module, graph)
        prefix.meta = copy.copy(self._module.meta)
        for name in filter(vars(self._module).__contains__, _OF_A_GRAPH):
            setattr(prefix, name, getattr(self._module, name))
        return prefix
