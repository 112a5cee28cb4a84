"""--adapter, against peft's own merges."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
from helpers import by_key, compare, kinds
from torch import nn

from tensordiff import TensorDiffError


class Transposed(nn.Module):
    """As GPT-2 stores its weights."""

    def __new__(cls, *sizes):
        from transformers.pytorch_utils import Conv1D

        return Conv1D(*sizes)


def base(linear=nn.Linear):
    torch.manual_seed(0)
    parts = {"embed": nn.Embedding(32, 32), "q": linear(32, 32), "up": linear(32, 48)}
    return nn.ModuleDict(parts | {"conv": nn.Conv2d(4, 8, 3), "head": nn.Linear(48, 3)})


def adapted(model, size=0.05, **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q", "up"]} | settings)
    tuned = peft.get_peft_model(copy.deepcopy(model), config)
    for parameter in (p for p in tuned.parameters() if p.requires_grad):
        parameter.data += size * torch.randn_like(parameter)
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    return tuned


SETTINGS = [
    {},
    {"use_rslora": True, "rank_pattern": {"up": 8}, "alpha_pattern": {"^q": 3}},
    {"target_modules": ["embed", "conv", "q"], "modules_to_save": ["head"], "bias": "lora_only"},
    {"fan_in_fan_out": True},
    {"fan_in_fan_out": True, "target_modules": ["q"]},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("settings", SETTINGS)
def test_peft_s_own_merge_passes(settings, dtype):
    model = base(Transposed if settings.get("fan_in_fan_out") else nn.Linear).to(dtype)
    merged = adapted(model, **settings).merge_and_unload()
    assert compare(model, merged, adapter="adapter").ok
    assert not compare(model, merged).ok


@pytest.mark.parametrize("size", [0.05, 0.0003])
def test_a_merge_that_was_left_out_or_scaled(size):
    model = base().bfloat16()
    tuned = adapted(model, size)
    assert compare(model, copy.deepcopy(tuned).merge_and_unload(), adapter="adapter").ok
    assert kinds(by_key(compare(model, model, adapter="adapter"))["q.weight"]) == ["unmerged"]
    tuned.base_model.model["up"].scaling["default"] *= 2
    entries = by_key(compare(model, tuned.merge_and_unload(), adapter="adapter"))
    assert (entries["q.weight"].failed, entries["up.weight"].failed) == (False, True)
    assert size < 0.01 or "about 2 times" in entries["up.weight"].findings[0].text


@pytest.mark.parametrize("change", [{"use_dora": True}, {"peft_type": "IA3"}, {"r": 9}])
def test_an_adapter_that_cannot_be_merged_is_trouble(change):
    adapted(base())
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TensorDiffError, match="--adapter"):
        compare(base(), base(), adapter="adapter")


def test_weights_beside_the_adapter_are_undecided():
    merged = adapted(base()).merge_and_unload().state_dict()
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, "adapter/optimizer.pt")
    assert compare(base().state_dict(), merged, adapter="adapter").ok
    torch.save(
        {"base_model.model.head.weight": torch.ones(3, 48)}, "adapter/non_lora_trainables.bin"
    )
    assert compare(base().state_dict(), merged, adapter="adapter").verdict == "undecided"
    assert compare(base().state_dict(), merged, adapter="adapter/adapter_model.safetensors").ok


def test_a_merged_weight_in_float8_does_not_set_its_own_limit():
    merged = adapted(base()).merge_and_unload().state_dict()
    merged["q.weight"] = merged["q.weight"].to(torch.float8_e5m2)
    assert by_key(compare(base().state_dict(), merged, adapter="adapter"))["q.weight"].failed
