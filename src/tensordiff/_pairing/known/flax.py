"""Flax's variables under torch's names and in torch's order. Their modules are paired later."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tensordiff._base.phrases import counted
from tensordiff._conventions import flax, kernels
from tensordiff._conventions.kernels import Layout
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Members
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .attention import fit_attentions
from .kernels import (
    Target,
    has_flax_kernels,
    has_known_layouts,
    in_torch_order,
    without_batch_counters,
)
from .side import Side, told

recognises = has_flax_kernels


def convert(own: Side, other: Side) -> Iterator[Notice]:
    if not has_known_layouts(other):
        return
    target, changes = Target(other), dict[str, Members]()
    transposed_convs = _transposed_convs(target)
    for module, variables in _modules(own).items():
        # A key that pairs as it is, such as a bias, is left to do so.
        keys = {name: key for name, (key, _) in variables.items() if key not in other.members}
        layouts = _layouts(
            module, {n: v for n, (_, v) in variables.items()}, target, transposed_convs
        )
        for name in keys.keys() & layouts.keys():
            item, new_name = own.item(keys[name]), flax.TORCH_NAMES[name]
            changes[keys[name]] = target.converted(item, module, new_name, layouts[name])
    if count := own.rewrite(changes):
        fit_attentions(own, target)
        yield told(
            f"{own.name} is Flax's: {counted(count, 'tensor')} must have that framework's layout"
        )
        yield from own.leave_out(own.matching(flax.RANDOM_STATE), "Flax's random state", other)
        yield from without_batch_counters(own, other)


def _modules(side: Side) -> dict[str, dict[str, tuple[str, Tensor]]]:
    """Each module's variables by their names, with their keys."""
    modules: dict[str, dict[str, tuple[str, Tensor]]] = {}
    for key, tensor in side.tensors().items():
        if found := flax.VARIABLE.fullmatch(key):
            module = flax.STATISTICS.sub(flax.PARAMETERS, found["module"], count=1)
            modules.setdefault(module, {})[found["name"]] = key, tensor
    return modules


def _layouts(
    module: str, variables: dict[str, Tensor], target: Target, transposed_convs: set[Shape]
) -> dict[str, Layout]:
    """Empty where the module is none of Flax's own layers."""
    if "kernel" in variables:
        layout = _layout_of_kernel(module, variables["kernel"], target, transposed_convs)
        return {"kernel": layout, "bias": Layout.BIAS} if layout else {}
    names = ["embedding", "bias"]
    if "scale" in variables and len(variables["scale"].shape) > 0:
        names.append("scale")
    if variables.keys() >= {"mean", "var"}:
        names += ["mean", "var"]
    return dict.fromkeys(variables.keys() & names, Layout.AS_IN_TORCH)


def _layout_of_kernel(
    module: str, kernel: Tensor, target: Target, transposed_convs: set[Shape]
) -> Layout | None:
    rank = len(kernel.shape)
    if rank < 3:
        return Layout.DENSE if rank == 2 else None
    *inputs, output = kernels.ATTENTIONS[0]
    child = re.split("[./]", module.rstrip("./"))[-1]
    unmirrored = in_torch_order(kernel, Layout.UNMIRRORED)
    if target.has(in_torch_order(kernel, Layout.CONV)):
        return Layout.CONV  # a ConvTranspose with transpose_kernel=True too
    if unmirrored and (
        unmirrored.shape in transposed_convs or flax.TRANSPOSED_CONV.fullmatch(module)
    ):
        return Layout.UNMIRRORED
    if rank > 3:
        return Layout.CONV
    if child in inputs or child == output:
        return Layout.FROM_HEADS if child == output else Layout.TO_HEADS
    # A DenseGeneral. If it is not that either, it may be a stack of layers or of experts.
    with_heads = (Layout.TO_HEADS, Layout.FROM_HEADS)
    return next((each for each in with_heads if target.has(in_torch_order(kernel, each))), None)


def _transposed_convs(target: Target) -> set[Shape]:
    """The shapes of the weights whose bias shows that their outputs are on the second axis."""
    shapes = set()
    for key, weight in target.tensors.items():
        bias = target.tensors.get(key.removesuffix("weight") + "bias")
        if bias and len(weight.shape) > 2 and weight.shape[0] != bias.size == weight.shape[1]:
            shapes.add(weight.shape)
    return shapes
