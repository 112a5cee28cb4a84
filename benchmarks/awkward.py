"""What users really bring: 1 GiB a side, against `cmp` on identical files."""

import os
import shutil

import torch
from timing import TENSORDIFF, Run, compare, row, saved

SIDE, COUNT = 4096, 32


def with_noise(tensor, noise):
    return (tensor * (1 + noise)).to(tensor.dtype)


def with_a_few(value, tensors):
    """Eight in each row."""
    places = torch.randint(SIDE, (SIDE, 8))
    return {key: tensor.scatter(1, places, value) for key, tensor in tensors.items()}


def interleaved(tensor):
    return tensor.reshape(-1, 2, 64, SIDE).transpose(1, 2).reshape(SIDE, SIDE)


def each(change, tensors):
    return {key: change(tensor).contiguous() for key, tensor in tensors.items()}


def as_logits(tensors):
    return {f"{key}.logits": tensor for key, tensor in tensors.items()}


def in_one_byte(convert, tensors):
    """Twice as many tensors, for as many bytes."""
    once = each(convert, tensors)
    return once | {f"{key}.2": tensor.roll(1, 0) for key, tensor in once.items()}


def cases():
    """Each as its name, expected (None for the clean weights), actual, flags and exit code."""
    torch.manual_seed(0)
    clean = {f"layers.{n}.weight": torch.randn(SIDE, SIDE).bfloat16() for n in range(COUNT)}
    noise = 0.01 * torch.randn(SIDE, SIDE)
    noisy = each(lambda tensor: with_noise(tensor, noise), clean)
    yield "identical", clean, clean, [], 0
    yield "1% noise", None, noisy, [], 1
    yield "`--trace`", None, noisy, ["--trace"], 0
    by_column = 0.02 * torch.randn(SIDE)
    yield (
        "2% noise, constant down each column",
        None,
        each(lambda t: with_noise(t, by_column), clean),
        [],
        1,
    )
    yield "unrelated values", None, each(torch.randn_like, clean), [], 1
    yield "every tensor transposed", None, each(torch.t, clean), [], 1
    yield "every tensor rotary-interleaved", None, each(interleaved, clean), [], 1
    sides = [(torch.manual_seed(1), with_a_few(-torch.inf, side))[1] for side in (clean, noisy)]
    yield "a few -inf in each row", *sides, [], 1
    yield "logits", as_logits(clean), as_logits(noisy), [], 1
    for name, convert in (
        ("float8", lambda tensor: tensor.to(torch.float8_e4m3fn)),
        ("int8", lambda tensor: (tensor * 20).to(torch.int8)),
    ):
        yield name, in_one_byte(convert, clean), in_one_byte(convert, noisy), [], 1


def awkward(folder, repeats=5):
    weights, cmp = folder / "weights.safetensors", None
    for name, expected, actual, flags, code in cases():
        (a,) = saved(folder, "safetensors", a=expected) if expected else (weights,)
        (b,) = saved(folder, "safetensors", b=actual)
        if cmp is None:
            cmp = Run(["cmp", shutil.copy(a, weights), shutil.copy(b, folder / "copy")])
            os.sync()
            row("`peek --stats`", Run([*TENSORDIFF, "peek", a, "--stats"]), cmp, "cmp", repeats)
            writing = Run([*TENSORDIFF, "fingerprint", a, "--out", folder / "a.tdfp"])
            row("`fingerprint`", writing, cmp, "cmp", repeats)
        row(name, compare(a, b, *flags, expect=code), cmp, "cmp", repeats)
