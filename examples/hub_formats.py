"""distilgpt2 from its cache folder, against the same tensors as a `.bin` and in new shards."""

import json
from pathlib import Path

import torch
from common import run, scratch_folder
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

cache = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "model.safetensors"])
tensors = load_file(f"{cache}/model.safetensors")

with scratch_folder():
    Path("original").symlink_to(cache)
    torch.save(tensors, "pytorch_model.bin")
    run("tensordiff compare original pytorch_model.bin --exact", expect=0)

    Path("sharded").mkdir()
    shards = {key: f"model-{n % 3 + 1:05}-of-00003.safetensors" for n, key in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, f"sharded/{shard}")
    Path("sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    run("tensordiff compare original sharded --exact", expect=0)

    tensors["transformer.h.3.mlp.c_fc.weight"][123, 456] += 0.01
    torch.save(tensors, "pytorch_model.bin")
    run("tensordiff compare original pytorch_model.bin", expect=1)
