"""What the user asked for. Each option is declared here, once.

Flags, their help, the keywords of the API and a config's defaults all follow from these fields.
A stage takes the group that it needs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.precisions import PRECISIONS
from tensordiff._base.records import NamedTuple

Texts = tuple[str, ...]
SIDES = ("expected", "actual")


class Spec(NamedTuple):
    """How an option is given. One that is true by default has a `--no-` flag."""

    kind: Literal["switch", "whole", "number", "text", "path", "texts", "dump"]
    help: str
    metavar: str = ""
    low: float = 0
    high: float = math.inf
    short: str = ""


def _switch(help: str, default: bool = False) -> Any:
    return field(default=default, metadata={"spec": Spec("switch", help)})


def _texts(metavar: str, help: str) -> Any:
    return field(default=(), metadata={"spec": Spec("texts", help, metavar)})


def _one(kind: Any, metavar: str, help: str, default: Any = None, **more: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(kind, help, metavar, **more)})


class Policy(NamedTuple):
    """How one entry is judged: the flags, overruled by the rules that match its key."""

    rtol: float | None = None
    atol: float | None = None
    int_atol: int = 0
    equal_nan: bool = True
    ignore_dtype: bool = False
    allow_missing: bool = False
    allow_unexpected: bool = False
    max_rel_l2: float | None = None
    min_cosine: float | None = None

    @property
    def has_norm_gates(self) -> bool:
        return self.max_rel_l2 is not None or self.min_cosine is not None

    @property
    def has_own_limits(self) -> bool:
        """Whether the user has said how far floats may differ."""
        return self.rtol is not None or self.atol is not None or self.has_norm_gates

    def overruled(self, given: Mapping[str, Any]) -> Policy:
        changes = {name: given[name] for name in self._fields if name in given}
        if given.get("exact") or not given.keys().isdisjoint(("rtol", "atol")):
            changes = {
                "max_rel_l2": None,
                "min_cosine": None,
            } | changes  # the later way to judge wins
        if given.get("exact"):
            changes = {"rtol": 0.0, "atol": 0.0, "int_atol": 0} | changes
        return self._replace(**changes)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Selecting:
    """Which entries are looked at."""

    attributes: Texts = _texts("A/B ...", "Only these keys and all below them.")
    include: Texts = _texts("GLOB", "Only keys that match; * is any text.")
    exclude: Texts = _texts("GLOB", "Leave out keys that match.")
    tensors_only: bool = _switch("Leave out plain values, such as lr and step.")
    raw: Texts = _texts(
        "GLOB[=DTYPE]", "Read headerless files or untyped arrays, as bytes or as DTYPE."
    )
    consolidate: bool = _switch("Join the per-rank files of DeepSpeed, FSDP and the like.")
    dequantize: bool = _switch("Decode quantized weights, and check them against their source.")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Judging:
    """How closely values must agree."""

    rtol: float | None = _one("number", "X", "Relative tolerance; by default, that of the dtype.")
    atol: float | None = _one("number", "X", "Absolute tolerance; by default, that of the dtype.")
    exact: bool = _switch("Set both tolerances to 0.")
    max_rel_l2: float | None = _one("number", "X", "Judge floats by their relative L2 error.")
    min_cosine: float | None = _one(
        "number", "X", "Judge floats by their cosine similarity.", high=1
    )
    int_atol: int = _one("whole", "N", "Let integers differ by N.", 0)
    equal_nan: bool = _switch("Fail NaN even where both sides have it.", default=True)
    ignore_dtype: bool = _switch("Compare values even if their dtypes differ.")
    allow_missing: bool = _switch("Pass keys that ACTUAL lacks.")
    allow_unexpected: bool = _switch("Pass keys that only ACTUAL has.")
    allow_tied: bool = _switch("Pass a tied copy, such as lm_head, that one side lacks.")
    allow_undecided: bool = _switch("Exit 0 if nothing differs but something could not be judged.")
    strict: bool = _switch("Also fail on harmless differences, such as version stamps.")
    structure_only: bool = _switch("Compare keys, shapes and dtypes; read no tensor data.")
    fail_fast: bool = _switch("Stop at the first failure.")
    config: str | None = _one("path", "FILE", "A TOML file of defaults and per-key rules.")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Pairing:
    """How keys find their partners."""

    rename: Texts = _texts("'REGEX=>TEXT'", "Rewrite the keys of ACTUAL; repeatable, in order.")
    rename_expected: Texts = _texts("'REGEX=>TEXT'", "The same for EXPECTED.")
    auto_pair: bool = _switch("Pair leftover keys by known layouts, names and content.")
    known_layouts: bool = _switch("Apply known layouts, as --auto-pair does, but infer nothing.")
    write_config: str | None = _one(
        "path", "FILE", "Save the options and what was inferred, as TOML."
    )
    adapter: str | None = _one("path", "PATH", "Merge this LoRA adapter into EXPECTED first.")
    shards: Texts = _texts("GLOB", "Path parts that are ranks, such as 'mp_rank_*'.")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Tracing:
    """How activations are judged."""

    trace: bool = _switch("Judge activations against rounding noise; name the first to diverge.")
    align: bool = _switch("Like --trace, for runs whose names, axes or token layouts differ.")
    trace_threshold: float | None = _one("number", "X", "A fixed limit on the median row error.")
    order: str | None = _one("path", "FILE", "Keys in execution order, one per line.")
    baseline: Any = _one("dump", "PATH", "A known-good run that sets the noise level.")
    mask: str | None = _one("text", "KEY", "The key of a mask whose zeros are padding.")
    precision: str | None = _one(
        "text",
        "TYPE",
        "The lowest precision that ACTUAL computed in, such as float16, tf32, int8 or int4.",
    )


@dataclass(frozen=True, eq=False, repr=False, init=False)
class ReadingLogits:
    """How logits are judged and shown."""

    min_top1: float | None = _one(
        "number", "SHARE", "Judge logits by the share of positions whose top token agrees.", high=1
    )
    max_kl: float | None = _one(
        "number", "NATS", "Judge logits by the KL divergence of their worst position."
    )
    logits: Texts = _texts("GLOB", "More keys to treat as logits.")
    top_k: int = _one("whole", "N", "How many tokens to compare and show (5).", 5, low=1, high=1000)
    tokenizer: str | None = _one("path", "FILE", "A tokenizer.json, to show tokens as text.")

    @property
    def gated(self) -> bool:
        return self.min_top1 is not None or self.max_kl is not None


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Running:
    """Where the work is done."""

    explain: bool = _switch("Do not look for causes.", default=True)
    jobs: int | None = _one(
        "whole", "N", "Threads; by default one per core, up to 8.", low=1, high=1024, short="-j"
    )
    scheduler: str | None = _one("text", "ADDRESS", "Run on this Dask cluster.")


@dataclass(frozen=True, eq=False, repr=False)
class Options(Running, ReadingLogits, Tracing, Pairing, Judging, Selecting):
    """All the groups together. Only this class is ever made."""

    # A config's [pairs]: globs for keys of actual, each with its name in expected.
    pairs: tuple[tuple[str, str], ...] = ()

    @property
    def uses_known_layouts(self) -> bool:
        return self.auto_pair or self.known_layouts

    def check(self) -> None:
        """Refuse combinations in which an option would be silently without effect."""
        for name, others in _CONFLICTS.items():
            for other in others:
                if self._given(name) and self._given(other):
                    raise TensorDiffError(f"{flag(name)} cannot be combined with {flag(other)}")
        for name in ("trace_threshold", "order", "baseline", "mask"):
            if self._given(name) and not self.trace:
                raise TensorDiffError(f"{flag(name)} needs --trace")
        if self.precision is not None and self.precision not in PRECISIONS:
            known = ", ".join(PRECISIONS)
            raise TensorDiffError(f"--precision must be one of {known}, not {self.precision!r}")

    def allows(self, name: str) -> bool:
        """Whether that option could be added."""
        return not any(map(self._given, _CONFLICTS.get(name, ())))

    def _given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False and value != ()

    @property
    def policy(self) -> Policy:
        given = {name: getattr(self, name) for name in (*Policy._fields, "exact")}
        return Policy().overruled({name: v for name, v in given.items() if v is not None})


_NOT_IN_A_TRACE = (
    "exact",
    "rtol",
    "atol",
    "fail_fast",
    "structure_only",
    "max_rel_l2",
    "min_cosine",
)
_CONFLICTS = {
    "exact": ("rtol", "atol"),
    "align": (*_NOT_IN_A_TRACE, "auto_pair"),
    "trace": _NOT_IN_A_TRACE,
    "structure_only": ("min_top1", "max_kl", "max_rel_l2", "min_cosine"),
    "max_rel_l2": ("exact", "rtol", "atol", "trace"),
    "min_cosine": ("exact", "rtol", "atol", "trace"),
}


def specs(group: type[Any] = Options) -> dict[str, Spec]:
    """A group's options under the names of their flags: `no_explain` for `explain`."""
    return {
        f"no_{option.name}" if option.default is True else option.name: option.metadata["spec"]
        for option in fields(group)
        if option.metadata
    }


def named_inputs(expected: Any, actual: Any, keywords: Mapping[str, Any]) -> list[Any]:
    """All that a comparison is told to read, which no output may replace."""
    names = "config", "adapter", "order", "baseline", "tokenizer"
    return [expected, actual, *map(keywords.get, names)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
