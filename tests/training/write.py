"""Writes the per-rank checkpoints of this folder, each with its own library's consolidation.

    python tests/training/write.py

Needs deepspeed 0.20 beside torch. Everything runs on the CPU, as gloo processes on 127.0.0.1.
"""

import os
import shutil
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.multiprocessing as mp
from safetensors.torch import save_file
from torch import nn

HERE = Path(sys.argv[1] if len(sys.argv) > 1 else __file__.removesuffix("write.py")).resolve()
MOMENTS = ("exp_avg", "exp_avg_sq")


class Model(nn.Module):
    """Sizes that no world divides, a tied weight, a frozen one and a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.fc, self.frozen = nn.Embedding(11, 7), nn.Linear(7, 5), nn.Linear(5, 7)
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.register_buffer("scale", torch.rand(7))

    def forward(self, ids):
        hidden = self.frozen(self.fc(self.embed(ids)))
        return self.head(hidden * self.scale.to(hidden.dtype)).square().mean()


IDS = torch.arange(8).view(2, 4)


def save_oracle(name, tensors):
    if dist.get_rank() == 0:
        save_file({k: v.detach().clone() for k, v in tensors.items()}, HERE / f"{name}.safetensors")


def zero(stage):
    import deepspeed
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder
    from deepspeed.utils import zero_to_fp32

    deepspeed.ops.__compatible_ops__[ShareMemCommBuilder.NAME] = False
    model, name = Model(), f"zero{stage}_{dist.get_world_size()}"
    trained = {key: p for key, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": [p for p in trained.values() if p.ndim == n]} for n in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": stage, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    for step in (1, 2):
        engine.backward(engine(IDS))
        engine.step()
        if step == 2 or stage == 3:
            engine.save_checkpoint(HERE / name if step == 2 else HERE / f"{name}_earlier")
    if dist.get_rank() == 0:
        merge = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
        whole = merge(HERE / name)
        for moment in MOMENTS:
            with tempfile.TemporaryDirectory() as folder:
                merged = merge(with_moment_as_master(HERE / name, moment, Path(folder)))
            whole |= {f"optimizer/{key}/{moment}": merged[key] for key in trained}
        save_oracle(name, whole)


def with_moment_as_master(source, moment, folder):
    """DeepSpeed's own script merges only the masters."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for path in folder.glob("*/*optim_states.pt"):
        saved = torch.load(path, weights_only=False)
        state = saved["optimizer_state_dict"]
        inner = state.get("base_optimizer_state") or state["optimizer_state_dict"]
        key = next(k for k in ("fp32_flat_groups", "single_partition_of_fp32_groups") if k in state)
        state[key] = [inner["state"][n][moment][: len(flat)] for n, flat in enumerate(state[key])]
        torch.save(saved, path)
    return folder


def fsdp2():
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    world, rank = dist.get_world_size(), dist.get_rank()
    shape, names = ((2, 2), ("replicate", "shard")) if world == 4 else ((world,), None)
    model = fully_shard(Model(), mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
    optimizer = torch.optim.AdamW(model.parameters())
    model(IDS).backward()
    optimizer.step()
    state, of_optimizer = get_state_dict(model, optimizer)
    (folder := HERE / f"fsdp2_{world}").mkdir(exist_ok=True)
    torch.save(state, folder / f"model_world_size_{world}_rank_{rank}.pt")
    torch.save(of_optimizer, folder / f"optim_world_size_{world}_rank_{rank}.pt")
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    moments = {
        f"optim/state/{key}/{moment}": values[moment].full_tensor()
        for key, values in of_optimizer["state"].items()
        for moment in MOMENTS
    }
    save_oracle(folder.name, whole | moments)
    if world == 2:
        writer = dcp.HuggingFaceStorageWriter(str(HERE / "hf_shards"), save_distributed=True)
        del state["head.weight"], whole["head.weight"]  # safetensors refuses a tied one
        dcp.save(state, storage_writer=writer)
        save_oracle("hf_shards", whole)


def sharded_tensors():
    from torch.distributed._shard import _shard_tensor
    from torch.distributed._shard.sharding_spec import ChunkShardingSpec

    whole, places = Model().fc.state_dict(), [f"rank:{rank}/cpu" for rank in (0, 1)]
    state = {k: _shard_tensor(v, ChunkShardingSpec(v.ndim - 1, places)) for k, v in whole.items()}
    (HERE / "sharded").mkdir(exist_ok=True)
    torch.save(state, HERE / "sharded" / f"rank{dist.get_rank()}.pt")
    save_oracle("sharded", whole)


def run(rank, world, port, jobs):
    warnings.simplefilter("ignore")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    dist.init_process_group("gloo")
    for job, *args in jobs:
        job(*args)
    dist.destroy_process_group()


if __name__ == "__main__":
    for old in HERE.iterdir():
        if old.is_dir():
            shutil.rmtree(old)
    for world, jobs in (
        (2, [(fsdp2,), (sharded_tensors,), (zero, 1), (zero, 2), (zero, 3)]),
        (3, [(zero, 2)]),
        (4, [(fsdp2,)]),
    ):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        mp.spawn(run, (world, port, jobs), world)
    for script in HERE.glob("*/zero_to_*.py"):  # DeepSpeed's own code, which it copies there
        script.unlink()
