"""--adapter: whatever error its budget allows, a merged weight must hold the update."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tensordiff._base.phrases import counted, some
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._tensor import dtypes, lineage
from tensordiff._tensor.tensor import Tensor
from tensordiff._training.merged import Merged

from .criteria.budget import merges_in
from .criteria.criterion import Ruling, Subject
from .updates import Sums, Updates, before_the_merge

_MOST_LEFT = 0.4  # of the update's norm, in the difference
_FEWEST_CHANGED = 8  # elements; with fewer, rounding has swallowed the update
_NO_UPDATE = 1e-4  # of the update's energy; with less, actual is the base
_MOSTLY_THE_UPDATE = 0.3  # the squared cosine from which a wrong scale is named
_LEAST_WRONG_SCALE = 0.02  # relative
# Under the noise of a quantization, the update is measured as the factor that fits it to actual.
_STANDARD_ERRORS = 4.0  # by which that factor may miss 1
_LEAST_SLACK = 0.15  # on the factor; a quantizer that clips is not quite unbiased
_MOST_SLACK = 0.5  # past this, a factor of 0 could not be told from 1

_UNMERGED = Finding("unmerged", "the adapter was left out: this is the base's weight")


class _Part(NamedTuple):
    """What was found of one merged weight, which may be a part of a fused one."""

    passes: bool = True
    finding: Finding | None = None
    is_hidden: bool = False  # by rounding or quantization


class MergeCheck:
    """It runs beside whichever criterion judges the pair."""

    def __init__(self) -> None:
        self._unseen: list[str] = []

    def needs(self, subject: Subject, expected: Tensor) -> tuple[Maker, ...]:
        """`expected` has its axes as the scan will read them."""
        if subject.budget.rounding is None or not (parts := list(merges_in(expected))):
            return ()
        types = expected.element_type, subject.actual.element_type
        element = None
        if subject.budget.is_quantized:
            eps = max(part.base.element_type.eps for part in parts)
        else:
            eps = max(part.element_type.eps for part in parts)
            if types[0] != types[1] and types[1].kind == "float":
                element = dtypes.coarser(*types)  # a cast's error is no part of an update
        if not any(part.updates for part in parts):
            eps = 0.0  # a trained copy is not a sum
        return (partial(Updates, before_the_merge(expected, parts), element, eps),)

    def amend(self, ruling: Ruling, subject: Subject, measured: Measured) -> Ruling:
        updates = measured.of(Updates)
        if updates is None or (measured.tally.nonfinite.mismatched and not ruling.passes):
            return ruling
        merges = list(merges_in(subject.expected))
        parts = [
            _under_noise(sums)
            if subject.budget.is_quantized
            else _under_rounding(sums, merged, ruling.passes)
            for merged, sums in zip(merges, updates.by_part, strict=True)
        ]
        if not all(part.passes for part in parts):
            findings = _findings(subject.expected, merges, parts)
            return ruling._replace(passes=False, findings=findings or ruling.findings)
        if not ruling.passes:
            return ruling
        if subject.budget.is_quantized and any(part.is_hidden for part in parts):
            self._unseen.append(subject.pair.key)
        elif all(part.is_hidden for part in parts):
            text = f"the update is too small to show in {subject.actual.dtype}"
            return ruling._replace(findings=(Finding("below_atol", text),))
        return ruling

    def notices(self) -> list[Notice]:
        if not self._unseen:
            return []
        text = (
            f"the adapter's update is too small to show under the quantization:"
            f" {some(self._unseen)}; compare the merged weights before they are quantized"
        )
        label = f"{counted(len(self._unseen), 'update')} too small to check"
        return [Notice(Code.UPDATE_TOO_SMALL, text, keys=tuple(self._unseen), label=label)]


def _findings(whole: Tensor, merges: list[Merged], parts: list[_Part]) -> tuple[Finding, ...]:
    """The first cause, with the parts that have it unless all do."""
    finding = next((part.finding for part in parts if part.finding), None)
    if finding is None:
        return ()
    names = [m.name for m, part in zip(merges, parts, strict=True) if part.finding == finding]
    if len(names) == len(dict(lineage.sources_of(whole))):
        return (finding,)
    return (replace(finding, text=f"in {some(names)}, {finding.text}"),)


def _scaled(factor: float) -> Finding:
    return Finding("adapter_scale", f"merged with about {factor:.2g} times the adapter's scale")


def _under_noise(sums: Sums) -> _Part:
    slack = max(_STANDARD_ERRORS * sums.standard_error, _LEAST_SLACK)
    if abs(sums.factor - 1) > slack:
        return _Part(False, _UNMERGED if abs(sums.factor) <= slack else _scaled(sums.factor))
    return _Part(is_hidden=slack > _MOST_SLACK and sums.changed > 0)


def _under_rounding(sums: Sums, merged: Merged, elements_pass: bool) -> _Part:
    if not merged.updates and not sums.changed:
        return _Part()  # peft also saves weights that it did not train
    if sums.changed < (_FEWEST_CHANGED if merged.updates else 1) or not sums.wanted > 0:
        return _Part(is_hidden=True)
    # Where the type changes on the way, the base's own rounding is in the difference too.
    most_left = _MOST_LEFT**2 * sums.wanted if merged.dtype == merged.base.dtype else sums.found
    is_near = sums.wanted + sums.found - 2 * sums.shared <= most_left
    if is_near and elements_pass:
        return _Part()
    if sums.found <= _NO_UPDATE * sums.wanted:
        return _Part(False, _UNMERGED)
    is_mostly_the_update = sums.shared**2 > _MOSTLY_THE_UPDATE * sums.wanted * sums.found
    if merged.updates and is_mostly_the_update and abs(sums.factor - 1) > _LEAST_WRONG_SCALE:
        return _Part(False, _scaled(sums.factor))
    return _Part(passes=is_near)
