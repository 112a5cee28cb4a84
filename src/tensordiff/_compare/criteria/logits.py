"""--min-top1 and --max-kl: logits are judged as distributions."""

from __future__ import annotations

import math

from tensordiff._scan.chunk import Measured
from tensordiff._scan.log_probs import LogProbSums
from tensordiff._scan.logits import LogitSums

from .criterion import Criterion, Ruling, Subject


class LogitsGates(Criterion):
    """It needs nothing of its own, since all logits are measured for the report.

    A gate says nothing about noise, so a failure is no divergence.
    """

    def takes(self, subject: Subject) -> bool:
        return subject.treatment.is_gated

    def rule_on(self, subject: Subject, measured: Measured) -> Ruling:
        options = self.setting.options
        max_kl = math.inf if options.max_kl is None else options.max_kl
        if per_token := measured.of(LogProbSums):
            passes = per_token.figures.kl_worst_sequence <= max_kl and not per_token.nonfinite
            return Ruling(passes, "distributions", can_diverge=False)
        sums = measured.needed(LogitSums)
        passes = (
            not sums.nonfinite
            and sums.figures.kl_max <= max_kl
            and sums.figures.top1_agreement >= (options.min_top1 or 0)
        )
        share = subject.unpadded_share(measured.tally)
        return Ruling(passes, "distributions", share=share, can_diverge=False)
