"""From a path, a URL or an object in memory to a Dump."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from tensordiff._base import urls
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._conventions.files import SHARD_OFFSETS, ZERO_RANK
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Dump
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Staged, has_code
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.locate import locate
from tensordiff._tensor.source import Source

from .builder import DumpBuilder
from .files import FileReading
from .untyped import RawRules, type_untyped_arrays

MEMORY = "<memory>"
_DEFAULTS = Options()


def _dequantize(dump: Dump, options: Options) -> Staged[Dump]:
    if not options.dequantize:
        return Staged(dump)
    from tensordiff._quantized.dequantize import dequantize

    return dequantize(dump)


def _consolidate(dump: Dump, options: Options) -> Staged[Dump]:
    if not options.consolidate:
        return Staged(dump)
    from tensordiff._training.consolidate import consolidate

    dump.is_per_rank = False
    return consolidate(dump)


# Each takes the dump as the one before left it.
Stage = Callable[[Dump, Options], Staged[Dump]]
STAGES: tuple[Stage, ...] = (_consolidate, _dequantize)


def load_dump(
    given: Any, options: Options = _DEFAULTS, inputs: Inputs | None = None, reads_logs: bool = True
) -> Dump:
    """Reads headers only. A bad file inside a folder is noted; a bad argument raises."""
    return _staged(read_dump(given, options, inputs, reads_logs), options)


def decoded(dump: Dump, options: Options) -> Dump:
    """What `read_dump` gave, as these options have it. The dump itself stays as it is."""
    return _staged(dump.copy() if options.consolidate or options.dequantize else dump, options)


def read_dump(
    given: Any, options: Options = _DEFAULTS, inputs: Inputs | None = None, reads_logs: bool = True
) -> Dump:
    """With its ranks not joined, and its codes not decoded."""
    if isinstance(given, str | os.PathLike | Source):
        dump = _read(
            given if isinstance(given, Source) else os.fsdecode(given),
            options,
            inputs or Inputs(),
            reads_logs,
        )
    else:
        dump = dump_of_object(given)
    dump, notices = type_untyped_arrays(dump, options)
    dump.notices += notices
    dump.is_per_rank = (
        any(ZERO_RANK in file for file in dump.files)
        or has_code(Code.ONE_SHARD, dump.notices)
        or any(key.endswith(SHARD_OFFSETS) and "shard-" in key for key in dump.metadata)
    )
    return dump


def _staged(dump: Dump, options: Options) -> Dump:
    for stage in STAGES:
        dump, notices = stage(dump, options)
        dump.notices += notices
    return dump


def _read(location: str | Source, options: Options, inputs: Inputs, reads_logs: bool) -> Dump:
    raw_rules = RawRules(options.raw)
    name = urls.redacted(location) if isinstance(location, str) else location.name
    try:
        found, recheck = locate(location, inputs) if isinstance(location, str) else (location, None)
        builder = DumpBuilder(Dump(name, recheck=recheck))
        FileReading(builder, raw_rules, options.exclude).add(found, reads_logs)
        return builder.finish()
    except (TensorDiffError, OSError) as error:
        raise TensorDiffError(f"{name}: {cause_of(error)}") from error


def dump_of_object(value: Any, prefix: str = "", with_attributes: bool = True) -> Dump:
    from tensordiff._formats.pickles.live import LiveObjects

    builder, objects = DumpBuilder(Dump(MEMORY)), LiveObjects(with_attributes)
    root = objects.simplify(np.asarray(value) if isinstance(value, np.generic) else value)
    notices = list(dict.fromkeys(objects.notices))
    builder.add(Contents(root, ordered=True, _notices=notices), prefix, file=None, relative="")
    return builder.finish()
