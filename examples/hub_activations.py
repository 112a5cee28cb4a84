"""distilgpt2's activations and logits in float32 and bfloat16, one side in two shards."""

import json
from pathlib import Path

import torch
from common import run, scratch_folder
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def activations(dtype):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    with torch.no_grad():
        output = model(**inputs, output_hidden_states=True)
    return {f"hidden.{n}": h for n, h in enumerate(output.hidden_states)} | {
        "logits": output.logits
    }


with scratch_folder():
    tokenizer.save_pretrained(".")
    save_file(activations(torch.float32), "fp32.safetensors")
    low = activations(torch.bfloat16)
    shards = {key: f"part{1 + (key == 'logits')}.safetensors" for key in low}
    Path("bf16").mkdir()
    for shard in set(shards.values()):
        save_file({key: low[key] for key in low if shards[key] == shard}, f"bf16/{shard}")
    Path("bf16/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    run("tensordiff compare fp32.safetensors bf16 --all --tokenizer tokenizer.json", expect=1)
