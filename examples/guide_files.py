"""Writes the files that the manual's commands use into a new folder. Needs torch, and no download.

python examples/guide_files.py FOLDER
"""

import contextlib
import copy
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tensordiff

QUANTIZED = Path(__file__).resolve().parent.parent / "tests/quantized"
CURVES, SERVERS = QUANTIZED.parent / "curves", QUANTIZED.parent / "servers"
WIDTH, HEADS = 64, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.norm.weight.data += 0.1 * torch.randn(WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        weights = (self.q(normed) @ self.k(normed).transpose(1, 2) / 8).softmax(-1)
        return x + self.o(weights @ self.v(normed))


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(100, WIDTH))
    model.add_module("layers", nn.Sequential(*(Layer() for _ in range(6))))
    return model.eval()


def conversion(model):
    weights = model.state_dict()
    save_file(weights, "model.safetensors")
    converted = {f"net.{key}": value.numpy() for key, value in weights.items()}
    for key in (key for key in converted if key.endswith((".q.weight", ".k.weight"))):
        converted[key] = (
            converted[key].reshape(HEADS, 2, -1, WIDTH).swapaxes(1, 2).reshape(WIDTH, -1)
        )
    converted["net.layers.4.o.weight"] = converted["net.layers.4.o.weight"].T
    np.savez("converted.npz", **converted)


def printed_numbers():
    hidden = torch.randn(40, WIDTH, generator=torch.Generator().manual_seed(0))
    np.save("hidden.npy", hidden.numpy())
    Path("paste.txt").write_text(f"hidden: {hidden / 8!r}\n")
    Path("fixed.txt").write_text(f"hidden: {hidden!r}\n")
    np.savetxt("hidden.csv", hidden.numpy(), fmt="%.6g", delimiter=",")


def logged_numbers():
    """What a real Trainer and a real llama-server wrote."""
    for name in ("whole", "accumulated", "undivided"):
        shutil.copy(CURVES / f"{name}.json", ".")
    shutil.copy(SERVERS / "completion.json", "server.json")
    shutil.copy(SERVERS / "completion_wrong_rope_base.json", "other-server.json")


def quantization():
    shutil.copytree(QUANTIZED / "source", "source")
    for name in ("w4a16", "w4a16-broken"):
        shutil.copytree(QUANTIZED / "compressed_w4a16", name)
    weights = load_file("w4a16/model.safetensors")
    for key in (key for key in weights if key.endswith("weight_packed")):
        octets = weights[key].view(torch.uint8)
        weights[key] = (octets << 4 | octets >> 4).view(torch.int32)
    save_file(weights, "w4a16-broken/model.safetensors")


def port(model):
    ids = torch.arange(12)[None]
    with tensordiff.record(model, "reference"):
        model(ids)
    wrong = copy.deepcopy(model)
    wrong.layers[3].v.weight.data = wrong.layers[3].v.weight.T.contiguous()
    for layer in wrong.layers:  # the exporter has no RMSNorm
        layer.norm.forward = lambda x, w=layer.norm.weight: (
            w * x / (x.square().mean(-1, True) + 1e-5).sqrt()
        )
    torch.onnx.export(wrong, (ids,), "port.onnx", input_names=["ids"], dynamo=False)
    np.savez("inputs.npz", ids=ids)


def weight_sync(model):
    for rank in range(2):
        shards = {k: v.chunk(2)[rank] if v.ndim == 2 else v for k, v in model.state_dict().items()}
        if rank == 1:
            shards["layers.2.o.weight"] = shards["layers.2.o.weight"] + 1e-3 * torch.randn(
                32, WIDTH
            )
        tensordiff.fingerprint(shards, f"engine/rank{rank}.tdfp", dtype="bfloat16")


def training(folder, blow_up_at=None, forget_at=None):
    model = new_model()
    optimizer = torch.optim.AdamW(p for name, p in model.named_parameters() if "norm" not in name)
    Path(folder).mkdir()
    for step in range(1, 41):
        optimizer.param_groups[0]["lr"] = (
            1e-4 * min(step / 10, 1) * (300 if step == blow_up_at else 1)
        )
        if step == forget_at:
            optimizer.state.clear()
        with torch.enable_grad():
            model(torch.randint(100, (2, 8))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, f"{folder}/step{step}.pt")


def write(folder):
    Path(folder).mkdir()
    with contextlib.chdir(folder), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        conversion(new_model())
        quantization()
        printed_numbers()
        logged_numbers()
        port(new_model())
        weight_sync(new_model())
        training("run", blow_up_at=28)
        training("resumed", forget_at=16)


if __name__ == "__main__":
    write(sys.argv[1])
