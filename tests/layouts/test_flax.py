"""Flax's layers against torch's. Each port is first shown to compute what its source does."""

from pathlib import Path

import flax.linen as linen
import flax.serialization
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from helpers import compare, random
from layouts.both_ways import assert_passes, both_ways, failures
from torch import nn


class Port(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (3, 3), padding="VALID")(x)
        x = linen.BatchNorm(use_running_average=True)(x)
        x = linen.ConvTranspose(16, (2, 2), padding="VALID")(x).reshape(len(x), -1, 16)
        x = linen.LayerNorm(epsilon=1e-5)(linen.Dense(16)(x))
        return linen.MultiHeadDotProductAttention(2)(x)


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    source = nn.ModuleDict(
        {
            "conv": nn.Conv2d(4, 4, 3),
            "bn": nn.BatchNorm2d(4),
            "up": nn.ConvTranspose2d(4, 16, 2),
            "fc": nn.Linear(16, 16),
            "ln": nn.LayerNorm(16),
            "attn": nn.MultiheadAttention(16, 2, batch_first=True),
        }
    ).eval()
    for value in source.state_dict().values():
        if value.ndim:
            value.copy_(
                torch.rand_like(value) + 0.5 if value.ndim == 1 else torch.randn_like(value) / 4
            )
    s = {key: value.numpy() for key, value in source.state_dict().items()}
    qkv = zip(
        np.split(s["attn.in_proj_weight"], 3), np.split(s["attn.in_proj_bias"], 3), strict=True
    )
    attention = {
        name: {"kernel": weight.T.reshape(16, 2, 8), "bias": bias.reshape(2, 8)}
        for name, (weight, bias) in zip(("query", "key", "value"), qkv, strict=True)
    }
    output = s["attn.out_proj.weight"].T.reshape(2, 8, 16)
    attention["out"] = {"kernel": output, "bias": s["attn.out_proj.bias"]}
    mirrored = s["up.weight"].transpose(2, 3, 0, 1)[::-1, ::-1]
    variables = {
        "params": {
            "Conv_0": {"kernel": s["conv.weight"].transpose(2, 3, 1, 0), "bias": s["conv.bias"]},
            "BatchNorm_0": {"scale": s["bn.weight"], "bias": s["bn.bias"]},
            "ConvTranspose_0": {"kernel": mirrored, "bias": s["up.bias"]},
            "Dense_0": {"kernel": s["fc.weight"].T, "bias": s["fc.bias"]},
            "LayerNorm_0": {"scale": s["ln.weight"], "bias": s["ln.bias"]},
            "MultiHeadDotProductAttention_0": attention,
        },
        "batch_stats": {"BatchNorm_0": {"mean": s["bn.running_mean"], "var": s["bn.running_var"]}},
    }
    x = random(1, 4, 4, 4)
    y = source.up(source.bn(source.conv(torch.from_numpy(x).movedim(-1, 1))))
    y = source.ln(source.fc(y.flatten(2).mT))
    wanted = source.attn(y, y, y)[0].detach()
    np.testing.assert_allclose(Port().apply(variables, x), wanted, atol=1e-3)
    return s, variables


def saved(variables, name="port.msgpack"):
    Path(name).write_bytes(flax.serialization.to_bytes(variables))
    return name


def test_a_sound_port_to_linen_passes(models):
    source, variables = models
    assert len(assert_passes(source, saved(variables)).entries) == len(source) - 1


@pytest.mark.parametrize(
    ("module", "move", "key"),
    [
        ("Dense_0", lambda x: x.T, "fc.weight"),
        ("Conv_0", lambda x: x.swapaxes(0, 1), "conv.weight"),
        ("Conv_0", lambda x: x.swapaxes(2, 3), "conv.weight"),
        ("ConvTranspose_0", lambda x: x[::-1, ::-1], "up.weight"),
    ],
)
def test_a_kernel_in_another_layout_fails_alone(models, module, move, key):
    source, variables = models[0], jax.tree.map(np.copy, models[1])
    layer = variables["params"][module]
    layer["kernel"] = move(layer["kernel"])
    assert failures(both_ways(source, saved(variables))).keys() == {key}


def test_mean_and_variance_swapped(models):
    source, variables = models[0], jax.tree.map(np.copy, models[1])
    statistics = variables["batch_stats"]["BatchNorm_0"]
    statistics["mean"], statistics["var"] = statistics["var"], statistics["mean"]
    assert "swapped" in failures(both_ways(source, saved(variables)))["bn.running_mean"]


@pytest.mark.parametrize("is_transposed", [True, False])
def test_a_port_to_nnx_that_orbax_saved(is_transposed):
    import orbax.checkpoint

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.tokens, self.fc = nnx.Embed(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
            self.drop = nnx.Dropout(0.1, rngs=rngs)

    source = {
        "tokens.weight": random(8, 8),
        "fc.weight": random(8, 8, seed=1),
        "fc.bias": random(8),
    }
    model = Model(nnx.Rngs(0))
    model.tokens.embedding[...], model.fc.bias[...] = source["tokens.weight"], source["fc.bias"]
    model.fc.kernel[...] = source["fc.weight"].T if is_transposed else source["fc.weight"]
    wanted = source["tokens.weight"] @ source["fc.weight"].T + source["fc.bias"]
    assert np.allclose(model.fc(model.tokens(np.arange(8))), wanted, atol=1e-5) == is_transposed
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("port").absolute(), nnx.state(model))
    found = failures(both_ways(source, "port"))
    assert found == ({} if is_transposed else {"fc.weight": ["transposed"]})


def test_two_flax_files_keep_their_layouts(models):
    report = compare(saved(models[1]), saved({"ema": models[1]}, "b.msgpack"), auto_pair=True)
    assert report.verdict == "pass"
    assert all(entry.actual.shape == entry.expected.shape for entry in report.entries)
    assert not any("Flax" in warning for warning in report.warnings)


def test_gpt2s_conv1d_has_no_known_layout():
    source = {"h.0.attn.c_attn.weight": random(8, 24), "h.0.attn.c_proj.weight": random(8, 8)}
    for move in (lambda x: x, lambda x: x.T):
        assert_passes(source, {k.replace("weight", "kernel"): move(v) for k, v in source.items()})
