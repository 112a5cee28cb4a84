"""Writes the fingerprint of a dump, a live model, or a stream of named tensors."""

from __future__ import annotations

import os
from collections.abc import ItemsView, Iterator
from typing import Any, NamedTuple

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, TensorDiffError
from tensordiff._fingerprint.measure import marks_of
from tensordiff._formats.fingerprint import encoded
from tensordiff._loading.load import dump_of_object, load_dump
from tensordiff._model.dump import Dump, Fault, Leaf
from tensordiff._options.options import Options
from tensordiff._outcome.notices import Notice, Skipped, skipped_files, warning_texts
from tensordiff._pairing.select import readable_items
from tensordiff._scan.jobs import Workers
from tensordiff._scan.workers import workers_for
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.output import PendingFile, refuse_inside
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.fingerprinted import Fingerprinted
from tensordiff._tensor.tensor import Tensor


class Written(NamedTuple):
    tensors: int
    size: int
    warnings: tuple[str, ...]
    skipped: tuple[Skipped, ...]


def _is_named(pair: Any) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)


def is_a_stream(value: Any) -> bool:
    is_listed = isinstance(value, list | tuple) and bool(value) and all(map(_is_named, value))
    return is_listed or isinstance(value, Iterator | ItemsView)


def _dumps(value: Any, options: Options, inputs: Inputs) -> Iterator[Dump]:
    """A stream gives one tensor at a time, and may reuse its memory for the next."""
    if not is_a_stream(value):
        yield load_dump(value, options, inputs)
        return
    if options.include or options.exclude or options.attributes:
        raise TensorDiffError("to select from a stream, filter it before it is given")
    for pair in value:
        if not _is_named(pair):
            raise TensorDiffError(
                f"a stream must give (name, tensor) pairs, not a {type(pair).__name__}"
            )
        yield dump_of_object(pair[1], pair[0], with_attributes=False)


def _rounded(tensor: Tensor, element: dtypes.DType | None) -> Tensor:
    is_other_float = tensor.element_type.kind == "float" and tensor.element_type != element
    return views.recast(tensor, element) if element and is_other_float else tensor


def _float_type(dtype: Any) -> dtypes.DType | None:
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    try:
        if (element := dtypes.named(name)).kind == "float":
            return element
    except FormatError:
        pass
    raise TensorDiffError(f"--dtype must be a float type, such as bfloat16, not {name}")


def _leaves(
    dump: Dump, element: dtypes.DType | None, options: Options, workers: Workers
) -> Iterator[tuple[str, Leaf]]:
    items, _ = readable_items(dump, options)
    tensors = {i.key: _rounded(i.leaf, element) for i in items if isinstance(i.leaf, Tensor)}
    yield from ((item.key, item.leaf) for item in items if item.key not in tensors)
    for (key, tensor), marks in zip(
        tensors.items(), marks_of(list(tensors.values()), workers), strict=True
    ):
        if isinstance(marks, Fault):
            raise TensorDiffError(f"{key}: {marks.cause}")
        yield key, Fingerprinted(tensor.shape, tensor.element_type, marks)
    if dump.recheck:
        dump.recheck()


def write_fingerprint(value: Any, out: str, dtype: Any, options: Options) -> Written:
    element, inputs, is_path = _float_type(dtype), Inputs(), isinstance(value, str | os.PathLike)
    if not out.lower().endswith(".tdfp"):  # which also keeps it from replacing other data
        raise TensorDiffError(f"{out}: the name of a fingerprint must end in .tdfp")
    refuse_inside(out, [os.fspath(value)] if is_path else [])
    os.makedirs(os.path.dirname(out) or ".", exist_ok=True)
    leaves: dict[str, Leaf] = {}
    notices: list[Notice] = []
    with (
        PendingFile(out, inputs) as file,
        workers_for(options, is_path and "://" in str(value)) as workers,
    ):
        for dump in _dumps(value, options, inputs):
            notices += dump.notices
            for key, leaf in _leaves(dump, element, options, workers):
                if leaves.setdefault(key, leaf) is not leaf:
                    raise TensorDiffError(f"{key} is given twice")
        if not leaves:
            raise TensorDiffError("there is nothing to fingerprint")
        warnings = warning_texts(notices)
        data = encoded({key: leaves[key] for key in sorted(leaves, key=keys.natural)}, warnings)
        file.write(data)
        file.commit()
    count = sum(isinstance(leaf, Tensor) for leaf in leaves.values())
    return Written(count, len(data), warnings, skipped_files(notices))
