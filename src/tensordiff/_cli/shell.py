"""The Python shell of -i."""

from __future__ import annotations

import code
import contextlib
import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensordiff._api.functions import Loaded
from tensordiff._api.report import Report
from tensordiff._base.errors import TensorDiffError
from tensordiff._loading.load import load_dump
from tensordiff._model.comparison import Comparison
from tensordiff._model.dump import Annotated, Dump
from tensordiff._model.listing import Listing
from tensordiff._options.options import Options
from tensordiff._tensor.tensor import Tensor


class Record(dict[Any, Any]):
    """An object of a class that was not imported: its fields, as items and as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _in_memory(tensor: Tensor) -> Any:
    if tensor.element_type.numeric and importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        if tensor.element_type.bits >= 8 and (dtype := getattr(torch, tensor.dtype, None)):
            stored = np.array(tensor.read(0, tensor.size))
            return torch.from_numpy(stored).view(dtype).reshape(tensor.shape)
    return tensor.numpy()


def _materialized(node: Any, wanted: set[int]) -> Any:
    """Tensors that are not selected, or have no data, stay lazy."""
    if isinstance(node, Annotated):
        data = _materialized(node.data, wanted)
        return Record(data) if isinstance(data, dict) else data
    if isinstance(node, dict):
        return {key: _materialized(child, wanted) for key, child in node.items()}
    if isinstance(node, list):
        return [_materialized(child, wanted) for child in node]
    with contextlib.suppress(TensorDiffError):
        return _in_memory(node) if isinstance(node, Tensor) and id(node) in wanted else node
    return node


def _interact(names: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):
        import readline
        import rlcompleter

        readline.set_completer(rlcompleter.Completer(names).complete)
        readline.parse_and_bind("tab: complete")
    # exit() must not replace the verdict's exit code.
    with contextlib.suppress(SystemExit):
        code.interact(f"Defined: {', '.join(names)}", local=names, exitmsg="")


def open_on_checkpoint(dump: Dump, listing: Listing) -> None:
    listed = {entry.side.key for entry in listing.entries}
    wanted = {id(item.leaf) for key, item in dump.items.items() if key in listed}
    files = _materialized(dump.roots, wanted)
    _interact({"checkpoint": next(iter(files.values())) if len(files) == 1 else files})


def open_on_comparison(
    expected: str, actual: str, flags: Mapping[str, Any], comparison: Comparison
) -> None:
    options = Options(raw=tuple(flags["raw"]), dequantize=flags["dequantize"])
    sides = {
        name: Loaded(load_dump(path, options))
        for name, path in (("expected", expected), ("actual", actual))
    }
    _interact({**sides, "report": Report._of(comparison)})
