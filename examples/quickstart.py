"""A small model, and a conversion of it with four classic mistakes. No torch, no download."""

import numpy as np
from common import run, scratch_folder
from safetensors.numpy import save_file

WIDTH, HEADS = 64, 4
generator = np.random.default_rng(0)


def random(*shape):
    return generator.normal(0, 0.02, shape).astype(np.float32)


model = {"embed.weight": random(1000, WIDTH)}
for layer in range(8):
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        model[f"layers.{layer}.attn.{name}.weight"] = random(WIDTH, WIDTH)
    model[f"layers.{layer}.norm.weight"] = 1 + random(WIDTH)

converted = {key: value.copy() for key, value in model.items()}
for key, value in model.items():
    if "q_proj" in key or "k_proj" in key:
        converted[key] = value.reshape(HEADS, 2, -1, WIDTH).swapaxes(1, 2).reshape(WIDTH, WIDTH)
converted["layers.5.attn.o_proj.weight"] = model["layers.5.attn.o_proj.weight"].T
converted["embed.weight"] = np.pad(model["embed.weight"], ((0, 24), (0, 0)))
converted["layers.2.norm.weight"][17] = 0

with scratch_folder():
    save_file(model, "model.safetensors")
    np.savez("converted.npz", **converted)
    run("tensordiff compare model.safetensors converted.npz", expect=1)
