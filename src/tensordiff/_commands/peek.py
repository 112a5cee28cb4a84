"""Lists one dump, with or without reading its values."""

from __future__ import annotations

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.progress import Progress, no_progress
from tensordiff._model.dump import Dump, Fault, Item
from tensordiff._model.listing import FirstNonfinite, Listed, Listing, Profile
from tensordiff._model.sides import side_of
from tensordiff._options.options import Options
from tensordiff._outcome.notices import (
    left_out_counts,
    skipped_files,
    warning_texts,
)
from tensordiff._pairing.select import select_items
from tensordiff._tensor.tensor import Tensor


def listing_of(
    dump: Dump, options: Options, stats: bool, progress: Progress = no_progress
) -> Listing:
    if dump.is_empty:
        raise TensorDiffError(f"{dump.name}: it holds no entries in a known format")
    (items,), notices = select_items([dump], options)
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
        skipped=skipped_files(notices),
        warnings=warning_texts(notices),
        left_out=left_out_counts(notices),
        has_stats=stats,
        first_nonfinite=_first_nonfinite(dump, profiles),
    )


def _first_nonfinite(dump: Dump, profiles: dict[str, Profile | Fault]) -> FirstNonfinite | None:
    if not any(isinstance(p, Profile) and (p.nan or p.inf) for p in profiles.values()):
        return None
    from .first_nonfinite import first_nonfinite

    return first_nonfinite(dump, profiles)


def _profiles(
    dump: Dump, items: list[Item], options: Options, progress: Progress
) -> dict[str, Profile | Fault]:
    from tensordiff._scan.workers import workers_for

    from .profiles import profiles_of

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
