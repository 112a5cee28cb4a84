"""Quantized files against their 1 GiB bfloat16 source."""

import json
import os
import shutil

import safetensors.torch
import torch
from timing import Run, compare, python, row

SIDE, GROUP = 4096, 128
TORCH_LOOP = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as a, safe_open(sys.argv[2] + "/model.safetensors", "pt") as b:
    for key in a.keys():
        source, scales = a.get_tensor(key).float(), b.get_tensor(key + "_scale").float()
        if key in b.keys():
            values = b.get_tensor(key).float() * scales
        else:
            octets = b.get_tensor(key + "_packed").view(torch.uint8)
            codes = torch.stack([octets & 15, octets >> 4], -1).view(*scales.shape, -1)
            values = ((codes.float() - 8) * scales[..., None]).view_as(source)
        print((values - source).norm() / source.norm())
"""


def int4(weight):
    groups = weight.float().view(SIDE, -1, GROUP)
    scales = (groups.abs().amax(-1) / 7.5).bfloat16()
    codes = ((groups / scales[..., None]).round().clamp(-8, 7) + 8).byte().view(SIDE, -1)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return {"_packed": words, "_scale": scales, "_shape": torch.tensor(weight.shape)}


def fp8(weight):
    scales = (weight.abs().amax(-1, keepdim=True) / 448).bfloat16()
    codes = (weight.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"": codes, "_scale": scales}


SCHEMES = {
    "int4": (int4, {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}),
    "FP8": (fp8, {"num_bits": 8, "type": "float", "strategy": "channel"}),
}


def quantized(folder, repeats=5):
    torch.manual_seed(0)
    weights = {f"layers.{n}.weight": torch.randn(SIDE, SIDE).bfloat16() for n in range(32)}
    source = folder / "source.safetensors"
    safetensors.torch.save_file(weights, source)
    cmp = Run(["cmp", source, shutil.copy(source, folder / "twin.safetensors")])
    for name, (quantize, settings) in SCHEMES.items():
        parts = {
            key + ending: part
            for key, weight in weights.items()
            for ending, part in quantize(weight).items()
        }
        (out := folder / name).mkdir()
        safetensors.torch.save_file(parts, out / "model.safetensors")
        config = {
            "quant_method": "compressed-tensors",
            "config_groups": {"all": {"weights": settings}},
        }
        (out / "config.json").write_text(json.dumps({"quantization_config": config}))
        os.sync()
        ours = compare(source, out, "--dequantize")
        row(f"{name} against its 1 GiB source", ours, cmp, "cmp", repeats)
        row(
            "the same, dequantized by torch", python(TORCH_LOOP, source, out), ours, "tensordiff", 1
        )
