"""The functions that `tensordiff` exports."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, Unpack

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError, require
from tensordiff._commands.answer import answer
from tensordiff._loading.load import load_dump
from tensordiff._model.dump import Dump
from tensordiff._options import keywords as _keywords
from tensordiff._options.checks import checked_options
from tensordiff._options.keywords import Keywords
from tensordiff._options.options import Options
from tensordiff._outcome.notices import skipped_files, warning_texts

from .report import Report

Folder = str | os.PathLike[str]
Globs = str | Sequence[str]


def compare(*, expected: Any, actual: Any, **options: Unpack[Keywords]) -> Report:
    """Compare two paths or URLs, or tensors, arrays, modules and nests of them.

    Options carry the names of the flags: `rtol=1e-3`, `exclude=["*.bias"]`, `trace=True`.
    Differences are returned; trouble raises TensorDiffError.
    """
    report = Report._of(answer(expected, actual, options))
    if report.trouble:
        error = TensorDiffError(report.trouble)
        error.report = report
        raise error
    return report


compare.__doc__ = (compare.__doc__ or "").rstrip(" ") + _keywords.described()


class Loaded(Mapping[str, Any]):
    """Keys to lazy Tensors and plain values. `skipped` and `warnings` say what was not read."""

    def __init__(self, dump: Dump) -> None:
        self._name, self._items = dump.name, dump.items
        self._keys = {key: None for key, item in dump.items.items() if item.owner is None}
        self.skipped, self.warnings = skipped_files(dump.notices), warning_texts(dump.notices)

    def __getitem__(self, key: str) -> Any:
        item = self._items[key]
        if item.error:
            raise TensorDiffError(item.error)
        return item.leaf

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<{len(self):,} entries of {self._name}>"


def load(
    path: Folder, *, raw: Globs = (), dequantize: bool = False, consolidate: bool = False
) -> Mapping[str, Any]:
    """A lazy mapping from keys to Tensors and plain values. Only headers are read."""
    given = {"raw": raw, "dequantize": dequantize, "consolidate": consolidate}
    dump = load_dump(path, Options(**checked_options(given)))
    for file in dump.unreadable.values():
        raise TensorDiffError(file.item.error)
    return Loaded(dump)


def record(
    model: Any,
    directory: Folder,
    *,
    include: Globs = (),
    exclude: Globs = (),
    gradients: bool = False,
) -> AbstractContextManager[None]:
    """Within the block, write each call of a torch or Flax model's modules to `directory`.

    `include` and `exclude` are globs over module names. The directory must be new or empty.
    """
    from tensordiff._capture.record import jax
    from tensordiff._capture.record.call_log import Choice

    choice = Choice(**checked_options({"include": include, "exclude": exclude}))
    if jax.is_flax_module(model):
        if gradients:
            raise TensorDiffError("gradients are recorded for torch only; dump those of JAX")
        return jax.recording(model, directory, choice)
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        kind = type(model).__name__
        raise TensorDiffError(f"record needs a torch.nn.Module or a Flax module, not a {kind}")
    from tensordiff._capture.compiled.recording import recording

    return recording(model, directory, choice, gradients)


def replay(
    model: Any, recording: Any, *, out: Folder, **options: Unpack[Keywords]
) -> AbstractContextManager[None]:
    """Within the block, run a torch model in float32 on the values of another run's `recording`.

    Each module's inputs and outputs are written to `out`, and then overwritten by the other run's,
    so that no error travels. `compare(expected=out, actual=recording, trace=True)` then names
    every faulty module. Where names differ, give pairing options such as `align=True`.
    """
    require("torch", "torch")
    from tensordiff._capture.compiled.recording import replaying

    return replaying(model, recording, out, options)


def compare_models(
    *,
    expected: Any,
    actual: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    gradients: bool = False,
    **options: Unpack[Keywords],
) -> Report:
    """Call two torch models or functions on the same arguments, and judge each module alone.

    The report's `divergences` lists every faulty module. Float arguments are cast to each model's
    dtype and moved to its device. Compiled code is judged as it runs, and `gradients=True` judges
    the backward pass too. The models are not changed. Options are those of `compare`.
    """
    require("torch", "torch")
    from tensordiff._capture import comparing

    if not isinstance(args, list | tuple):
        raise TensorDiffError(f"args must be a tuple, such as (x,), not a {type(args).__name__}")
    given = tuple(args), dict(kwargs or {})
    return Report._of(comparing.compare_models(expected, actual, given, gradients, options))


def dump(
    value: Any,
    directory: Folder,
    name: str = "",
    step: int | None = None,
    *,
    format: Literal["safetensors", "npy"] = "safetensors",
) -> None:
    """Add a tensor, a nest or a module's parameters to a recording, under the key `step/name`."""
    from tensordiff._capture.record.jax import when_known
    from tensordiff._capture.record.writer import writing

    def write(known: Any) -> None:
        with writing(directory, fresh=False) as writer:
            writer.write(keys.join("" if step is None else str(step), name), known, format)

    if format not in ("safetensors", "npy"):
        raise TensorDiffError(f"format must be 'safetensors' or 'npy', not {format!r}")
    when_known(value, write)


def fingerprint(
    value: Any,
    out: Folder,
    dtype: Any = None,
    *,
    include: Globs = (),
    exclude: Globs = (),
    dequantize: bool = False,
    consolidate: bool = False,
) -> None:
    """Write a `.tdfp` file of under 2 KiB a tensor, which stands in for `value` in `compare`.

    `value` is a path, a module, a nest, or (name, tensor) pairs. `dtype` rounds its floats first.
    """
    from tensordiff._commands.fingerprint import write_fingerprint

    given = {
        "include": include,
        "exclude": exclude,
        "dequantize": dequantize,
        "consolidate": consolidate,
    }
    write_fingerprint(value, os.fspath(out), dtype, Options(**checked_options(given)))


def hist(
    source: Any,
    other: Any = None,
    *,
    out: Folder,
    bins: int = 100,
    attributes: Globs = (),
    include: Globs = (),
    exclude: Globs = (),
    raw: Globs = (),
    dequantize: bool = False,
) -> dict[str, Path]:
    """Write a PNG histogram of each tensor of a path, module or nest; returns the files by key."""
    from tensordiff._commands.histograms import draw_histograms

    globs = {"attributes": attributes, "include": include, "exclude": exclude, "raw": raw}
    selection = {**globs, "dequantize": dequantize}
    drawn = draw_histograms(
        [source] if other is None else [source, other], os.fspath(out), bins, selection
    )
    if drawn.errors:
        raise TensorDiffError(drawn.errors[0])
    return drawn.files
