"""Records every module call of a torch model."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from .._core import keys
from .._core.calls import Call
from .._core.errors import TensorDiffError, require
from .writer import Writer, writing


class _Recorder:
    def __init__(self, writer: Writer, hooks: ExitStack, gradients: bool) -> None:
        self._tensor_type = require("torch", "torch").Tensor
        self._writer, self._hooks, self._gradients = writer, hooks, gradients
        self._steps = self._depth = 0
        self._running: dict[str, list[Call]] = {}
        self._calls: Counter[tuple[int, str]] = Counter()

    @property
    def _step(self) -> int | None:
        return self._steps - 1 if self._steps > 1 else None

    def count_steps(self, model: Any) -> None:
        def begin(*_: Any) -> None:
            if not self._depth:
                self._steps += 1
            self._depth += 1

        def end(*_: Any) -> None:
            self._depth -= 1

        self._hooks.callback(model.register_forward_pre_hook(begin).remove)
        self._hooks.callback(model.register_forward_hook(end, always_call=True).remove)

    def watch(self, name: str, module: Any) -> None:
        before, after = partial(self._before, name), partial(self._after, name)
        self._hooks.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        self._hooks.callback(module.register_forward_hook(after).remove)

    def _before(
        self, name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._calls[self._steps or 1, name] += 1
        count = self._calls[self._steps or 1, name]
        call = Call(name if count == 1 else f"{name}#{count}", "input", self._step)
        self._running.setdefault(name, []).append(call)
        key = call.key
        for place, value in (*enumerate(args), *sorted(kwargs.items())):
            for leaf in self._leaves(key if place == 0 else f"{key}/{place}", value):
                self._writer.write(*leaf)

    def _after(self, name: str, module: Any, args: Any, output: Any) -> None:
        for key, leaf in self._leaves(
            self._running[name].pop()._replace(role="output").key, output
        ):
            self._writer.write(key, leaf)
            if self._gradients and getattr(leaf, "requires_grad", False):
                handle = leaf.register_hook(partial(self._gradient, key))
                self._hooks.callback(handle.remove)

    def warn_if_unseen(self, names: Collection[str]) -> None:
        inner = set(names) - {""} or set(names)
        if not inner & self._running.keys():
            text = (
                "no module was seen to run: was the model not called, or compiled by torch.compile?"
            )
            self._writer.warn(text)
            warnings.warn(f"tensordiff.record: {text}", stacklevel=4)

    def watch_parameter(self, name: str, parameter: Any) -> None:
        def hook(gradient: Any) -> None:
            self._gradient(name if self._step is None else f"{self._step}/{name}", gradient)

        self._hooks.callback(parameter.register_hook(hook).remove)

    def _gradient(self, key: str, gradient: Any) -> None:
        if gradient is not None:
            self._writer.write(f"{key}.grad", gradient)

    def _leaves(self, key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, self._tensor_type):
            if value.is_meta or hasattr(value, "full_tensor"):
                self._writer.warn("not recorded: meta tensors and DTensors")
            else:
                yield key, value
        elif isinstance(value, bool | int | float | str):
            yield key, value
        elif isinstance(value, Mapping | list | tuple):
            for name, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._leaves(f"{key}/{name}", child)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            for field in dataclasses.fields(value):
                yield from self._leaves(f"{key}/{field.name}", getattr(value, field.name))
        elif hasattr(value, "__array__"):
            yield key, value
        elif value is not None:
            self._writer.warn(f"not recorded: arguments and results of type {type(value).__name__}")


@contextmanager
def recording(
    model: Any,
    directory: str | os.PathLike[str],
    include: Sequence[str],
    exclude: Sequence[str],
    gradients: bool,
) -> Iterator[None]:
    if not isinstance(model, require("torch", "torch").nn.Module):
        raise TensorDiffError(f"record needs a torch.nn.Module, not a {type(model).__name__}")
    modules = dict(model.named_modules())
    for glob in include:
        if not any(keys.matches(glob, name) for name in modules):
            raise TensorDiffError(f"include={glob!r} matches no module")
    chosen = {
        name: module
        for name, module in modules.items()
        if (not include or any(keys.matches(glob, name) for glob in include))
        and not any(keys.matches(glob, name) for glob in exclude)
    }
    with writing(directory, fresh=True) as writer, ExitStack() as hooks:
        recorder = _Recorder(writer, hooks, gradients)
        recorder.count_steps(model)
        for name, module in chosen.items():
            recorder.watch(name, module)
        for name, parameter in model.named_parameters() if gradients else ():
            if parameter.requires_grad and name.rpartition(".")[0] in chosen:
                recorder.watch_parameter(name, parameter)
        yield
        recorder.warn_if_unseen(chosen)
