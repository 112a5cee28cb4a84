"""llama-eval-callback's log, against a recording or against another log."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensordiff._activations.align.inputs import how_ids_differ
from tensordiff._activations.blame import Blame
from tensordiff._activations.node_log import errors, judging, matching
from tensordiff._activations.node_log.judging import Measured
from tensordiff._activations.node_log.routing import near_tie_before
from tensordiff._activations.outline import callers_in
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted
from tensordiff._base.precisions import PRECISIONS
from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Ruling
from tensordiff._conventions.llama_cpp import LOGGED_IDS, UNNAMED_NODE
from tensordiff._model.dump import Holds, Transform
from tensordiff._model.pair import Pair, Reason
from tensordiff._model.results import Divergence, Finding, Trace
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._tensor.logged import LoggedNode

from .activations import as_judged_value
from .ruled import Ruled, ids_in, tensor_of
from .weights import Means

_ANOTHER_QUANTITY = Reason(
    Code.ANOTHER_QUANTITY, "values that differ although everything after them agrees"
)
_ON_OTHER_INPUTS = Reason(Code.AFTER_A_FAILURE, "values computed from different inputs")
_AFTER_A_TIE = Reason(Code.WITHIN_EXPERTS, "values after a router's near tie")
_NOT_SHOWN = Reason(Code.NOT_IN_THIS_FORMAT, "results that the log does not show")
_NO_VALUE = Reason(Code.LONE_VALUE, "")


class NodeLogs(Ruled):
    errors_travel = True

    def __init__(self, request: Request, means: Means) -> None:
        super().__init__(request, means)
        # Whatever the weights are, the key-value cache is in float16.
        is_coarser = any(tensor.dtype == "bfloat16" for tensor in request.expected.tensors)
        usual = "bfloat16" if is_coarser else "float16"
        self._precision = PRECISIONS[request.options.precision or usual]
        self._set_aside: dict[str, Reason] = {}  # by key
        self._nodes = 0  # that were judged

    def plan(self) -> Staged[Plan]:
        if self.request.actual.holds is not Holds.NODES:
            raise TensorDiffError("give the recording as EXPECTED, and llama.cpp's log as ACTUAL")
        plan, notices = pair_by_name(self.request)
        if any(item.error for pair in plan.pairs for item in pair.items):
            return Staged(Plan([p for p in plan.pairs if p.items[0].error], False), notices)
        if other_ids := self._other_ids(plan.pairs[0]):
            rest = (pair._replace(set_aside=_ON_OTHER_INPUTS) for pair in plan.pairs)
            return Staged(Plan([*rest, other_ids], ordered=True), notices)
        with np.errstate(all="ignore"):
            is_by_name = self.request.expected.holds is Holds.NODES
            pairs, measured = (_by_name if is_by_name else _by_content)(plan.pairs)
        doubts = list(self._rule(measured))
        pairs = [self._as_ruled(pair) for pair in pairs]
        return Staged(Plan(pairs, ordered=True), [*notices, *doubts])

    def _other_ids(self, any_pair: Pair) -> Pair | None:
        expected, actual = map(ids_in, self.request.dumps)
        if expected is None:
            return None
        if actual is None:
            return self._other_count(any_pair, expected.key, tensor_of(expected).size)
        ids = [tensor_of(item).numpy().ravel() for item in (expected, actual)]
        if np.array_equal(ids[0], ids[1]):
            return None
        notes = (how_ids_differ(*ids),)
        return Pair(expected.key, expected, actual, any_pair.policy, notes, is_explained=True)

    def _other_count(self, any_pair: Pair, key: str, count: int) -> Pair | None:
        """Without its standard error, a log still shows how many tokens it had."""
        first = next(iter(self.request.actual.items.values()))
        assert isinstance(first.leaf, LoggedNode)
        logged = first.leaf.size // first.leaf.shape[-1]
        if logged == count or first.leaf.operation.operator != "GET_ROWS":
            return None
        text = f"expected has {counted(count, 'token')}, and the log has {logged}; is a BOS added?"
        sides = (first._replace(key=key, leaf=each, made_from=()) for each in (count, logged))
        return Pair(key, next(sides), next(sides), any_pair.policy, (Finding("inputs", text),))

    def _rule(self, measured: dict[str, Measured]) -> Iterator[Notice]:
        """Copies share a measurement, which counts once."""
        distinct = list({each.node: each for each in measured.values()}.values())
        if not distinct:
            raise TensorDiffError("no node of the log resembles a value of expected")
        if not self.request.options.precision:
            likely = judging.likely_precision(distinct)
            if likely.eps > self._precision.eps:
                self._precision = likely
                text = (
                    "the log does not name the types of the weights; its first errors are those"
                    f" of {likely.name}, so the run gets that type's tolerance"
                )
                yield Notice(Code.INFERRED, text)
        ruled = judging.rule_on(distinct, self._precision)
        by_node = {each.node: how for each, how in zip(distinct, ruled, strict=True)}
        failing = [node for node, how in by_node.items() if how.fails]
        router = near_tie_before(failing[0], by_node[failing[0]], distinct) if failing else None
        if router:
            text = (
                f"two experts are almost tied in {router.item.key}, so a token may have gone to"
                f" either, and nothing from {failing[0].item.key} on is judged; try another prompt"
            )
            yield Notice(Code.TIES_NOT_SHOWN, text, label="a router has a near tie")
        for key, each in measured.items():
            how = by_node[each.node]
            if router and each.node.place >= failing[0].place:
                self._set_aside[key] = _AFTER_A_TIE
            elif how.is_another_quantity:
                self._set_aside[key] = _ANOTHER_QUANTITY
            else:
                findings = tuple(_of_the_sum(each, how))
                self.rulings[key] = Ruling(how.passes, "noise", drift=how.drift, findings=findings)
        self._nodes = len({measured[key].node for key in self.rulings})

    def _as_ruled(self, pair: Pair) -> Pair:
        if pair.key in self._set_aside:
            return pair._replace(set_aside=self._set_aside[pair.key])
        if len(pair.items) == 2:
            return pair._replace(is_explained=True, policy=pair.policy._replace(ignore_dtype=True))
        if pair.expected is None:
            return pair._replace(set_aside=_NO_VALUE)
        is_a_result = pair.call is not None and pair.call.is_result
        return (
            pair._replace(set_aside=_NOT_SHOWN) if is_a_result else pair._replace(is_optional=True)
        )

    def with_causes(self, notices: list[Notice], cases: Sequence[Case]) -> list[Notice]:
        """The advice for a printed tensor does not fit a log, and a failure needs none."""
        kept = [n for n in notices if n.code not in (Code.PARTLY_PRINTED, Code.TOO_FEW_DIGITS)]
        if any(case.failed for case in cases):
            return kept
        text = (
            f"the printed entries and the sums of {counted(self._nodes, 'node')} agree, which does"
            " not prove that the rest does; save the logits with llama-debug --save-logits, or"
            " every node with tensordiff record"
        )
        return [*kept, Notice(Code.PARTLY_PRINTED, text, label="all that the log shows agrees")]

    def divergences(self, cases: Sequence[Case], plan: Plan) -> tuple[Divergence, ...]:
        diverged = [at for at, case in enumerate(cases) if case.has_diverged]
        if not diverged:
            return ()
        blame = Blame(list(map(as_judged_value, cases)), callers_in(plan.pairs), errors_travel=True)
        found = blame.of(diverged[0], len(diverged) - 1)
        return (replace(found, findings=cases[diverged[0]].findings),)

    def described(self, plan: Plan) -> Trace:
        return Trace(self._precision.name, plan.ordered, aligned=True)


def _of_the_sum(measured: Measured, ruled: judging.Ruled) -> Iterator[Finding]:
    if (
        (sums := measured.errors.sums)
        and ruled.sum_is_off
        and ruled._replace(sum_is_off=False).passes
    ):
        text = (
            f"its printed entries agree, but its sum does not: {sums[0]:.6g} against {sums[1]:.6g}"
        )
        yield Finding("localized", text)


def _by_content(by_name: Sequence[Pair]) -> tuple[list[Pair], dict[str, Measured]]:
    values = matching.values_of([pair.expected for pair in by_name if pair.expected])
    nodes = matching.nodes_of([pair.actual for pair in by_name if pair.actual])
    if not nodes:
        return [], {}
    if sum(node.item.key.partition("#")[0] == nodes[0].item.key for node in nodes) > 1:
        raise TensorDiffError(
            "the log holds several passes; give a prompt that fits one --ubatch-size"
        )
    partners, measured, counted_nodes = {}, {}, set[matching.Node]()
    for value, node, layout, by_place in matching.matches_of(values, nodes):
        laid_out = layout.of(value.tensor)
        found = Measured(node, errors.against_a_value(laid_out, node.tensor), laid_out)
        steps = tuple(Transform("part", text) for text in layout.texts)
        logged = node.item.after(Transform("required", "paired by position"), node.tensor)
        for item in value.items:
            expected = item._replace(leaf=laid_out, transforms=(*item.transforms, *steps))
            partners[item.key] = found, expected, logged if by_place else node.item
    pairs = []
    for pair in by_name:
        if pair.expected and pair.expected.key in partners:
            measured[pair.key], expected, actual = partners[pair.expected.key]
            node = measured[pair.key].node
            shares = node.tensor.size, 0 if node in counted_nodes else node.tensor.size
            counted_nodes.add(node)
            pairs.append(pair._replace(expected=expected, actual=actual, stands_for=shares))
        elif pair.expected:
            pairs.append(pair._replace(actual=None))
        if pair.actual:
            pairs.append(pair._replace(key=f"{pair.key} (of the log)", expected=None))
    return pairs, measured


def _by_name(by_name: Sequence[Pair]) -> tuple[list[Pair], dict[str, Measured]]:
    """Two builds or backends. Where their graphs differ, a node's number says nothing."""
    nodes = {n.item.key: n for n in matching.nodes_of([p.actual for p in by_name if p.actual])}
    is_one_graph = all(len(pair.items) == 2 for pair in by_name if pair.key != LOGGED_IDS)
    pairs, measured = [], {}
    for pair in by_name:
        node = nodes.get(pair.actual.key) if pair.actual else None
        expected = pair.expected and pair.expected.leaf
        if not (node and isinstance(expected, LoggedNode)) or (
            not is_one_graph and (node.origin is not node or UNNAMED_NODE.fullmatch(pair.key))
        ):
            pairs.append(pair._replace(set_aside=_NO_VALUE))
        else:
            pairs.append(pair)
            if expected.shape == node.tensor.shape:
                measured[pair.key] = Measured(node, errors.against_a_node(expected, node.tensor))
    return pairs, measured
