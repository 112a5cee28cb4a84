"""The built-in formats. Their names and magic are here, so a parser is imported only when used."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from tensordiff._conventions.files import MANIFEST
from tensordiff._tensor.source import Source

from .interface import FolderReader, Reader

Sniff = Callable[[Source, bytes], bool]

NPY_MAGIC = b"\x93NUMPY"
GGUF_MAGIC = b"GGUF"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
FINGERPRINT_MAGIC = b"TDFP\r\n\0\0"
ORBAX_TREE, ORBAX_ABOUT = "_METADATA", "_CHECKPOINT_METADATA"


def _from(module: str, function: str = "read") -> Callable[..., Any]:
    """That function of a module of this package, which is imported at its first call."""

    def call(*args: Any) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*args)

    return call


def _starting_with(magic: bytes) -> Sniff:
    return lambda source, head: head.startswith(magic)


def is_safetensors(source: Source, head: bytes) -> bool:
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")


def _is_hdf5(source: Source, head: bytes) -> bool:
    return head.startswith(HDF5_MAGIC) or (source.size >= 520 and source.read(512, 8) == HDF5_MAGIC)


def _unless_json(sniff: Sniff) -> Sniff:
    """Most model folders hold a config, and no pickle or zip archive begins as it does."""
    return lambda source, head: not head.startswith(b"{") and sniff(source, head)


NPY = Reader(
    "npy", _from("numpy", "read_npy"), (".npy",), _starting_with(NPY_MAGIC), untyped_arrays=True
)
SAFETENSORS = Reader("safetensors", _from("safetensors"), (".safetensors",), is_safetensors)
TORCH = Reader(
    "torch",
    _from("torch.files"),
    (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".pt2"),
    _unless_json(_from("torch.files", "sniff")),
)
RECORDING = Reader("recording", _from("recording"), filenames=(MANIFEST,), gathers=True)
FINGERPRINT = Reader(
    "fingerprint", _from("fingerprint"), (".tdfp",), _starting_with(FINGERPRINT_MAGIC)
)

# Where the name does not tell, the first that knows the content gets the file.
READERS = (
    Reader(
        "shard index",
        _from("shard_index"),
        tuple(f".{kind}.index.json" for kind in ("safetensors", "bin", "pt", "pth")),
        gathers=True,
    ),
    NPY,
    SAFETENSORS,
    TORCH,
    Reader(
        "npz",
        _from("numpy", "read_npz"),
        (".npz",),
        _unless_json(_from("numpy", "is_npz")),
        untyped_arrays=True,
    ),
    Reader("ONNX model", _from("onnx.model", "read_model"), (".onnx",), gathers=True),
    Reader(
        "ONNX tensor",
        _from("onnx.model", "read_tensor_file"),
        (".tensorproto", ".pb"),
        gathers=True,
    ),
    Reader("OneFlow", _from("oneflow"), filenames=("out",), gathers=True, named_by_folder=True),
    RECORDING,
    Reader(
        "distributed checkpoint",
        _from("torch.distributed"),
        filenames=(".metadata", "__0.metadata"),
        gathers=True,
    ),
    Reader("distributed checkpoint", _from("torch.distributed", "read_stray_shard"), (".distcp",)),
    Reader("GGUF", _from("gguf"), (".gguf",), _starting_with(GGUF_MAGIC), gathers=True),
    Reader("HDF5", _from("hdf5"), (".h5", ".hdf5"), _is_hdf5),
    FINGERPRINT,
    Reader("Flax msgpack", _from("flax"), (".msgpack",)),
    Reader("joblib", _from("joblib"), (".joblib",)),
)
FOLDER_READERS = (
    FolderReader(
        "Orbax", _from("stores", "read_orbax"), (ORBAX_TREE, ORBAX_ABOUT, "manifest.ocdbt")
    ),
    FolderReader("Zarr", _from("stores", "read_zarr"), (".zarray", ".zgroup", "zarr.json")),
)
