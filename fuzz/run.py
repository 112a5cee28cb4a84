"""Fuzzes our parsers with atheris. Needs the `test` extra and `pip install atheris`.

    python fuzz/run.py [--seconds 300] [TARGET ...]

Each input goes the whole way, from its reader to every report. It must end in a verdict or a
TensorDiffError, within the time and memory caps, and must never differ from itself. An input
that breaks this is saved in the current folder.
"""

import argparse
import contextlib
import gzip
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

SCRATCH = "/dev/shm" if os.path.isdir("/dev/shm") else None
# For each target: formats of tests/helpers.py to seed it with, and the file that is mutated.
TARGETS = {
    "safetensors": (["safetensors"], "dump.safetensors"),
    "torch": (["torch"], "dump.pt"),
    "pickle": (["legacy"], "dump.pth"),
    "npy": (["npy"], "dump/a.npy"),
    "npz": (["npz", "deflated npz"], "dump.npz"),
    "onnx": (["onnx"], "dump.onnx"),
    "tensorproto": (["typed tensorproto"], "dump/a.pb"),
    "gguf": (["gguf"], "dump.gguf"),
    "distributed": (["distributed"], "dump/.metadata"),
    "index": (["safetensors index"], "dump/model.safetensors.index.json"),
    "recording": (["recording"], "dump/tensordiff.jsonl"),
    "oneflow": (["oneflow"], "dump/a/meta"),
    "config": (["npz"], "rules.toml"),
    "msgpack": ([], "dump.msgpack"),
    "joblib": ([], "dump.joblib"),
    "tar": ([], "dump.tar"),
    "gzip": ([], "dump.npy.gz"),
    "fingerprint": ([], "dump.tdfp"),
    "deepspeed": ([], "dump/global_step2/mp_rank_00_model_states.pt"),
    "fsdp": ([], "dump/model_world_size_2_rank_1.pt"),
    "gptq": ([], "dump/model.safetensors"),
    "table": ([], "dump.csv"),
    "printout": ([], "dump.log"),
    "json": ([], "dump.json"),
    "jsonl": ([], "dump.jsonl"),
    "polygraphy": ([], "dump.json"),
    "debugger": ([], "dump.json"),
    "sglang": ([], "dump/step=0___rank=0___dump_index=9___name=x.pt"),
    "curves": ([], "dump.jsonl"),
    "trainer_state": ([], "dump.json"),
    "curves_table": ([], "dump.csv"),
    "events": ([], "dump.tfevents"),
    "completions": ([], "dump.txt"),
    "node_log": ([], "dump.log"),
    "llama_debug": ([], "dump/llamacpp-tiny.txt"),
}
RULES = """[defaults]\nrename = ["a=>a"]\nrtol = 0.5\n[[rule]]\nmatch = "*"\nside = "both"
slice = ":2"\ntranspose = true\nreshape = [-1, 2]\nblocks = [1, 0]\naxis = 1\nscale = 2
[[rule]]\nmatch = "c"\nconcat = ["a", "a"]\nregroup = [1, 2, 1, -1]\nside = "both"\n"""


TESTS = Path(__file__).resolve().parent.parent / "tests"
# Those that start from a folder of the tests, and the option that makes sense of it.
FOLDERS = {
    "deepspeed": ("training/zero2_2", "consolidate"),
    "fsdp": ("training/fsdp2_2", "consolidate"),
    "gptq": ("quantized/gptq_3_asymmetric", "dequantize"),
}


def text_seeds(target):
    """None for a target that is no text."""
    import numpy as np
    import torch

    small, large = torch.eye(2) / 3, torch.arange(2000.0).reshape(40, 50) / 7
    described = {"shape": "torch.Size([40, 50])", "dtype": "torch.float32"}
    described |= {"value": repr(large).splitlines()}
    described |= dict.fromkeys(("mean", "std", "min", "max"), "tensor(1.0000e+00)")
    child = {"module_path": "M.a", "inputs": {"args": [described]}, "outputs": ["None", described]}
    seeds = {
        "table": ["1.5,2e-3\n-0.25,nan\n", 'Title\n;a;b\n0;1,5;"x"\n1;;y\n', "# c\n1 2\n3 4\n"],
        "printout": [
            f"INFO x: {small.half()}\n{large.shape} {large}\n",
            f"y =\n{large.numpy()!r}\n{np.array([1 + 2j])} {small > 0}",
        ],
        "json": [json.dumps({"a": small.tolist(), "ids": [[1], [2, 3]], "b": [0.9, None]})],
        "jsonl": ['{"a": [1.5, 2]}\n{"a": [true]}\n', "[1, 2]\n[3, 4e0]\n"],
        "polygraphy": [(TESTS / "text/polygraphy_onnxrt.json").read_text()],
        "debugger": [json.dumps({"module_path": "M", "inputs": {}, "children": [child]})],
    }
    return [text.encode() for text in seeds[target]] if target in seeds else None


def logged_seeds(target):
    """The output of the real programs, cut down to what a fuzzer can handle."""
    served = ("completion_tempered.json", "native.json", "chat_stream.txt")
    log = gzip.decompress((TESTS / "servers/f16.log.gz").read_bytes())
    state = json.loads((TESTS / "curves/whole.json").read_text())
    lines = state["log_history"][8:13]
    older = {"tokens": ["a", "b"], "token_logprobs": [None, -1], "top_logprobs": [None, {"b": -1}]}
    if target == "llama_debug":
        shutil.copytree(TESTS / "servers/debug", "dump")
    return {
        "curves": ["\n".join(map(json.dumps, lines)).encode()],
        "trainer_state": [json.dumps(state | {"log_history": lines}).encode()],
        "curves_table": [b"step,loss,note\n1,2.5,a\n2,,b\n2,nan,\n3,1e-3,\n"],
        "events": [(TESTS / "curves/whole.tfevents").read_bytes()],
        "completions": [
            *((TESTS / "servers" / name).read_bytes() for name in served),
            json.dumps({"choices": [{"logprobs": older}]}).encode(),
        ],
        "node_log": [log[:6000], log[-2500:]],
        "llama_debug": [(TESTS / "servers/debug/llamacpp-tiny.txt").read_bytes()],
    }.get(target)


def write_other_seed(target, path):
    import flax.serialization
    import joblib
    import numpy as np

    import tensordiff

    tree = {"a": np.ones((3, 2), "f4").T, "b": [1, "x", np.arange(3)]}
    np.save("a.npy", tree["a"])
    if target in FOLDERS:
        shutil.copytree(TESTS / FOLDERS[target][0], "dump")
    elif target == "sglang":
        shutil.copy(min(shutil.copytree(TESTS / "text/sglang", Path("dump")).iterdir()), path)
    elif target == "msgpack":
        path.write_bytes(flax.serialization.to_bytes(tree))
    elif target == "joblib":
        joblib.dump(tree, path)
    elif target == "tar":
        with tarfile.open(path, "w") as archive:
            archive.add("a.npy")
    elif target == "gzip":
        path.write_bytes(gzip.compress(Path("a.npy").read_bytes()))
    else:
        tensordiff.fingerprint(tree, path)
    return path.read_bytes()


def write_seeds(target):
    """In the current folder: a valid dump, and a corpus of versions of the file to mutate."""
    sys.path.insert(0, str(TESTS))
    import numpy as np
    import torch
    from helpers import FORMATS, numpy_type

    names, mutated = TARGETS[target]
    seeds = [RULES.encode()] if target == "config" else []
    if texts := text_seeds(target) or logged_seeds(target):
        seeds += texts
        Path(mutated).write_bytes(texts[0])
    elif not names:
        seeds.append(write_other_seed(target, Path(mutated)))
    for name in names:
        save, types = FORMATS[name]
        for dtype in types[:: len(types) // 5]:
            subprocess.run(["rm", "-rf", "dump"], check=True)
            save({"a": np.ones((3, 2), numpy_type(dtype)).T, "b": np.ones(4, "f4")}, "dump")
            seeds += [Path(mutated).read_bytes()] if target != "config" else []
    objects = [
        argparse.Namespace(lr=0.1, sets={1, 2}, raw=b"x", kind=torch.float16, loop=(loop := [])),
        torch.nn.Sequential(torch.nn.BatchNorm1d(1)),
        [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2).cfloat().conj()],
        [np.zeros(2, "i2,U2"), np.zeros(1, "M8[s]"), np.float16(1), np.array([{}, 1], object)],
    ]
    loop.append(loop)
    for value in objects if target in ("torch", "pickle") else ():
        torch.save(value, mutated, _use_new_zipfile_serialization=target == "torch")
        seeds.append(Path(mutated).read_bytes())
    for array in [*objects[-1], np.zeros(2, ">f4")] if target == "npy" else ():
        np.save(mutated, array)
        seeds.append(Path(mutated).read_bytes())
    Path("corpus").mkdir()
    for number, seed in enumerate(seeds):
        Path("corpus", str(number)).write_bytes(seed)


def fuzz(target, seconds, finds):
    import atheris

    with atheris.instrument_imports(include=["tensordiff"]):
        from tensordiff import TensorDiffError
        from tensordiff._commands.compare import run_comparison
        from tensordiff._commands.peek import listing_of
        from tensordiff._compare.modes import completions, curves, node_logs  # noqa: F401
        from tensordiff._formats.logged import llama_debug, tensorboard  # noqa: F401
        from tensordiff._formats.text import reading  # noqa: F401 (or it would not be instrumented)
        from tensordiff._loading.load import load_dump
        from tensordiff._options.options import Options
    from tensordiff._reports import formats, terminal, tree

    mutated = TARGETS[target][1]
    dump = "dump.npz" if target == "config" else mutated.partition("/")[0]
    options = {"jobs": 1} | ({"config": mutated} if target == "config" else {})

    options |= {FOLDERS[target][1]: True} if target in FOLDERS else {}
    loading = Options(**{name: True for name in ("consolidate", "dequantize") if name in options})

    def attempt(data):
        if target == "fingerprint":  # or nothing would get past its checksum
            data = data[:-32] + hashlib.sha256(data[:-32]).digest()
        Path(mutated).write_bytes(data)
        with contextlib.suppress(TensorDiffError):
            loaded = load_dump(dump, loading)
            # A legal view of four billion elements takes longer than the cap, and shows nothing.
            large = any(getattr(item.leaf, "size", 0) > 10**6 for item in loaded.items.values())
            tree.render(listing_of(loaded, Options(jobs=1), not large, lambda *_: None), False, 80)
            report = run_comparison(dump, dump, options | {"structure_only": large})
            assert report.exit_code != 1 or target == "config"
            terminal.render(report, terminal.View(everything=True))
            for name in ("json", "tsv"):
                formats.render(name, report, None).encode()

    caps = [
        f"-max_total_time={seconds}",
        "-timeout=20",
        "-rss_limit_mb=2048",
        f"-max_len={max(8192, os.path.getsize(mutated) if target != 'config' else 0)}",
    ]
    atheris.Setup([sys.argv[0], "corpus", *caps, f"-artifact_prefix={finds}/{target}-"], attempt)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--finds", default=os.getcwd(), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step == "seed":
        return write_seeds(args.targets[0])
    if args.step == "fuzz":
        return fuzz(args.targets[0], args.seconds, args.finds)
    failed = False
    for target in args.targets:
        # Separate processes, so that torch's memory does not count toward the cap.
        step = [sys.executable, os.path.abspath(__file__), target, "--finds", args.finds]
        with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
            subprocess.run([*step, "--step", "seed"], cwd=folder, check=True)
            step += ["--step", "fuzz", "--seconds", str(args.seconds)]
            done = subprocess.run(
                step, cwd=folder, capture_output=True, text=True, errors="replace"
            )
        failed |= bool(done.returncode)
        detail = (
            done.stdout[-3000:] + done.stderr[-600:]
            if done.returncode
            else done.stderr.splitlines()[-1]
        )
        print(f"{target}: {detail}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
