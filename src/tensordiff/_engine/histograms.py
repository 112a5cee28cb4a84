"""`hist`: a PNG for each selected tensor."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import TensorDiffError, cause_of, require
from .._core.options import Options, checked_options
from .._core.output import PendingFile, file_name_for, refuse_inside
from .._core.phrases import counted, some
from .._core.tensor import Tensor
from .._metrics.profile import histogram, spread
from .._readers.loading import load_dump
from .._reports import png
from .._reports.text import number
from .measure import cause_in
from .peek import select


class Drawn(NamedTuple):
    files: dict[str, Path]
    notes: list[str]
    errors: list[str]


def draw_histograms(
    given: Sequence[Any], out: str, bins: int, keywords: Mapping[str, Any]
) -> Drawn:
    require("matplotlib", "hist")
    if not 1 <= bins <= 10_000:
        raise TensorDiffError(f"--bins must be from 1 to 10,000, not {bins}")
    options = Options(**checked_options(keywords))
    refuse_inside(out, given)
    dumps = [load_dump(location, options.raw_rules) for location in given]
    series: dict[str, list[tuple[str, Tensor]]] = {}
    errors, others = list[str](), 0
    for at, (dump, selection) in enumerate(zip(dumps, select(dumps, options), strict=True)):
        label = (
            f"{('first', 'second')[at]}: {dump.name[-45:]}" if len(dumps) > 1 else dump.name[-45:]
        )
        for item in selection.items:
            if isinstance(item.leaf, Tensor) and item.leaf._element.numeric:
                series.setdefault(item.key, []).append((label, item.leaf))
            elif cause := cause_in(item):
                errors.append(cause)
            else:
                others += 1
    if not series:
        raise TensorDiffError(
            errors[0] if errors else "nothing to draw: no numeric tensor is selected"
        )
    try:
        os.makedirs(out, exist_ok=True)
    except OSError as error:
        raise TensorDiffError(f"{out}: cannot write to it: {cause_of(error)}") from None
    files = {}
    for key, path in _distinct_paths(list(series), out).items():
        try:
            picture = _draw(key, series[key], bins)
        except TensorDiffError as error:
            errors.append(f"{key}: {error}")
            continue
        if path.is_symlink():
            raise TensorDiffError(f"{path}: a link, which could lead outside {out}")
        with PendingFile(str(path)) as file:
            file.commit(picture)
        files[key] = path
    notes = [warning for dump in dumps for warning in dump.warnings]
    notes += [f"not drawn: {counted(others, 'entry', 'entries')} with no numbers to bin"] * bool(
        others
    )
    notes += [
        f"skipped {skipped.file}: {skipped.why}" for dump in dumps for skipped in dump.skipped
    ]
    if len(dumps) > 1 and (lone := [key for key, found in series.items() if len(found) == 1]):
        notes.append(f"in one dump only, and drawn alone: {some(lone)}")
    return Drawn(files, notes, errors)


def _distinct_paths(names: list[str], out: str) -> dict[str, Path]:
    paths, taken = {}, set()
    for key in names:
        name, repeat = file_name_for(key), 1
        while name.lower() in taken:  # some file systems ignore case
            repeat += 1
            name = f"{file_name_for(key)}~{repeat}"
        taken.add(name.lower())
        paths[key] = Path(out, f"{name}.png")
    return paths


def _draw(key: str, series: list[tuple[str, Tensor]], bins: int) -> bytes:
    tensors = [tensor for _, tensor in series]
    spreads, labels = [spread(tensor) for tensor in tensors], []
    for (name, tensor), found in zip(series, spreads, strict=True):
        odd = (
            f", {found.nan:,} NaN and {found.inf:,} inf not drawn" if found.nan or found.inf else ""
        )
        figures = f"mean {number(found.mean)}, std {number(found.std)}{odd}"
        labels.append(f"in {name}  {tensor.dtype} {list(tensor.shape)}, {figures}")
    return png.render(key, histogram(tensors, spreads, bins), labels)
