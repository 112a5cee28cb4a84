"""How `compare_models` and `record` judge compiled models, sound and miscompiled.

    python benchmarks/compiled.py [--part inductor|planted] [--models NAME ...] [--faults N]

Needs the `examples` extra and a C++ compiler, and downloads nothing. `inductor` runs sound models
under the real compiler. `planted` uses a backend that scales one random operation's result by 1.5,
and counts the faults that move the model's result by over 1% (float32) or 5% (bfloat16).
"""

import argparse
import copy
import operator
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import transformers

import tensordiff

TEXT = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": ("Llama", {**TEXT, "intermediate_size": 128, "use_cache": False}),
    "gpt2": ("GPT2", {**TEXT, "use_cache": False}),
    "bert": ("Bert", {**TEXT, "intermediate_size": 128}),
    "resnet": ("ResNet", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
}
LEAST_EFFECT = {torch.float32: 0.01, torch.bfloat16: 0.05}


def built(name, dtype):
    """The float32 reference, a copy with weights of that dtype, and their input."""
    torch.manual_seed(0)
    torch.compiler.reset()
    kind, sizes = MODELS[name]
    config = getattr(transformers, f"{kind}Config")(**sizes)
    reference = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    port = transformers.AutoModel.from_config(
        copy.deepcopy(config), attn_implementation="eager", dtype=dtype
    ).eval()
    port.load_state_dict(reference.state_dict())
    x = torch.randn(2, 3, 32, 32) if name == "resnet" else torch.randint(256, (2, 16))
    return reference, port, x


def result_of(model, x):
    with torch.no_grad():
        return model(x.to(model.dtype) if x.is_floating_point() else x)[0].float()


def under_inductor(name, dtype):
    reference, port, x = built(name, dtype)
    compiled, started = torch.compile(port), time.monotonic()
    live = tensordiff.compare_models(expected=reference, actual=compiled, args=(x,))
    with tempfile.TemporaryDirectory() as folder:
        runs = {Path(folder, "reference"): reference, Path(folder, "port"): compiled}
        for path, model in runs.items():
            with tensordiff.record(model, path):
                result_of(model, x)
        expected, actual = runs
        traced = tensordiff.compare(expected=expected, actual=actual, trace=True)
    seconds = time.monotonic() - started
    print(f"| {name} | {dtype} | {live.verdict} | {traced.verdict} | {seconds:.0f} s |", flush=True)
    return live.ok and traced.ok


def line_of(node):
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [(Path(file).name, int(line)) for file, line in frames if "/torch/" not in file]
    return own[-1] if own else None


def float_operations(model, x):
    found = {}

    def backend(graph, _):
        for node in graph.graph.nodes:
            value = node.meta.get("example_value")
            if node.op.startswith("call") and torch.is_tensor(value) and value.is_floating_point():
                found[node.name] = line_of(node)
        return graph.forward

    result_of(torch.compile(model, backend=backend, fullgraph=True), x)
    return found


def scaling(name, counts):
    def backend(graph, _):
        counts["compilations"] += 1
        for node in [node for node in graph.graph.nodes if node.name == name]:
            with graph.graph.inserting_after(node):
                scaled = graph.graph.call_function(operator.mul, (node, 1.5))
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)
        graph.recompile()
        return graph.forward

    return backend


def planted(name, dtype, faults):
    reference, port, x = built(name, dtype)
    lines, right, counts = float_operations(port, x), result_of(port, x), Counter()
    for operation in random.Random(0).sample(sorted(lines), len(lines)):
        torch.compiler.reset()
        compiled = torch.compile(port, backend=scaling(operation, own := Counter()))
        if not (result_of(compiled, x) - right).norm() > LEAST_EFFECT[dtype] * right.norm():
            continue
        report = tensordiff.compare_models(expected=reference, actual=compiled, args=(x,))
        source = report.first_divergence and report.first_divergence.source
        line = source and (Path(source.file).name, source.line)
        is_exact = line == lines[operation]
        counts["passed" if report.ok else "exact" if is_exact else "wrong" if line else "none"] += 1
        counts["most"] = max(counts["most"], own["compilations"] - 1)
        if counts.total() - counts["most"] == faults:
            break
    figures = [counts[each] for each in ("exact", "none", "wrong", "passed", "most")]
    print(f"| {name} | {dtype} | {len(lines)} | {' | '.join(map(str, figures))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["inductor", "planted"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--faults", type=int, default=3, help="for each model and dtype")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    runs, all_pass = [(name, dtype) for name in options.models for dtype in LEAST_EFFECT], True
    if options.part != "planted":
        print("| model | dtype | compare_models | record and --trace | time |")
        all_pass = all([under_inductor(*run) for run in runs])  # noqa: C419 (each one is shown)
    if options.part != "inductor":
        print("| model | dtype | operations | exact | no line | wrong | passed | compilations |")
        for run in runs:
            planted(*run, options.faults)
    return int(not all_pass)


if __name__ == "__main__":
    raise SystemExit(main())
