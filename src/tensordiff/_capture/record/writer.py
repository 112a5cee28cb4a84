"""Appends to a recording: each tensor's file first, then its line in the manifest."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._formats import recording
from tensordiff._loading.load import dump_of_object
from tensordiff._model.calls import Call
from tensordiff._model.dump import Fault
from tensordiff._outcome.codes import Code, Form
from tensordiff._outcome.notices import Notice, in_form
from tensordiff._storage.local import FileSource
from tensordiff._storage.output import file_name_for, local_output, make_folder, refuse_read_only
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .manifest import BusyError, ManifestFile
from .ranks import Rank, own_rank, shares_folder

Format = Literal["safetensors", "npy"]
_IN_SAFETENSORS = (
    *("bool", "float16", "float32", "float64", "complex64", "bfloat16"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_ADVICE = "delete it, or choose another folder"
_lock = threading.RLock()
_writers: dict[str, Writer] = {}


class Writer:
    """It has the manifest to itself from its first user's `enter` to its last one's `leave`."""

    def __init__(self, folder: str, rank: Rank | None, fresh: bool) -> None:
        self._folder = folder
        self._manifest = ManifestFile(os.path.join(folder, recording.MANIFEST))
        self._rank, self._must_be_first = rank, fresh
        self._keys: set[str] = set()
        self._earlier: set[str] = set()  # those of other runs and processes
        self._files: dict[tuple[object, ...], str] = {}  # by content
        self._repeats: dict[str, int] = {}
        self._told: set[Notice] = set()
        self._file_prefix = ""
        self._noted: Mapping[str, Any] = {}
        self._users, self._is_new, self._has_run, self._is_broken = 0, True, False, False

    def can_go_on(self, fresh: bool) -> bool:
        """Whether the folder still holds the recording that this writer knows."""
        if self._manifest.process != os.getpid():
            return False
        if self._users or self._manifest.is_as_we_left_it:
            return not (fresh and self._has_run)
        return not fresh and self._manifest.has_grown

    def enter(self, fresh: bool) -> None:
        if not self._users:
            with _failures(self._folder):
                if not (self._is_new and self._begin()):
                    self._take_turn()
        self._is_new = False
        self._has_run |= fresh
        self._users += 1

    def leave(self, is_cut_short: bool) -> None:
        self._is_broken |= is_cut_short
        self._users -= 1
        if not self._users:
            with _failures(self._folder):
                try:
                    if self._is_broken:
                        self._manifest.mark_incomplete()
                    else:
                        self._manifest.mark_complete()
                finally:
                    self._manifest.end_turn()

    def _begin(self) -> bool:
        """False if there is a recording to add to."""
        make_folder(self._folder)
        header, rank = {"format": recording.FORMAT, "version": recording.VERSION}, self._rank
        header |= {"rank": rank.number, "world": rank.world} if rank else {}
        if self._manifest.begin(header):
            return True
        if rank and shares_folder(self._folder, rank):
            name = recording.manifest_of_rank(rank.number)
            self._manifest = ManifestFile(os.path.join(self._folder, name))
            self._file_prefix = f"rank{rank.number}-"
            if self._manifest.begin(header):
                return True
        if self._must_be_first:  # the folder was vacant a moment ago
            raise BusyError
        return False

    def _take_turn(self) -> None:
        refuse_read_only(self._folder)
        refuse_read_only(self._manifest.path)
        self._manifest.take_turn()
        try:
            if not self._manifest.is_as_we_left_it:
                found = recording.read_manifest(FileSource(self._manifest.path))
                if not found.is_complete:
                    raise TensorDiffError(f"{self._folder}: its recording is incomplete; {_ADVICE}")
                self._earlier = {e["key"] for e in found.events if "key" in e} - self._keys
        except BaseException:
            self._manifest.end_turn()
            raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Once a write has failed the recording lacks something, whatever is added later."""
        try:
            with _lock, _failures(self._folder):
                yield
        except BaseException:
            self._is_broken = True
            raise

    def append(self, event: dict[str, Any]) -> None:
        with self._writing():
            self._manifest.append(event)

    def tell(self, notice: Notice) -> None:
        """Each once."""
        with _lock:
            if notice not in self._told:
                self._told.add(notice)
                self.append(recording.encode_notice(notice))

    def note(self, text: str) -> None:
        self.tell(Notice(Code.NOTE, text))

    @contextmanager
    def noting(self, fields: Mapping[str, Any]) -> Iterator[None]:
        """The keys that are written in the block get these fields too."""
        before, self._noted = self._noted, {**self._noted, **fields}
        try:
            yield
        finally:
            self._noted = before

    def store_aside(self, name: str, tensor: Any) -> str:
        """Returns the file of a tensor that has no key of its own."""
        (item,) = dump_of_object(tensor, with_attributes=False).items.values()
        with self._writing():
            return self._store(name, item.leaf, "safetensors")["file"]

    def unused(self, name: str) -> str:
        """`name` at its first use; then `name#2`, `name#3`..."""
        with _lock:
            self._repeats[name] = count = self._repeats.get(name, 0) + 1
        return name if count == 1 else f"{name}#{count}"

    def write(
        self, prefix: str, value: Any, preferred: Format = "safetensors", call: Call | None = None
    ) -> None:
        """Every leaf of a nest, under `prefix`."""
        dump = dump_of_object(value, prefix, with_attributes=False)
        items = dump.items.values()
        for item in items:
            if isinstance(item.leaf, Fault):
                raise TensorDiffError(f"{item.key}: {item.leaf.cause}")
            if item.key in self._earlier:
                raise TensorDiffError(
                    f"{self._folder}: an earlier run recorded {item.key} there, or another process"
                    f" did; {_ADVICE}"
                )
        for notice in in_form(Form.WARNING, dump.notices):
            if call is None or notice.code is not Code.ATTRIBUTES_LEFT_OUT:
                self.tell(notice)
        with self._writing():
            for item in items:
                key = item.key
                while key in self._keys:
                    key = self.unused(item.key)
                self._keys.add(key)
                event = {"key": key, **self._store(key, item.leaf, preferred), **self._noted}
                self.append(event | recording.encode_call(call) if call else event)

    def _store(self, key: str, leaf: Any, preferred: Format) -> dict[str, Any]:
        if not isinstance(leaf, Tensor):
            return recording.encode_value(leaf)
        array = leaf.numpy()
        has_npy_type = array.dtype.type.__module__ == "numpy"
        suffix = "safetensors" if leaf.dtype in _IN_SAFETENSORS else "npy"
        suffix = preferred if has_npy_type and preferred == "npy" else suffix
        if suffix == "npy" and not has_npy_type:
            self.note(f"{leaf.dtype} fits no file format, and is stored as float32")
            array = array.astype(np.float32)
        if array.dtype.kind in "OT":
            array = array.astype(str)
        digest = hashlib.sha256(
            array.reshape(-1).view(np.uint8).data if array.nbytes else b""
        ).digest()
        content = array.dtype, array.shape, suffix, digest
        if content in self._files:
            return {"file": self._files[content]}
        self._manifest.check_turn()
        number = len(self._earlier) + len(self._keys)
        name = f"{self._file_prefix}{number:06d}-{file_name_for(key)}.{suffix}"
        _save(os.path.join(self._folder, name), array)
        self._files[content] = name
        return {"file": name}


def _save(path: str, array: Array) -> None:
    file = open(path, "xb")  # noqa: SIM115 (only a file that this made may be removed)
    try:
        with file:
            if path.endswith(".npy"):
                np.save(file, array)
            else:
                from safetensors.numpy import save

                file.write(save({keys.BARE_KEY: array}))
    except BaseException:
        os.unlink(path)
        raise


@contextmanager
def _failures(folder: str) -> Iterator[None]:
    try:
        yield
    except (BusyError, FileExistsError):
        raise TensorDiffError(
            f"{folder}: another process is recording there, or was stopped while it did;"
            " give each process its own folder, or set RANK and WORLD_SIZE"
        ) from None
    except (OSError, FormatError) as error:
        raise TensorDiffError(f"{folder}: cannot record there: {cause_of(error)}") from None


@contextmanager
def writing(location: str | os.PathLike[str], fresh: bool) -> Iterator[Writer]:
    """The folder's writer. The recording is complete when its last user leaves without error.

    `fresh` is for a whole run: it refuses an earlier run's folder, or another process's.
    """
    folder = os.path.realpath(local_output(location))
    with _lock:
        writer = _writers.get(folder)
        if writer is None or not writer.can_go_on(fresh):
            rank = own_rank()
            _check_vacant(folder, fresh, rank)
            writer = Writer(folder, rank, fresh)
        try:
            writer.enter(fresh)
        except BaseException:
            if writer is _writers.get(folder):  # it has missed what another process wrote
                del _writers[folder]
            raise
        _writers[folder] = writer
    is_cut_short = fresh
    try:
        yield writer
        is_cut_short = False
    finally:
        with _lock:
            writer.leave(is_cut_short)


def _check_vacant(folder: str, fresh: bool, rank: Rank | None) -> None:
    with _failures(folder):
        names = os.listdir(folder) if os.path.lexists(folder) else []
    if rank and recording.MANIFEST in names and shares_folder(folder, rank):
        if recording.manifest_of_rank(rank.number) not in names:
            return
    if names and (fresh or recording.MANIFEST not in names):
        raise TensorDiffError(f"{folder}: it is not empty, and nothing is overwritten; {_ADVICE}")
