"""Recording under compilers, transforms, checkpointing, several ranks, and in JAX."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from helpers import compare, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensordiff
from tensordiff import TensorDiffError

X = torch.from_numpy(random(5, 8))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 8)))


def recorded(folder, model, run=lambda model: model(X), **options):
    with tensordiff.record(model, folder, **options):
        run(model)
    return folder


def events(folder):
    return [json.loads(line) for line in Path(folder, "tensordiff.jsonl").read_text().splitlines()]


def test_a_shared_tensor_is_stored_once_and_calls_are_data():
    recorded("run", mlp(), lambda model: (model(X), model(-X)))
    assert len(tensordiff.load("run")) == 20
    assert len(list(Path("run").glob("*.safetensors"))) == 8
    event = next(event for event in events("run") if event.get("key") == "1/1.0.output")
    assert (event["module"], event["role"], event["step"]) == ("1.0", "output", 1)


def test_equal_bytes_of_another_shape_or_type_are_not_shared():
    values = {"a": np.zeros(4, "f4"), "b": np.zeros(4, "i4"), "c": np.zeros((2, 2), "f4")}
    tensordiff.dump(values, "run")
    assert compare("run", values).ok


@pytest.mark.parametrize("wrapper_is_given", [True, False])
def test_a_compiled_model_gives_the_plain_keys_and_a_warning(wrapper_is_given):
    model = mlp()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(X)
    recorded("compiled", compiled if wrapper_is_given else model, lambda _: compiled(X))
    report = compare(recorded("plain", mlp()), "compiled", exact=True)
    assert report.ok
    assert "come from a second, eager run" in report.warnings[0]


def test_a_scripted_submodule_is_recorded_from_outside():
    model = mlp()
    with warnings.catch_warnings(action="ignore"):
        model[1] = torch.jit.script(model[1])
    loaded = tensordiff.load(recorded("run", model))
    np.testing.assert_array_equal(loaded["1.output"].numpy(), mlp()(X).detach())
    assert "TorchScript of 1" in loaded.warnings[0]


def test_vmap_records_the_whole_batch():
    recorded("mapped", mlp(), lambda model: torch.vmap(model, in_dims=1)(X.T))
    assert compare(recorded("plain", mlp()), "mapped").ok
    recorded("grad", mlp(), lambda m: torch.vmap(torch.func.grad(lambda x: m(x).sum()))(X))
    assert compare("plain", "grad").ok


def backward(model):
    model(X.clone().requires_grad_()).square().sum().backward()


def test_a_lazy_module_has_gradients():
    model = nn.Sequential(nn.LazyLinear(3))
    loaded = tensordiff.load(recorded("run", model, backward, gradients=True))
    np.testing.assert_array_equal(loaded["0.weight.grad"].numpy(), model[0].weight.grad)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second, self.act, self.reentrant = mlp(), mlp(), nn.SiLU(), reentrant

    def forward(self, x):
        for part in (self.first, self.second):

            def segment(x, part=part):
                return self.act(2 * self.act(part(x + 1)))

            plain = self.reentrant is None
            x = segment(x) if plain else checkpoint(segment, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("gradients", [True, False])
def test_gradient_checkpointing_equals_the_plain_run(reentrant, gradients):
    runs = (
        recorded(str(r), Checkpointed(r), backward, gradients=gradients) for r in (None, reentrant)
    )
    assert compare(*runs, exact=True).ok


RANK = """
import sys, torch, tensordiff
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
model[int(sys.argv[2])].bias.data += float(sys.argv[3])
with tensordiff.record(model, sys.argv[1]):
    model(torch.ones(2, 8))
"""


def job(folder, faults=((0, 0), (0, 0))):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, folder.format(rank), *map(str, fault)],
            env={**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"},
        )
        for rank, fault in enumerate(faults)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_ranks_record_side_by_side(monkeypatch):
    job("a")
    job("b/rank{}", faults=((2, 1), (1, 1)))
    for sides in (("a", "b"), ("b", "a")):
        report = compare(*sides, trace=True)
        assert report.first_divergence.module == "rank1/1"
        assert not (report.summary["missing"] or report.skipped or report.side_files)
    assert next(iter(tensordiff.load("b/rank1"))) == "input"
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(TensorDiffError, match="not empty"):
            recorded("a", mlp())


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(8, name="a")(jax.nn.relu(linen.Dense(8, name="z")(x)))


class NnxModel(nnx.Module):
    def __init__(self):
        self.z, self.a = (nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in (0, 1))

    def __call__(self, x):
        return self.a(jax.nn.relu(self.z(x)))


@pytest.mark.parametrize("kind", [LinenModel, NnxModel])
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_flax_modules_in_execution_order(kind, transform):
    model, x = kind(), X.numpy()
    variables = model.init(jax.random.key(0), x) if kind is LinenModel else None
    run = transform(lambda x: model.apply(variables, x) if variables else model(x))
    expected = run(x)
    with tensordiff.record(model, "run"):
        run(x), run(-x)
    run(x)
    loaded = tensordiff.load("run")
    names = ["input", "z.input", "z.output", "a.input", "a.output", "output"]
    assert list(loaded) == [*names, *(f"1/{name}" for name in names)]
    np.testing.assert_allclose(loaded["output"].numpy(), expected, atol=1e-6)
    assert not loaded.warnings


def test_dump_under_jit():
    @jax.jit
    def run(x):
        tensordiff.dump({"z": 2 * x, "a": x.astype("bfloat16"), "note": "text"}, "run")
        return x

    run(X.numpy())
    tensordiff.dump(1, "run", "after")
    assert list(tensordiff.load("run")) == ["z", "a", "note", "after"]
    assert compare("run", {"z": 2 * X, "a": X.bfloat16(), "note": "text", "after": 1}).ok


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_recordings_keep_the_module_paths(dynamo, cli):
    model = nn.Sequential()
    model.add_module("body", mlp())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (X,), "m.onnx", dynamo=dynamo, verbose=False)
    np.save("x.npy", X)
    assert cli("record", "m.onnx", "--inputs", "x.npy", "--out", "run").code == 0
    calls = [(event["module"], event["role"]) for event in events("run") if "key" in event]
    assert calls == [("", "input"), ("body.0", "inner"), ("body.1.0", "inner"), ("", "output")]
