"""Ports of torch's layers to Keras 3. See write.py."""

import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import safetensors.torch
import torch
from keras import layers
from torch import nn


def arrays(module):
    return {key: value.numpy() for key, value in module.state_dict().items()}


def in_order(*names):
    return lambda state: [state[name] for name in names]


def kernel_and_bias(state):
    rank = state["weight"].ndim
    kernel = state["weight"].transpose(*range(2, rank), 1, 0)
    return [kernel, state["bias"]] if "bias" in state else [kernel]


def depthwise(state):
    return [state["weight"].transpose(2, 3, 1, 0).reshape(3, 3, 4, 2), state["bias"]]


def attention(state):
    qkv = zip(np.split(state["in_proj_weight"], 3), np.split(state["in_proj_bias"], 3), strict=True)
    inputs = [each for w, b in qkv for each in (w.T.reshape(8, 2, 4), b.reshape(2, 4))]
    return [*inputs, state["out_proj.weight"].T.reshape(2, 4, 8), state["out_proj.bias"]]


def cells(*endings):
    def weights(state):
        for end in endings:
            yield from (state[f"weight_ih_{end}"].T, state[f"weight_hh_{end}"].T)
            yield state[f"bias_ih_{end}"] + state[f"bias_hh_{end}"]

    return lambda state: list(weights(state))


def gru(state):
    def gates(name):
        reset, update, new = np.split(state[f"{name}_l0"], 3)
        return np.concatenate([update, reset, new]).T

    return [gates("weight_ih"), gates("weight_hh"), np.stack([gates("bias_ih"), gates("bias_hh")])]


def ports(name):
    """By torch's name: its module, Keras's layer, the conversion, and Keras's input shape."""
    norm = in_order("weight", "bias")
    statistics = in_order("weight", "bias", "running_mean", "running_var")
    every = {"return_sequences": True}
    two_layers = [layers.LSTM(5, **every), layers.LSTM(5, **every)]
    return {
        "tokens": (
            nn.Embedding(12, 8),
            layers.Embedding(12, 8, **name()),
            in_order("weight"),
            (5,),
        ),
        "mix": (nn.Linear(8, 8), layers.Dense(8, **name()), kernel_and_bias, (8,)),
        "head": (
            nn.Linear(8, 12, bias=False),
            layers.Dense(12, use_bias=False, **name()),
            kernel_and_bias,
            (8,),
        ),
        "line": (nn.Conv1d(4, 6, 3), layers.Conv1D(6, 3, **name()), kernel_and_bias, (5, 4)),
        "plane": (nn.Conv2d(4, 4, 3), layers.Conv2D(4, 3, **name()), kernel_and_bias, (5, 5, 4)),
        "cube": (nn.Conv3d(2, 7, 2), layers.Conv3D(7, 2, **name()), kernel_and_bias, (3, 3, 3, 2)),
        "each": (
            nn.Conv2d(4, 8, 3, groups=4),
            layers.DepthwiseConv2D(3, depth_multiplier=2, **name()),
            depthwise,
            (5, 5, 4),
        ),
        "grow": (
            nn.ConvTranspose2d(4, 9, 3),
            layers.Conv2DTranspose(9, 3, **name()),
            kernel_and_bias,
            (5, 5, 4),
        ),
        "batch": (
            nn.BatchNorm2d(20),
            layers.BatchNormalization(epsilon=1e-5, **name()),
            statistics,
            (2, 2, 20),
        ),
        "norm": (nn.LayerNorm(18), layers.LayerNormalization(epsilon=1e-5, **name()), norm, (18,)),
        "group": (
            nn.GroupNorm(2, 16),
            layers.GroupNormalization(2, epsilon=1e-5, **name()),
            norm,
            (2, 2, 16),
        ),
        "attend": (
            *(
                nn.MultiheadAttention(8, 2, batch_first=True),
                layers.MultiHeadAttention(2, 4, **name()),
            ),
            attention,
            (5, 8),
        ),
        "gated": (nn.GRU(4, 6, batch_first=True), layers.GRU(6, **every, **name()), gru, (5, 4)),
        "both": (
            nn.LSTM(4, 4, batch_first=True, bidirectional=True),
            layers.Bidirectional(layers.LSTM(4, **every), **name()),
            cells("l0", "l0_reverse"),
            (5, 4),
        ),
        "deep": (
            nn.LSTM(4, 5, 2, batch_first=True),
            keras.Sequential(two_layers, **name()),
            cells("l0", "l1"),
            (5, 4),
        ),
    }


def port(module, layer, convert, shape):
    """Moves the weights, and checks that both compute the same. Returns the layer's two ends."""
    is_a_table, attends = (
        isinstance(module, nn.Embedding),
        isinstance(module, nn.MultiheadAttention),
    )
    given = keras.Input(shape, dtype="int32" if is_a_table else "float32")
    made = layer(given, given) if attends else layer(given)
    for key, value in module.eval().state_dict().items():
        if value.is_floating_point():
            value.copy_(
                torch.rand_like(value) + 0.5 if "var" in key else torch.randn_like(value) / 2
            )
    layer.set_weights(convert(arrays(module)))
    x = torch.randint(12, (2, *shape)) if is_a_table else torch.randn(2, *shape)
    if len(shape) > 2 or isinstance(module, nn.Conv1d):
        wanted = module(x.movedim(-1, 1)).movedim(1, -1)
    else:
        wanted = module(x, x, x) if attends else module(x)
    wanted = wanted[0] if isinstance(wanted, tuple) else wanted
    torch.testing.assert_close(keras.Model(given, made)(x), wanted, atol=1e-4, rtol=1e-4)
    return given, made


def write(folder):
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    table = ports(dict)
    inputs, outputs = zip(*(port(*each) for each in table.values()), strict=True)
    keras.Model(list(inputs), list(outputs)).save_weights(folder / "functional.weights.h5")
    source = nn.ModuleDict({name: each[0] for name, each in table.items()})
    safetensors.torch.save_file(source.state_dict(), folder / "model.safetensors")

    # Layers that are attributes and have names of their own, so that nothing tells their classes.
    numbers, model = iter(range(100)), keras.Model()
    for name, (_, layer, convert, shape) in ports(lambda: {"name": f"n{next(numbers)}"}).items():
        given = keras.Input(shape)
        layer(given, given) if name == "attend" else layer(given)
        layer.set_weights(convert(arrays(source[name])))
        setattr(
            model, f"a_{name}", layer
        )  # Keras files a layer under the first name that it sorts to
    model.built = True
    model.compile("adam", "mse")
    model.save(folder / "subclassed.keras")
