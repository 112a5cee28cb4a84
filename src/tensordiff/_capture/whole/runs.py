"""One call of a model or a function, with its backward pass if need be, into a recording."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tensordiff._base.errors import TensorDiffError
from tensordiff._capture.record.call_log import CallLog, Choice
from tensordiff._capture.record.hooks import Hooks, recording
from tensordiff._capture.record.leaves import is_cache
from tensordiff._capture.record.nests import visited, visited_arguments
from tensordiff._capture.record.returned import attached_to
from tensordiff._capture.record.torch_modules import named_modules, named_weights
from tensordiff._capture.record.writer import writing
from tensordiff._capture.replay.untouched import copied, same_random_state, same_state
from tensordiff._capture.replay.writes import Buffers, Writes, identity_of, is_dense, tensors_within
from tensordiff._conventions.tokens import CACHE
from tensordiff._model.calls import GRADIENT, Call

from .cotangents import Cotangents

Given = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments, and the keyword arguments
Tensors = dict[str, torch.Tensor]

_INPUT, _OUTPUT = Call("", "input"), Call("", "output")
_CHANGED = "output/changed "  # before the key of an argument that the call has written to


@dataclass(frozen=True)
class Run:
    """What to call, and in which arithmetic."""

    model: Any
    given: Given
    # The dtypes through which each float argument is cast. With none, it stays as it is.
    casts: Sequence[torch.dtype] = ()
    arithmetic: Callable[[], AbstractContextManager[Any]] = nullcontext
    # By name, the tensors whose gradients are judged beside those of the arguments.
    parameters: Mapping[str, torch.Tensor] = field(default_factory=dict)
    shows_modules: bool = False  # its inner calls are recorded too, and so it runs eagerly
    buffers: Buffers = field(default_factory=Buffers)  # that are among its results


def tensors_in(given: Given) -> Tensors:
    """The arguments that are tensors, by their keys in a recording."""
    found: Tensors = {}
    visited_arguments(_INPUT.key, *given, _collector(found))
    return found


def trained_within_objects(given: Given) -> list[str]:
    """The keys of the tensors that require a gradient, and get none since an object holds them."""
    found: Tensors = {}

    def collect(key: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) and not is_cache(value):
            found.update(tensors_within(key, value))
        return value

    visited_arguments(_INPUT.key, *given, collect)
    return [key for key, tensor in found.items() if tensor.requires_grad]


def _collector(found: Tensors) -> Callable[[str, Any], Any]:
    def collect(key: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            found[key] = value
        return value

    return collect


def parameters_of(model: Any) -> Tensors:
    """Under the names that a recording gives them."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in named_modules(model).items() if is_module(model) else ():
        for name, parameter in module.named_parameters(recurse=False):
            found.setdefault(id(parameter), (f"{path}.{name}".removeprefix("."), parameter))
    return dict(found.values())


def is_module(model: Any) -> bool:
    return isinstance(model, torch.nn.Module)


class Called(NamedTuple):
    arguments: Tensors
    results: Tensors
    edges: dict[str, GradientEdge]  # of what gets a gradient
    hooks: Hooks


def record_run(run: Run, folder: Path, cotangents: Cotangents | None) -> None:
    """With `cotangents`, also the backward pass. No `.grad` of the user's is written to."""
    with called(run, folder, with_gradients=cotangents is not None) as call:
        if cotangents is not None:
            with run.arithmetic():
                gradients = _backward(call.results, call.edges, cotangents)
            _write_gradients(run, call.arguments, gradients, call.hooks)


@contextmanager
def called(run: Run, folder: Path, with_gradients: bool) -> Iterator[Called]:
    """The forward pass. Whatever it has changed is put back after the block."""
    with ExitStack() as cleanup:
        cleanup.enter_context(torch.inference_mode(False))
        cleanup.enter_context(torch.set_grad_enabled(with_gradients))
        cleanup.enter_context(same_random_state())
        if is_module(run.model):
            cleanup.enter_context(same_state(run.model))
        given = _prepared(run, with_gradients)
        hooks = cleanup.enter_context(_hooks_for(run, folder, with_gradients))
        arguments = tensors_in(given)
        # A call may work in place, after which an argument is another node of the graph.
        edges = _edges({**arguments, **run.parameters})
        with run.arithmetic():
            results = _results_of(run, given, hooks)
        yield Called(arguments, results, edges, hooks)


@contextmanager
def _hooks_for(run: Run, folder: Path, gradients: bool) -> Iterator[Hooks]:
    if run.shows_modules:
        with recording(run.model, folder, Choice(), gradients) as hooks:
            yield hooks
    else:
        with writing(folder, fresh=True) as writer, ExitStack() as cleanup:
            yield Hooks(CallLog(writer), cleanup)


def _prepared(run: Run, with_gradients: bool) -> Given:
    """Copies of the arguments. If none of them requires a gradient, every float gets one."""
    originals = {identity_of(tensor): tensor for tensor in tensors_in(run.given).values()}
    wanted = {identity for identity, tensor in originals.items() if tensor.requires_grad}
    weights = named_weights(run.model) if is_module(run.model) else ()
    device = next((weight.device for _, weight in weights), None)

    def change(tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.to(device, copy=True)
        if tensor.is_floating_point() and tensor.element_size() > 1:
            for dtype in run.casts:
                copy = copy.to(dtype)
        if (tensor.is_floating_point() and tensor.element_size() > 1) or tensor.is_complex():
            is_wanted = identity_of(tensor) in (wanted or originals)
            copy.requires_grad_(with_gradients and is_wanted)
        copy = with_strides_of(tensor, copy)
        # What `mark_dynamic` has noted decides which code is compiled.
        marks = vars(originals.get(identity_of(tensor), tensor))
        vars(copy).update({name: x for name, x in marks.items() if name.startswith("_dynamo")})
        return copy

    prepared: Given = copied(run.given, change)
    return prepared


def with_strides_of(original: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """Kernels often go wrong on slices and broadcasts, which an ordinary copy would make dense."""
    if not is_dense(original) or original.is_contiguous():
        return copy.clone()
    strides = original.stride()
    stored = copy[tuple(slice(None) if stride else slice(1) for stride in strides)]
    spaced = torch.empty_strided(stored.shape, strides, dtype=copy.dtype, device=copy.device)
    spaced = spaced.copy_(stored)
    return spaced if spaced.shape == copy.shape else spaced.expand(copy.shape)


def _edges(tensors: Mapping[str, torch.Tensor]) -> dict[str, GradientEdge]:
    wanted = {key: t for key, t in tensors.items() if t.requires_grad and torch.is_grad_enabled()}
    return {key: get_gradient_edge(tensor) for key, tensor in wanted.items()}


def _results_of(run: Run, given: Given, hooks: Hooks) -> Tensors:
    """What the call returns, and each argument that it changes without returning it."""
    (args, kwargs), arguments = given, tensors_in(given)
    writes = Writes(given, run.model, run.buffers)
    if not run.shows_modules:
        hooks.before("", run.model, args, kwargs)
    output = run.model(*args, **kwargs)
    if not run.shows_modules:
        hooks.after("", None, args, visited("", output, _with_floats_as_tensors))
    results: Tensors = {}
    visited(_OUTPUT.key, output, _collector(results))
    # Those of an object such as a distribution can carry a loss too. A cache's carry none.
    in_objects = tensors_within(_OUTPUT.key, output).items()
    known = set(map(id, results.values()))
    results |= {key: t for key, t in in_objects if id(t) not in known and not CACHE.search(key)}
    results |= {k: t for k, t in attached_to(_OUTPUT.key, output) if isinstance(t, torch.Tensor)}
    changed = writes.beside(output)
    if output is None and not changed:
        raise TensorDiffError(f"{name_of(run.model)} returns nothing and changes no argument")
    for key, tensor in changed.items():
        Hooks.leaf(hooks, _OUTPUT, _CHANGED + key, tensor)
    return results | {_CHANGED + key: t for key, t in changed.items() if key in arguments}


def _with_floats_as_tensors(_: str, value: Any) -> Any:
    """What `item()` returns has rounding too, and a plain value would have to be equal."""
    return torch.tensor(value, dtype=torch.float64) if type(value) is float else value


def _backward(
    results: Tensors, edges: Mapping[str, GradientEdge], cotangents: Cotangents
) -> dict[str, torch.Tensor | None]:
    """None stands for a gradient that the backward pass does not make."""
    with torch._C.DisableTorchFunction():
        weights = cotangents.of(results)
        outputs = _edges({key: results[key] for key in weights})
    if not (outputs and edges):
        return dict.fromkeys(edges)
    # Given edges for tensors, autograd leaves the run's arithmetic on for a hand-written backward.
    found = torch.autograd.grad(
        list(outputs.values()),
        list(edges.values()),
        [weights[key] for key in outputs],
        allow_unused=True,
    )
    return dict(zip(edges, found, strict=True))


def _write_gradients(
    run: Run, arguments: Tensors, gradients: Mapping[str, torch.Tensor | None], hooks: Hooks
) -> None:
    """A gradient that was not made is written as zeros, so that it has a partner to differ from."""
    for key, gradient in gradients.items():
        if gradient is None:
            gradient = torch.zeros_like(arguments[key] if key in arguments else run.parameters[key])
        elif run.shows_modules:
            continue  # the hooks have written it
        call = _INPUT if key in arguments else Call(key.rpartition(".")[0], "parameter")
        Hooks.leaf(hooks, call._replace(is_gradient=True), key + GRADIENT, gradient)


def name_of(model: Any) -> str:
    """Of a module's class, a function, or the class whose `apply` it is."""
    if is_module(model):
        return type(named_modules(model)[""]).__name__
    owner = getattr(model, "__self__", None)
    if isinstance(owner, type):
        return owner.__name__
    return str(getattr(getattr(model, "func", model), "__name__", type(model).__name__))
