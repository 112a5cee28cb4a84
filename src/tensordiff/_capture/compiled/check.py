"""The part of `compare_models` that runs compiled code for real."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensordiff._base.phrases import some
from tensordiff._capture.record.torch_modules import named_modules
from tensordiff._capture.replay.precision import HALVES
from tensordiff._capture.replay.untouched import state_of
from tensordiff._capture.replay.writes import Buffers
from tensordiff._capture.whole.contest import (
    arithmetic_of,
    casts_for,
    elements_of,
    is_a_kernel,
    padding_in,
)
from tensordiff._capture.whole.cotangents import Cotangents
from tensordiff._capture.whole.held import held_by
from tensordiff._capture.whole.judge import joined
from tensordiff._capture.whole.runs import (
    Given,
    Run,
    called,
    is_module,
    parameters_of,
    record_run,
)
from tensordiff._commands.compare import Examination
from tensordiff._model.calls import is_gradient_key
from tensordiff._model.results import Divergence, Entry, Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._storage import temporary

from .judging import Judging
from .regions import Watcher, eagerly, watching
from .search import Fault, Search

# These pair or pick the values of two models. Here one model's results meet their own.
_OF_TWO_MODELS = ("align", "auto_pair", "rename", "config", "include", "attributes", "baseline")
_KIND = "compiler"


def with_compiled_code_judged(
    found: Examination,
    side: str,
    model: Any,
    given: Given,
    gradients: bool,
    keywords: Mapping[str, Any],
) -> Examination:
    """`found` has judged the model's eager run. This holds its real results against that run."""
    own = {name: value for name, value in keywords.items() if name not in _OF_TWO_MODELS}
    dtype = arithmetic_of(model, given)
    judging = Judging(dtype, own, elements_of(model, given, own))
    run = Run(model, given, casts_for(model, given), parameters=parameters_of(model))
    run = replace(run, buffers=Buffers(watched=state_of(model) if is_module(model) else ()))
    if not _has_compiled_code(run, _cotangents(run, judging, gradients, slanted=False)):
        return found
    if gradients and not is_module(model):
        with watching(Watcher()):
            run = replace(run, parameters=held_by(replace(run, parameters={})))
    slanted = dtype in HALVES and is_a_kernel(model)
    compiled = _examined(run, judging, gradients, slanted=False)
    if gradients and slanted and not compiled.has_failed:
        compiled = joined(compiled, _examined(run, judging, gradients, slanted=True))
    notes = []
    if compiled.has_failed and not found.has_failed:  # the eager run's logits would look reassuring
        found = replace(found, entries=tuple(replace(e, logits=None) for e in found.entries))
    if side == "actual" and not compiled.has_failed:
        found = _as_the_model_s_own_faults(found)
    if dtype in HALVES and not compiled.has_failed:
        name = str(dtype).removeprefix("torch.")
        text = f"the compiled code of {side} ran in {name} only, whose noise may hide a small fault"
        notes.append(Notice(Code.NOTE, text))
    ending = " (compiled)" if side == "actual" else " (expected, compiled)"
    return joined(replace(found, notices=[*found.notices, *notes]), _renamed(compiled, ending))


def _cotangents(run: Run, judging: Judging, gradients: bool, slanted: bool) -> Cotangents | None:
    return Cotangents(judging.dtype, padding_in(run.given), slanted) if gradients else None


def _has_compiled_code(run: Run, cotangents: Cotangents | None) -> bool:
    """Only a run shows it, since any function that the model calls may be compiled."""
    with temporary.folder() as folder, watching(watcher := Watcher()):
        record_run(run, Path(folder), cotangents)
    return watcher.has_met_compiled_code


def _examined(run: Run, judging: Judging, gradients: bool, slanted: bool) -> Examination:
    cotangents = _cotangents(run, judging, gradients, slanted)
    with judging.against_eager(run, cotangents) as judged, _without_a_limit_on_compilations():
        found = judged(run)
        if found.has_failed and _draws_other_numbers(run, cotangents):
            return _not_judged(found)
        if found.has_failed:
            modules = named_modules(run.model) if is_module(run.model) else {}
            search = Search(judging, {id(m): name for name, m in modules.items()}, slanted)
            with watching(search):
                is_wrong_as_captured = judged(run).has_failed
            found = _with_the_place(found, search, is_wrong_as_captured)
    return found


def _draws_other_numbers(run: Run, cotangents: Cotangents | None) -> bool:
    """A compiler with a generator of its own leaves torch's in another state than eager code."""
    states = []
    for arithmetic in (eagerly, nullcontext):
        each = replace(run, arithmetic=arithmetic)
        with temporary.folder() as folder, called(each, Path(folder), cotangents is not None):
            in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            on_gpus = torch.cuda.get_rng_state_all() if in_use else []
            states.append(torch.cat([torch.get_rng_state(), *on_gpus]))
    return not torch.equal(*states)


def _not_judged(found: Examination) -> Examination:
    text = (
        "the compiled code and eager code draw different random numbers; pass them in as"
        " arguments, or compile with options={'fallback_random': True}"
    )
    notice = Notice(Code.COMPILED_NOT_JUDGED, text, label="compiled code was not judged")
    return replace(found, entries=(), inventories=(), divergences=(), notices=[notice], pictures={})


def _without_a_limit_on_compilations() -> Any:
    """Past its limit torch runs a function eagerly, as it would in a test over many shapes."""
    config = torch._dynamo.config
    return config.patch(cache_size_limit=config.accumulated_cache_size_limit)


def _with_the_place(found: Examination, search: Search, is_wrong_as_captured: bool) -> Examination:
    first, fault = next((entry for entry in found.entries if entry.failed), None), search.fault
    if first is None:
        return found
    if fault:
        texts = list(_of_a_fault(fault, search.backend_name, is_gradient_key(first.key)))
    elif is_wrong_as_captured:
        texts = [
            "the graphs that torch.compile captured are wrong even when they run eagerly; look"
            " for code that branches on being compiled"
        ]
    elif search.trouble:
        texts = [_blame(""), f"a part of its graph did not compile or run: {search.trouble}"]
    else:
        texts = [
            _blame(""),
            "the fault vanishes when the code is compiled afresh and each graph is judged alone,"
            " so no line is named; a stale compilation may be in use",
        ]
    divergence = Divergence(
        first.key,
        module=fault.module if fault else "",
        input_ok=None,
        last_good=None,
        downstream=0,
        actual_key=first.key,
        findings=tuple(Finding(_KIND, text) for text in texts),
        source=fault.source if fault else None,
        _is_compiled=True,
    )
    entries = (replace(e, findings=divergence.findings) if e is first else e for e in found.entries)
    return replace(found, entries=tuple(entries), divergences=(divergence,))


def _blame(backend: str) -> str:
    compiler = f"the compiler ({backend})" if backend else "the compiler"
    return (
        f"{compiler} is at fault, since the same code gives a different result when it runs eagerly"
    )


def _of_a_fault(fault: Fault, backend: str, is_of_a_gradient: bool) -> Iterator[str]:
    yield _blame(backend)
    what = "the backward pass" if is_of_a_gradient else "the result"
    yield f"{what} goes wrong once it compiles {some(fault.operations)}"
    if fault.is_in_a_fusion:
        yield (
            "the fault vanishes when that operation's inputs are also returned, so it lies in a"
            " fusion with the operations before it"
        )


def _as_the_model_s_own_faults(found: Examination) -> Examination:
    text = "the fault is there in eager too, so it is the model's and not the compiler's"
    own = Finding(_KIND, text)
    divergences = tuple(replace(each, findings=(*each.findings, own)) for each in found.divergences)
    findings = {each.key: each.findings for each in divergences}
    entries = (replace(e, findings=findings.get(e.key, e.findings)) for e in found.entries)
    return replace(found, entries=tuple(entries), divergences=divergences)


def _renamed(found: Examination, ending: str) -> Examination:
    """Beside the eager run's entries of the same keys. The arguments are not listed twice."""

    def renamed(entry: Entry) -> Entry:
        expected, actual = (
            s and replace(s, key=s.key + ending) for s in (entry.expected, entry.actual)
        )
        return replace(entry, key=entry.key + ending, expected=expected, actual=actual)

    results = (e for e in found.entries if e.failed or not _is_an_argument(e.key))
    return replace(
        found,
        entries=tuple(map(renamed, results)),
        divergences=tuple(replace(each, key=each.key + ending) for each in found.divergences),
        pictures={key + ending: picture for key, picture in found.pictures.items()},
    )


def _is_an_argument(key: str) -> bool:
    return key.partition("/")[0] == "input" and not is_gradient_key(key)
