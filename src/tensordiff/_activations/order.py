"""--order: the order of execution, for dumps that do not record it."""

from __future__ import annotations

from tensordiff._base import urls
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import some
from tensordiff._model.pair import Pair
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.plan import Plan
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.text_files import read_text


def in_listed_order(plan: Plan, location: str, inputs: Inputs) -> Staged[Plan]:
    lines = [line.strip() for line in read_text(location, inputs).split("\n")]
    places = {key: at for at, key in enumerate(dict.fromkeys(filter(None, lines)))}

    def place(pair: Pair) -> int:
        return min(places.get(name, len(places)) for name in pair.names)

    path = urls.redacted(location)
    unlisted = [pair.key for pair in plan.pairs if place(pair) == len(places)]
    if len(unlisted) == len(plan.pairs):
        raise TensorDiffError(
            f"--order {path} lists none of the keys, such as {some(unlisted[:1])}"
        )
    notice = Notice(Code.NOTE, f"not listed in {path}, and so placed last: {some(unlisted)}")
    ordered = plan._replace(pairs=sorted(plan.pairs, key=place), ordered=True)
    return Staged(ordered, [notice] if unlisted else [])
