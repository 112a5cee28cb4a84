"""Writes the fingerprint of a dump, a live model, or a stream of named tensors."""

from __future__ import annotations

import os
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any, NamedTuple

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, TensorDiffError
from tensordiff._beside.choices import Choices
from tensordiff._beside.doubts import without_settled_doubts
from tensordiff._beside.prints import print_of
from tensordiff._beside.programs import digest_of_program
from tensordiff._fingerprint.measure import bands_of, marks_of
from tensordiff._formats.fingerprint import encoded
from tensordiff._loading.documents import METADATA
from tensordiff._loading.load import dump_of_object, load_dump
from tensordiff._model.abridged import abridged
from tensordiff._model.dump import Dump, Fault, Leaf, Packaging, Program
from tensordiff._model.original import Original
from tensordiff._options.options import Options
from tensordiff._outcome.notices import (
    Notice,
    left_out_counts,
    warning_texts,
)
from tensordiff._pairing.request import Request
from tensordiff._pairing.select import readable_items
from tensordiff._pairing.shards.consolidated import are_equal
from tensordiff._scan.jobs import Workers
from tensordiff._scan.workers import workers_for
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.output import PendingFile, local_output, refuse_inside
from tensordiff._tensor import dtypes, views
from tensordiff._tensor.fingerprinted import Fingerprinted
from tensordiff._tensor.printed import PrintedTensor
from tensordiff._tensor.tensor import Tensor


class Written(NamedTuple):
    tensors: int
    side_files: int
    size: int
    warnings: tuple[str, ...]
    left_out: Mapping[str, int]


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
        raise TensorDiffError("include and exclude do not apply to an iterator; filter it yourself")
    for pair in value:
        if not _is_named(pair):
            raise TensorDiffError(
                f"an iterator must yield (name, tensor) pairs, not a {type(pair).__name__}"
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


class _Gathering:
    """The parts of a fingerprint, from one dump or from each of a stream."""

    def __init__(self, element: dtypes.DType | None, options: Options, workers: Workers) -> None:
        self._element, self._options, self._workers = element, options, workers
        self.leaves: dict[str, Leaf] = {}
        self.metadata: dict[str, str] = {}
        self.original, self.notices = Original(), list[Notice]()

    def add(self, dump: Dump) -> None:
        items, of_selection = readable_items(dump, self._options, with_attributes=True)
        if twice := [item.key for item in items if item.key in self.leaves]:
            raise TensorDiffError(f"{twice[0]} is given twice")
        for item in items:
            if isinstance(item.leaf, PrintedTensor) and item.leaf.is_partial:
                raise TensorDiffError(
                    f"{item.key} is only partly printed, so it has no fingerprint"
                )
        self.leaves |= self._kept({item.key: item.leaf for item in items})
        self.notices += [*without_settled_doubts(dump.notices, self._request(dump)), *of_selection]
        original = self.original
        original.owners |= {item.key: item.owner for item in items if item.owner is not None}
        original.extras |= dump.extras
        for key, copies in dump.replicas.items():
            if key in self.leaves:
                first, *others = (kept := self._kept(copies)).values()
                if not all(are_equal(first, other) for other in others):
                    original.replicas[key] = kept
        self._add_what_is_beside(dump)
        if dump.recheck:
            dump.recheck()

    def _request(self, dump: Dump) -> Request:
        """So that the selection means what it means in a comparison."""
        return Request(dump, Dump(""), self._options, (), None)

    def _kept(self, leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
        tensors = {
            key: _rounded(leaf, self._element)
            for key, leaf in leaves.items()
            if isinstance(leaf, Tensor)
        }
        kept = {key: None if key in tensors else abridged(leaf) for key, leaf in leaves.items()}
        all_marks = list(marks_of(list(tensors.values()), self._workers))
        for (key, tensor), marks in zip(tensors.items(), all_marks, strict=True):
            if isinstance(marks, Fault):
                raise TensorDiffError(f"{key}: {marks.cause}")
            bands = marks.bands if tensor.is_fingerprint else bands_of(key, tensor, self._workers)
            kept[key] = Fingerprinted(
                tensor.shape, tensor.element_type, marks._replace(bands=bands)
            )
        return kept

    def _add_what_is_beside(self, dump: Dump) -> None:
        original, choices = self.original, Choices(self._request(dump))
        original.packaging = dump.packaging
        if not dump.all_side_files and not any(item.inner for item in dump.items.values()):
            # Each file is one array, so the keys already name the files.
            original.packaging = Packaging(formats=dump.packaging.formats)
        self.metadata |= {
            key: value
            for key, value in dump.metadata.items()
            if choices.is_selected(key, f"{METADATA}/{key}")
        }
        if any(file.remarks for file in dump.files.values()):
            from tensordiff._beside.remarks import not_in_a_fingerprint

            self.notices += not_in_a_fingerprint(self._request(dump))
        for key, program in dump.programs.items():
            if choices.is_selected(f"{key}/" if key else ""):
                original.programs[key] = Program(program.kind, None, digest_of_program(program))
        for path, source in dump.all_side_files.items():
            if choices.is_selected(path):
                original.file_prints |= print_of(path, source, self._element)


def write_fingerprint(value: Any, out: str, dtype: Any, options: Options) -> Written:
    element, inputs, is_path = _float_type(dtype), Inputs(), isinstance(value, str | os.PathLike)
    out = local_output(out)
    if not out.lower().endswith(".tdfp"):  # which also keeps it from replacing other data
        raise TensorDiffError(f"{out}: the name of a fingerprint must end in .tdfp")
    refuse_inside(out, [os.fspath(value)] if is_path else [])
    os.makedirs(os.path.dirname(out) or ".", exist_ok=True)

    with (
        PendingFile(out, inputs) as file,
        workers_for(options, is_path and "://" in str(value)) as workers,
    ):
        found = _Gathering(element, options, workers)
        for dump in _dumps(value, options, inputs):
            found.add(dump)
        if not found.leaves:
            raise TensorDiffError("there is nothing to fingerprint")
        leaves = {key: found.leaves[key] for key in sorted(found.leaves, key=keys.natural)}
        data = encoded(leaves, found.metadata, found.original, found.notices)
        file.write(data)
        file.commit()
    count = sum(isinstance(leaf, Tensor) for leaf in leaves.values())
    side_files, notices = len(found.original.file_prints), found.notices
    return Written(count, side_files, len(data), warning_texts(notices), left_out_counts(notices))
