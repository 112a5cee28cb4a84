"""Finds, for each value of the model that is replayed, the other run's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tensordiff._base.errors import TensorDiffError
from tensordiff._commands.compare import plan_of
from tensordiff._loading.load import load_dump
from tensordiff._model.calls import split_key
from tensordiff._model.dump import Dump, Item
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.plan import Plan
from tensordiff._storage import temporary
from tensordiff._tensor.tensor import Tensor

_MOST_FAULTS = 16


class Partner(NamedTuple):
    item: Item  # its leaf has the layout of the model's value, or of the elements picked from it
    picked: Tensor | None = None  # their places in the model's value, where tokens were lined up


# Records one call of the model into a folder, with these partners in place of its own values.
TrialRun = Callable[[str, Mapping[str, Partner]], None]


class Partners:
    def __init__(self, other: Dump, keywords: Mapping[str, Any], is_aligned: bool) -> None:
        self._other, self._keywords, self.is_aligned = other, keywords, is_aligned
        self.needs_a_first_run = bool(keywords)
        self.found = {} if keywords else {key: Partner(item) for key, item in other.items.items()}
        self.left_out: set[str] = set()  # by the user's choice
        self.notices: list[Notice] = []

    def learn(self, step: int | None, run: TrialRun) -> None:
        """For the call that is about to be replayed.

        After a gross fault nothing resembles its partner any more. So the model is run again with
        that value overwritten, until the pairs reach the end.
        """
        other = self._other if self.is_aligned and not step else _of_step(self._other, step or 0)
        settled: dict[str, Partner] = {}
        for _ in range(_MOST_FAULTS):
            with temporary.folder() as folder:
                run(folder, settled)
                own = load_dump(folder)
                plan, notices = plan_of(own, other, {"trace": True, **self._keywords})
            found = self._partners(plan, own)
            fault = plan.first_failure
            if fault is None or fault in settled or fault not in found:
                break
            keys = list(found)
            settled = {key: found[key] for key in keys[: keys.index(fault) + 1]} | settled
        if fault is not None:
            self.notices.append(
                Notice(Code.NOTE, f"past {fault} the pairs are unsure, and so is the blame")
            )
        self.notices += notices
        prefix, chosen = f"{step}/" if step else "", {name for p in plan.pairs for name in p.names}
        self.found |= {prefix + key: partner for key, partner in (found | settled).items()}
        self.left_out |= {prefix + key for key in own.items.keys() - chosen}

    def _partners(self, plan: Plan, own: Dump) -> dict[str, Partner]:
        found = {}
        for pair in plan.pairs:
            if pair.expected and pair.expected.key not in own.items:
                raise TensorDiffError(
                    f"{self._other.name} is a run on other inputs or fewer tokens"
                )
            if pair.expected and pair.actual:
                if pair.expected.transforms and pair.picked is None and pair.tensors:
                    raise TensorDiffError(
                        f"{pair.key}: in a replay, rules can rearrange actual only"
                    )
                found[pair.expected.key] = Partner(pair.actual, pair.picked)
        return found


def _of_step(dump: Dump, step: int) -> Dump:
    """Under the keys that they would have in the first step."""
    parts = ((split_key(key), item) for key, item in dump.items.items())
    items = {key.scope + key.rest: item for key, item in parts if (key.step or 0) == step}
    return replace(dump, items=items)
