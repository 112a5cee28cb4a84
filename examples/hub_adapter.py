"""A LoRA merged into distilgpt2 by peft: rightly, and with twice the scale."""

import peft
import torch
from common import run, scratch_folder
from transformers import AutoModelForCausalLM

with scratch_folder():
    for folder, factor in (("merged", 1), ("doubled", 2)):
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.bfloat16)
        base.save_pretrained("base")
        config = peft.LoraConfig(
            r=8, lora_alpha=16, target_modules=["c_attn", "c_proj"], fan_in_fan_out=True
        )
        tuned = peft.get_peft_model(base, config)
        factors = [value for key, value in tuned.named_parameters() if "lora_B" in key]
        for value in factors:
            value.data.normal_(0, 0.01)
        tuned.save_pretrained("adapter")
        for value in factors:
            value.data *= factor
        tuned.merge_and_unload().save_pretrained(folder)
        run(f"tensordiff compare base {folder} --adapter adapter", expect=int(factor != 1))
