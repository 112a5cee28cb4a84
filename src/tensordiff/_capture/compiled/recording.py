"""Records a torch model whose compiled parts run compiled.

Whatever leaves compiled code is its real result. Nothing within it can be seen without changing
it, so the calls of the modules in there come from a second, eager run on copies of its arguments.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from tensordiff._base.errors import cause_of
from tensordiff._capture.record import hooks
from tensordiff._capture.record.call_log import Choice
from tensordiff._capture.record.torch_modules import named_modules
from tensordiff._capture.record.writer import writing
from tensordiff._capture.replay import replay
from tensordiff._capture.replay.untouched import copied, reachable, same_random_state, same_state
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .regions import Region, Watcher, eagerly, watching

_FROM_AN_EAGER_RUN = (
    "the outputs of compiled code were recorded as it ran; the values inside it come from a"
    " second, eager run"
)
_OUT_OF_SIGHT = (
    "the model was called from within compiled code, which hides its results, so it ran eagerly;"
    " record the compiled module itself, or give the function to tensordiff.compare_models"
)
_TORCH_IS_TOO_OLD = (
    "this release of torch hides the result of a compiled module, so it ran eagerly; upgrade torch,"
    " or call tensordiff.compare_models"
)


def _not_judged(text: str) -> Notice:
    # A recording keeps the code of a notice only if it has a key.
    return Notice(
        Code.COMPILED_NOT_JUDGED, text, keys=("output",), label="compiled code was not judged"
    )


class _Recorder(Watcher):
    def __init__(self, recorder: hooks.Hooks, choice: Choice) -> None:
        self._hooks, self._log, self._choice = recorder, recorder.log, choice
        self._names = {id(module): name for name, module in recorder.modules.items()}

    def _name_of(self, region: Region) -> str | None:
        module = _unwrapped(region)
        return None if module is None else self._names.get(id(module))

    def wants_it_compiled(self, region: Region) -> bool:
        """Other code may be a whole training step, which must not run twice."""
        if self._name_of(region) is not None:
            return region.shows_its_result
        return self._log.is_within_a_call or self._hooks.is_recomputing

    @contextmanager
    def around_eager(self, region: Region) -> Iterator[None]:
        calls = self._log.calls_begun
        yield
        if self._log.calls_begun > calls:
            why = _OUT_OF_SIGHT if self._name_of(region) is None else _TORCH_IS_TOO_OLD
            self._log.writer.tell(_not_judged(why))

    @contextmanager
    def around(self, region: Region) -> Iterator[None]:
        """The hooks of a module that is compiled as a whole are called from here."""
        name = None if self._hooks.is_recomputing else self._name_of(region)
        is_recorded = name is not None and self._choice.takes(name)
        with ExitStack() as cleanup:
            cleanup.enter_context(self._hooks.only_on(()))
            if name == "":
                self._log.enter_model()
                cleanup.callback(self._log.leave_model)
            if name is not None and is_recorded:
                self._hooks.before(name, self._hooks.modules[name], region.args, region.kwargs)
            yield
            if name is None or is_recorded:
                self._log.mark_compiled()
            if name is not None and is_recorded and region.has_returned:
                self._hooks.after(name, self._hooks.modules[name], region.args, region.result)

    def before(self, region: Region) -> None:
        owners = _modules_held_by(region)
        within = {id(module) for owner in owners for module in owner.modules()}
        names = {name for key, name in self._names.items() if key in within}
        names.discard(self._name_of(region))
        if self._hooks.is_recomputing or not any(map(self._choice.takes, names)):
            return
        is_result_recorded, calls = self._log.is_within_a_recorded_call, self._log.calls_begun
        try:
            with self._hooks.only_on(names), self._log.unwinding():
                _run_eagerly(region, owners)
        except Exception as error:  # the user's own call goes on, and may well succeed
            text = f"the modules within compiled code could not be recorded: {cause_of(error)}"
            self._log.writer.tell(_not_judged(text))
        if self._log.calls_begun == calls:
            return
        self._log.writer.note(_FROM_AN_EAGER_RUN)
        if not is_result_recorded:
            text = (
                "only values within compiled code were recorded, and those come from an eager run;"
                " include the compiled module too, or a module around it"
            )
            self._log.writer.tell(_not_judged(text))


def _unwrapped(region: Region) -> Any:
    """The module whose whole call it is, from within a wrapper such as DDP's."""
    return None if region.module is None else named_modules(region.module)[""]


def _modules_held_by(region: Region) -> list[torch.nn.Module]:
    """As its `self`, its arguments, or the variables that it closes over."""
    pending, found = (
        [region.target, *reachable((region.args, region.kwargs), into_modules=False)],
        {},
    )
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.nn.Module):
            found[id(value)] = value
        elif isinstance(value, partial):
            pending += (value.func, *value.args, *value.keywords.values())
        elif callable(value):
            pending.append(getattr(value, "__self__", None))
            for cell in getattr(value, "__closure__", None) or ():
                with suppress(ValueError):  # it is still empty
                    pending.append(cell.cell_contents)
    return list(found.values())


def _run_eagerly(region: Region, owners: list[torch.nn.Module]) -> None:
    """Leaves no trace in the arguments, the modules or the random state."""
    args, kwargs = copied((region.args, region.kwargs))
    with ExitStack() as cleanup:
        for owner in owners:
            cleanup.enter_context(same_state(owner, with_buffers=True))
        # Or gradient checkpointing would count what this run saves for a backward pass.
        cleanup.enter_context(saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach))
        with same_random_state(), eagerly():
            module = _unwrapped(region)
            (region.function if module is None else module)(*args, **kwargs)


@contextmanager
def recording(
    model: Any, directory: str | os.PathLike[str], choice: Choice, gradients: bool
) -> Iterator[None]:
    with (
        hooks.recording(model, directory, choice, gradients, eagerly=False) as recorder,
        watching(_Recorder(recorder, choice)),
    ):
        yield


@contextmanager
def replaying(
    model: Any, recorded: Any, out: str | os.PathLike[str], keywords: Mapping[str, Any]
) -> Iterator[None]:
    """A replay overwrites every value of its reference, which it can do only in eager code."""
    with watching(watcher := Watcher()), replay.replaying(model, recorded, out, keywords):
        yield
        if watcher.has_met_compiled_code:
            with writing(out, fresh=False) as writer:
                writer.note("the reference's compiled code ran eagerly, and so was not judged")
