"""The parts of a comparison's result: frozen data that formats nothing."""

from __future__ import annotations

from typing import Any, Literal, get_args

from tensordiff._base.as_json import as_json
from tensordiff._base.records import record

from .partings import Candidates, Curve

Status = Literal["equal", "close", "different", "missing", "unexpected", "error"]
STATUSES: tuple[Status, ...] = get_args(Status)
Index = tuple[int, ...]
# By which figures an entry's values were judged.
Basis = Literal["elements", "noise", "distributions", "steps", "norms", "bits"]
# Items that the JSON gives of a list that both sides share, such as a vocabulary.
_LONGEST_EQUAL_LIST = 1000


@record
class Side:
    """One side of an entry. A tensor has `dtype` and `shape`, a plain value has `value`."""

    key: str
    file: str | None
    dtype: str | None = None
    shape: Index | None = None
    value: Any = None
    encoding: str | None = None
    transforms: tuple[str, ...] = ()
    mean: float | None = None  # only where the shapes differ, so that there are no stats

    def to_dict(self, unreadable: bool = False, _is_equal: bool = False) -> dict[str, Any]:
        fields: dict[str, Any] = {"key": self.key, "file": self.file}
        if self.shape is not None:
            fields |= {"dtype": self.dtype, "shape": list(self.shape)}
        elif _is_equal and isinstance(self.value, list) and len(self.value) > _LONGEST_EQUAL_LIST:
            fields |= {
                "value": as_json(self.value[:_LONGEST_EQUAL_LIST]),
                "length": len(self.value),
            }
        elif not unreadable:
            fields["value"] = as_json(self.value)
        if self.encoding:
            fields["encoding"] = self.encoding
        if self.transforms:
            fields["transforms"] = list(self.transforms)
        if self.mean is not None:
            fields["mean"] = as_json(self.mean)
        return fields


@record
class Tolerance:
    rtol: float
    atol: float


@record
class Element:
    index: Index
    expected: Any
    actual: Any


@record
class Stats:
    """Error figures cover the pairs that are finite on both sides; None when there are none."""

    count: int
    mismatched: int | None  # None where a fingerprint differs
    expected_nan: int
    actual_nan: int
    expected_inf: int
    actual_inf: int
    worst: Element | None
    first_mismatch: Element | None
    max_abs: float | None = None
    min_abs: float | None = None
    mean_abs: float | None = None
    std_abs: float | None = None
    sum_abs: float | None = None
    max_rel: float | None = None
    mean_rel: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    expected_mean: float | None = None
    actual_mean: float | None = None
    passing_atol: float | None = None
    nonfinite_mismatched: int = 0
    estimated: bool = False  # `rel_l2` and `cosine` come from a fingerprint's sketch


@record
class Finding:
    """A verified cause. `rule` is the TOML of a [[rule]] that accepts it, less its `match`."""

    kind: str
    text: str
    rule: str | None = None


@record
class Token:
    id: int
    probability: float
    text: str | None = None


@record
class Prediction:
    """The likeliest and least likely tokens at one position."""

    position: Index
    kl: float
    expected_top: tuple[Token, ...]
    actual_top: tuple[Token, ...]
    expected_bottom: tuple[Token, ...]
    actual_bottom: tuple[Token, ...]

    @property
    def columns(self) -> tuple[tuple[Token, ...], ...]:
        return self.expected_top, self.actual_top, self.expected_bottom, self.actual_bottom


@record
class Logits:
    positions: int
    top_k: int
    top1_agreement: float
    topk_overlap: float
    kl_mean: float
    kl_max: float
    last: Prediction
    worst: Prediction


@record
class LogProbs:
    """Of actual - expected, and its exponential. `kl` estimates KL(expected || actual)."""

    tokens: int
    mean_diff: float
    mean_abs: float
    max_abs: float
    ratio_mean: float
    ratio_min: float
    ratio_max: float
    kl: float
    kl_worst_sequence: float


@record
class Drift:
    """An entry of a trace: relative L2 errors of its rows, and the limits they were held to."""

    error: float
    worst_row: float
    gain: float
    limit: float
    worst_row_limit: float
    gain_limit: float
    later_tokens: float = 0.0  # the error of the tokens past the cut where it rises most
    later_tokens_limit: float | None = None
    from_token: int | None = None  # where it fails, the first position that is off
    column: int | None = None  # the place on the last axis that is furthest off in most rows
    column_error: float = 0.0
    column_limit: float | None = None


@record
class Quantization:
    """Root mean square errors in the scheme's steps, and their limits. A plain cast has none."""

    scheme: str
    error: float | None = None
    limit: float | None = None
    worst_group: float | None = None
    worst_group_limit: float | None = None
    misrounded: float | None = None  # the share of the sampled codes that are not the nearest


@record
class NormLimits:
    max_rel_l2: float | None
    min_cosine: float | None


@record
class Histogram:
    """Equal bins from `low` to `high`, one series of counts for each tensor."""

    low: float
    high: float
    counts: tuple[tuple[int, ...], ...]


@record
class Picture:
    values: Histogram
    errors: Histogram  # of log10 |actual - expected|, where that is not 0
    heat: tuple[tuple[float, ...], ...]  # the largest error in each cell of the tensor as a matrix


@record
class Entry:
    """One key's result. `failed` is false for a one-sided key that is allowed."""

    key: str
    status: Status
    failed: bool
    expected: Side | None
    actual: Side | None
    reasons: tuple[str, ...] = ()
    tolerance: Tolerance | None = None
    stats: Stats | None = None
    findings: tuple[Finding, ...] = ()
    error: str | None = None
    logits: Logits | None = None
    trace: Drift | None = None
    quantization: Quantization | None = None
    norm_limits: NormLimits | None = None
    _offers_tolerance: bool = False  # its error looks like rounding, and no fault would pass too
    log_probs: LogProbs | None = None
    parameter: str | None = None  # whose optimizer state this is
    _by_token: tuple[tuple[int, float], ...] = ()  # the error from each position to the next
    _basis: Basis = "elements"
    curve: Curve | None = None
    candidates: Candidates | None = None
    _expected_rms: float | None = None  # of a pair of floats whose values were read

    def _to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"key": self.key, "status": self.status, "failed": self.failed}
        for name, side in (("expected", self.expected), ("actual", self.actual)):
            fields[name] = side and side.to_dict(self.error is not None, self.status == "equal")
        for name in ("reasons", "tolerance", "stats", "logits", "trace", "findings", "error"):
            fields[name] = as_json(getattr(self, name))
        for name in (
            "quantization",
            "norm_limits",
            "log_probs",
            "parameter",
            "curve",
            "candidates",
        ):
            if value := getattr(self, name):
                fields[name] = as_json(value)
        return fields


@record
class Source:
    """A line of a model's code, and the operation of torch on it that matters."""

    file: str
    line: int
    code: str  # empty if Python has no source for it
    operation: str


@record
class Divergence:
    """The first entry of a trace that fails. `module` is the one whose code produced it."""

    key: str
    module: str | None
    input_ok: bool | None
    last_good: str | None
    downstream: int
    actual_key: str | None = None
    actual_module: str | None = None
    unexposed: tuple[str, ...] = ()  # what only expected has, between `last_good` and `key`
    findings: tuple[Finding, ...] = ()
    source: Source | None = None  # the line at fault, in actual
    expected_source: Source | None = None  # its counterpart; if alone, a line that actual lacks
    _is_compiled: bool = False  # compiled code made the value
    _ruined_input: str | None = None  # the key of an input with NaN or infinity in both runs


@record
class AddedError:
    """The part of a layer's median row error that its input did not have."""

    module: str
    error: float


@record
class Trace:
    precision: str
    ordered: bool
    aligned: bool = False  # values on one side only are to be expected
    replayed: bool = False  # each module was judged alone
    upcast: bool = False  # and once more, with actual in float32
    added_errors: tuple[AddedError, ...] = ()  # of a quantized run, the largest first
    _of_functions: bool = False  # plain functions were compared, which have no modules

    @property
    def is_half_precision(self) -> bool:
        return self.precision != "float32"


@record
class Coverage:
    """The share of each side's tensor elements whose values were judged."""

    expected: float = 0.0
    actual: float = 0.0
    _is_known: bool = True  # an abridged tensor whose shape neither side gives counts as unjudged


@record
class Change:
    """A value of a JSON file. `absent` names the side that lacks its key."""

    key: str
    expected: Any
    actual: Any
    absent: Literal["expected", "actual"] | None = None
    failed: bool = True
    _table: str | None = None  # the key of the long list or table that holds it


@record
class SideFile:
    """A file that holds no tensors. `more_changes` counts those that are not listed."""

    file: str
    status: Literal["equal", "different", "missing", "unexpected", "unread"]
    changes: tuple[Change, ...] = ()
    more_changes: int = 0
    failed: bool = False
