"""The result of a comparison. Whatever speaks of the verdict is a view of its outcome."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tensordiff._base.as_json import as_json
from tensordiff._outcome.codes import Fate, Form
from tensordiff._outcome.notices import (
    Skipped,
    Suggestion,
    in_form,
    left_out_counts,
    sentences,
    skipped_files,
    suggestions_in,
    warning_texts,
)
from tensordiff._outcome.verdict import Outcome, Undecided

from .results import STATUSES, Coverage, Divergence, Entry, Picture, SideFile, Trace

SCHEMA_VERSION = 1
_JSON_FIELDS = (
    *("skipped", "suggestions", "first_divergence", "trace"),
    *("warnings", "left_out", "structure_only", "trouble"),
    *("coverage", "side_files", "discrepancies", "strict", "divergences", "causes"),
    *("undecided", "overall_rel_l2"),
)

# One that is filled with float32's or bfloat16's minimum would make any error look like 1e-38.
_MEAN_OF_A_MASK = -1e30


@dataclass(frozen=True, repr=False)
class Comparison:
    expected: str
    actual: str
    _outcome: Outcome
    entries: tuple[Entry, ...] = ()
    side_files: tuple[SideFile, ...] = ()
    coverage: Coverage = field(default_factory=Coverage)
    structure_only: bool = False
    trace: Trace | None = None
    divergences: tuple[Divergence, ...] = ()  # every fault that stands alone
    _pictures: Mapping[str, Picture] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """`pass`, `fail`, `undecided` or `error`."""
        return self._outcome.verdict.value

    @property
    def undecided(self) -> tuple[Undecided, ...]:
        return self._outcome.undecided

    @property
    def exit_code(self) -> int:
        return self._outcome.exit_code

    @property
    def ok(self) -> bool:
        return self._outcome.ok

    @property
    def trouble(self) -> str | None:
        """The cause of exit code 2."""
        return self._outcome.trouble

    @property
    def strict(self) -> bool:
        return self._outcome.strict

    @property
    def first_divergence(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None

    @property
    def summary(self) -> dict[str, int]:
        counts: dict[str, int] = dict.fromkeys(STATUSES, 0)
        for entry in self.entries:
            counts[entry.status] += 1
        return counts

    @property
    def overall_rel_l2(self) -> float | None:
        """The relative L2 error of all float pairs, taken as one long vector.

        It is infinite if a NaN or an infinity is unmatched. It is None if no float pair was read,
        or if one is known only by its fingerprint. Attention masks that agree are left out.
        """
        errors, sizes = [], []
        for entry in self.entries:
            stats = entry.stats
            if stats and stats.estimated:
                return None
            if stats is None or entry._expected_rms is None:
                continue
            if stats.nonfinite_mismatched:
                return math.inf
            if (stats.expected_mean or 0) < _MEAN_OF_A_MASK and not entry.failed:
                continue
            root = math.sqrt(stats.count - stats.expected_nan - stats.expected_inf)
            errors.append(root * math.hypot(stats.mean_abs or 0.0, stats.std_abs or 0.0))
            sizes.append(root * entry._expected_rms)
        if not errors:
            return None
        error, size = math.hypot(*errors), math.hypot(*sizes)
        return error / size if size else math.inf if error else 0.0

    @property
    def skipped(self) -> tuple[Skipped, ...]:
        return skipped_files(self._outcome.notices)

    @property
    def suggestions(self) -> tuple[Suggestion, ...]:
        return suggestions_in(self._outcome.notices)

    @property
    def warnings(self) -> tuple[str, ...]:
        failing = self._outcome.with_fate(Fate.HARMLESS_DIFFERENCE) if self.strict else []
        return warning_texts(self._outcome.notices) + sentences(n for n in failing if n.text)

    @property
    def left_out(self) -> Mapping[str, int]:
        """How many entries were not compared, by reason."""
        return left_out_counts(self._outcome.notices)

    @property
    def discrepancies(self) -> tuple[str, ...]:
        """In short, the differences that are neither entries nor side files."""
        return self._outcome.labels(Fate.DIFFERS, Fate.HARMLESS_DIFFERENCE)

    @property
    def causes(self) -> tuple[str, ...]:
        """What went wrong first, from which the rest follows."""
        return sentences(in_form(Form.CAUSE, self._outcome.notices))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "schema_version": SCHEMA_VERSION,
            "ok": self.ok,
            "verdict": self.verdict,
            "expected": self.expected,
            "actual": self.actual,
            "summary": self.summary,
            "entries": [entry._to_dict() for entry in self.entries],
            **{name: as_json(getattr(self, name)) for name in _JSON_FIELDS},
        }
