"""Times whole processes against the usual baselines, and measures their peak memory.

    python benchmarks/speed.py [--quick] [--folder DIR] [--only NAME ...]

Needs torch, GNU `cmp` and `time`, and 25 GiB of disk. Cold-cache rows evict the files first.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from awkward import awkward
from quantized import quantized
from scaling import scaling
from timing import TENSORDIFF, Run, compare, python, row, saved

import tensordiff
from tensordiff._kernel.native import AVAILABLE as KERNELS

SIDE = 4096
ALLCLOSE_LOOP = """
import sys, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as a, safe_open(sys.argv[2], "pt") as b:
    print([torch.allclose(b.get_tensor(k), a.get_tensor(k), 1.6e-2, 1e-5) for k in a.keys()])
"""
NUMPY_LOOP = """
import os, sys, numpy as np
a, b = sys.argv[1:]
print(sum(np.allclose(np.load(f"{b}/{n}"), np.load(f"{a}/{n}")) for n in os.listdir(a)))
"""


def weights(dtype, count):
    """Random tensors, and the same with 1% noise."""
    torch.manual_seed(0)
    clean = {f"layers.{n}.weight": torch.randn(SIDE, SIDE).to(dtype) for n in range(count)}
    noisy = {k: (v * (1 + 0.01 * torch.randn(SIDE, SIDE))).to(dtype) for k, v in clean.items()}
    return clean, noisy


def against_cmp(folder):
    for dtype, count in ((torch.bfloat16, 32), (torch.float32, 16)):
        clean, noisy = weights(dtype, count)
        for suffix in ("safetensors", "pt") if dtype is torch.bfloat16 else ("safetensors",):
            name = f"1 GiB {str(dtype)[6:]} .{suffix}"
            a, b = saved(folder, suffix, a=clean, b=noisy)
            twin = shutil.copy(a, folder / f"twin.{suffix}")
            os.sync()
            cmp, differing = Run(["cmp", a, twin]), compare(a, b, expect=1)
            row(f"{name}, 1% noise", differing, cmp, "cmp", 5)
            if (dtype, suffix) == (torch.bfloat16, "safetensors"):
                loop = python(ALLCLOSE_LOOP, a, b)
                row("the same, by a `torch.allclose` loop", loop, differing, "tensordiff")
                for kernel in reversed(KERNELS[:-1]):
                    slower = differing._replace(kernel=kernel)
                    row(f"the same, {kernel} kernel", slower, cmp, "cmp")
                cold = differing._replace(cold=(a, b)), cmp._replace(cold=(a, twin))
                row("the same, cold cache", *cold, "cold cmp", 5)
            if (dtype, suffix) == (torch.bfloat16, "pt"):
                imports = python("import numpy, click, rich.console"), "imports", 15
                row(f"`peek` of {name}", Run([*TENSORDIFF, "peek", a]), *imports)


def repeated(path, block, times, one_tensor):
    """A large safetensors file, written without holding it in memory."""
    size = block.numel() * 2
    spans = [(0, times)] if one_tensor else [(n, n + 1) for n in range(times)]
    header = {
        f"w{a}": {
            "dtype": "BF16",
            "shape": [(b - a) * SIDE, SIDE],
            "data_offsets": [a * size, b * size],
        }
        for a, b in spans
    }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _ in range(times):
            file.write(block.view(torch.uint8).numpy())
    os.sync()
    return path


def large(folder):
    blocks = [next(iter(side.values())) for side in weights(torch.bfloat16, 1)]
    for name, times, one in (
        ("one 4 GiB tensor", 128, True),
        ("10 GiB in 320 tensors", 320, False),
    ):
        paths = [repeated(folder / f"{n}.safetensors", b, times, one) for n, b in enumerate(blocks)]
        row(name, compare(*paths, expect=1))


def layouts(folder):
    torch.manual_seed(0)
    matrix = torch.randn(32768, 16384).bfloat16()
    paths = saved(folder, "pt", a={"w": matrix.T.contiguous()}, b={"w": matrix.T})
    row("a transposed view, 1 GiB", compare(*paths))
    arrays = {key: value.numpy() for key, value in weights(torch.float32, 16)[0].items()}
    np.savez_compressed(folder / "a.npz", **arrays)
    row("1 GiB deflated `.npz`", compare(folder / "a.npz", folder / "a.npz"))
    initializers = [onnx.numpy_helper.from_array(array, key) for key, array in arrays.items()]
    graph = onnx.helper.make_graph([], "weights", [], [], initializers)
    onnx.save(onnx.helper.make_model(graph), folder / "a.onnx")
    row("1 GiB `.onnx`", compare(folder / "a.onnx", folder / "a.onnx"))
    logits = torch.randn(1, 2048, 150_000)
    noisy = logits + 0.01 * torch.randn_like(logits)
    paths = saved(folder, "safetensors", a={"logits": logits}, b={"logits": noisy})
    row("logits, 2,048 x 150,000 float32", compare(*paths, expect=1))


def many(folder):
    generator = np.random.default_rng(0)
    a, b, c = (folder / name for name in "abc")
    for side in (a, b, c):
        side.mkdir()
    for number in range(20_000):
        array = generator.standard_normal((16, 16), np.float32)
        noisy = array + 0.01 * generator.standard_normal((16, 16), np.float32)
        for side, values in ((a, array), (b, array), (c, noisy)):
            np.save(side / f"t{number}.npy", values)
    for name, other, code in (("identical", b, 0), ("all different", c, 1)):
        runs = compare(a, other, expect=code), python(NUMPY_LOOP, a, other)
        row(f"20,000 `.npy` a side, {name}", *runs, "NumPy loop")


def cluster(folder):
    from distributed import LocalCluster

    clean, noisy = weights(torch.bfloat16, 32)
    paths = saved(folder, "safetensors", a=clean, b=noisy)
    threads = compare(*paths, "-j", 2, expect=1)
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as workers:
        on_dask = compare(*paths, "--scheduler", workers.scheduler_address, expect=1)
        row("1 GiB bfloat16 on two Dask workers", on_dask, threads, "two threads", 5)


def main():
    every_part = (
        awkward,
        quantized,
        scaling,
        against_cmp,
        large,
        layouts,
        many,
        cluster,
    )
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the data, for as long as it is needed")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--quick", action="store_true", help="awkward and scaling, one run each")
    args = parser.parse_args()
    if args.quick:
        parts = {part.__name__: partial(part, repeats=1) for part in (awkward, scaling)}
    # As an ordinary install does; otherwise an editable one may compile at every start.
    compileall.compile_dir(Path(tensordiff.__file__).parent, quiet=1)
    subprocess.run([*TENSORDIFF, "--version"], check=True)
    print("| Case | Seconds | Peak MiB | Ratio |\n|---|--:|--:|---|")
    for name in filter(parts.__contains__, args.only):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
