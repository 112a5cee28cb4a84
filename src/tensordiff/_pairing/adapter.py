"""--adapter: merges a LoRA into expected."""

from __future__ import annotations

import re

from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._outcome.notices import Staged

from .members import Sides
from .request import Request


def merge_adapter(sides: Sides, request: Request) -> Staged[Sides]:
    if request.adapter is None:
        return Staged(sides)
    from .merging import Merging

    try:
        return Merging(sides, request).run()
    except (
        FormatError,
        OSError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        re.error,
    ) as error:
        raise TensorDiffError(f"--adapter {request.adapter.name}: {cause_of(error)}") from error
