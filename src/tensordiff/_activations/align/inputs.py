"""Two runs on other tokens: the report says how they differ, and blames no module."""

from __future__ import annotations

import numpy as np

from tensordiff._base.phrases import counted
from tensordiff._conventions.tokens import IDS, OTHER_IDS
from tensordiff._model.pair import Pair, Reason
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._pairing.plan import Plan
from tensordiff._tensor.dtypes import Array

from .line_up import LinedUp
from .values import Value

_ON_OTHER_INPUTS = Reason(Code.AFTER_A_FAILURE, "values computed from different inputs")


def of_the_ids_alone(lined: LinedUp, by_name: Plan) -> Plan:
    assert lined.other_ids
    expected, actual = _ids_in(lined.expected), _ids_in(lined.actual)
    ids = Pair(
        expected.key,
        expected.item,
        actual.item,
        expected.by_name.policy,
        (how_ids_differ(*lined.other_ids),),
    )
    rest = (pair._replace(set_aside=_ON_OTHER_INPUTS) for pair in by_name.pairs)
    return Plan([*rest, ids._replace(is_explained=True)], ordered=True)


def _ids_in(values: list[Value]) -> Value:
    names = ((value, value.key.rpartition("/")[2]) for value in values if not value.is_float)
    return next(value for value, name in names if IDS.search(name) and not OTHER_IDS.search(name))


def how_ids_differ(expected: Array, actual: Array) -> Finding:
    shorter, longer = sorted((expected, actual), key=len)
    at = int(np.argmax(np.append(shorter != longer[: len(shorter)], True)))
    extra, side = len(longer) - len(shorter), "actual" if longer is actual else "expected"
    if not (extra and np.array_equal(shorter[at:], longer[at + extra :])):
        text = f"token {at} is {expected[at]} in expected, and {actual[at]} in actual"
        return Finding("inputs", f"the runs were given different tokens: {text}")
    if extra == 1 and at == 1 and longer[0] == longer[1]:
        return Finding(
            "inputs", f"{side} begins with token {longer[0]} twice, as with a doubled BOS"
        )
    more = ", ".join(map(str, longer[at : at + min(extra, 4)].tolist()))
    return Finding("inputs", f"{side} has {counted(extra, 'more token')} at position {at}: {more}")
