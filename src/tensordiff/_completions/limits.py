"""How far log-probabilities may differ by rounding. benchmarks/servers.py measures sound runs."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensordiff._options.options import Options, Policy

from .agreement import Agreement


class Limits(NamedTuple):
    """In nats."""

    median: float
    worst: float

    def admit(self, found: Agreement) -> bool:
        return found.median <= self.median and found.worst <= self.worst


_FLOAT32, FLOAT16, _BFLOAT16 = Limits(5e-4, 5e-3), Limits(0.03, 0.2), Limits(0.16, 1.2)
_BY_PRECISION = {
    "float32": _FLOAT32,
    **dict.fromkeys(("float16", "tf32"), FLOAT16),
    "bfloat16": _BFLOAT16,
    "int8": Limits(0.25, 2.0),
    **dict.fromkeys(("float8", "int6", "int5"), Limits(0.5, 3.0)),
    **dict.fromkeys(("int4", "int3", "int2"), Limits(0.8, 4.0)),
}
# Noise is even: in sound runs, the worst difference is under this many times the median.
_WORST_OVER_MEDIAN = 30.0
_ONE_ROUNDING = 0.05  # of two float16 logits of up to 64, which may stand alone

Doubt = Literal["precision", "uneven"]


class Judgement(NamedTuple):
    passes: bool
    limits: Limits | None = None  # None where the user has given them
    doubt: Doubt | None = None  # why a pass is only undecided


def judge(found: Agreement, options: Options, policy: Policy) -> Judgement:
    if options.gated:
        kl_passes = options.max_kl is None or found.kl_max <= options.max_kl
        top1_passes = found.top1 >= (options.min_top1 or 0)
        return Judgement(kl_passes and top1_passes and not found.has_new_nan)
    if policy.rtol is not None or policy.atol is not None:
        rtol, atol = policy.rtol or 0.0, policy.atol or 0.0
        within = (
            (row.differences == 0) | (row.differences < atol + rtol * abs(row.expected))
            for row in found.rows
        )
        return Judgement(all(each.all() for each in within))
    # A response does not say its precision, and servers seldom run in more than half precision.
    usual = _BFLOAT16 if found.shows_bfloat16 else FLOAT16
    limits = _BY_PRECISION[options.precision] if options.precision else usual
    if found.temperature:  # rounding does not lean one way
        return Judgement(False, limits)
    is_even = found.worst <= max(_WORST_OVER_MEDIAN * found.median, _ONE_ROUNDING)
    if limits.admit(found):
        return Judgement(True, limits, None if is_even or options.precision else "uneven")
    if options.precision is None and is_even and _BFLOAT16.admit(found):
        return Judgement(True, _BFLOAT16, "precision")
    return Judgement(False, limits)
