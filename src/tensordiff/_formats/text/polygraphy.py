"""What Polygraphy's --save-outputs and --save-inputs write: JSON with arrays in base64."""

from __future__ import annotations

import base64
from typing import Any

from tensordiff._base.errors import FormatError, cause_of
from tensordiff._formats.built_in import NPY, TORCH
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Fault
from tensordiff._tensor.source import BytesSource

from .parsed import Document, Parsed

_CLASS = "polygraphy_class"
_ENCODED = {"ndarray": ("array", NPY), "Tensor": ("tensor", TORCH)}


def read(parsed: Parsed) -> Contents | None:
    """The runners' names and times are left out. A later iteration's keys begin with its number."""
    if not isinstance(parsed, Document):
        return None
    value = parsed.value
    if _class_of(value) == "RunResults":
        runners = [[each["outputs"] for each in results] for _, results in value["lst"]]
    elif isinstance(value, list) and value and all(map(_is_a_feed, value)):
        runners = [value]
    else:
        return None
    root = {}
    for runner, iterations in enumerate(runners):
        for iteration, arrays in enumerate(iterations):
            prefix = f"runner{runner}/" * (len(runners) > 1) + f"{iteration}/" * (iteration > 0)
            for name, array in arrays.items():
                if prefix + name in root:
                    raise FormatError(f"two of its outputs would be called {prefix + name}")
                root[prefix + name] = _decoded(array)
    return Contents(root, ordered=True)


def _class_of(value: Any) -> Any:
    return value.get(_CLASS) if isinstance(value, dict) else None


def _is_a_feed(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(_class_of, value.values()))


def _decoded(value: Any) -> Any:
    if _class_of(value) in ("LazyArray", "LazyNumpyArray"):
        value = value["values"]
    if (kind := _class_of(value)) not in _ENCODED:
        return Fault(f"it is a {kind or type(value).__name__} of Polygraphy, not an array")
    field, reader = _ENCODED[kind]
    try:
        contents = reader.read(BytesSource(base64.b64decode(value[field], validate=True)))
    except (FormatError, ValueError) as error:
        return Fault(f"its array cannot be read: {cause_of(error)}")
    return contents.root
