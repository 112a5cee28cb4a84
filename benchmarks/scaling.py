"""Ten times the work should take about ten times as long."""

import pickle

import torch
from timing import compare, row, saved


def shuffled_rows(folder, count):
    matrix = torch.randn(count, 16)
    paths = saved(folder, "safetensors", a={"w": matrix}, b={"w": matrix[torch.randperm(count)]})
    return compare(*paths, expect=1)


def pairs_by_content(folder, count):
    tensors = torch.randn(count, 32, 32)
    expected = {f"a{n}": tensor.clone() for n, tensor in enumerate(tensors)}
    names = (f"b{n}" for n in torch.randperm(count).tolist())
    actual = dict(zip(names, tensors + 1e-6 * torch.randn_like(tensors), strict=True))
    actual = {key: tensor.clone() for key, tensor in actual.items()}
    return compare(*saved(folder, "safetensors", a=expected, b=actual), "--auto-pair")


def keys_in_one_file(folder, count):
    tensors = {
        f"model.layers.{n // 768}.mlp.experts.{n // 3 % 256}.w{n % 3}.weight": torch.randn(4, 4)
        for n in range(count)
    }
    return compare(*saved(folder, "safetensors", a=tensors, b=tensors))


def rules_for_as_many_keys(folder, count):
    rules = (
        f'[[rule]]\nmatch = "*.layers.{n // 768}.*.{n // 3 % 256}.w{n % 3}.*"\natol = 1.0\n'
        for n in range(count)
    )
    (folder / "rules.toml").write_text("".join(rules))
    run = keys_in_one_file(folder, count)
    return run._replace(command=[*run.command, "--config", folder / "rules.toml"])


def numbers_in_a_pickled_list(folder, count):
    (folder / "a.pkl").write_bytes(pickle.dumps({"losses": torch.randn(count).tolist()}))
    return compare(folder / "a.pkl", folder / "a.pkl")


def masked_rows_of_8_in_a_trace(folder, count):
    values, mask = torch.randn(count // 1000, 1000, 8), torch.rand(count // 1000, 1000) < 0.9
    sides = ({"mask": mask, "x": side} for side in (values.half(), values.bfloat16()))
    paths = saved(folder, "safetensors", **dict(zip("ab", sides, strict=True)))
    return compare(*paths, "--trace", "--mask", "mask")


CASES = {
    shuffled_rows: 200_000,
    pairs_by_content: 1_000,
    rules_for_as_many_keys: 300,
    keys_in_one_file: 10_000,
    numbers_in_a_pickled_list: 200_000,
    masked_rows_of_8_in_a_trace: 500_000,
}


def scaling(folder, repeats=3):
    torch.manual_seed(0)
    for write, least in CASES.items():
        for count in (least, 10 * least):
            row(
                f"{count:,} {write.__name__.replace('_', ' ')}",
                write(folder, count),
                repeats=repeats,
            )
