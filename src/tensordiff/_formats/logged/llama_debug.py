"""What `llama-debug --save-logits` writes, and llama.cpp's scripts for the torch side.

For a run NAME, there are NAME.bin (float32), NAME.txt (the same, printed), NAME-tokens.bin (int32)
and NAME-prompt.txt.
"""

from __future__ import annotations

import io
from dataclasses import replace
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import Contents, Folder, read_header
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import StoredTensor

_PROMPT, _TOKENS, _VALUES, _PRINTED = "-prompt.txt", "-tokens.bin", ".bin", ".txt"
_PRINTED_ROUNDING = 1e-5  # six digits; the scripts for torch print six decimals


def read_folder(folder: Folder) -> Contents:
    runs = [name.removesuffix(_PROMPT) for name in folder.files if name.endswith(_PROMPT)]
    runs = [run for run in runs if "/" not in run]
    roots, claims, warnings = dict[str, Any](), list[str](), list[str]()
    for run in runs:
        for ending in (_VALUES, _TOKENS):
            if run + ending not in folder.files:
                raise FormatError(f"it needs {run}{ending}, which is missing")
        contents = _run(run, folder.files[run + _VALUES], folder.files[run + _TOKENS])
        roots[run] = contents.root
        claims += [run + ending for ending in (_VALUES, _TOKENS, _PROMPT)]
        if printed := folder.files.get(run + _PRINTED):
            claims.append(run + _PRINTED)
            if not _holds_the_same(printed, [*contents.root.values()][-1]):
                warnings.append(f"{run}{_PRINTED} does not hold the values of {run}{_VALUES}")
    if runs[1:]:
        return Contents(roots, claims=claims, warnings=warnings)
    return replace(contents, claims=claims, warnings=warnings)


def read_file(source: Source) -> Contents:
    run = source.name.rpartition("/")[2].removesuffix(_VALUES)
    return _run(run, source, source.sibling(run + _TOKENS))


def _run(name: str, values: Source, tokens: Source) -> Contents:
    key = "embeddings" if name.endswith("-embeddings") else "logits"
    for source in (values, tokens):
        if source.size % 4 or not source.size:
            raise FormatError(f"{source.name} is cut short")
    root = {
        "tokens": StoredTensor(tokens, 0, (tokens.size // 4,), "int32"),
        key: StoredTensor(values, 0, (values.size // 4,), "float32"),
    }
    # Whatever the weights are, llama.cpp keeps its cache in float16.
    precisions = {key: "float16"} if name.startswith("llamacpp") else {}
    return Contents(root, ordered=True, _precisions=precisions, _keeps_cache=True)


def _holds_the_same(printed: Source, saved: StoredTensor) -> bool:
    lines = io.BytesIO(read_header(printed, 0, printed.size))
    try:
        values = np.loadtxt(lines, delimiter=":", usecols=1, ndmin=1) if printed.size else ()
    except ValueError:
        return False
    return len(values) == saved.size and np.allclose(
        values, saved.numpy(), _PRINTED_ROUNDING, _PRINTED_ROUNDING, equal_nan=True
    )
