"""Finds, for each value of the model that is replayed, the other run's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from tensordiff._base.errors import TensorDiffError
from tensordiff._commands.compare import plan_of
from tensordiff._loading.load import load_dump
from tensordiff._model.calls import split_key
from tensordiff._model.dump import Dump, Item
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code, Fate
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.plan import Plan
from tensordiff._storage import temporary
from tensordiff._tensor.tensor import Tensor

_MOST_FAULTS = 16


class Partner(NamedTuple):
    item: Item  # its leaf has the layout of the model's value, or of the elements picked from it
    picked: Tensor | None = None  # their places in the model's value, where tokens were lined up


# Records one call of the model into a folder, with these partners in place of its own values.
# With None, the model is untouched.
TrialRun = Callable[[str, Mapping[str, Partner] | None], None]


class Partners:
    def __init__(self, other: Dump, keywords: Mapping[str, Any], is_aligned: bool) -> None:
        self._other, self._keywords, self.is_aligned = other, keywords, is_aligned
        # A call may reach values, such as those of other experts, that its first run did not.
        self.found = {} if keywords else {key: Partner(item) for key, item in other.items.items()}
        self.left_out: set[str] = set()  # by the user's choice
        self.untouched: dict[str, Tensor] = {}  # of the call that is being replayed
        self.notices: list[Notice] = []

    @contextmanager
    def learning(self, step: int | None, run: TrialRun) -> Iterator[None]:
        """For the call that is replayed within the block. The model first runs untouched."""
        prefix = f"{step}/" if step else ""
        with temporary.folder() as folder:
            run(folder, None)
            own = load_dump(folder)
            self._learn(own, step, run)
            leaves = {prefix + key: item.leaf for key, item in own.items.items()}
            self.untouched = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, Tensor)}
            yield

    def _learn(self, own: Dump, step: int | None, run: TrialRun) -> None:
        """After a gross fault nothing resembles its partner any more.

        So the model is run again with that value overwritten, until the pairs reach the end.
        """
        other = self._other if self.is_aligned and not step else _of_step(self._other, step or 0)
        keywords, settled = {"trace": True, **self._keywords}, dict[str, Partner]()
        plan, notices = plan_of(own, other, keywords)
        found = self._partners(plan, own)
        for _ in range(_MOST_FAULTS):
            fault = plan.first_failure
            if fault is None or fault in settled or fault not in found:
                break
            keys = list(found)
            settled = {key: found[key] for key in keys[: keys.index(fault) + 1]} | settled
            with temporary.folder() as folder:
                run(folder, settled)
                plan, notices = plan_of(own := load_dump(folder), other, keywords)
            found = self._partners(plan, own)
        if plan.first_failure is not None:
            text = (
                f"past {plan.first_failure} values may be paired wrongly, and so the wrong module"
                " may be blamed"
            )
            self.notices.append(Notice(Code.NOTE, text))
        self.notices += notices
        prefix, chosen = f"{step}/" if step else "", {name for p in plan.pairs for name in p.names}
        for pair in filter(_is_another_value, plan.pairs):
            self.found.pop(prefix + pair.key, None)
        self.found |= {prefix + key: partner for key, partner in (found | settled).items()}
        self.left_out |= {prefix + key for key in own.items.keys() - chosen}

    def _partners(self, plan: Plan, own: Dump) -> dict[str, Partner]:
        found = {}
        for pair in plan.pairs:
            if pair.expected and pair.expected.key not in own.items:
                raise TensorDiffError(
                    f"{self._other.name} is a run on other inputs or fewer tokens"
                )
            if not (pair.expected and pair.actual) or _is_another_value(pair):
                continue
            if any(step.kind == "mask" for item in pair.items for step in item.transforms):
                found[pair.expected.key] = Partner(self._other.items[pair.actual.key])
                continue
            if pair.expected.transforms and pair.picked is None and pair.tensors:
                raise TensorDiffError(f"{pair.key}: in a replay, rules can rearrange actual only")
            found[pair.expected.key] = Partner(pair.actual, pair.picked)
        return found


def _is_another_value(pair: Pair) -> bool:
    """To feed it would only make a fault where there is none."""
    return pair.set_aside is not None and pair.set_aside.code.fate is Fate.HARMLESS_DIFFERENCE


def _of_step(dump: Dump, step: int) -> Dump:
    """Under the keys that they would have in the first step."""
    parts = ((split_key(key), item) for key, item in dump.items.items())
    items = {key.scope + key.rest: item for key, item in parts if (key.step or 0) == step}
    return replace(dump, items=items)
