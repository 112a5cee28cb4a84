"""--consolidate: per-rank files that record their own layout become whole, lazy tensors."""

from __future__ import annotations

from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._model.dump import Dump
from tensordiff._outcome.notices import Staged

from . import deepspeed, torch_ranks
from .rebuild import Rebuild


def consolidate(dump: Dump) -> Staged[Dump]:
    rebuild = Rebuild(dump)
    for file in dump.unreadable.values():  # it may be a rank
        raise TensorDiffError(file.item.error)
    try:
        deepspeed.consolidate(rebuild)
        torch_ranks.consolidate(rebuild)
    except (FormatError, LookupError, TypeError, ValueError, AttributeError) as error:
        why = (
            str(error)
            if isinstance(error, FormatError)
            else f"its layout is not understood ({cause_of(error)})"
        )
        raise TensorDiffError(f"{dump.name}: --consolidate: {why}") from error
    return Staged(dump, rebuild.notices)
