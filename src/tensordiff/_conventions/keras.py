"""Keras 3's weight files. A layer's variables are numbered in the order in which it makes them."""

from __future__ import annotations

import re

from .kernels import Layout

VARIABLE = re.compile(r"(?P<module>(.*/)?)vars/(?P<number>\d{1,6})")
GIVEN_NAME = "vars/@name"
# In this list a layer is named for its class. Elsewhere it may have an attribute's name.
LIST_OF_LAYERS = "layers"
TRAINING_STATE = re.compile(r"(.*/)?(optimizer|_?metrics|_compile_metrics|_loss_tracker)/.*")

# A layer's variables in order, each with torch's name.
Form = tuple[tuple[str, Layout], ...]


def _with_or_without_a_bias(*layouts: Layout) -> tuple[Form, ...]:
    kernels = [(("weight", layout),) for layout in layouts]
    return (*kernels, *((*kernel, ("bias", Layout.BIAS)) for kernel in kernels))


def _as_in_torch(*names: str) -> Form:
    return tuple((name, Layout.AS_IN_TORCH) for name in names)


_DENSE = _with_or_without_a_bias(Layout.DENSE)
# A transposed convolution is [*window, out, in], and [in, out, *window] in torch: the same move.
_CONV = _with_or_without_a_bias(Layout.CONV)
_DEPTHWISE = _with_or_without_a_bias(Layout.DEPTHWISE)
_TWO_KERNELS = (("depthwise/weight", Layout.DEPTHWISE), ("pointwise/weight", Layout.CONV))
_SEPARABLE = (_TWO_KERNELS, (*_TWO_KERNELS, ("pointwise/bias", Layout.BIAS)))
_EINSUM = _with_or_without_a_bias(Layout.DENSE, Layout.TO_HEADS, Layout.FROM_HEADS)
EMBEDDING = (_as_in_torch("weight"),)
_NORM = (_as_in_torch("weight"), _as_in_torch("weight", "bias"))
_BATCH_NORM = (
    _as_in_torch("weight", "bias", "running_mean", "running_var"),
    _as_in_torch("bias", "running_mean", "running_var"),  # scale=False
    _as_in_torch("running_mean", "running_var"),
)

# By the name that Keras derives from a class, less the number of the instance.
LAYERS: dict[str, tuple[Form, ...]] = {
    "dense": _DENSE,
    "einsum_dense": _EINSUM,
    **{f"conv{n}d{kind}": _CONV for n in (1, 2, 3) for kind in ("", "_transpose")},
    **{f"depthwise_conv{n}d": _DEPTHWISE for n in (1, 2)},
    **{f"separable_conv{n}d": _SEPARABLE for n in (1, 2)},
    "embedding": EMBEDDING,
    "batch_normalization": _BATCH_NORM,
    **{f"{kind}_normalization": _NORM for kind in ("layer", "group", "rms")},
}
INSTANCE_NUMBER = re.compile(r"_\d+$")
# The children of attention layers, by their attributes' names.
PROJECTIONS: dict[str, tuple[Form, ...]] = {
    **dict.fromkeys(
        ("query_dense", "key_dense", "value_dense"), _with_or_without_a_bias(Layout.TO_HEADS)
    ),
    "output_dense": _with_or_without_a_bias(Layout.FROM_HEADS),
}
# What a layer may be when no name tells its class, the likeliest first.
ANY_WITH_A_KERNEL = (*_DENSE, *_CONV, *_DEPTHWISE, *_EINSUM, *_SEPARABLE, *EMBEDDING)
ANY_WITH_VECTORS = (*_NORM, _BATCH_NORM[0])
LIKE_AN_EMBEDDING = re.compile(r"emb|wte|wpe", re.IGNORECASE)

# A recurrent layer's cell has a kernel, a recurrent kernel and perhaps a bias.
CELL = re.compile(r"(?P<module>(.*?/)??)((?P<direction>forward|backward)_layer/)?cell/")
# Keras's GRU has its gates as update, reset, new; torch's as reset, update, new. An LSTM's agree.
GRU_GATES_IN_TORCH_ORDER = (1, 0, 2)
