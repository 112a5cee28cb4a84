"""Records Flax modules, and values that exist only once a compiled JAX function runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from .call_log import CallLog, Choice
from .jax_callbacks import call_in_order
from .nests import visited, visited_arguments
from .returned import Leaves, leaves_of
from .writer import writing


def is_flax_module(model: Any) -> bool:
    libraries = filter(None, map(sys.modules.get, ("flax.linen", "flax.nnx")))
    return any(isinstance(model, library.Module) for library in libraries)


class _Slot:
    """Stands for a traced value until the computation has made it."""

    def __init__(self, number: int) -> None:
        self.number = number


def when_known(value: Any, use: Callable[[Any], Any], is_traced: bool = False) -> None:
    """Calls `use(value)` at once; or under a JAX transform, each time that the computation runs."""
    jax = sys.modules.get("jax")
    if jax is None:
        use(value)
        return
    tracers: list[Any] = []

    def take_out(key: str, leaf: Any) -> Any:
        if _is_prng_key(jax, leaf):
            leaf = jax.random.key_data(leaf[...])
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        tracers.append(leaf)
        return _Slot(len(tracers) - 1)

    def put_back(*arrays: Any) -> None:
        use(visited("", outline, lambda _, x: arrays[x.number] if isinstance(x, _Slot) else x))

    outline = visited("", value, take_out)
    if tracers or is_traced:
        call_in_order(jax, put_back, tracers)
    else:
        jax.effects_barrier()  # what an earlier computation writes comes first
        use(outline)


def _is_prng_key(jax: Any, value: Any) -> bool:
    return type(getattr(value, "dtype", None)).__module__.startswith("jax.") and bool(
        jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    )


class _Calls:
    """Keys are given when the values are known, since one trace may run many times."""

    def __init__(self, log: CallLog, choice: Choice) -> None:
        self._log, self._choice = log, choice
        self.names: set[str] = set()

    def run(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.names.add(name)
        is_chosen = self._choice.takes(name)
        if name and not is_chosen:
            return function(*args, **kwargs)
        given = (args, kwargs) if is_chosen else None
        when_known(given, partial(self._begin, name), is_traced=True)
        output = function(*args, **kwargs)
        # Objects are opened now, since the tracers within them will not last.
        leaves = leaves_of("", output, is_result=not name) if is_chosen else None
        when_known(leaves, partial(self._end, name), is_traced=True)
        return output

    def _begin(self, name: str, given: Any) -> None:
        if not name:
            self._log.enter_model()
        if given:
            call = self._log.begin(name)
            visited_arguments(call.key, given[0], given[1], partial(self._log.write, call))

    def _end(self, name: str, leaves: Leaves | None) -> None:
        if leaves is not None:
            call = self._log.end(name)
            for place, leaf in leaves:
                self._log.write(call, call.key + place, leaf)
        if not name:
            self._log.leave_model()


def _watch_linen(linen: Any, calls: _Calls, cleanup: ExitStack) -> None:
    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__" or module.scope is None or module.is_initializing():
            return method(*args, **kwargs)
        return calls.run(".".join(module.path), method, args, kwargs)

    cleanup.enter_context(linen.intercept_methods(intercept))


def _watch_nnx(nnx: Any, model: Any, calls: _Calls, cleanup: ExitStack) -> None:
    """NNX has no hooks, so the classes' own `__call__` is wrapped for the while."""
    modules = [(path, m) for path, m in nnx.iter_graph(model) if isinstance(m, nnx.Module)]
    names = {id(module): ".".join(map(str, path)) for path, module in modules}
    originals = {type(module): type(module).__call__ for _, module in modules if callable(module)}

    def watched(kind: type, original: Any) -> Any:
        @wraps(original)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if type(self) is not kind or id(self) not in names:
                return original(self, *args, **kwargs)
            return calls.run(names[id(self)], partial(original, self), args, kwargs)

        return call

    for kind, original in originals.items():
        if "__call__" in vars(kind):
            cleanup.callback(setattr, kind, "__call__", original)
        else:
            cleanup.callback(delattr, kind, "__call__")
        setattr(kind, "__call__", watched(kind, original))  # noqa: B010


@contextmanager
def recording(model: Any, directory: str | os.PathLike[str], choice: Choice) -> Iterator[None]:
    jax, nnx = sys.modules["jax"], sys.modules.get("flax.nnx")
    with writing(directory, fresh=True) as writer, ExitStack() as cleanup:
        log = CallLog(writer)
        calls = _Calls(log, choice)
        # What was compiled before would record nothing, and what is compiled now would never stop.
        jax.clear_caches()
        cleanup.callback(jax.clear_caches)
        cleanup.callback(jax.effects_barrier)
        if nnx and isinstance(model, nnx.Module):
            _watch_nnx(nnx, model, calls, cleanup)
        else:
            _watch_linen(sys.modules["flax.linen"], calls, cleanup)
        yield
        jax.effects_barrier()
        choice.check(calls.names)
        log.warn_if_unseen(None, "was the model not called, or copied by a transform of NNX?")
