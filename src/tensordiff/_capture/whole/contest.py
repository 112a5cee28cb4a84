"""A reference and a suspect, each called as a whole: for plain functions, and for gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tensordiff._activations import float64
from tensordiff._base import keys
from tensordiff._base.errors import cause_of
from tensordiff._base.phrases import some
from tensordiff._capture.record.torch_modules import named_modules, named_weights, weight_types
from tensordiff._capture.replay.backends import without_tf32
from tensordiff._capture.replay.precision import (
    HALVES,
    dtype_of,
    roundings,
    widened_to,
    without_doubts_of_half_precision,
)
from tensordiff._capture.replay.writes import Buffers
from tensordiff._commands.compare import Examination
from tensordiff._model.calls import GRADIENT
from tensordiff._options.checks import checked_options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._storage import temporary

from .arithmetic import (
    OnlyTorchOperations,
    cast_for_the_while,
    coarsest_of,
    finer_than,
    for_the_true_values,
    trained_too,
)
from .cotangents import Cotangents
from .elements import Elements, with_elements_judged
from .held import Weights, held_by, paired
from .judge import Recordings, joined, judge
from .runs import (
    Given,
    Run,
    Tensors,
    is_module,
    parameters_of,
    record_run,
    tensors_in,
    trained_within_objects,
)

_OWN_LIMITS = ("trace_threshold", "baseline", "mask")  # a tolerance takes its keys out anyway


def arithmetic_of(model: Any, given: Given) -> torch.dtype:
    """That of a module's weights; without any, that of the arguments."""
    return dtype_of(model) if has_weights(model) else coarsest_of(tensors_in(given).values())


def has_weights(model: Any) -> bool:
    return any(parameter.is_floating_point() for parameter in parameters_of(model).values())


def casts_for(model: Any, given: Given) -> tuple[torch.dtype, ...]:
    """A module takes floats in the dtype of its weights, and a function takes them as they are."""
    return (arithmetic_of(model, given),) if has_weights(model) else ()


def padding_in(given: Given) -> torch.Tensor | None:
    """A mask of ones pads nothing, and in one that is added to scores a 0 marks a real token."""
    mask = given[1].get("attention_mask")
    if not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
        return None
    return mask if set(mask.flatten().tolist()) == {0, 1} else None


def is_a_kernel(model: Any) -> bool:
    """A function, or a module with no others within it."""
    return not is_module(model) or len(named_modules(model)) == 1


def elements_of(model: Any, given: Given, keywords: Mapping[str, Any]) -> Elements | None:
    """None under limits of the user's own."""
    if any(keywords.get(name) is not None for name in _OWN_LIMITS):
        return None
    padding = padding_in(given)
    return Elements(is_a_kernel(model), None if padding is None else (padding == 0).cpu().numpy())


def states_a_precision(keywords: Mapping[str, Any]) -> bool:
    return any(keywords.get(name) is not None for name in ("precision", *_OWN_LIMITS))


@contextmanager
def recorded_references(
    finer: Callable[[Path], None], alike: Callable[[Path], None]
) -> Iterator[Recordings]:
    """Two runs of the reference, or the one that it is capable of, and a place for the suspect."""
    with temporary.folder() as folder:
        paths = [Path(folder, name) for name in ("reference", "baseline", "suspect")]
        done, errors = [], []
        for record, path in zip((finer, alike), paths, strict=False):
            try:
                record(path)
                done.append(path)
            except Exception as error:  # its code may insist on a dtype
                errors.append(error)
        if not done:
            raise errors[-1]
        in_its_own = paths[1] if paths[1] in done else None
        yield Recordings(done[0], done[1] if done[1:] else None, paths[2], in_its_own)


class Contest:
    def __init__(
        self,
        expected: Any,
        actual: Any,
        given: Given,
        gradients: bool,
        keywords: Mapping[str, Any],
        written: Collection[str] = (),
    ) -> None:
        """`written` names the buffers that either of two modules writes to."""
        self._expected, self._actual, self._given = expected, actual, given
        self._gradients, self._keywords = gradients, keywords
        self._dtype, self._casts = arithmetic_of(actual, given), casts_for(actual, given)
        self._are_modules = is_module(expected) and is_module(actual)
        self._weights, self._buffers = Weights({}, {}, []), Buffers(shown=written)
        if self._are_modules:
            self._weights = Weights(parameters_of(expected), parameters_of(actual), [])
        elif gradients:
            self._weights = paired(self._held_by_expected(), held_by(self._run(actual, {})))

    def _held_by_expected(self) -> Tensors:
        try:
            return held_by(self._run(self._expected, {}))
        except Exception:  # it may run in the finer arithmetic only
            wide = finer_than(self._dtype)
            arithmetic = partial(widened_to, wide)
            return held_by(self._run(self._expected, {}, wide, arithmetic=arithmetic))

    def examine(self) -> Examination:
        found, has_run_alike = self._as_it_is(slanted=False)
        if self._dtype not in HALVES or found.has_failed:
            return found
        if self._gradients and is_a_kernel(self._actual):
            found = joined(found, self._as_it_is(slanted=True)[0])
        if found.has_failed:
            return found
        why_not = (
            "expected does not run in that dtype, so its constants may be more precise than"
            " actual's"
        )
        if has_run_alike:
            try:
                return _with_run_in_float32(found, self._upcast())
            except Exception as error:  # its code may insist on its dtype
                why_not = cause_of(error)
        what = "the backward pass of actual" if self._are_modules and self._gradients else "actual"
        note = Notice(Code.NOTE, f"{what} was not run again in float32: {why_not}")
        return replace(found, notices=[*found.notices, note])

    def _cotangents(self, slanted: bool = False) -> Cotangents | None:
        padding = padding_in(self._given)
        return Cotangents(self._dtype, padding, slanted) if self._gradients else None

    def _run(
        self, model: Any, parameters: Tensors, *casts: torch.dtype, arithmetic: Any = without_tf32
    ) -> Run:
        casts = (*self._casts, *casts)
        return Run(
            model, self._given, casts, arithmetic, parameters, self._are_modules, self._buffers
        )

    def _record_expected(
        self,
        cotangents: Cotangents | None,
        wide: torch.dtype | None,
        folder: Path,
        widened: Callable[[torch.dtype], Any] = for_the_true_values,
        is_upcast: bool = False,
    ) -> None:
        """With its weights rounded as those of actual are, and then widened if there is `wide`."""
        model, widening = self._expected, (wide,) if wide else ()
        name = str(self._dtype).removeprefix("torch.")
        types = weight_types(self._actual) if self._are_modules else {"": name}
        # Before an upcast run, the plain one has judged the rounding of computed buffers.
        computed_too = is_upcast and self._are_modules
        rounded = roundings(model, types, name, computed_too) if is_module(model) else {}
        casts = [
            (weight, (rounded[id(weight)].target, *widening) if id(weight) in rounded else widening)
            for weight in _weights_of(model, self._weights.of_expected)
        ]
        arithmetic = partial(widened, wide) if wide else without_tf32
        with cast_for_the_while(casts), trained_too(*map(parameters_of, (model, self._actual))):
            run = self._run(model, self._weights.of_expected, *widening, arithmetic=arithmetic)
            record_run(run, folder, cotangents)

    def _as_it_is(self, slanted: bool) -> tuple[Examination, bool]:
        cotangents = self._cotangents(slanted)
        record = partial(self._record_expected, cotangents)
        finer, alike = partial(record, finer_than(self._dtype)), partial(record, None)
        with recorded_references(finer, alike) as runs:
            record_run(self._run(self._actual, self._weights.of_actual), runs.suspect, cotangents)
            return self._judged(runs), runs.alike is not None

    def _upcast(self) -> Examination:
        cotangents = self._cotangents()
        record = partial(self._record_expected, cotangents, is_upcast=True)
        finer = partial(record, torch.float64)
        alike, own = partial(record, torch.float32, widened=widened_to), self._weights.of_actual
        with recorded_references(finer, alike) as runs:
            run = self._run(self._actual, own, torch.float32, arithmetic=_in_float32_if_it_is_safe)
            with cast_for_the_while((w, (torch.float32,)) for w in _weights_of(self._actual, own)):
                record_run(run, runs.suspect, cotangents)
            return self._judged(runs)

    def _judged(self, runs: Recordings) -> Examination:
        found = judge(runs, self._with_own_limit(), dtypes_count=not self._are_modules)
        if elements := elements_of(self._actual, self._given, self._keywords):
            found = with_elements_judged(found, runs, elements)
        # For two modules, the replay of their forward pass has made the same notes.
        notices = [n for n in found.notices if not (self._are_modules and n.code is Code.NOTE)]
        return replace(
            found, notices=[*notices, *self._unpaired_gradients(found), *self._out_of_reach()]
        )

    def _with_own_limit(self) -> Mapping[str, Any]:
        """Nothing is finer than float64, so there no second run can measure the rounding."""
        is_float64 = self._dtype is torch.float64 and not states_a_precision(self._keywords)
        if is_float64 and is_a_kernel(self._actual):
            return {**self._keywords, "trace_threshold": float64.LIMIT}
        return self._keywords

    def _out_of_reach(self) -> Iterator[Notice]:
        """Trainable tensors that the backward pass gives no gradient, or gives one on one side."""
        if lone := self._wanted(self._weights.lone):
            text = (
                f"only one side was seen to make {some(lone)}; pass the weights as arguments,"
                " compare two modules, or exclude what needs no gradient"
            )
            yield _not_judged(text, lone)
        if self._gradients and (hidden := self._wanted(trained_within_objects(self._given))):
            text = (
                f"{some(hidden)} was not computed, since an object holds that tensor;"
                " pass it as an argument, or exclude that key"
            )
            yield _not_judged(text, hidden)

    def _wanted(self, names: Iterable[str]) -> list[str]:
        """The keys of their gradients, unless the user has excluded those."""
        globs = checked_options({"exclude": self._keywords.get("exclude", ())})["exclude"]
        gradients = (name + GRADIENT for name in names)
        return [key for key in gradients if not any(keys.matches(glob, key) for glob in globs)]

    def _unpaired_gradients(self, found: Examination) -> Iterator[Notice]:
        """An alignment allows values on one side only, but these are what was asked about."""
        wanted = {
            key + GRADIENT for key in (*tensors_in(self._given), *parameters_of(self._expected))
        }
        lone = [e.key for e in found.entries if e.key in wanted and not (e.actual or e.failed)]
        if lone and not (found.has_failed or self._keywords.get("allow_missing")):
            text = f"no gradient of actual pairs with {some(lone)}; rename it, or exclude it"
            yield _not_judged(text, lone)


def _not_judged(text: str, lone: list[str]) -> Notice:
    label = "a gradient was not judged"
    return Notice(Code.GRADIENT_NOT_JUDGED, text, keys=tuple(lone), label=label)


def _weights_of(model: Any, held: Tensors) -> list[torch.Tensor]:
    weights = (*(named_weights(model) if is_module(model) else ()), *held.items())
    return list({id(w): w for _, w in weights if w.element_size() > 1}.values())


@contextmanager
def _in_float32_if_it_is_safe() -> Iterator[None]:
    with widened_to(torch.float32), OnlyTorchOperations():
        yield


def _with_run_in_float32(plain: Examination, upcast: Examination) -> Examination:
    """What was too noisy in half precision has now been decided."""
    assert plain.trace
    notices = without_doubts_of_half_precision(plain.notices)
    if upcast.has_failed:
        notices.append(Notice(Code.NOTE, "the fault shows only when actual is run in float32"))
    return joined(replace(plain, notices=notices, trace=replace(plain.trace, upcast=True)), upcast)
