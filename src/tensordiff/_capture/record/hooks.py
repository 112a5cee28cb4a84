"""Records every module call of a torch model."""

from __future__ import annotations

import os
import sys
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from tensordiff._base.errors import require
from tensordiff._base.phrases import some
from tensordiff._model.calls import Call

from .call_log import CallLog, Choice
from .nests import visited, visited_arguments
from .ragged import padded
from .returned import attached_to, leaves_of
from .torch_modules import called_modules, is_native, is_operation, named_modules, weight_types
from .writer import writing


class _Installed(NamedTuple):
    name: str  # of the module
    table: dict[int, Any]  # the module's hooks of this kind
    number: int
    hook: Any


class Hooks:
    """Shows each leaf of each call to `leaf`, and passes on what that returns."""

    def __init__(self, log: CallLog, cleanup: ExitStack) -> None:
        self.torch = require("torch", "torch")
        self.log, self.cleanup = log, cleanup
        self.modules: dict[str, Any] = {}
        self._installed: list[_Installed] = []

    def attach(self, model: Any, choice: Choice, eagerly: bool = True) -> None:
        """Unless compiled code runs `eagerly`, the caller must keep the hooks out of it."""
        self.modules = modules = called_modules(model)
        if eagerly and "torch._dynamo" in sys.modules:
            if hasattr(self.torch.compiler, "set_stance"):
                self.cleanup.enter_context(self.torch.compiler.set_stance("force_eager"))
        self._around("", self._enter_model, self._leave_model, always_call=True)
        for name in filter(choice.takes, modules):
            self._around(name, partial(self.before, name), partial(self.after, name))
        scripted = self.torch.jit.ScriptModule
        if opaque := [name for name, module in modules.items() if isinstance(module, scripted)]:
            if any(next(modules[name].children(), None) is not None for name in opaque):
                text = (
                    f"not recorded: the calls within the TorchScript of {opaque[0] or 'the model'}"
                )
                self.log.writer.note(
                    text + (f" and of {some(opaque[1:], 2)}" if opaque[1:] else "")
                )

    def _around(self, name: str, before: Any, after: Any, always_call: bool = False) -> None:
        base = self.torch.nn.Module  # a scripted module refuses hooks, but does run them
        module = self.modules[name]
        first = base.register_forward_pre_hook(module, before, with_kwargs=True)
        last = base.register_forward_hook(module, after, always_call=always_call)
        for handle, hook in ((first, before), (last, after)):
            self.cleanup.callback(handle.remove)
            self._installed.append(_Installed(name, handle.hooks_dict_ref(), handle.id, hook))

    @contextmanager
    def only_on(self, names: Container[str]) -> Iterator[None]:
        """Within the block, no other module has hooks."""
        before = {each.name for each in self._installed if each.number in each.table}
        self._move_to(names)
        try:
            yield
        finally:
            self._move_to(before)

    def _move_to(self, names: Container[str]) -> None:
        """A hook keeps its number, under which a call that is running has already listed it."""
        for each in self._installed:
            if each.name in names:
                each.table[each.number] = each.hook
            else:
                each.table.pop(each.number, None)

    @property
    def is_recomputing(self) -> bool:
        """Gradient checkpointing runs modules again, during the backward pass."""
        return bool(self.torch._C._current_graph_task_id() != -1)

    @property
    def is_idle(self) -> bool:
        return self.is_recomputing

    def _enter_model(self, *_: Any) -> None:
        if not self.is_idle:
            self.log.enter_model()

    def _leave_model(self, *_: Any) -> None:
        if not self.is_idle:
            self.log.leave_model()

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        if self.is_recomputing:
            return None
        call = self.log.begin(name)
        return visited_arguments(call.key, args, kwargs, partial(self.leaf, call))

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        if self.is_recomputing:
            return None
        call = self.log.end(name)
        rounds_once = is_native(module) and not call.is_compiled
        call = call._replace(is_native=rounds_once, is_operation=is_operation(module))
        result = visited(call.key, output, partial(self._returned, call))
        for key, array in attached_to(call.key, output) if call.is_result else ():
            self.leaf(call, key, array)
        return result

    def _returned(self, call: Call, key: str, value: Any) -> Any:
        """An object is shown leaf by leaf, and goes on as it is."""
        if isinstance(value, self.torch.Tensor):
            return self.leaf(call, key, value)
        for inner_key, leaf in leaves_of(key, value, call.is_result):
            self.leaf(call, inner_key, leaf)
        return value

    def leaf(self, call: Call, key: str, value: Any) -> Any:
        if not isinstance(value, self.torch.Tensor):
            self.log.write(call, key, value)
        elif value.is_meta or hasattr(value, "full_tensor"):
            self.log.leave_out(call, key, "meta tensor" if value.is_meta else "DTensor")
        elif value.is_nested:
            self.log.write(call._replace(is_ragged=True), key, padded(value))
        else:
            with self.torch._C._DisableFuncTorch():
                self.log.write(call, key, self._unwrapped(value))
        return value

    def _unwrapped(self, tensor: Any) -> Any:
        """Under vmap, the whole batch, with each mapped axis in front."""
        functorch = self.torch._C._functorch
        if not functorch.is_functorch_wrapped_tensor(tensor):
            return tensor
        inner = self._unwrapped(functorch.get_unwrapped(tensor))
        if not functorch.is_batchedtensor(tensor):
            return inner
        outer_axes = inner.ndim - tensor.ndim - 1
        return inner.movedim(outer_axes + functorch.maybe_get_bdim(tensor), outer_axes)


class _WithGradients(Hooks):
    def __init__(self, log: CallLog, cleanup: ExitStack) -> None:
        super().__init__(log, cleanup)
        self._watched: set[int] = set()
        # Reentrant checkpointing first runs without gradients: the leaves of each place, by sum.
        self._awaited: dict[str, list[tuple[float, Call, str]]] = {}

    def attach(self, model: Any, choice: Choice, eagerly: bool = True) -> None:
        super().attach(model, choice, eagerly)
        for name, module in named_modules(model).items():
            if choice.takes(name):
                self._watch_parameters(name, module)

    def _watch_parameters(self, name: str, module: Any) -> None:
        for own_name, parameter in module.named_parameters(recurse=False):
            is_ready = parameter.requires_grad and not self.torch.nn.parameter.is_lazy(parameter)
            if is_ready and id(parameter) not in self._watched:
                self._watched.add(id(parameter))
                hook = partial(self._of_parameter, name, f"{name}.{own_name}".removeprefix("."))
                self.cleanup.callback(parameter.register_hook(hook).remove)

    def _of_parameter(self, module: str, name: str, gradient: Any) -> None:
        step = self.log.step
        self._gradient(
            Call(module, "parameter", step), name if step is None else f"{step}/{name}", gradient
        )

    def _gradient(self, call: Call, key: str, gradient: Any) -> None:
        if gradient is not None:
            super().leaf(call._replace(is_gradient=True), f"{key}.grad", gradient)

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        self._watch_parameters(name, module)  # a lazy module has only now made them
        if self.is_recomputing:
            visited_arguments(Call(name, "input").key, args, kwargs, self._recomputed)
        return super().before(name, module, args, kwargs)

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        if self.is_recomputing:
            visited(Call(name, "output").key, output, self._recomputed)
        return super().after(name, module, args, output)

    def leaf(self, call: Call, key: str, value: Any) -> Any:
        if getattr(value, "requires_grad", False) and self.torch.is_grad_enabled():
            self._await_gradient(call, key, value)
        elif self._is_float(value) and not self.torch.is_grad_enabled():
            first_call = Call(call.module.partition("#")[0], call.role)
            place = first_call.key + key.removeprefix(call.key)
            self._awaited.setdefault(place, []).append((_sum_of(value), call, key))
        return super().leaf(call, key, value)

    def _is_float(self, value: Any) -> bool:
        return isinstance(value, self.torch.Tensor) and value.is_floating_point()

    def _await_gradient(self, call: Call, key: str, tensor: Any) -> None:
        self.cleanup.callback(tensor.register_hook(partial(self._gradient, call, key)).remove)

    def _recomputed(self, place: str, value: Any) -> Any:
        if getattr(value, "requires_grad", False) and (awaited := self._awaited.get(place)):
            total = _sum_of(value)
            nearest = min(reversed(range(len(awaited))), key=lambda at: abs(awaited[at][0] - total))
            _, call, key = awaited.pop(nearest)
            self._await_gradient(call, key, value)
        return value


def _sum_of(tensor: Any) -> float:
    return float(padded(tensor).detach().float().abs().sum())


@contextmanager
def recording(
    model: Any,
    directory: str | os.PathLike[str],
    choice: Choice,
    gradients: bool,
    eagerly: bool = True,
) -> Iterator[Hooks]:
    names = called_modules(model).keys()
    choice.check(names)
    with writing(directory, fresh=True) as writer, ExitStack() as cleanup:
        writer.append({"weights": weight_types(model)})
        log = CallLog(writer)
        hooks = (_WithGradients if gradients else Hooks)(log, cleanup)
        hooks.attach(model, choice, eagerly)
        yield hooks
        log.warn_if_unseen(list(filter(choice.takes, names)), "was the model not called?")
