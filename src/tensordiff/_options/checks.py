"""Turns flags, keywords or a config's defaults into checked fields of Options."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensordiff._base.errors import TensorDiffError

from .options import Spec, flag, specs

_BY_FLAG = specs()
_BY_FIELD = {name.removeprefix("no_"): spec for name, spec in _BY_FLAG.items()}


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """None means not given."""
    result: dict[str, Any] = {}
    for name, value in given.items():
        if name not in _BY_FIELD and name not in _BY_FLAG:
            raise TensorDiffError(f"unknown option {name!r}{did_you_mean(name, _BY_FIELD)}")
        if value is not None:
            field = name.removeprefix("no_")
            value = _checked(flag(field), _BY_FIELD[field], value)
            value = value if field == name else not value
            if result.setdefault(field, value) != value:
                raise TensorDiffError(f"{field} and no_{field} contradict each other; give one")
    return result


def _checked(name: str, spec: Spec, value: Any) -> Any:
    match spec.kind:
        case "whole" | "number":
            return _checked_number(name, spec, value)
        case "switch" if not isinstance(value, bool):
            raise TensorDiffError(f"{name} must be true or false, not {value!r}")
        case "text" | "path":
            if not isinstance(value, str | os.PathLike) or "\0" in str(value):
                raise TensorDiffError(f"{name} must be text, not {value!r}")
            return os.fspath(value)
        case "texts":
            texts = (value,) if isinstance(value, str) else value
            if not isinstance(texts, list | tuple) or not all(isinstance(t, str) for t in texts):
                raise TensorDiffError(f"{name} must be text or a list of texts, not {value!r}")
            return tuple(texts)
    return value


def _checked_number(name: str, spec: Spec, value: Any) -> float:
    is_whole = spec.kind == "whole"
    is_number = hasattr(value, "__index__" if is_whole else "__float__") and type(value) is not bool
    if not is_number or not spec.low <= value <= spec.high or _is_huge(value):
        number = "a whole number" if is_whole else "a finite number"
        span = f"from {spec.low} to {spec.high}" if spec.high < math.inf else "of 0 or more"
        raise TensorDiffError(f"{name} must be {number} {span}, not {value!r}")
    return int(value) if is_whole else float(value)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), 1)
    return f" (did you mean {close[0]}?)" if close else ""


def _is_huge(number: Any) -> bool:
    # A NumPy float32 would cast the bound to its own type, and overflow.
    return bool((number if isinstance(number, int) else float(number)) > 1e308)
