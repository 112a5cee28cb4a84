"""`compare_models` from start to end: the forward pass, the backward pass, and compiled code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tensordiff._activations.float64 import doubts_about_float64
from tensordiff._base.errors import TensorDiffError
from tensordiff._commands.compare import Examination
from tensordiff._model.calls import is_gradient_key
from tensordiff._model.comparison import Comparison
from tensordiff._model.results import Side
from tensordiff._outcome.codes import Code, Form
from tensordiff._outcome.notices import Notice

from .compiled.regions import Watcher, watching
from .lines.find import find_line
from .lines.modules import with_lines
from .replay import models
from .replay.precision import HALVES
from .replay.untouched import check_model, copied
from .replay.writes import BUFFER
from .whole.arithmetic import trained_too
from .whole.contest import Contest, arithmetic_of, casts_for, has_weights, states_a_precision
from .whole.judge import joined
from .whole.runs import Given, is_module, name_of, parameters_of


def compare_models(
    expected: Any, actual: Any, given: Given, gradients: bool, keywords: Mapping[str, Any]
) -> Comparison:
    _check(expected, actual, given)
    with watching(watcher := Watcher()):  # which makes all compiled code run eagerly
        if is_module(expected) and is_module(actual):
            found = _of_modules(expected, actual, given, gradients, keywords)
        else:
            found = _of_functions(expected, actual, given, gradients, keywords)
    if watcher.has_met_compiled_code:
        from .compiled.check import with_compiled_code_judged

        found = with_compiled_code_judged(found, "actual", actual, given, gradients, keywords)
        with trained_too(parameters_of(expected), parameters_of(actual) if gradients else {}):
            found = with_compiled_code_judged(
                found, "expected", expected, given, gradients, keywords
            )
    if not states_a_precision(keywords):
        found = replace(found, notices=[*found.notices, *doubts_about_float64(found.entries)])
    return _without_files(found, expected, actual).concluded()


def _check(expected: Any, actual: Any, given: Given) -> None:
    for role, model in (("expected", expected), ("actual", actual)):
        if isinstance(model, type) or not callable(model):
            kind = f"the class {model.__name__}" if isinstance(model, type) else None
            raise TensorDiffError(
                f"{role} must be a torch.nn.Module or a function, not"
                f" {kind or 'an instance of ' + type(model).__name__}"
            )
        if is_module(model):
            check_model(model, role)
    own, dtype = arithmetic_of(expected, given), arithmetic_of(actual, given)
    if has_weights(expected) and own in HALVES and own != dtype:
        raise TensorDiffError(
            f"expected has {own} weights, and actual {dtype}; pass the model with the wider dtype"
            " as expected"
        )


def _of_modules(
    expected: Any, actual: Any, given: Given, gradients: bool, keywords: Mapping[str, Any]
) -> Examination:
    forward, written = models.by_module(expected, actual, given, keywords)
    forward = with_lines(forward, expected, actual, given)
    if not gradients and (forward.has_failed or not written):
        return forward
    if forward.has_failed:
        note = Notice(Code.NOTE, "the gradients were not judged, since the forward pass differs")
        return replace(forward, notices=[*forward.notices, note])
    keywords = {**keywords, **models.pairing_of(expected, actual, keywords)}
    buffers = {key.removeprefix(BUFFER) for key in written if key.startswith(BUFFER)}
    whole = Contest(expected, actual, given, gradients, keywords, buffers).examine()
    if whole.has_failed:  # its first fault travels, and is told as that of a trace
        return joined(whole, forward)
    notes = [notice for notice in whole.notices if notice.code is Code.NOTE]
    return joined(replace(forward, notices=[*forward.notices, *notes]), whole)


def _of_functions(
    expected: Any, actual: Any, given: Given, gradients: bool, keywords: Mapping[str, Any]
) -> Examination:
    """One of them may be a module, which is then called as a whole too."""
    found = Contest(expected, actual, given, gradients, keywords).examine()
    found = _with_the_line(found, expected, actual, given)
    assert found.trace
    return replace(found, trace=replace(found.trace, _of_functions=True))


def _with_the_line(found: Examination, expected: Any, actual: Any, given: Given) -> Examination:
    """Of a function whose result is wrong."""
    if not found.divergences or is_gradient_key(found.divergences[0].key):
        return found
    (first,), casts = found.divergences, casts_for(actual, given)

    def as_actual_takes_it(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(casts[0]) if casts and tensor.is_floating_point() else tensor

    lines = find_line(expected, actual, *copied(given, as_actual_takes_it), key=first.key)
    return replace(found, divergences=(replace(first, **lines._asdict()),))


def _without_files(found: Examination, expected: Any, actual: Any) -> Examination:
    """With no word of the temporary folders, which are gone."""

    def in_memory(side: Side | None) -> Side | None:
        return side and replace(side, file=None)

    entries = (
        replace(e, expected=in_memory(e.expected), actual=in_memory(e.actual))
        for e in found.entries
    )
    return replace(
        found,
        names=(name_of(expected), name_of(actual)),
        entries=tuple(entries),
        notices=[
            replace(notice, files=()) if notice.code.form is Form.WARNING else notice
            for notice in found.notices
        ],
    )
