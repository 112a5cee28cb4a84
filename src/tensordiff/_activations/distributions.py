"""Logits as distributions: one wrong logit in a long row hardly shows in the row's error."""

from __future__ import annotations

from tensordiff._model.results import Finding, Logits

from .rows import RowErrors

# Noise of size s in the logits gives a KL divergence of at most about s² / 2. The likeliest tokens
# have the largest logits, and so more noise than the row has on average.
_AT_THE_TOP = 6.0
_LEAST_KL = 0.02  # nats
_UNITS_AT_THE_TOP = 8.0  # of rounding, times the row's size


def fault_of_distributions(logits: Logits, errors: RowErrors, eps: float) -> Finding | None:
    """Whether a position's distribution moved more than noise of the rows' size can move it."""
    noise = max(_AT_THE_TOP * errors.worst, _UNITS_AT_THE_TOP * eps) * errors.size
    if not logits.kl_max > max(noise * noise / 2, _LEAST_KL):
        return None
    text = (
        f"a few logits are far off: at {list(logits.worst.position)} the KL divergence is"
        f" {logits.kl_max:.2g}, which noise of this size cannot cause"
    )
    return Finding("localized", text)
