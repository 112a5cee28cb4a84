"""Records every node of a GGUF model, with llama.cpp.

llama.cpp aborts on many a bad model and logs to stderr, so it runs in a process of its own.
"""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import numpy as np

from tensordiff._base.errors import TensorDiffError, missing_extra
from tensordiff._base.phrases import counted, some
from tensordiff._loading.load import load_dump
from tensordiff._model.dump import Dump, Fault
from tensordiff._storage.locate import local_input
from tensordiff._storage.output import refuse_inside
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

_IDS, _MASK = "input_ids", "attention_mask"
_RUNNER = [sys.executable, "-P", "-m", f"{__package__}.llama_cpp_process"]
_LONGEST_REASON = 400


def is_gguf(location: str) -> bool:
    """By its first bytes too, since Ollama's files have no suffix."""
    path = local_input(location)
    if path.lower().endswith(".gguf"):
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"


def token_ids(given: Dump) -> list[int]:
    """The one sequence among the inputs."""
    for file in given.unreadable.values():
        raise TensorDiffError(file.item.error)
    arrays: dict[str, Array] = {}
    for key, item in given.items.items():
        if isinstance(leaf := item.leaf, Fault):
            raise TensorDiffError(f"{given.name}: {leaf.cause}")
        arrays[key] = leaf.numpy() if isinstance(leaf, Tensor) else np.asarray(leaf)
    if len(arrays) == 1 and _MASK not in arrays:
        arrays = {_IDS: arrays.popitem()[1]}
    if problem := _problem_with(arrays):
        raise TensorDiffError(f"{given.name}: {problem}")
    return arrays[_IDS].reshape(-1).tolist()


def _problem_with(arrays: dict[str, Array]) -> str | None:
    if _IDS not in arrays:
        return f"it lacks the input {_IDS}; it has {some(list(arrays)) or 'no arrays'}"
    if spare := [name for name in arrays if name not in (_IDS, _MASK)]:
        return f"llama.cpp takes no {some(spare)}; it takes {_IDS}"
    ids, mask = arrays[_IDS], arrays.get(_MASK)
    if not ids.size:
        return f"{_IDS} is empty"
    if ids.dtype.kind not in "iu":
        return f"{_IDS} must be integers, and is {ids.dtype}"
    if ids.ndim == 2 and len(ids) > 1:
        return f"{_IDS} has {counted(len(ids), 'sequence')}; record one at a time, on both sides"
    if ids.ndim not in (1, 2):
        return f"{_IDS} must have the shape [T] or [1, T], and has {list(ids.shape)}"
    if mask is not None and mask.size != ids.size:
        return f"{_MASK} has the shape {list(mask.shape)}, and {_IDS} has {list(ids.shape)}"
    if mask is not None and not np.all(mask == 1):
        return f"{_MASK} marks padding, which llama.cpp lacks; leave those tokens out on both sides"
    return None


def _reason(log: bytes) -> str:
    """The first errors give the cause; those after them only say who gave up."""
    lines = [" ".join(line.split()) for line in log.decode(errors="replace").splitlines()]
    lines = [line for line in lines if line]
    if any(line.startswith("Traceback") for line in lines):
        lines = lines[-1:]
    return "; ".join(lines[:2])[:_LONGEST_REASON]


def record_gguf(model_location: str, inputs: str, out: str) -> tuple[int, list[str]]:
    """Returns how many values were recorded, and what the user should know of them."""
    model_path = local_input(model_location)
    refuse_inside(out, [model_path, inputs])
    ids = token_ids(load_dump(inputs))
    if not os.path.isfile(model_path):
        raise TensorDiffError(f"{model_path}: no such file")
    if importlib.util.find_spec("llama_cpp") is None:
        raise missing_extra("llama-cpp-python", "llama")
    with tempfile.TemporaryDirectory() as folder:
        answer_path = os.path.join(folder, "answer.json")  # a library may print to stdout
        request = {"model": model_path, "inputs": inputs, "ids": ids, "out": out}
        done = subprocess.run(
            [*_RUNNER, answer_path],
            input=json.dumps(request).encode(),
            capture_output=True,
            env=os.environ | {"GGML_NO_BACKTRACE": "1"},  # it would start a debugger
        )
        answer = {}
        if os.path.exists(answer_path):
            with open(answer_path, "rb") as file:
                answer = json.load(file)
    if "error" in answer:
        raise TensorDiffError(answer["error"])
    if "count" not in answer:
        reason = _reason(done.stderr) or f"it ended with the status {done.returncode}"
        verb = answer.get("cannot", "run")
        raise TensorDiffError(f"{model_path}: llama.cpp cannot {verb} it: {reason}")
    return answer["count"], answer["notes"]
