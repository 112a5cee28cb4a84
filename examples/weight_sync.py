"""Weights before and after a sync from trainer to inference engine: `<tp_rank>/<name>` files."""

from pathlib import Path

import torch
from common import run, scratch_folder

with scratch_folder():
    torch.manual_seed(0)
    for rank in range(2):
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64)
        for name in ("linear1.weight", "linear2.weight", "norm1.weight"):
            for side in ("before_sync_parameter", "after_sync_parameter"):
                Path(side, str(rank)).mkdir(parents=True, exist_ok=True)
                torch.save(layer.get_parameter(name).detach(), f"{side}/{rank}/{name}")
    torch.save(torch.zeros(64, 32), "after_sync_parameter/1/linear1.weight")
    Path("after_sync_parameter/0/norm1.weight").unlink()
    run("tensordiff compare before_sync_parameter after_sync_parameter --all", expect=1)
