"""Two versions of a module may be called in other ways, and yet compute the same.

One takes a mask that the other does not need, or returns a tuple for a tensor. None of that is a
fault, as long as the module's result is judged.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import partial

from tensordiff._base import keys
from tensordiff._conventions.tokens import ANY_MASK, CACHE
from tensordiff._kernel.rows import ANY_FILL
from tensordiff._model.calls import GRADIENT, Call, without_step_and_repeat
from tensordiff._model.dump import Dump, Item, Transform
from tensordiff._model.pair import Pair, Reason
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import has_code
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.dtypes import Array, DType
from tensordiff._tensor.tensor import Tensor, value_chunks

from .callers import Callers
from .outline import callers_in

_OTHER_INTERFACE = Reason(
    Code.OTHER_INTERFACE, "arguments and extra outputs that only one side has"
)
_IDLE_MODULE = Reason(Code.OTHER_INTERFACE, "values of modules that moved or do nothing")


_KEPT_INSIDE = Reason(Code.NOT_IN_THIS_FORMAT, "the key-value cache, which actual does not show")
_UNRECORDED = Reason(Code.NOT_IN_THIS_FORMAT, "results that one side could not record")


class _Module:
    """One call of a module, as both runs have it."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.pairs: list[Pair] = []

    def of(self, side: str, role: str) -> list[Pair]:
        """In the order of that side, where it is expected's."""
        return [
            pair
            for pair in self.pairs
            if getattr(pair, side) and (c := pair.call) and c.role == role and not c.is_gradient
        ]

    @property
    def sides(self) -> set[str]:
        return {side for side in SIDES for pair in self.pairs if getattr(pair, side)}

    @property
    def own_name(self) -> str:
        return without_step_and_repeat(self.call.name).rpartition(".")[2]


def reconciled(pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs of two recordings, with what only tells of the way of calling set aside."""
    changed: dict[str, Pair | None] = {}
    for module in _modules(pairs).values():
        changed |= _first_values_paired(module)
    pairs = [found for pair in pairs if (found := changed.get(pair.key, pair))]
    modules = _modules(pairs)
    idle = _idle_modules(modules)
    callers = callers_in(pairs)
    return [_reconciled(pair, modules, idle, callers) for pair in pairs]


def _modules(pairs: Sequence[Pair]) -> dict[str, _Module]:
    modules: dict[str, _Module] = {}
    for pair in pairs:
        if (call := pair.call) and call.role in ("input", "output"):
            modules.setdefault(call.name, _Module(call)).pairs.append(pair)
    return modules


def _tensor_of(pair: Pair, side: str) -> Tensor | None:
    item = getattr(pair, side)
    return item.leaf if item and isinstance(item.leaf, Tensor) else None


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return False
    return first.shape == second.shape and first.element_type.inexact == second.element_type.inexact


def _first_values_paired(module: _Module) -> dict[str, Pair | None]:
    """`input` with `input/hidden_states`, and `output` with `output/0`. None is for a key gone."""
    found: list[tuple[Pair, Pair]] = []
    lone = {side: [p for p in module.of(side, "input") if len(p.items) == 1] for side in SIDES}
    for side, other in (SIDES, SIDES[::-1]):
        for first in (pair for pair in lone[side] if pair.key.endswith("input")):
            tensor = _tensor_of(first, side)
            alike = [pair for pair in lone[other] if _are_alike(tensor, _tensor_of(pair, other))]
            if len(alike) == 1:
                found.append((first, alike[0]) if side == "expected" else (alike[0], first))
    outputs = [module.of(side, "output") for side in SIDES]
    if module.call.module and all(outputs) and all(len(p.items) == 1 for o in outputs for p in o):
        found.append((outputs[0][0], outputs[1][0]))
    by_key, changed = {pair.key: pair for pair in module.pairs}, dict[str, Pair | None]()
    for in_expected, in_actual in found:
        for ending in ("", GRADIENT):
            kept, gone = (by_key.get(pair.key + ending) for pair in (in_expected, in_actual))
            if kept and gone:
                changed |= {kept.key: kept._replace(actual=gone.actual), gone.key: None}
    return changed


def _reconciled(pair: Pair, modules: dict[str, _Module], idle: set[str], callers: Callers) -> Pair:
    call = pair.call
    is_settled = pair.set_aside or any(item.error for item in pair.items)
    if call is None or call.role not in ("input", "output") or is_settled:
        return pair
    if call.name in idle:
        return pair._replace(set_aside=_IDLE_MODULE)
    judged = [p for p in modules[call.name].of("expected", "output") if p.actual]
    # What the user's own code was handed is a result, whichever module returned it.
    if not judged or (call.role == "output" and callers.of(call.name) is None):
        return pair
    if len(pair.items) == 1:
        return pair._replace(set_aside=_OTHER_INTERFACE)
    pair = _with_the_same_rows(pair) if call.module else pair
    is_further = call.is_further_argument(pair.key) or (
        call.role == "output" and pair.key.removesuffix(GRADIENT) != judged[0].key
    )
    if not is_further or _are_alike(*(_tensor_of(pair, side) for side in SIDES)):
        return pair
    if pair.tensors and pair.tensors[0].shape == pair.tensors[1].shape:
        return in_one_spelling(pair)
    is_plain = not any(isinstance(item.leaf, Tensor) for item in pair.items)
    is_the_models_data = not call.module and not ANY_MASK.search(pair.key)
    return pair if is_plain or is_the_models_data else pair._replace(set_aside=_OTHER_INTERFACE)


def _with_the_same_rows(pair: Pair) -> Pair:
    """One version may flatten the batch, or leave out an axis of 1."""
    if not (pair.actual and pair.tensors):
        return pair
    expected, actual = pair.tensors
    has_same_rows = expected.size == actual.size and expected.shape[-1:] == actual.shape[-1:]
    if len(expected.shape) == len(actual.shape) or not has_same_rows:
        return pair
    how = Transform("inferred axes", f"reshaped from {list(actual.shape)}")
    return pair._replace(actual=pair.actual.after(how, views.reshape(actual, expected.shape)))


def in_one_spelling(pair: Pair) -> Pair:
    """A mask of 1 and 0 against one that is added to the scores. Any other pair stays as it is."""
    tensors, call = pair.tensors, pair.call
    if not (tensors and call and call.is_further_argument(pair.key)) or _are_alike(*tensors):
        return pair
    if not (ANY_MASK.search(pair.key) or any(tensor.dtype == "bool" for tensor in tensors)):
        return pair

    def visible(item: Item | None) -> Item:
        assert item
        assert isinstance(item.leaf, Tensor)
        kind = item.leaf.element_type
        is_added = kind.inexact and not any((part > 0).any() for part in value_chunks(item.leaf))
        function = partial(_visible, kind, is_added)
        tensor = views.Mapped(function, item.leaf, element=dtypes.named("bool"))
        return item.after(Transform("mask", "as true and false"), tensor) if kind.inexact else item

    return pair._replace(expected=visible(pair.expected), actual=visible(pair.actual))


def _visible(kind: DType, is_added: bool, stored: Array) -> Array:
    values = kind.decode(stored)
    found: Array = values > ANY_FILL if is_added else values != 0
    return found


def _idle_modules(modules: dict[str, _Module]) -> set[str]:
    """Of the modules that only one side calls, those whose work the other side does not lack."""
    lone = {name: module for name, module in modules.items() if len(module.sides) == 1}
    parents = {module.call.parent for module in modules.values()}

    def is_in_a_shared_module(module: _Module) -> bool:
        around = next((modules[name] for name in module.call.enclosing if name in modules), None)
        return around is not None and len(around.sides) == 2

    leaves = {n: m for n, m in lone.items() if n not in parents and is_in_a_shared_module(m)}
    named = {(m.own_name, *m.sides) for m in leaves.values() if not m.own_name.isdigit()}
    moved = {name for name, _ in named if all((name, side) in named for side in SIDES)}
    arguments = set(_lone_arguments(modules))
    return {
        name
        for name, module in leaves.items()
        if module.own_name in moved or _returns_its_input(module) or _only_makes(module, arguments)
    }


def _outputs(module: _Module) -> set[Tensor | None]:
    (side,) = module.sides
    return {_tensor_of(pair, side) for pair in module.of(side, "output")}


def _returns_its_input(module: _Module) -> bool:
    """As dropout does in evaluation."""
    (side,) = module.sides
    inputs = {_tensor_of(pair, side) for pair in module.of(side, "input")} - {None}
    return bool(outputs := _outputs(module)) and outputs <= inputs


def _lone_arguments(modules: dict[str, _Module]) -> Iterator[Tensor]:
    """The further arguments that one side alone hands to a module that both have."""
    for module in modules.values():
        for pair in module.pairs if len(module.sides) == 2 else ():
            if (call := pair.call) and call.is_further_argument(pair.key) and len(pair.items) == 1:
                if isinstance(leaf := pair.items[0].leaf, Tensor):
                    yield leaf


def _only_makes(module: _Module, arguments: set[Tensor]) -> bool:
    """As a rotary embedding does, whose angles the other side computes in each attention."""
    return bool(outputs := _outputs(module)) and outputs <= arguments


def without_unrecorded_results(pairs: Sequence[Pair], dumps: Sequence[Dump]) -> list[Pair]:
    """What one side could not record is no difference. Its own notice leaves the run undecided."""
    notices = [notice for dump in dumps for notice in dump.notices]
    lost = [key for each in notices if each.code is Code.RESULT_NOT_RECORDED for key in each.keys]
    may_lack_any = [has_code(Code.RESULT_MAY_BE_LOST, dump.notices) for dump in dumps]

    def is_unrecorded(pair: Pair) -> bool:
        if any(keys.is_below(pair.key, key) for key in lost):
            return True
        lacks_it = (pair.expected is None, pair.actual is None)
        return any(map(operator.and_, lacks_it, may_lack_any)) and bool(
            pair.call and pair.call.is_result
        )

    if not (lost or any(may_lack_any)):
        return list(pairs)
    return [p._replace(set_aside=_UNRECORDED) if is_unrecorded(p) else p for p in pairs]


def without_a_cache_that_stays_inside(pairs: Sequence[Pair], actual: Dump) -> list[Pair]:
    """An engine keeps its key-value cache to itself. A port that says what it returns must not."""
    calls = (item.call or Call.of_key(key) for key, item in actual.items.items())
    tells_all = not actual.keeps_cache and any(call and call.is_result for call in calls)
    if tells_all or any(map(CACHE.search, actual.items)):
        return list(pairs)
    return [p._replace(set_aside=_KEPT_INSIDE) if CACHE.search(p.key) else p for p in pairs]
