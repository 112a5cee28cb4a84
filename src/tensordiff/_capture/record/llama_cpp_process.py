"""The process in which llama.cpp runs. Its request is on stdin, and its answer goes to a file."""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import sys
from collections import Counter
from typing import Any

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted
from tensordiff._conventions.llama_cpp import CACHE_PREFIX
from tensordiff._model.calls import Call

from . import precision
from .ggml import DTYPES, Node, logical, precision_of
from .writer import Writer, writing

_LOG_ERROR = 4
_WEIGHTS_BUFFER = 1
_IS_COMPUTED = 16  # the graph also holds branches that this batch does not take
_UNKNOWN_RELEASE = (
    "tensordiff cannot read the graphs of this release of llama-cpp-python:"
    " pip install llama-cpp-python==0.3.38"
)
_NODE = ctypes.POINTER(Node)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "ggml_get_name": (ctypes.c_void_p, _NODE),
    "ggml_nbytes": (ctypes.c_size_t, _NODE),
    "ggml_type_name": (ctypes.c_char_p, ctypes.c_int),
    "ggml_backend_buffer_get_usage": (ctypes.c_int, ctypes.c_void_p),
    "ggml_backend_tensor_get": (None, _NODE, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t),
}


class _GaveUpError(Exception):
    """llama.cpp has logged why. The message is what it could not do."""


class _Observer:
    """llama.cpp's eval callback, which writes each node as soon as it is computed."""

    def __init__(self, llama: Any) -> None:
        folder = llama.llama_cpp._base_path
        self._ggml = llama._ctypes_extensions.load_shared_library("ggml-base", folder)
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(self._ggml, name)
            function.restype, function.argtypes = result, arguments
        self.writer: Writer | None = None
        self.error: Exception | None = None
        self.count = self.undecoded = 0
        self._weights: dict[str, str] = {}
        self._cache: set[str] = set()

    def __call__(self, address: int, is_question: bool, _: object) -> bool:
        if not is_question and self.writer and not self.error:
            try:
                self._save(Node.from_address(address), self.writer)
            except Exception as error:  # ctypes would print it and go on
                self.error = error
        return self.error is None

    def _kind(self, node: Node) -> str:
        return self._ggml.ggml_type_name(node.type).decode()

    def _is_stored(self, node: Node) -> bool:
        """Whether it is a weight or the cache, or a view of one. Their types are noted."""
        base = node.view_src.contents if node.view_src else node
        if base.op or not base.buffer:
            return False
        name = base.name.decode(errors="replace")
        if name.startswith(CACHE_PREFIX):
            self._cache.add(self._kind(base))
        elif self._ggml.ggml_backend_buffer_get_usage(base.buffer) == _WEIGHTS_BUFFER:
            self._weights[name] = self._kind(base)
        else:
            return False
        return True

    def _save(self, node: Node, writer: Writer) -> None:
        if self._ggml.ggml_get_name(node) != ctypes.addressof(node) + Node.name.offset:
            raise TensorDiffError(_UNKNOWN_RELEASE)
        if not node.flags & _IS_COMPUTED:
            return
        sources = [source.contents for source in node.src if source]
        for source in sources:
            self._is_stored(source)
        if self._is_stored(node) or 0 in node.ne:
            return
        if (kind := self._kind(node)) not in DTYPES:
            self.undecoded += 1
            return
        memory = np.empty(self._ggml.ggml_nbytes(node), np.uint8)
        self._ggml.ggml_backend_tensor_get(node, memory.ctypes.data, 0, memory.size)
        name = node.name.decode(errors="replace").strip() or "node"
        with writer.noting(precision.field(precision_of(map(self._kind, [node, *sources])))):
            writer.write(name, logical(memory, kind, node.ne, node.nb))
        self.count += 1

    @property
    def types(self) -> str:
        tally = Counter(self._weights.values()).most_common()
        weights = ", ".join(f"{count} {kind}" for kind, count in tally)
        return (
            f"llama.cpp's weights: {weights}; its cache: {', '.join(sorted(self._cache)) or 'none'}"
        )


def _load(llama: Any, path: str, inputs: str, ids: list[int]) -> tuple[Any, int]:
    """The model, and the size of its vocabulary."""
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
    if not model:
        raise _GaveUpError("load")
    if llama.llama_model_has_encoder(model):
        raise TensorDiffError(f"{path}: it has an encoder, and only decoders can be recorded")
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    for token in ids:
        if not 0 <= token < words:
            raise TensorDiffError(
                f"{inputs}: the id {token} is outside the vocabulary, which has {words} tokens"
            )
    return model, words


def _batch(llama: Any, ids: list[int]) -> Any:
    """One sequence, with the logits of every token."""
    batch = llama.llama_batch_init(len(ids), 0, 1)
    batch.n_tokens = len(ids)
    for at, token in enumerate(ids):
        batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    return batch


def _record(llama: Any, model: str, inputs: str, ids: list[int], out: str) -> dict[str, Any]:
    loaded, words = _load(llama, model, inputs, ids)
    observer, notes = _Observer(llama), []
    settings = llama.llama_context_default_params()
    settings.cb_eval = callback = llama.ggml_backend_sched_eval_callback(observer)
    settings.n_threads = settings.n_threads_batch = min(settings.n_threads, os.cpu_count() or 1)
    if len(ids) > settings.n_ubatch:  # each micro-batch would run the graph anew
        notes.append(f"llama.cpp's micro-batch was raised from {settings.n_ubatch} to {len(ids)}")
    for name in ("n_ctx", "n_batch", "n_ubatch"):
        setattr(settings, name, max(getattr(settings, name), len(ids)))
    if not (context := llama.llama_init_from_model(loaded, settings)):
        raise _GaveUpError("load")
    if not llama.llama_get_memory(context):
        raise TensorDiffError(f"{model}: it is not a decoder, and only decoders can be recorded")
    with writing(out, fresh=True) as writer:
        writer.append({"keeps_cache": True})
        writer.write("input_ids", np.array([ids], np.int64), call=Call("", "input"))
        observer.writer = writer
        status = llama.llama_decode(context, _batch(llama, ids))
        if observer.error:
            raise observer.error
        if status or not (logits := llama.llama_get_logits(context)):
            raise _GaveUpError("run")
        if not observer.count:
            raise TensorDiffError(_UNKNOWN_RELEASE)
        result = np.ctypeslib.as_array(logits, (1, len(ids), words))
        writer.write("logits", result, call=Call("", "output"))
        if observer.undecoded:
            notes.append(f"not recorded: {counted(observer.undecoded, 'node')} of quantized types")
        notes.insert(0, observer.types)
        for note in notes:
            writer.note(note)
    llama.llama_free(context)
    del callback  # it had to outlive the context
    return {"count": observer.count + 2, "notes": notes}


def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        os.write(2, text)


def main(answer_path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a callback would swallow KeyboardInterrupt
    llama = importlib.import_module("llama_cpp")
    log = llama.llama_log_callback(_log_errors)
    llama.llama_log_set(log, None)
    try:
        answer = _record(llama, **json.load(sys.stdin))
    except _GaveUpError as error:
        answer = {"cannot": str(error)}
    except TensorDiffError as error:
        answer = {"error": str(error)}
    with open(answer_path, "w", encoding="utf-8") as file:
        json.dump(answer, file)


if __name__ == "__main__":
    main(sys.argv[1])
