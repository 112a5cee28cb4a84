"""Ten times the work should take about ten times as long."""

import gzip
import json
import pickle

import gguf
import numpy as np
import torch
from timing import TENSORDIFF, Run, compare, python, row, saved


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


def tokens_of_a_gguf_reported_as_json(folder, count):
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    writer.add_token_list([f"token{n}" for n in range(count)])
    writer.add_token_merges([f"token {n}" for n in range(count)])
    writer.add_tensor("w", np.ones((4, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return compare(folder / "a.gguf", folder / "a.gguf", "--json")


def tokens_of_a_tokenizer_saved_in_two_ways(folder, count):
    vocabulary = {f"Ġtoken{n}": n for n in range(count)}
    pairs = [["Ġtoken", str(n)] for n in range(count)]
    for name, merges in (("old", list(map(" ".join, pairs))), ("new", pairs)):
        (folder / name).mkdir(exist_ok=True)
        saved(folder / name, "safetensors", model={"w": torch.ones(4)})
        document = {"model": {"type": "BPE", "vocab": vocabulary, "merges": merges}}
        text = json.dumps(document, indent=2, ensure_ascii=False)
        (folder / name / "tokenizer.json").write_text(text, "utf-8")
    return compare(folder / "old", folder / "new")


def gzip_files_of_16_mib_with_one_selected(folder, count):
    (folder / "packed").mkdir(exist_ok=True)
    for n in range(count):
        with gzip.open(folder / "packed" / f"t{n}.npy.gz", "wb", compresslevel=1) as file:
            np.save(file, torch.randint(4, (1 << 22,)).float().numpy())
    return compare(folder / "packed", folder / "packed", "--include", "t1")


def start_up(folder, repeats):
    """The target is 1.25 times the imports that no such program can do without."""
    weights = {f"layers.{n}.weight": torch.randn(4, 4) for n in range(3)}
    paths = saved(folder, "safetensors", a=weights, b=weights)
    imports = python("import numpy, click, rich.console"), "imports", repeats
    row("a comparison of three small tensors", compare(*paths), *imports)
    row("`peek` of the same", Run([*TENSORDIFF, "peek", paths[0]]), *imports)


def causes_of_small_tensors(folder, repeats):
    """Where there is no cause to find, the target is 2.5 times the scan."""
    clean = {f"layers.{n}.weight": torch.randn(64, 64) for n in range(2000)}
    for what, factor, noise in (("with no cause", 1.1, 0.1), ("scaled under noise", 1.5, 0.05)):
        changed = {key: factor * each + noise * torch.randn(64, 64) for key, each in clean.items()}
        paths = saved(folder, "safetensors", a=clean, b=changed)
        scan = compare(*paths, "--no-explain", expect=1), "`--no-explain`", repeats
        row(f"2,000 small tensors that fail, {what}", compare(*paths, expect=1), *scan)


CASES = {
    shuffled_rows: 200_000,
    pairs_by_content: 1_000,
    rules_for_as_many_keys: 300,
    keys_in_one_file: 10_000,
    numbers_in_a_pickled_list: 200_000,
    masked_rows_of_8_in_a_trace: 500_000,
    tokens_of_a_gguf_reported_as_json: 25_000,
    tokens_of_a_tokenizer_saved_in_two_ways: 15_000,
    gzip_files_of_16_mib_with_one_selected: 2,
}


def scaling(folder, repeats=3):
    torch.manual_seed(0)
    start_up(folder, 5 * repeats)
    causes_of_small_tensors(folder, repeats)
    for write, least in CASES.items():
        for count in (least, 10 * least):
            row(
                f"{count:,} {write.__name__.replace('_', ' ')}",
                write(folder, count),
                repeats=repeats,
            )
