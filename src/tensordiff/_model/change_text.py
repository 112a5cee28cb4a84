"""A changed value of a side file or of metadata, in words."""

from __future__ import annotations

import json

from tensordiff._base.as_json import as_json
from tensordiff._options.options import SIDES

from .results import Change

_LONGEST_VALUE = 40  # characters


def change_text(change: Change) -> str:
    sides = (change.expected, change.actual)
    before, after = (
        "(absent)" if change.absent == side else json.dumps(as_json(value), ensure_ascii=False)
        for side, value in zip(SIDES, sides, strict=True)
    )
    # Two long texts, such as chat templates, are shown from where they part.
    differing = (at for at, (a, b) in enumerate(zip(before, after, strict=False)) if a != b)
    start = max(next(differing, min(len(before), len(after))) - _LONGEST_VALUE // 4, 0)
    if max(len(before), len(after)) > _LONGEST_VALUE and start:
        before, after = f"...{before[start:]}", f"...{after[start:]}"
    before, after = (
        text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
        for text in (before, after)
    )
    return f"{change.key} {before} -> {after}".strip()
