"""Seeded pairs of dumps: some that differ for no nameable cause, and some with a planted one.

The tests take a few, and benchmarks/causes.py takes thousands.
"""

import copy

import ml_dtypes
import numpy as np
import torch

import tensordiff

BF16 = ml_dtypes.bfloat16
SMALL = [(3,), (4,), (6,), (8,), (16,), (2, 2), (2, 3), (4, 4), (2, 16), (2, 3, 4)]
LARGER = [(64,), (200,), (768,), (8, 8), (4, 64), (32, 32), (48, 96), (128, 2), (2, 8, 16)]
FLOATS = [np.float32, np.float32, np.float16, BF16]
PAIRS_IN_A_DUMP = 20  # of one shape, so that any can be taken for another
FACTS = ("nonfinite",)  # counted in the scan, and not inferred


def _padding(rng, shape):
    """True for the first positions of each row."""
    return np.arange(shape[-1]) < rng.integers(1, shape[-1] + 1, (*shape[:-1], 1))


def _first_rows(rng, shape):
    kept = np.arange(shape[0]) < rng.integers(1, shape[0] + 1)
    return kept.reshape(-1, *[1] * (len(shape) - 1))


def _outlier_channel(shape):
    return np.where(np.arange(shape[-1]) == 1, 100.0, 1.0)


# Each draws one side from `own`. What both sides have in common comes from `both`.
FLOAT_DRAWS = {
    "normal": lambda own, both, s: own.standard_normal(s),
    "uniform": lambda own, both, s: own.random(s),
    "near-constant": lambda own, both, s: 1 + both.choice([0.2, 0.02, 0.003]) * own.normal(size=s),
    "heavy-tailed": lambda own, both, s: own.standard_t(both.choice([1, 2]), s).clip(-1e4, 1e4),
    "log-normal": lambda own, both, s: own.lognormal(0, 2, s).clip(0, 1e4),
    "outlier channel": lambda own, both, s: own.standard_normal(s) * _outlier_channel(s),
    "rank 1": lambda own, both, s: own.normal(size=(*s[:-1], 1)) * own.normal(size=s[-1]),
    "sparse": lambda own, both, s: own.normal(size=s) * (own.random(s) < both.choice([0.02, 0.2])),
    "sparse alike": lambda own, both, s: own.normal(size=s) * (both.random(s) < 0.1),
    "masked by 0": lambda own, both, s: own.normal(size=s) * _first_rows(both, s),
    "masked by -1e4": lambda own, both, s: np.where(_padding(both, s), own.normal(size=s), -1e4),
    "masked by -inf": lambda own, both, s: np.where(_padding(both, s), own.normal(size=s), -np.inf),
    "other masks": lambda own, both, s: np.where(_first_rows(own, s), own.normal(size=s), -1e4),
}
DISCRETE_DRAWS = {
    "bits": lambda own, both, s: own.random(s) < both.choice([0.05, 0.5]),
    "padding masks": lambda own, both, s: _padding(own, s).astype(both.choice(["i8", "f4"])),
    "one-hot": lambda own, both, s: np.eye(s[-1], dtype="f4")[own.integers(s[-1], size=s[:-1])],
    "integers": lambda own, both, s: own.integers(both.choice([3, 10, 1000]), size=s),
    "padded ids": lambda own, both, s: own.integers(1, 500, s) * _padding(own, s),
}
DRAWS = FLOAT_DRAWS | DISCRETE_DRAWS


def _draw(name, seed, side, shape, dtype):
    own, both = np.random.default_rng([*seed, side + 1]), np.random.default_rng([*seed, 0])
    values = DRAWS[name](own, both, shape)
    return values.astype(dtype) if name in FLOAT_DRAWS else values


def _dumps(seed, pair):
    """`pair` gives both sides of one key, from its seed, shape and dtype."""
    shapes = SMALL + LARGER
    shape, dtype = shapes[seed % len(shapes)], FLOATS[seed % len(FLOATS)]
    name = "logits" if seed % 5 == 0 else "x"
    pairs = {f"{n}.{name}": pair([seed, n], shape, dtype) for n in range(PAIRS_IN_A_DUMP)}
    return [{key: sides[side] for key, sides in pairs.items()} for side in (0, 1)]


def unrelated(name, seed):
    def pair(key, shape, dtype):
        return [_draw(name, key, side, shape, dtype) for side in (0, 1)]

    return _dumps(seed, pair)


def unlike(name, seed):
    """Unrelated, and of other shapes or types; and a fourth of the keys is on one side only."""

    def pair(key, shape, dtype):
        other = [(shape[0] + 2, *shape[1:]), (3, *shape), shape, shape][key[1] % 4]
        actual = _draw(name, key, 1, other, dtype)
        if key[1] % 4 == 2:
            actual = np.random.default_rng(key).integers(-8, 8, shape).astype(np.int8)
        return _draw(name, key, 0, shape, dtype), actual

    expected, actual = _dumps(seed, pair)
    return expected, {key: actual[key] for n, key in enumerate(actual) if n % 4 != 3}


def noisy(name, seed):
    """From the edge of the tolerance, where only a few elements fail, up to 30%."""

    def pair(key, shape, dtype):
        rng, values = np.random.default_rng([*key, 9]), _draw(name, key, 0, shape, np.float64)
        least = -5.5 if dtype is np.float32 else -3.5
        noise = 10 ** rng.uniform(least, -0.5) * rng.standard_normal(shape)
        is_live = (values != 0) & (values > -1e4)
        scale = np.abs(values) if key[1] % 2 else 1.0
        with np.errstate(invalid="ignore"):
            changed = np.where(is_live, values + noise * scale, values)
        return values.astype(dtype), changed.astype(dtype)

    return _dumps(seed, pair)


class _Layer(torch.nn.Module):
    """Named as Llama's, so that the search for rescaled channels knows its readers."""

    def __init__(self):
        super().__init__()
        self.post_attention_layernorm = torch.nn.RMSNorm(32)
        shapes = {"gate_proj": (32, 64), "up_proj": (32, 64), "down_proj": (64, 32)}
        self.mlp = torch.nn.ModuleDict({n: torch.nn.Linear(*s) for n, s in shapes.items()})

    def forward(self, x):
        h, mlp = self.post_attention_layernorm(x), self.mlp
        return x + mlp.down_proj(torch.nn.functional.silu(mlp.gate_proj(h)) * mlp.up_proj(h))


OPTIMIZERS = {
    "AdamW": lambda weights, rate: torch.optim.AdamW(weights, rate),
    "SGD": lambda weights, rate: torch.optim.SGD(weights, 30 * rate, momentum=0.9),
    "RMSprop": lambda weights, rate: torch.optim.RMSprop(weights, rate / 3),
}


def drifting(name, seed):
    """Two runs from one start on other batches: their weights and their optimizers' states."""
    rng = np.random.default_rng(seed)
    steps, tokens = int(rng.choice([1, 3, 8, 20])), int(rng.choice([4, 32, 128]))
    rate, dtype = rng.choice([1e-4, 1e-3, 1e-2]), rng.choice([torch.float32, torch.bfloat16])
    torch.manual_seed(seed)
    start = torch.nn.Sequential(
        torch.nn.Embedding(256, 32), _Layer(), _Layer(), torch.nn.Linear(32, 256)
    )
    dumps = []
    for model in (start, copy.deepcopy(start)):
        optimizer = OPTIMIZERS[name](model.parameters(), rate)
        for _ in range(steps):
            ids = torch.randint(256, (tokens,))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids), (ids * 7 + 1) % 256).backward()
            optimizer.step()
        weights = {f"layers.{key}": w.to(dtype) for key, w in model.state_dict().items()}
        dumps.append({"model": weights, "optimizer": optimizer.state_dict()})
    return dumps


WITHOUT_A_CAUSE = {
    unrelated: list(DRAWS),
    unlike: list(DRAWS),
    noisy: list(FLOAT_DRAWS),
    drifting: list(OPTIMIZERS),
}


def causes_given(expected, actual):
    """For each entry that fails, the findings that claim to know why."""
    entries = tensordiff.compare(expected=expected, actual=actual).entries
    return {
        entry.key: [found for found in entry.findings if found.kind not in FACTS]
        for entry in entries
        if entry.failed
    }


def _damaged(x, where):
    changed = x.copy()
    changed[where] += 3 * x.std()
    return changed


def _rotary(x):
    return x.reshape(2, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)


def _with_low_rank(x, rng):
    return x + 0.3 * x.std() * rng.normal(size=(len(x), 4)) @ rng.normal(size=(4, x.shape[1]))


VECTORS, MATRICES = [(16,), (64,), (768,)], [(8, 8), (32, 32), (48, 96), (128, 64)]
# By name: the kind of finding, the shapes, whether it can be told under noise, and the change.
PLANTED = {
    "transposed": ("transposed", MATRICES, True, lambda x, rng: x.T),
    "reshaped": ("reshaped", MATRICES, True, lambda x, rng: x.reshape(-1)),
    "rotary": ("permuted", VECTORS + MATRICES, True, lambda x, rng: _rotary(x)),
    "shuffled": ("permuted", VECTORS + MATRICES, False, lambda x, rng: rng.permutation(x)),
    "flipped": ("flipped", VECTORS + MATRICES, True, lambda x, rng: x[::-1]),
    "shifted": ("shifted", VECTORS + MATRICES, True, lambda x, rng: np.roll(x, 1, 0)),
    "padded": ("padded", VECTORS + MATRICES, True, lambda x, rng: np.concatenate([x, 0 * x[:3]])),
    "sliced": ("sliced", VECTORS + MATRICES, True, lambda x, rng: x[2:-2]),
    "scaled": ("scaled", VECTORS + MATRICES, True, lambda x, rng: x * rng.choice([0.5, 1.25, 8])),
    "offset": ("offset", VECTORS + MATRICES, False, lambda x, rng: x + 1),
    "zeros": ("zeros", VECTORS + MATRICES, False, lambda x, rng: 0 * x),
    "one element": ("localized", VECTORS, False, lambda x, rng: _damaged(x, 5)),
    "some rows": ("localized", MATRICES, False, lambda x, rng: _damaged(x, np.s_[2:5])),
    "row factors": (
        *("block_scaled", MATRICES[1:], True),
        lambda x, rng: x * rng.lognormal(0, 0.5, (len(x), 1)),
    ),
    "low rank": ("low_rank", MATRICES[1:], False, _with_low_rank),
    "swapped": ("swapped", VECTORS + MATRICES, True, None),
    "upcast": ("cast", VECTORS + MATRICES, False, lambda x, rng: x),
    "codes": ("codes", VECTORS[1:] + MATRICES, False, lambda x, rng: x / np.abs(x).max() * 127),
}


def planted(name, seed):
    """Normal, heavy-tailed and near-constant values; float32, bfloat16, and with 2% of noise."""
    _, shapes, stands_noise, change = PLANTED[name]
    rng = np.random.default_rng(seed)
    shape, dtype = shapes[seed % len(shapes)], [np.float32, BF16][rng.integers(2)]
    draws = [rng.normal(0, 0.02, shape), rng.standard_t(4, shape), rng.normal(1, 0.2, shape)]
    sources = [values.astype(dtype).astype(np.float64) for values in draws]
    if name == "swapped":
        sources = [
            np.asarray(rng.normal(x.mean(), x.std(), shape).astype(dtype), "f8") for x in sources
        ] + sources
        changed = sources[3:] + sources[:3]
    else:
        changed = [change(x, rng) for x in sources]
    if stands_noise and min(x.size for x in changed) >= 64 and rng.random() < 0.5:
        changed = [x + 0.02 * x.std() * rng.normal(size=x.shape) for x in changed]
    stored = {"upcast": np.float64, "codes": np.int8}.get(name, dtype)
    changed = [x.round() if name == "codes" else x for x in changed]
    return (
        {str(n): x.astype(dtype) for n, x in enumerate(sources)},
        {str(n): np.ascontiguousarray(x).astype(stored) for n, x in enumerate(changed)},
    )
