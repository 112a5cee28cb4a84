"""Lists one dump, with or without reading its values."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from .._core.dump import Dump, Fault, Item
from .._core.errors import TensorDiffError
from .._core.options import Options
from .._core.results import Listed, Listing
from .._core.tensor import Tensor
from .._metrics.profile import profile
from .._pairing.pair import Pair
from .._pairing.select import Selector
from .measure import Progress, cause_in, side_of
from .workers import Job, workers_for


@dataclass
class Selection:
    items: list[Item]
    left_out: Counter[str]


def select(dumps: list[Dump], options: Options) -> list[Selection]:
    """The selected items of each dump. Warnings go to the first dump's."""
    selector, selections = Selector(options), []
    for dump in dumps:
        selection = Selection([], Counter())
        for item in dump.items.values():
            why_not = selector.why_not(Pair(item.key, item, None))
            if not why_not and item.owner is not None and not options.attributes:
                why_not = "objects' classes and settings, which --attributes shows"
            if why_not:
                selection.left_out[why_not] += 1
            else:
                selection.items.append(item)
        selections.append(selection)
    selector.finish(dumps, dumps[0].warnings)
    return selections


def listing_of(dump: Dump, options: Options, stats: bool, progress: Progress) -> Listing:
    if not dump.items:
        raise TensorDiffError(f"{dump.name}: it holds no entries in a known format")
    (selection,) = select([dump], options)
    jobs = {
        item.key: Job(profile, (item.leaf,), (item.leaf,), item.leaf.size)
        for item in selection.items
        if stats and isinstance(item.leaf, Tensor) and item.leaf._element.numeric
    }
    profiles, done, total = {}, 0, sum(job.size for job in jobs.values())
    with workers_for(options, remote=dump.recheck is not None) as workers:
        for (key, job), found in zip(jobs.items(), workers.map(jobs.values()), strict=True):
            profiles[key] = found
            progress(done := done + job.size, total)
    if stats and dump.recheck:
        dump.recheck()
    entries = []
    for item in selection.items:
        found, error = profiles.get(item.key), cause_in(item)
        if isinstance(found, Fault):
            error, found = found.cause, None
        entries.append(Listed(side_of(item), getattr(item.leaf, "nbytes", None), found, error))
    return Listing(
        dump.name,
        tuple(entries),
        dump.branches,
        dump.metadata,
        tuple(dump.skipped),
        tuple(dump.warnings),
        dict(selection.left_out),
    )
