"""Puts the kernels of Keras and Flax in torch's order, and meets what only torch has."""

from __future__ import annotations

from collections.abc import Iterator

from tensordiff._conventions import flax, keras, kernels
from tensordiff._conventions.kernels import Layout
from tensordiff._model.dump import Item
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Members
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .side import Side, laid_out

_RANKS_OF_A_CONV = (3, 4, 5)


def in_torch_order(tensor: Tensor, layout: Layout) -> Tensor | None:
    """None if it has too few or too many axes for that layout."""
    shape, rank = tensor.shape, len(tensor.shape)
    window = range(rank - 2)
    match layout:
        case Layout.AS_IN_TORCH:
            return tensor
        case Layout.BIAS if rank in (1, 2):
            return tensor if rank == 1 else views.reshape(tensor, [tensor.size])
        case Layout.DENSE if rank == 2:
            return views.transpose(tensor)
        case Layout.TO_HEADS if rank == 3:
            return views.transpose(views.reshape(tensor, [shape[0], shape[1] * shape[2]]))
        case Layout.FROM_HEADS if rank == 3:
            return views.transpose(views.reshape(tensor, [shape[0] * shape[1], shape[2]]))
        case Layout.CONV if rank in _RANKS_OF_A_CONV:
            return views.permute(tensor, [rank - 1, rank - 2, *window])
        case Layout.UNMIRRORED if rank in _RANKS_OF_A_CONV:
            return views.permute(views.flip(tensor, window), [rank - 2, rank - 1, *window])
        case Layout.DEPTHWISE if rank in _RANKS_OF_A_CONV:
            grouped = views.reshape(tensor, [*shape[:-2], 1, shape[-2] * shape[-1]])
            return in_torch_order(grouped, Layout.CONV)
    return None


class Target:
    """What the names and shapes of the other side say about its layouts."""

    def __init__(self, side: Side) -> None:
        self.tensors = side.tensors()
        self.shapes = {tensor.shape for tensor in self.tensors.values()}
        self.has_conv1d = any(
            key.endswith(kernels.FUSED_QKV_OF_A_CONV1D) and _is_wide(tensor.shape)
            for key, tensor in self.tensors.items()
        )

    def has(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.shape in self.shapes

    def converted(self, item: Item, module: str, name: str, layout: Layout) -> Members:
        """In torch's order. A tensor that cannot have the layout stays as it is, and fails."""
        assert isinstance(item.leaf, Tensor)
        if layout is Layout.DENSE and self.has_conv1d:
            # Ports store such layers either way round. Under this name, their order is inferred.
            return {f"{module}kernel": item}
        if (tensor := in_torch_order(item.leaf, layout)) is None:
            return {module + name: laid_out(item, "as stored")}
        return {module + name: laid_out(item, layout.value, tensor)}


def _is_wide(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] < shape[1]


def has_torch_weights(side: Side) -> bool:
    return any(
        len(tensor.shape) > 1 and kernels.TORCH_WEIGHT.search(key)
        for key, tensor in side.tensors().items()
    )


def has_known_layouts(side: Side) -> bool:
    """Against any other, such as bare arrays, nobody knows which order to require."""
    return any(
        kernels.TORCH_WEIGHT.search(key) or keras.VARIABLE.fullmatch(key) for key in side.members
    ) and not has_flax_kernels(side)


def has_flax_kernels(side: Side) -> bool:
    named = (flax.VARIABLE.fullmatch(key) for key in side.tensors())
    has_one = any(found and found["name"] == "kernel" for found in named)
    return has_one and not has_torch_weights(side)


def without_batch_counters(own: Side, other: Side) -> Iterator[Notice]:
    """Of the other side, since no framework but torch counts a batch norm's batches."""
    if not any(key.endswith(kernels.BATCH_COUNTER) for key in own.members):
        counters = [key for key in other.members if key.endswith(kernels.BATCH_COUNTER)]
        yield from other.leave_out(counters, "batch counters, which only torch keeps", own)
