"""Causes that are named under noise or in twos, and noise that gets none."""

import ml_dtypes
import numpy as np
import pytest
from helpers import by_key, compare, kinds, only, random

WEIGHT = random(128, 96)
NOISES = {
    "none": lambda x: x,
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "float8": lambda x: x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32),
}
CHANGES = {
    "transposed": lambda x: x.T,
    "permuted": lambda x: x.reshape(4, 2, 16, 96).swapaxes(1, 2).reshape(128, 96),
    "scaled": lambda x: x / 2,
    "flipped": lambda x: x[::-1],
    "sliced": lambda x: x[20:100],
    "block_scaled": lambda x: x * np.exp(random(4, 3)).repeat(32, 0).repeat(32, 1),
    "low_rank": lambda x: x + 0.3 * random(128, 4) @ random(4, 96),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("cause", CHANGES)
def test_a_cause_is_named_under_noise(cause, noise):
    assert kinds(only(WEIGHT, NOISES[noise](CHANGES[cause](WEIGHT)))) == [cause]


@pytest.mark.parametrize("cause", CHANGES)
def test_a_cause_is_verified_on_the_whole_tensor(cause):
    weight = np.concatenate([WEIGHT, *(random(128, 96, seed=n) for n in range(1, 8))], axis=1)
    changed = {
        "permuted": lambda x: x.reshape(4, 2, 16, -1).swapaxes(1, 2).reshape(128, -1),
        "block_scaled": lambda x: x * np.exp(random(4, 24)).repeat(32, 0).repeat(32, 1),
        "low_rank": lambda x: x + 0.3 * random(128, 4) @ random(4, 768),
    }.get(cause, CHANGES[cause])(weight)
    changed = changed.copy()
    changed[-40:, -40:] = 30 * random(40, 40)
    assert cause not in kinds(only(weight, changed))


@pytest.mark.parametrize("level", [0.003, 0.03, 0.3])
@pytest.mark.parametrize("seed", range(4))
def test_noise_has_no_cause(level, seed):
    weight = random(128, 96, seed=seed)
    assert not set(kinds(only(weight, weight + level * random(128, 96, seed=9)))) & set(CHANGES)


def test_a_swap_under_noise():
    gate, up = random(64, 64), random(64, 64, seed=1)
    noisy = {"gate": NOISES["float8"](up), "up": NOISES["float8"](gate)}
    entries = by_key(compare({"gate": gate, "up": up}, noisy))
    assert kinds(entries["gate"]) == kinds(entries["up"]) == ["swapped"]


def test_transposed_with_its_gates_reordered():
    reordered = WEIGHT.reshape(4, 32, 96)[[0, 2, 1, 3]].reshape(128, 96).T
    assert kinds(only(WEIGHT, reordered)) == ["transposed", "permuted"]


def test_axes_permuted_and_mirrored():
    kernel = random(8, 6, 3, 5)
    assert kinds(only(kernel, kernel[:, :, ::-1, ::-1].transpose(2, 3, 1, 0))) == [
        "transposed",
        "flipped",
    ]


def test_a_swap_in_every_layer_fits_one_screen(cli):
    gates, ups = ([random(8, 8, seed=2 * n + k) for n in range(30)] for k in (0, 1))
    for name, roles in (("a.npz", ("gate", "up")), ("b.npz", ("up", "gate"))):
        by_role = dict(zip(roles, (gates, ups), strict=True))
        np.savez(name, **{f"h.{n}.{r}": by_role[r][n] for n in range(30) for r in ("gate", "up")})
    outcome = cli("compare", "a.npz", "b.npz")
    assert "60 tensors" in outcome.out and len(outcome.out.splitlines()) < 20


def test_a_complex_tensor_can_be_scaled():
    expected = WEIGHT + 1j * random(128, 96, seed=1)
    assert kinds(only(expected, expected * -5)) == ["scaled"]


def test_a_norm_with_one_factor_is_scaled_and_not_rescaled_by_channel():
    norm, queries = "layers.0.input_layernorm.weight", "layers.0.self_attn.q_proj.weight"
    expected = {norm: 1 + 0.1 * random(96)}
    expected |= {queries.replace("q_", f"{x}_"): random(8, 96, seed=ord(x)) for x in "qkv"}
    report = compare(
        expected, expected | {norm: expected[norm] * 2, queries: expected[queries] / 2}
    )
    assert kinds(by_key(report)[norm]) == ["scaled"]
