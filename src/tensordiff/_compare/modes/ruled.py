"""The base of the modes for logged numbers, which rule on their pairs while they make them.

Such numbers are few and in memory, and what may pair depends on them: nothing after two texts part.
The scan still gives each pair its statistics, and a rule or a gate of the user's still outranks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensordiff._compare.case import Case
from tensordiff._compare.criteria.criterion import Criterion, Ruling, Setting, Subject
from tensordiff._compare.judge import Judge
from tensordiff._compare.logits import LogitsFinder
from tensordiff._conventions.tokens import IDS, OTHER_IDS
from tensordiff._model.dump import Dump, Item
from tensordiff._model.pair import Pair, Reason
from tensordiff._outcome.codes import Code
from tensordiff._pairing.plan import Plan
from tensordiff._pairing.request import Request
from tensordiff._scan.chunk import Measured
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import ArrayTensor, Tensor

from .weights import Means, Mode

TOLD_BY_ANOTHER_PAIR = Reason(Code.LAYOUT, "")


class _AsRuled(Criterion):
    def __init__(self, setting: Setting, rulings: Mapping[str, Ruling]) -> None:
        super().__init__(setting)
        self._rulings = rulings

    def takes(self, subject: Subject) -> bool:
        return subject.pair.key in self._rulings

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        return self._rulings[subject.pair.key]


class Ruled(Mode):
    def __init__(self, request: Request, means: Means) -> None:
        super().__init__(request, means._replace(with_pictures=False))
        self.rulings: dict[str, Ruling] = {}  # by key; `plan` fills it

    def judge_of(self, plan: Plan, is_trial: bool = False) -> Judge:
        options = replace(
            self.request.options, max_kl=None, min_top1=None, tokenizer=None, logits=()
        )
        setting, no_logits = Setting(options), LogitsFinder(options, (), self._means.inputs)
        return Judge(self.request, setting, no_logits, None, False, _AsRuled(setting, self.rulings))

    def may_have_relatives(self, cases: Sequence[Case], plan: Plan) -> Sequence[Case]:
        return ()


def with_arrays(pair: Pair, expected: Array, actual: Array) -> Pair:
    """The values that were ruled on, in place of those that the files hold."""
    assert pair.expected and pair.actual
    return pair._replace(
        expected=pair.expected._replace(leaf=ArrayTensor(expected)),
        actual=pair.actual._replace(leaf=ArrayTensor(actual)),
        is_explained=True,
    )


def on_one_side(pair: Pair, key: str, text: str, in_expected: bool) -> Pair:
    """Steps or tokens that the other side lacks. They fail, and are allowed, as a key does."""
    item = Item(key, text, None)
    return Pair(key, item if in_expected else None, None if in_expected else item, pair.policy)


def is_the_same(pair: Pair) -> bool:
    if tensors := pair.tensors:
        expected, actual = (tensor.numpy() for tensor in tensors)
        return expected.shape == actual.shape and bool((expected == actual).all())
    return len(pair.items) == 2 and pair.items[0].leaf == pair.items[1].leaf


def tensor_of(item: Item) -> Tensor:
    assert isinstance(item.leaf, Tensor)
    return item.leaf


def ids_in(dump: Dump) -> Item | None:
    """The tokens that a model was fed."""
    for key, item in dump.items.items():
        name = key.rpartition("/")[2]
        if isinstance(item.leaf, Tensor) and item.leaf.element_type.kind in ("int", "uint"):
            if IDS.search(name) and not OTHER_IDS.search(name):
                return item
    return None
