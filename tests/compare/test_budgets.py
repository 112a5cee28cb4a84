"""A merge and then a quantization: the errors of both are allowed, and the update must be there."""

import copy

import gguf
import peft
import pytest
import torch
from helpers import compare, kinds, save_gguf
from torch import nn


def quantized(size, kind, dtype=torch.bfloat16, scale=1.0):
    """The report on a GGUF of peft's merge, made with `scale` times the adapter that is saved."""
    torch.manual_seed(0)
    base = nn.ModuleDict({"up": nn.Linear(256, 192, bias=False)}).to(dtype)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["up"])
    tuned = peft.get_peft_model(copy.deepcopy(base), config).requires_grad_(False)
    factor = tuned.base_model.model["up"].lora_B["default"].weight.normal_(std=size)
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    factor *= scale
    merged = {"up.weight": tuned.merge_and_unload()["up"].weight.float().numpy()}
    save_gguf(merged, "merged.gguf", {"up.weight": getattr(gguf.GGMLQuantizationType, kind)})
    return compare(base.state_dict(), "merged.gguf", adapter="adapter", dequantize=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize(("scale", "found"), [(1, []), (0, ["unmerged"]), (2, ["adapter_scale"])])
def test_the_update_is_found_under_the_noise(dtype, kind, scale, found):
    report = quantized(0.01, kind, dtype, scale)
    assert (report.exit_code, kinds(report.entries[0])) == (int(bool(found)), found)


@pytest.mark.parametrize("scale", [0, 1])
def test_an_update_that_the_noise_hides_is_undecided(scale):
    assert quantized(1e-4, "Q4_0", torch.float32, scale).exit_code == 3
