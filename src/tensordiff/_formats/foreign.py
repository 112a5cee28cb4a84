"""Weights in formats that are recognised and not read. They must never be skipped in a pass."""

from __future__ import annotations

import importlib
import posixpath
import re
from contextlib import suppress

from tensordiff._base.errors import FormatError
from tensordiff._base.patterns import regex
from tensordiff._storage import archive
from tensordiff._tensor.source import Source

from .damage import OPENVINO_GRAPH, head_of

_BY_FLATBUFFER_MARK = {
    b"TFL3": "a TFLite model",
    b"ORTM": "an ONNX Runtime .ort model",
    b"ET12": "an ExecuTorch program",
    b"FT01": "ExecuTorch data",
    b"PTMF": "a PyTorch Mobile model",
}
_BY_NAME = {
    r".*\.data-\d{5}-of-\d{5}": "a TensorFlow checkpoint",
    r"(saved_model|keras_metadata|fingerprint)\.pb|saved_model\.pbtxt": "a TensorFlow SavedModel",
    r".*\.(tflite|lite|litertlm)": "a TFLite model",
    r".*\.ort": "an ONNX Runtime .ort model",
    r".*\.onnx[._]data(_\d+)?": "ONNX external data without its model",
    r".*\.msgpack": "a msgpack file, such as Flax writes",
    r".*\.keras": "a Keras archive",
    r".*\.joblib": "a joblib file",
    r".*\.nemo": "a NeMo archive",
    r".*\.(engine|trt|plan)": "a TensorRT engine",
    r".*\.(mlmodel|espresso\.weights)": "a Core ML model",
    r".*\.(pdiparams|params|caffemodel|weights|t7|mat|ubj|cbm)": "weights of another framework",
    r".*\.(mnn|rknn|dlc|ggml|llamafile|pte|ptd)": "a model for another runtime",
}
_COMPRESSIONS = {
    b"\x1f\x8b": ("gzip", "gzip"),
    b"\xfd7zXZ\0": ("xz", "lzma"),
    b"\x5d\0\0": ("LZMA", "lzma"),
    b"BZh": ("bzip2", "bz2"),
    b"\x28\xb5\x2f\xfd": ("zstd", None),
    b"\x04\x22\x4d\x18": ("LZ4", None),
    b"7z\xbc\xaf\x27\x1c": ("7-Zip", None),
    b"Rar!\x1a\x07": ("RAR", None),
    b"\x78\x01": ("zlib", None),
    b"\x78\x5e": ("zlib", None),
    b"\x78\x9c": ("zlib", None),
    b"\x78\xda": ("zlib", None),
}
# Its format's version, then the length and name of a specification, such as `TransformerSpec`.
_CTRANSLATE2 = regex(rb"[\x02-\x20]\0\0\0[\x05-\x7f]\0[A-Za-z]\w{3,}\0")
_LEVELDB_TABLE = bytes.fromhex("57fb808b247547db")
_NEVER_WEIGHTS = regex(
    r".*\.(md|rst|txt|log|out|err|jsonl?|ya?ml|toml|cfg|ini|csv|tsv|py|sh|html|xml|rels|css|js"
    r"|png|jpe?g|svg|pdf)(\.\d+)?"
)


def foreign_kind(source: Source, was_refused: bool) -> str | None:
    """What the file is, if it is recognisably weights or could well hide them.

    If it `was_refused` by its reader, a zip archive is damaged and not foreign.
    """
    name, head = posixpath.basename(source.name).lower(), head_of(source)
    if is_stand_in(head):
        # Two stand-ins can have the same bytes, and the weights behind them were still not seen.
        return None
    if head[4:8] in _BY_FLATBUFFER_MARK:
        return _BY_FLATBUFFER_MARK[head[4:8]]
    if kind := foreign_kind_by_name(name):
        return kind
    if kind := _runtime_weights(source, name, head):
        return kind
    if (
        name.endswith(".index")
        and source.size > 8
        and source.read(source.size - 8, 8) == _LEVELDB_TABLE
    ):
        return "a TensorFlow checkpoint"
    if (
        name.endswith(".pb")
        and head.startswith(b"\n")
        and re.search(rb"\x12.(Const|Placeholder)", head)
    ):
        return "a TensorFlow graph"
    if head.startswith(b"\x80") and b"joblib.numpy_pickle" in source.read(
        0, min(source.size, 1 << 16)
    ):
        return "a joblib file"
    return (
        None if was_refused and head.startswith(archive.MAGIC) else _packed_kind(source, name, head)
    )


def _runtime_weights(source: Source, name: str, head: bytes) -> str | None:
    """Two runtimes save theirs as `.bin`, as torch does."""
    if not name.endswith(".bin") or head.startswith(archive.MAGIC):
        return None
    if _CTRANSLATE2.match(head):
        return "a CTranslate2 model"
    with suppress(FormatError, OSError):  # OpenVINO's are bare numbers, which its graph describes
        graph = source.sibling(posixpath.basename(source.name)[: -len("bin")] + "xml")
        if OPENVINO_GRAPH.search(head_of(graph)):
            return "the weights of an OpenVINO model"
    return None


def foreign_kind_by_name(name: str) -> str | None:
    return next(
        (kind for pattern, kind in _BY_NAME.items() if re.fullmatch(pattern, name.lower())), None
    )


def is_named_like_weights(name: str) -> bool:
    packed = re.fullmatch(r"(.*)\.(gz|xz|lzma|bz2|zst|lz4|7z|rar|tar|tgz)", name.lower())
    return bool(foreign_kind_by_name(name) or (packed and not _NEVER_WEIGHTS.fullmatch(packed[1])))


def is_never_weights(name: str) -> bool:
    return _NEVER_WEIGHTS.fullmatch(name.lower()) is not None


def is_stand_in(head: bytes) -> bool:
    return not head or head.startswith(b"version https://git-lfs")


def _packed_kind(source: Source, name: str, head: bytes) -> str | None:
    if is_tar(head):
        return "a tar archive"
    if head.startswith(archive.MAGIC):
        with suppress(FormatError, ValueError, NotImplementedError):
            if all(_NEVER_WEIGHTS.fullmatch(member.lower()) for member in archive.members(source)):
                return None
            return "a zip archive"
        return "a zip archive" if name.endswith(".zip") else None
    for magic, (compression, module) in _COMPRESSIONS.items():
        if head.startswith(magic) and not _is_text(head):
            if _NEVER_WEIGHTS.fullmatch(name.rpartition(".")[0]):
                return None
            inner = _decompressed_head(source, module) if module else b""
            if is_tar(inner):
                return f"a tar archive in {compression}"
            from .pickles.machine import starts_a_memo

            is_notes = _is_text(inner) and not starts_a_memo(inner)
            return None if is_notes else f"{compression} data"
    return None


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _is_text(head: bytes) -> bool:
    return bool(head) and not re.search(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]", head)


def _decompressed_head(source: Source, module: str) -> bytes:
    # Damage shows as each library's own kind of error; such a file is then taken for weights.
    with (
        suppress(Exception),
        source.open() as file,
        importlib.import_module(module).open(file) as inner,
    ):
        return bytes(inner.read(512))
    return b""
