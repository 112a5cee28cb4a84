"""Lists one dump, with or without reading its values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensordiff._base.errors import TensorDiffError
from tensordiff._compare.case import side_of
from tensordiff._model.dump import Dump, Fault, Item
from tensordiff._model.listing import Listed, Listing, Profile
from tensordiff._options.options import Options, Selecting
from tensordiff._outcome.notices import (
    LeftOut,
    Notice,
    Skipped,
    Staged,
    left_out_counts,
    of_kind,
    warning_texts,
)
from tensordiff._pairing.members import Match, first_item, members_of
from tensordiff._pairing.select import Selector
from tensordiff._scan.scan import Progress, no_progress
from tensordiff._scan.workers import workers_for
from tensordiff._tensor.tensor import Tensor

from .profiles import profiles_of


def select(dumps: Sequence[Dump], options: Selecting) -> Staged[list[list[Item]]]:
    """The selected items of each dump."""
    selector, left_out = Selector(options), Counter[str]()
    selections: list[list[Item]] = [[] for _ in dumps]
    for dump, selected in zip(dumps, selections, strict=True):
        for key, member in members_of(dump).items():
            item, why_not = first_item(member), selector.why_not(Match(key, member, None))
            if not why_not and item.owner is not None and not options.attributes:
                why_not = "objects' classes and settings, which --attributes shows"
            if why_not:
                left_out[why_not] += 1
            else:
                selected.append(item)
    notices: list[Notice] = [LeftOut(why, count) for why, count in left_out.items()]
    return Staged(selections, [*notices, *selector.finish(dumps)])


def listing_of(
    dump: Dump, options: Options, stats: bool, progress: Progress = no_progress
) -> Listing:
    if dump.is_empty:
        raise TensorDiffError(f"{dump.name}: it holds no entries in a known format")
    (items,), notices = select([dump], options)
    notices = [*dump.notices, *notices]
    profiles = _profiles(dump, items, options, progress) if stats else {}
    entries = []
    for item in items:
        profile, error = profiles.get(item.key), item.error
        if isinstance(profile, Fault):
            error, profile = profile.cause, None
        nbytes = item.leaf.nbytes if isinstance(item.leaf, Tensor) else None
        entries.append(Listed(side_of(item), nbytes, profile, error))
    return Listing(
        name=dump.name,
        entries=tuple(entries),
        branches=dump.branches,
        unordered_files=dump.unordered_files,
        metadata=dump.metadata,
        skipped=of_kind(Skipped, notices),
        warnings=warning_texts(notices),
        left_out=left_out_counts(notices),
    )


def _profiles(
    dump: Dump, items: list[Item], options: Options, progress: Progress
) -> dict[str, Profile | Fault]:
    tensors = {
        item.key: item.leaf
        for item in items
        if isinstance(item.leaf, Tensor) and item.leaf.element_type.numeric
    }
    with workers_for(options, remote=dump.recheck is not None) as workers:
        profiles = profiles_of(list(tensors.values()), workers, progress)
    if dump.recheck:
        dump.recheck()
    return dict(zip(tensors, profiles, strict=True))


def all_readable(dump: Dump, options: Options) -> list[Item]:
    """Its selected items, for a job that cannot go on if one of them is unreadable."""
    dump.unreadable |= {key: weights.as_unreadable for key, weights in dump.foreign.items()}
    (items,), _ = select([dump], options)
    for error in filter(None, (item.error for item in items)):
        raise TensorDiffError(error)
    return items
