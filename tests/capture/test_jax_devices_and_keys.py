"""JAX on several devices, its PRNG keys, and the objects that Flax modules return."""

import os
import subprocess
import sys
from types import SimpleNamespace

import flax.linen as linen
import jax
import numpy as np
import pytest
from helpers import compare

import tensordiff

ON_TWO_DEVICES = """
import flax.linen as linen, jax, numpy as np, tensordiff
from jax.sharding import Mesh, NamedSharding, PartitionSpec

model = linen.Sequential([linen.Dense(8, name="z"), linen.Dense(8, name="a")])
x = np.arange(32, dtype="f4").reshape(2, 2, 8)
variables = model.init(jax.random.key(0), x)
sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices(), "d"), PartitionSpec("d")))

def run(x):
    return model.apply(variables, x)

for folder, function, given in (
    ("plain", run, x),
    ("eager", run, sharded),
    ("jit", jax.jit(run), sharded),
    ("grad", jax.jit(jax.grad(jax.checkpoint(lambda x: run(x).sum()))), sharded),
    ("pmap", jax.pmap(run), x),
):
    with tensordiff.record(model, folder):
        function(given)
jax.jit(lambda x: tensordiff.dump({"z": x, "a": 2 * x}, "dumped"))(sharded)
jax.jit(jax.vmap(lambda x: tensordiff.dump(x, "mapped", "x")))(sharded)
jax.effects_barrier()
"""


def test_two_devices_record_what_one_does():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], env=os.environ | flags, check=True)
    for folder in ("eager", "jit", "grad", "pmap"):
        assert list(tensordiff.load(folder)) == list(tensordiff.load("plain"))
        assert compare("plain", folder, trace=True).ok
    x = np.arange(32, dtype="f4").reshape(2, 2, 8)
    assert compare("dumped", {"z": x, "a": 2 * x}).ok
    assert compare("mapped", {"x": x[0], "x#2": x[1]}).ok


class Noisy(linen.Module):
    def __call__(self, key):
        return SimpleNamespace(noise=jax.random.normal(key, (4,)), key=key)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_a_prng_key_is_its_data(transform):
    key, model = jax.random.key(7), Noisy()
    transform(lambda key: tensordiff.dump({"key": key}, "dumped"))(key)
    with tensordiff.record(model, "run"):
        transform(lambda key: model.apply({}, key).noise)(key)
    data = jax.random.key_data(key)
    assert compare("dumped", {"key": data}).ok
    noise = jax.random.normal(key, (4,))
    assert compare("run", {"input": data, "output/noise": noise, "output/key": data}).ok
