"""Appends to a recording: each tensor's file first, then its line in the manifest."""

from __future__ import annotations

import hashlib
import json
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
from tensordiff._outcome.notices import in_form
from tensordiff._storage.local import FileSource
from tensordiff._storage.output import file_name_for
from tensordiff._tensor.tensor import Tensor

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
    def __init__(self, folder: str, rank: Rank | None) -> None:
        self._folder, self._manifest = folder, os.path.join(folder, recording.MANIFEST)
        self._keys: set[str] = set()
        self._earlier: set[str] = set()
        self._files: dict[tuple[object, ...], str] = {}  # by content
        self._repeats: dict[str, int] = {}
        self._warned: set[str] = set()
        self._file_prefix = ""
        self._noted: Mapping[str, Any] = {}
        self.users, self.broken, self.has_run = 0, False, False
        os.makedirs(folder, exist_ok=True)
        if self._begin(rank):
            return
        if rank and shares_folder(folder, rank):
            self._manifest = os.path.join(folder, recording.manifest_of_rank(rank.number))
            self._file_prefix = f"rank{rank.number}-"
            if self._begin(rank):
                return
        earlier = recording.read_manifest(FileSource(self._manifest))
        if not earlier.is_complete:
            raise TensorDiffError(f"{folder}: its recording is incomplete; {_ADVICE}")
        self._earlier = {event["key"] for event in earlier.events if "key" in event}
        self.stamp = self._stamp()

    def _begin(self, rank: Rank | None) -> bool:
        """False if the manifest is there already."""
        header = {"format": recording.FORMAT, "version": recording.VERSION}
        try:
            self.append(
                header | {"rank": rank.number, "world": rank.world} if rank else header, "x"
            )
        except FileExistsError:
            return False
        return True

    def _stamp(self) -> tuple[int, int]:
        status = os.stat(self._manifest)
        return status.st_size, status.st_mtime_ns

    @property
    def is_current(self) -> bool:
        """Nobody has deleted or changed the recording since our last line."""
        return os.path.exists(self._manifest) and self._stamp() == self.stamp

    def append(self, event: dict[str, Any], mode: str = "a") -> None:
        with open(self._manifest, mode, encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")
        self.stamp = self._stamp()

    def warn(self, text: str) -> None:
        with _lock:
            if text not in self._warned:
                self._warned.add(text)
                self.append({"warning": text})

    @contextmanager
    def noting(self, fields: Mapping[str, Any]) -> Iterator[None]:
        """The keys that are written in the block get these fields too."""
        self._noted = fields
        try:
            yield
        finally:
            self._noted = {}

    def store_aside(self, name: str, tensor: Any) -> str:
        """Returns the file of a tensor that has no key of its own."""
        (item,) = dump_of_object(tensor, with_attributes=False).items.values()
        return self._store(f"fed-{name}", item.leaf, "safetensors")["file"]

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
                    f"{self._folder}: an earlier run recorded {item.key} there; {_ADVICE}"
                )
        for notice in in_form(Form.WARNING, dump.notices):
            if call is None or notice.code is not Code.ATTRIBUTES_LEFT_OUT:
                self.warn(notice.text)
        with _lock:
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
            self.warn(f"{leaf.dtype} fits no file format, and is stored as float32")
            array = array.astype(np.float32)
        if array.dtype.kind in "OT":
            array = array.astype(str)
        digest = hashlib.sha256(
            array.reshape(-1).view(np.uint8).data if array.nbytes else b""
        ).digest()
        content = array.dtype, array.shape, suffix, digest
        if content in self._files:
            return {"file": self._files[content]}
        number = len(self._earlier) + len(self._keys)
        name = f"{self._file_prefix}{number:06d}-{file_name_for(key)}.{suffix}"
        path = os.path.join(self._folder, name)
        with open(path, "xb") as file:
            if suffix == "npy":
                np.save(file, array)
            else:
                from safetensors.numpy import save

                file.write(save({keys.BARE_KEY: array}))
        self._files[content] = name
        return {"file": name}


@contextmanager
def writing(location: str | os.PathLike[str], fresh: bool) -> Iterator[Writer]:
    """The folder's writer. The recording is complete when its last user leaves without error.

    `fresh` is for a whole run: it refuses an earlier run's folder, or another process's.
    """
    folder = os.path.realpath(location)
    with _lock:
        writer = _writers.get(folder)
        if writer is None or not writer.is_current:
            rank = own_rank()
            _check_vacant(folder, fresh, rank)
            try:
                writer = _writers[folder] = Writer(folder, rank)
            except (OSError, FormatError) as error:
                raise TensorDiffError(f"{folder}: cannot record there: {cause_of(error)}") from None
        elif fresh and writer.has_run:
            _check_vacant(folder, fresh)
        writer.has_run |= fresh
        writer.users += 1
    try:
        yield writer
    except BaseException:
        writer.broken |= fresh
        raise
    finally:
        with _lock:
            writer.users -= 1
    if not (writer.users or writer.broken):
        with _lock:
            writer.append({"complete": True})


def _check_vacant(folder: str, fresh: bool, rank: Rank | None = None) -> None:
    try:
        names = os.listdir(folder) if os.path.lexists(folder) else []
    except OSError as error:
        raise TensorDiffError(f"{folder}: cannot record there: {cause_of(error)}") from None
    if rank and recording.MANIFEST in names and shares_folder(folder, rank):
        if recording.manifest_of_rank(rank.number) not in names:
            return
    if names and (fresh or recording.MANIFEST not in names):
        raise TensorDiffError(f"{folder}: it is not empty, and nothing is overwritten; {_ADVICE}")
