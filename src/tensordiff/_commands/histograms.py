"""`hist`: a PNG for each selected tensor."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tensordiff._base.errors import TensorDiffError, require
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
from tensordiff._storage.output import (
    PendingFile,
    file_name_for,
    local_output,
    make_folder,
    refuse_inside,
)
from tensordiff._tensor.tensor import Tensor

_LARGEST_PICTURE = 16 << 20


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
    out = local_output(out)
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
    make_folder(out)
    paths, kept = _distinct_paths(list(series), out)
    files = {}
    for key, path in paths.items():
        try:
            picture = _draw(key, series[key], bins)
        except TensorDiffError as error:
            errors.append(f"{key}: {error}")
            continue
        with PendingFile(str(path), inputs) as file:
            file.write(picture)
            file.commit()
        files[key] = path
    notes = list(warning_texts(notices))
    if kept:
        notes.append(
            "tensordiff did not draw these files, so it kept them and numbered its own:"
            f" {some(kept)}"
        )
    if others:
        notes.append(f"not drawn: {counted(others, 'entry', 'entries')} with no numbers to bin")
    notes += [f"skipped {skipped.file}: {skipped.why}" for skipped in skipped_files(notices)]
    if len(dumps) > 1 and (lone := [key for key, found in series.items() if len(found) == 1]):
        notes.append(f"in one dump only, and drawn alone: {some(lone)}")
    return Drawn(files, notes, errors)


def _distinct_paths(names: list[str], out: str) -> tuple[dict[str, Path], list[str]]:
    """A path for each key; and the user's own files that were in the way."""
    paths, taken, kept = {}, set(), []
    for key in names:
        for repeat in itertools.count(1):
            path = Path(out, file_name_for(key) + (f"~{repeat}.png" if repeat > 1 else ".png"))
            if path.name.lower() not in taken:  # some file systems ignore case
                taken.add(path.name.lower())
                if not os.path.lexists(path) or _is_our_picture(path):
                    break
                kept.append(str(path))
        paths[key] = path
    return paths, kept


def _is_our_picture(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():  # a link could lead outside the folder
        return False
    try:
        with path.open("rb") as file:
            return png.is_ours(file.read(_LARGEST_PICTURE))
    except OSError:
        return False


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
