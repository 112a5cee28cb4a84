"""The options of `compare` and `assert_close`, typed for editors and type checkers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypedDict

from .options import specs

Path = str | os.PathLike[str]
Texts = str | Sequence[str]


class Keywords(TypedDict, total=False):
    attributes: Texts
    include: Texts
    exclude: Texts
    tensors_only: bool
    raw: Texts
    consolidate: bool
    dequantize: bool

    rtol: float | None
    atol: float | None
    exact: bool
    max_rel_l2: float | None
    min_cosine: float | None
    int_atol: int
    equal_nan: bool
    no_equal_nan: bool
    ignore_dtype: bool
    allow_missing: bool
    allow_unexpected: bool
    allow_tied: bool
    allow_undecided: bool
    strict: bool
    structure_only: bool
    fail_fast: bool
    config: Path | None

    rename: Texts
    rename_expected: Texts
    auto_pair: bool
    known_layouts: bool
    write_config: Path | None
    adapter: Path | None
    shards: Texts

    trace: bool
    align: bool
    trace_threshold: float | None
    precision: str | None
    order: Path | None
    baseline: Any
    mask: str | None

    min_top1: float | None
    max_kl: float | None
    logits: Texts
    top_k: int
    tokenizer: Path | None

    explain: bool
    no_explain: bool
    jobs: int | None
    scheduler: str | None


def described() -> str:
    """Every option with its help, for a docstring."""
    lines = [
        f"        {name.removeprefix('no_')}=False: {spec.help}"
        if name.startswith("no_")
        else f"        {name}: {spec.help}"
        for name, spec in specs().items()
    ]
    return "\n    Options:\n" + "\n".join(lines) + "\n"
