"""The call tree that transformers' `model_addition_debugger_context` writes.

Its values get the keys of a recording, in the order in which they were made.
"""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensordiff._base.errors import FormatError
from tensordiff._conventions.files import DEBUG_TREE_SUMMARY, WHOLE_DEBUG_TREE
from tensordiff._formats import safetensors
from tensordiff._formats.interface import Contents, Folder, parse_json
from tensordiff._model.dump import Fault
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.printed import Digits, PrintedTensor
from tensordiff._tensor.source import Source

from . import logs
from .decoding import whole_text
from .parsed import Document, Parsed

_FIGURES = ("mean", "std", "min", "max")
_SCIENTIFIC = Digits(significant=5)  # it sets sci_mode, and leaves the precision at 4


def read(parsed: Parsed) -> Contents | None:
    if not (isinstance(parsed, Document) and _is_a_tree(parsed.value)):
        return None
    return _Walk(parsed.source.sibling).contents_of(parsed.value)


def read_folder(folder: Folder) -> Contents:
    """It leaves the tensors of the layers that it prunes from the tree. They come last."""
    names = [name for name in folder.files if name.endswith(WHOLE_DEBUG_TREE) and "/" not in name]
    if names[1:]:
        raise FormatError("it holds the trees of several models; give one of them")
    tree = parse_json(whole_text(folder.files[names[0]], "JSON"))
    walk = _Walk(folder.files[names[0]].sibling)
    contents, model = walk.contents_of(tree), tree["module_path"]
    for name in folder.files:
        is_its_own = name.startswith((f"{model}.", f"{model}_")) and name.endswith(".safetensors")
        if is_its_own and name not in walk.files:
            walk.add(name.removesuffix(".safetensors").removeprefix(f"{model}."), walk.saved(name))
    summary = names[0].replace(WHOLE_DEBUG_TREE, DEBUG_TREE_SUMMARY)
    return replace(contents, claims=[*walk.files, names[0], *folder.files.keys() & {summary}])


def _is_a_tree(value: Any) -> bool:
    return isinstance(value, dict) and {"module_path", "inputs"} <= value.keys()


class _Walk:
    def __init__(self, sibling: Callable[[str], Source]) -> None:
        self._sibling, self._calls = sibling, Counter[str]()
        self._root: dict[str, Any] = {}
        self._has_only_figures = False
        self.files: set[str] = set()

    def contents_of(self, tree: dict[str, Any]) -> Contents:
        self._add_call(tree)
        text = f"it has only each tensor's {', '.join(_FIGURES)}; compare the *{WHOLE_DEBUG_TREE}"
        notice = Notice(Code.PARTLY_PRINTED, text, label="a summary has no values")
        notices = [notice] if self._has_only_figures else []
        return Contents(self._root, ordered=True, claims=sorted(self.files), _notices=notices)

    def add(self, key: str, leaf: Any) -> None:
        while key in self._root:
            key += "#"
        self._root[key] = leaf

    def _add_call(self, node: dict[str, Any]) -> None:
        module = node["module_path"].partition(".")[2]  # less the model's class
        self._calls[module] += 1
        repeat = f"#{self._calls[module]}" if self._calls[module] > 1 else ""
        prefix, inputs = f"{module}{repeat}." if module else "", node.get("inputs") or {}
        arguments = [*enumerate(inputs.get("args", ())), *inputs.get("kwargs", {}).items()]
        for at, (name, value) in enumerate(arguments):
            self._add_value(f"{prefix}input/{name}" if at else f"{prefix}input", value)
        for child in node.get("children", ()):
            self._add_call(child)
        if node.get("outputs") is not None:
            self._add_value(f"{prefix}output", node["outputs"])

    def _add_value(self, key: str, value: Any) -> None:
        if isinstance(value, dict) and {"shape", "dtype"} <= value.keys():
            self._add_tensor(key, value)
        elif isinstance(value, dict | list):
            for name, child in value.items() if isinstance(value, dict) else enumerate(value):
                self._add_value(f"{key}/{name}", child)
        elif value != "None":
            self.add(key, value)

    def _add_tensor(self, key: str, described: dict[str, Any]) -> None:
        value = described.get("value")
        if isinstance(value, str):
            self.add(key, self.saved(value))
            return
        if value is None:
            self._has_only_figures = True
            self.add(f"{key}/shape", f"{described['dtype']} {described['shape']}")
        else:
            self.add(key, tensor := _printed("\n".join(value), described))
            if not (isinstance(tensor, PrintedTensor) and tensor.gaps):
                return
        if all(name in described for name in _FIGURES):  # they see what the corners do not
            figures = [float(re.split("[(,)]", described[name])[1]) for name in _FIGURES]
            dtype = described["dtype"].removeprefix("torch.")
            self.add(
                f"{key}/{'_'.join(_FIGURES)}", PrintedTensor(np.array(figures), _SCIENTIFIC, dtype)
            )

    def saved(self, name: str) -> Any:
        self.files.add(posixpath.normpath(name))
        try:
            tensors = safetensors.read(self._sibling(name)).root
        except FormatError as error:
            return Fault(str(error))
        return tensors["data"] if list(tensors) == ["data"] else tensors


def _printed(text: str, described: dict[str, Any]) -> Any:
    """The printout lacks its shape, and often its dtype. Both stand beside it."""
    shape = ", ".join(re.findall("[0-9]+", described["shape"]))
    whole = f"{text.rstrip().removesuffix(')')}, dtype={described['dtype']}, size=({shape}))"
    try:
        return logs.tensors_in(whole).root
    except FormatError as error:
        return Fault(str(error))
