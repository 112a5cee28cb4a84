"""Two torch models, module by module: the second as it is, and again in float32."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._capture.record.call_log import Choice
from tensordiff._capture.record.hooks import named_modules, named_weights, recording
from tensordiff._commands.compare import run_comparison
from tensordiff._model.results import Report

from .causes import causes
from .precision import HALVES, in_float32, without_tf32
from .replay import replaying
from .untouched import check_model, copied, same_random_state

_PAIRING = ("align", "auto_pair", "rename", "config", "include", "exclude", "attributes")


class _Comparison:
    def __init__(self, expected: Any, actual: Any, given: Any, keywords: Mapping[str, Any]) -> None:
        self._expected, self._actual, self._given = expected, actual, given
        self._pairing = {name: keywords[name] for name in _PAIRING if keywords.get(name)}
        self._judging = {name: value for name, value in keywords.items() if name not in _PAIRING}
        ours, theirs = named_modules(expected).keys(), named_modules(actual).keys()
        is_told = self._pairing.keys() & {"rename", "config", "auto_pair"} or "align" in keywords
        if not is_told and 2 * len((ours & theirs) - {""}) < len(ours) - 1:
            self._pairing["align"] = True

    def _call(self, model: Any, dtype: torch.dtype, rounded_to: torch.dtype) -> None:
        device = next((weight.device for _, weight in named_weights(model)), None)

        def change(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                tensor = tensor.to(rounded_to).to(dtype)
            return tensor.to(device, copy=True)

        with torch._C.DisableTorchFunction():
            args, kwargs = copied(self._given, change)
        with same_random_state(), torch.no_grad():
            model(*args, **kwargs)

    def judge(self, dtype: torch.dtype, is_upcast: bool) -> Report:
        wide = torch.promote_types(_dtype_of(self._expected), torch.float32)
        with tempfile.TemporaryDirectory(prefix="tensordiff-") as folder:
            run, replayed = Path(folder, "actual"), Path(folder, "expected")
            with (
                recording(self._actual, run, Choice(), gradients=False),
                in_float32({})
                if is_upcast
                else without_tf32()
                if dtype not in HALVES
                else nullcontext(),
            ):
                self._call(self._actual, dtype, dtype)
            with replaying(self._expected, run, replayed, self._pairing):
                self._call(self._expected, wide, dtype)
            report = run_comparison(
                replayed, run, {**self._judging, "trace": True}, with_pictures=True
            )
            if report.trouble:
                raise TensorDiffError(report.trouble)
        return _renamed(report, self._expected, self._actual)

    def why_not_upcast(self) -> str | None:
        sizes = {
            sum(p.numel() for p in model.parameters()) for model in (self._expected, self._actual)
        }
        if len(sizes) > 1 and self._pairing.get("align"):
            return "its weights are folded or padded, so those of expected cannot be rounded alike"
        return None


def _dtype_of(model: Any) -> torch.dtype:
    sizes = Counter[torch.dtype]()
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.element_size() > 1:
            sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.get_default_dtype())


def _renamed(report: Report, expected: Any, actual: Any) -> Report:
    """With no word of the folder, which is about to go."""

    texts = (text.rpartition("tensordiff.jsonl: ")[2] for text in report.warnings)
    entries = (
        replace(
            e,
            expected=e.expected and replace(e.expected, file=None),
            actual=e.actual and replace(e.actual, file=None),
        )
        for e in report.entries
    )
    names = type(expected).__name__, type(actual).__name__
    return replace(
        report, expected=names[0], actual=names[1], warnings=tuple(texts), entries=tuple(entries)
    )


def _merged(plain: Report, upcast: Report) -> Report:
    """Each entry as it is, unless only the run in float32 shows its fault."""
    sharper = {entry.key: entry for entry in upcast.entries if entry.failed}
    entries = [e if e.failed else sharper.get(e.key, e) for e in plain.entries]
    known = {entry.key for entry in entries}
    entries += [entry for key, entry in sharper.items() if key not in known]
    places = {entry.key: at for at, entry in enumerate(entries)}
    by_module = {found.module: found for found in (*upcast.divergences, *plain.divergences)}
    divergences = tuple(sorted(by_module.values(), key=lambda found: places[found.key]))
    # What was too noisy in half precision has now been decided.
    warnings = [text for text in plain.warnings if not text.startswith("too noisy")]
    assert plain.trace
    return replace(
        plain,
        entries=tuple(entries),
        divergences=divergences,
        first_divergence=divergences[0] if divergences else None,
        warnings=tuple(dict.fromkeys((*warnings, *upcast.warnings))),
        discrepancies=upcast.discrepancies,
        trace=replace(plain.trace, upcast=True),
        _pictures={
            **upcast._pictures,
            **{
                k: p
                for k, p in plain._pictures.items()
                if k not in sharper or k in {d.key for d in plain.divergences}
            },
        },
    )


def _with_causes(report: Report, expected: Any, actual: Any) -> Report:
    ours, theirs = named_modules(expected), named_modules(actual)
    found = []
    for each in report.divergences:
        if each.module in ours and each.module in theirs and each.actual_key == each.key:
            each = replace(
                each, findings=(*causes(ours[each.module], theirs[each.module]), *each.findings)
            )
        found.append(each)
    findings = {each.key: each.findings for each in found}
    entries = (
        replace(e, findings=findings[e.key]) if e.key in findings else e for e in report.entries
    )
    return replace(
        report,
        entries=tuple(entries),
        divergences=tuple(found),
        first_divergence=found[0] if found else None,
    )


def compare_models(expected: Any, actual: Any, given: Any, keywords: Mapping[str, Any]) -> Report:
    check_model(expected, "expected")
    check_model(actual, "actual")
    comparison, dtype = _Comparison(expected, actual, given, keywords), _dtype_of(actual)
    if (own := _dtype_of(expected)) in HALVES and own != dtype:
        raise TensorDiffError(
            f"expected has {own} weights, and actual {dtype}; give the finer as expected"
        )
    report = comparison.judge(dtype, is_upcast=False)
    if report.trace and "16" in report.trace.precision:
        why_not = comparison.why_not_upcast()
        if why_not is None:
            try:
                report = _merged(report, comparison.judge(torch.float32, is_upcast=True))
            except TensorDiffError:
                raise
            except Exception as error:  # the model's own code may insist on its dtype
                why_not = cause_of(error)
        if why_not:
            text = f"actual was not run again in float32: {why_not}"
            report = replace(report, warnings=(*report.warnings, text))
    return _with_causes(report, expected, actual)
