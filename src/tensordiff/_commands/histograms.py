"""`hist`: a PNG for each selected tensor."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensordiff._base.errors import TensorDiffError, cause_of, require
from tensordiff._base.phrases import counted, some
from tensordiff._loading.load import load_dump
from tensordiff._options.checks import checked_options
from tensordiff._options.options import Options
from tensordiff._outcome.notices import skipped_files, warning_texts
from tensordiff._pairing.select import select_items
from tensordiff._reports import png
from tensordiff._reports.text import number
from tensordiff._scan.profile import histogram_of, spread_of_tensor
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.output import PendingFile, file_name_for, refuse_inside
from tensordiff._tensor.tensor import Tensor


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
    inputs = Inputs()
    dumps = [load_dump(location, options, inputs) for location in given]
    selections, notices = select_items(dumps, options)
    notices = [*(notice for dump in dumps for notice in dump.notices), *notices]
    series: dict[str, list[tuple[str, Tensor]]] = {}
    errors, others = list[str](), 0
    for at, (dump, items) in enumerate(zip(dumps, selections, strict=True)):
        label = (
            f"{('first', 'second')[at]}: {dump.name[-45:]}" if len(dumps) > 1 else dump.name[-45:]
        )
        for item in items:
            if isinstance(item.leaf, Tensor) and item.leaf.element_type.numeric:
                series.setdefault(item.key, []).append((label, item.leaf))
            elif item.error:
                errors.append(item.error)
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
        with PendingFile(str(path), inputs) as file:
            file.write(picture)
            file.commit()
        files[key] = path
    notes = list(warning_texts(notices))
    if others:
        notes.append(f"not drawn: {counted(others, 'entry', 'entries')} with no numbers to bin")
    notes += [f"skipped {skipped.file}: {skipped.why}" for skipped in skipped_files(notices)]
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
    spreads, labels = [spread_of_tensor(tensor) for tensor in tensors], []
    for (name, tensor), found in zip(series, spreads, strict=True):
        mean, std = (found.mean, found.std) if found.finite else (None, None)
        figures = f"mean {number(mean)}, std {number(std)}"
        if found.nan or found.inf:
            figures += f", {found.nan:,} NaN and {found.inf:,} inf not drawn"
        labels.append(f"in {name}  {tensor.dtype} {list(tensor.shape)}, {figures}")
    return png.render(key, histogram_of(tensors, spreads, bins), labels)
