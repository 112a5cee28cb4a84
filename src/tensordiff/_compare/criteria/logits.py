"""--min-top1 and --max-kl: logits are judged as distributions."""

from __future__ import annotations

from tensordiff._scan.chunk import Measured
from tensordiff._scan.log_probs import LogProbSums
from tensordiff._scan.logits import LogitSums

from .criterion import Criterion, Subject, Verdict


class LogitsGates(Criterion):
    """It needs nothing of its own, since all logits are measured for the report."""

    def takes(self, subject: Subject) -> bool:
        return subject.is_gated

    def verdict(self, subject: Subject, measured: Measured) -> Verdict:
        if per_token := measured.of(LogProbSums):
            is_near = per_token.figures.kl_worst_sequence <= (self.setting.options.max_kl or 0)
            return Verdict(is_near and not per_token.nonfinite, can_diverge=False)
        options, sums = self.setting.options, measured.needed(LogitSums)
        passes = (
            not sums.nonfinite
            and sums.figures.kl_max <= (float("inf") if options.max_kl is None else options.max_kl)
            and sums.figures.top1_agreement >= (options.min_top1 or 0)
        )
        share = self.setting.unmasked_share(subject, measured.tally)
        return Verdict(passes, share=share, can_diverge=False)  # a gate says nothing about noise
