"""What the user asked for. Fields carry the names of the flags."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from . import dtypes
from .errors import TensorDiffError


class Policy(NamedTuple):
    """How one entry is judged: the flags, overruled by the rules that match its key."""

    rtol: float | None = None
    atol: float | None = None
    int_atol: int = 0
    equal_nan: bool = True
    ignore_dtype: bool = False
    allow_missing: bool = False
    allow_unexpected: bool = False

    def overruled(self, given: Mapping[str, Any]) -> Policy:
        changes = {name: given[name] for name in self._fields if name in given}
        if given.get("exact"):
            changes = {"rtol": 0.0, "atol": 0.0, "int_atol": 0} | changes
        return self._replace(**changes)


@dataclass(frozen=True)
class Options:
    attributes: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    tensors_only: bool = False
    raw: tuple[str, ...] = ()

    rtol: float | None = None
    atol: float | None = None
    exact: bool = False
    int_atol: int = 0
    equal_nan: bool = True
    ignore_dtype: bool = False
    allow_missing: bool = False
    allow_unexpected: bool = False
    min_top1: float | None = None
    max_kl: float | None = None
    structure_only: bool = False
    fail_fast: bool = False
    config: str | None = None

    rename: tuple[str, ...] = ()
    rename_expected: tuple[str, ...] = ()
    auto_pair: bool = False
    shards: tuple[str, ...] = ()

    logits: tuple[str, ...] = ()
    top_k: int = 5
    tokenizer: str | None = None
    explain: bool = True
    trace: bool = False
    trace_threshold: float | None = None
    order: str | None = None
    baseline: Any = None
    mask: str | None = None

    jobs: int | None = None
    scheduler: str | None = None

    def check(self) -> None:
        """Refuse combinations in which an option would be silently without effect."""
        for name, others in _CONFLICTS.items():
            for other in others:
                if self._given(name) and self._given(other):
                    raise TensorDiffError(f"{flag(name)} cannot be combined with {flag(other)}")
        for name in ("trace_threshold", "order", "baseline", "mask"):
            if self._given(name) and not self.trace:
                raise TensorDiffError(f"{flag(name)} needs --trace")

    def allows(self, name: str) -> bool:
        """Whether that option could be added."""
        return not any(map(self._given, _CONFLICTS[name]))

    def _given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False

    @property
    def gated(self) -> bool:
        return self.min_top1 is not None or self.max_kl is not None

    @property
    def policy(self) -> Policy:
        given = {name: getattr(self, name) for name in (*Policy._fields, "exact")}
        given["ignore_dtype"] |= self.trace
        return Policy().overruled({name: v for name, v in given.items() if v is not None})

    @property
    def raw_rules(self) -> list[tuple[str, str]]:
        """(glob, dtype) for each --raw."""
        rules = []
        for text in self.raw:
            glob, _, dtype = text.rpartition("=") if "=" in text else (text, "", "bytes")
            if dtype != "bytes":
                try:
                    dtypes.named(dtype)
                except TensorDiffError as error:
                    raise TensorDiffError(f"--raw {text}: {error}") from None
            rules.append((glob, dtype))
        return rules


_CONFLICTS = {
    "exact": ("rtol", "atol"),
    "trace": ("exact", "rtol", "atol", "fail_fast", "structure_only"),
    "structure_only": ("min_top1", "max_kl"),
}
_TYPES = {field.name: str(field.type).removesuffix(" | None") for field in fields(Options)}
_NEGATED = {"no_equal_nan": "equal_nan", "no_explain": "explain"}
_RANGES = {"min_top1": (0, 1), "top_k": (1, 1000), "jobs": (1, 1024)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords, flags or a config's defaults as fields of Options. None means not given."""
    result = {}
    for name, value in given.items():
        if name not in _TYPES and name not in _NEGATED:
            raise TensorDiffError(f"unknown option {name!r}{did_you_mean(name, _TYPES)}")
        if value is not None:
            field = _NEGATED.get(name, name)
            value = _checked(field, value)
            result[field] = not value if name in _NEGATED else value
    return result


def _checked(name: str, value: Any) -> Any:
    kind = _TYPES[name]
    if kind in ("float", "int"):
        low, high = _RANGES.get(name, (0, math.inf))
        convertible = hasattr(value, "__index__" if kind == "int" else "__float__")
        if not convertible or isinstance(value, bool) or not low <= value <= high or value > 1e308:
            number = "a whole number" if kind == "int" else "a finite number"
            span = f"from {low} to {high}" if name in _RANGES else "of 0 or more"
            raise TensorDiffError(f"{flag(name)} must be {number} {span}, not {value!r}")
        return int(value) if kind == "int" else float(value)
    if kind == "bool" and not isinstance(value, bool):
        raise TensorDiffError(f"{flag(name)} must be true or false, not {value!r}")
    if kind == "str":
        if not isinstance(value, str | os.PathLike) or "\0" in str(value):
            raise TensorDiffError(f"{flag(name)} must be text, not {value!r}")
        return os.fspath(value)
    if kind.startswith("tuple"):
        texts = (value,) if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all(isinstance(t, str) for t in texts):
            raise TensorDiffError(f"{flag(name)} must be text or a list of texts, not {value!r}")
        return tuple(texts)
    return value


def did_you_mean(word: str, known: Any) -> str:
    import difflib

    close = difflib.get_close_matches(word, list(known), 1)
    return f" (did you mean {close[0]}?)" if close else ""
