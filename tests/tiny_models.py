"""A small decoder with a key-value cache and, if asked for, a mixture of experts."""

import torch
from torch import nn

import tensordiff

WIDTH, HEADS, VOCABULARY = 64, 4, 96


class Cache:
    def __init__(self):
        self.layers = {}

    def extended(self, layer, *new):
        if layer in self.layers:
            new = [torch.cat(both, 2) for both in zip(self.layers[layer], new, strict=True)]
        self.layers[layer] = new
        return new


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.window = 1 << 20

    def forward(self, x, *, mask=None, cache=None):
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if cache:
            k, v = cache.extended(self, k, v)
        back = torch.arange(k.shape[2])[-q.shape[2] :, None] - torch.arange(k.shape[2])
        allowed = (back >= 0) & (back < self.window)
        if mask is not None:
            allowed = allowed & mask[:, None, None].bool() | (back == 0)
        weights = (q @ k.transpose(2, 3) / 4).masked_fill(~allowed, -torch.inf).softmax(-1)
        return self.o((weights @ v).transpose(1, 2).flatten(2))


class Router(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        weights, chosen = scores.softmax(-1).topk(2)
        return scores, weights, chosen


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router(WIDTH, 16)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(16))

    def forward(self, x):
        flat = x.flatten(0, 1)
        _, weights, chosen = self.router(flat)
        total = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            if len(rows):
                total[rows] += 4 * weights[rows, places, None] * expert(flat[rows])
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self, with_experts):
        super().__init__()
        self.norm, self.attn, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        dense = nn.Sequential(nn.Linear(WIDTH, 160), nn.GELU(), nn.Linear(160, WIDTH))
        self.mlp = Mixture() if with_experts else dense
        self.between = 1.0

    def forward(self, x, **more):
        x = x + self.attn(self.norm(x), **more)
        return x + self.mlp(self.norm2(x)) * self.between


class Decoder(nn.Module):
    def __init__(self, with_experts=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(512, WIDTH)
        self.layers = nn.ModuleList(Layer(with_experts) for _ in range(4))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.requires_grad_(False).eval()
        for norm in (module for module in self.modules() if isinstance(module, nn.LayerNorm)):
            norm.weight += 0.2 * torch.randn(WIDTH)

    def forward(self, ids, positions=None, mask=None, cache=None, only_last=False):
        positions = torch.arange(ids.shape[1])[None] if positions is None else positions
        x = self.embed(ids) + self.place(positions)
        for layer in self.layers:
            x = layer(x, mask=mask, cache=cache)
        return self.head(x[:, -1:] if only_last else x)


def tokens(*shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def decode(model, ids, prompt=9, **more):
    cache = Cache()
    model(ids[:, :prompt], cache=cache, **more)
    for at in range(prompt, ids.shape[1]):
        model(ids[:, at : at + 1], positions=torch.tensor([[at]]), cache=cache)


def recorded(folder, model, run):
    with tensordiff.record(model, folder):
        run(model)
    return folder


def transposed(model, name):
    weight = model.get_submodule(name).weight
    weight.copy_(weight.T.reshape(weight.shape).clone())
    return model
