"""distilgpt2 split 2 and 4 ways as tensor parallelism does it, then one rank corrupted."""

from pathlib import Path

import torch
from common import run, scratch_folder
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

original = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
AXES = {"c_attn.weight": 1, "c_attn.bias": 0, "c_fc.weight": 1, "c_fc.bias": 0}
AXES |= {"c_proj.weight": 0, "wte.weight": 0}


def piece(key, tensor, rank, ranks):
    axis = AXES.get(".".join(key.split(".")[-2:]))
    return tensor if axis is None else tensor.tensor_split(ranks, axis)[rank].clone()


with scratch_folder():
    Path("model.safetensors").symlink_to(original)
    for ranks in (2, 4):
        for rank in range(ranks):
            Path(f"tp{ranks}/mp_rank_{rank:02}").mkdir(parents=True)
            pieces = {k: piece(k, v, rank, ranks) for k, v in load_file(original).items()}
            torch.save(pieces, f"tp{ranks}/mp_rank_{rank:02}/model.pt")
    run("tensordiff compare model.safetensors tp2", expect=1)
    run("tensordiff compare model.safetensors tp2 --shards 'mp_rank_*' --exact", expect=0)
    run("tensordiff compare model.safetensors tp4 --shards 'mp_rank_*' --exact", expect=0)
    run("tensordiff compare tp2 tp4 --shards 'mp_rank_*' --exact", expect=0)

    pieces = torch.load("tp4/mp_rank_02/model.pt")
    pieces["transformer.h.1.mlp.c_fc.weight"] *= 1.5
    pieces["transformer.ln_f.weight"][7] += 0.25
    torch.save(pieces, "tp4/mp_rank_02/model.pt")
    run("tensordiff compare model.safetensors tp4 --shards 'mp_rank_*'", expect=1)
