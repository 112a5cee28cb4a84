"""Tells when a program enters and leaves compiled code, however that code was compiled.

torch has no hook for this, and a module's hooks will not do: the compiler would trace them, and so
make other code than the user runs. But every compiled callable is one wrapper, which switches the
compiler on before the call and off after it. That switch is watched here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch

_SWITCH = "_maybe_set_eval_frame"
_WRAPPER = "_TorchDynamoContext.__call__"
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")


class Region:
    """One call of a compiled callable. What it calls in turn is part of it."""

    def __init__(self, frame: FrameType, callback: Any) -> None:
        self.frame = frame
        self.callback = callback  # what compiles its frames; a watcher may put another in its place
        held = frame.f_locals
        self.function: Callable[..., Any] = held["fn"]
        self.args, self.kwargs = held["args"], held["kwargs"]

    @property
    def target(self) -> Any:
        """What the user compiled, without the frame that torch puts around its own modules."""
        is_inlined = getattr(self.function, "__globals__", {}).get("__name__") == (
            "torch._dynamo.external_utils"
        )
        return getattr(self.function, "__wrapped__", None) if is_inlined else self.function

    @property
    def module(self) -> Any:
        """The module, if the region is its whole call, hooks and all."""
        target = self.target
        if getattr(target, "__name__", "") in _MODULE_CALLS:
            return getattr(target, "__self__", None)
        return target if isinstance(target, torch.nn.Module) else None

    @property
    def backend(self) -> Callable[..., Any]:
        """The user's, with its mode and options."""
        found = self.callback
        while hasattr(found, "_torchdynamo_orig_backend"):
            found = found._torchdynamo_orig_backend
        return found

    @property
    def shows_its_result(self) -> bool:
        """Older releases of torch return it without giving it a name."""
        return "result" in self.frame.f_code.co_varnames

    @property
    def has_returned(self) -> bool:
        return "result" in self.frame.f_locals

    @property
    def result(self) -> Any:
        return self.frame.f_locals["result"]


class Watcher:
    """Notes whether there is compiled code at all. A subclass takes part in running it."""

    has_met_compiled_code = False

    def wants_it_compiled(self, region: Region) -> bool:
        """A region that no watcher wants compiled runs eagerly."""
        return False

    def around(self, region: Region) -> AbstractContextManager[None]:
        """For a region that runs compiled."""
        return nullcontext()

    def before(self, region: Region) -> None:
        """Within every watcher's `around`, and just before the compiled code."""

    def around_eager(self, region: Region) -> AbstractContextManager[None]:
        """For a region that runs eagerly, since no watcher wants it compiled."""
        return nullcontext()


class _Switch:
    """Takes the place of torch's. It is always called while the compiler is off."""

    def __init__(self, original: Callable[[Any], Any]) -> None:
        self.original = original
        self.watchers: list[Watcher] = []
        self._frame: FrameType | None = None  # of the region that is running
        self._cleanup = ExitStack()

    def __call__(self, callback: Any) -> Any:
        frame = sys._getframe(1)
        if frame is self._frame:
            try:
                self._cleanup.close()
            finally:
                self._frame = None
        elif self._frame is None and frame.f_code.co_qualname.startswith(_WRAPPER):
            for watcher in self.watchers:
                watcher.has_met_compiled_code = True
            if callback is not None:  # or the stance is already force_eager
                self._frame = frame
                callback = self._enter(Region(frame, callback))
        return self.original(callback)

    def _enter(self, region: Region) -> Any:
        wanting = [watcher for watcher in self.watchers if watcher.wants_it_compiled(region)]
        if not wanting:
            self._cleanup.enter_context(eagerly())
            for watcher in self.watchers:
                self._cleanup.enter_context(watcher.around_eager(region))
            return None
        for watcher in self.watchers:
            self._cleanup.enter_context(watcher.around(region))
        for watcher in wanting:
            watcher.before(region)
        return region.callback


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """A torch too old for this cannot turn compiled code off either, so its results are real."""
    from torch._dynamo import eval_frame

    if not (hasattr(eval_frame, _SWITCH) and hasattr(torch.compiler, "set_stance")):
        yield
        return
    switch = getattr(eval_frame, _SWITCH)
    if not isinstance(switch, _Switch):
        setattr(eval_frame, _SWITCH, switch := _Switch(switch))
    switch.watchers.append(watcher)
    try:
        yield
    finally:
        switch.watchers.remove(watcher)
        if not switch.watchers:
            setattr(eval_frame, _SWITCH, switch.original)


def eagerly() -> AbstractContextManager[Any]:
    """Within the block, compiled code runs as it was written."""
    has_stances = hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if has_stances else nullcontext()
