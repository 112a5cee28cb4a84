"""Plants bugs in real models, and counts how often `--trace` names the right module.

    python benchmarks/planted_bugs.py [--models NAME ...] [--inputs N]

Needs the `examples` extra, and downloads about 3 GB of models. Each run is compared with a
healthy float32 run of the same input. Exits 1 on a false alarm.
"""

import argparse
import copy
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from models import MODELS, cast

import tensordiff

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# sdpa returns no attention weights, and may be given no mask.
FOR_SDPA = {"allow_missing": True, "allow_unexpected": True, "exclude": ["*mask", "*.input/?"]}


def record(model, inputs, folder):
    shutil.rmtree(folder, ignore_errors=True)
    with torch.no_grad(), tensordiff.record(model, folder):
        model(**cast(inputs, model.dtype))
    return folder


def outcome(planted, **options):
    found = tensordiff.compare(trace=True, no_explain=True, **options)
    if found.ok:
        return "missed" if planted else "undecided" if found.discrepancies else "quiet"
    first = found.first_divergence
    if planted and first and first.module == planted:
        return "named"
    keys = [entry.key for entry in found.entries]
    earlier = keys[: keys.index(first.key)] if first else []
    if any(key.startswith(f"{planted}.output") for key in earlier):
        return "flagged later"
    print(f"false alarm: {first}", file=sys.stderr)
    return "FALSE ALARM"


def cell(outcomes):
    return ", ".join(f"{count} {name}" for name, count in Counter(outcomes).items())


def try_model(model, count, folder):
    """For each case, the outcomes by dtype."""
    inputs = [model.inputs(model.name, seed) for seed in range(count)]

    def load(dtype, attention="eager"):
        return model.load(model.name, dtype, attention).eval()

    def outcomes(run, planted=None, **options):
        return [
            outcome(
                planted, expected=reference, actual=record(run, given, folder / "run"), **options
            )
            for reference, given in zip(references, inputs, strict=True)
        ]

    reference, table = load(torch.float32), {}
    references = [record(reference, given, folder / f"r{n}") for n, given in enumerate(inputs)]
    for dtype in DTYPES:
        healthy = load(dtype)
        table.setdefault("healthy", []).append([] if dtype == torch.float32 else outcomes(healthy))
        if model.has_sdpa:
            table.setdefault("healthy, sdpa", []).append(outcomes(load(dtype, "sdpa"), **FOR_SDPA))
        for case, bug in model.bugs.items():
            broken = copy.deepcopy(healthy)
            bug.plant(broken.get_submodule(bug.module))
            table.setdefault(case, []).append(outcomes(broken, bug.module))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--inputs", type=int, choices=(1, 2, 3), default=3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Case | bfloat16 | float16 | float32 |\n" + "|---" * 5 + "|")
    totals = {}
    for name in args.models:
        model = MODELS[name]
        group = "held out" if model.is_held_out else "tuned on"
        with tempfile.TemporaryDirectory() as folder:
            for case, columns in try_model(model, args.inputs, Path(folder)).items():
                print(
                    f"| {name} ({group}) | {case} | {' | '.join(map(cell, columns))} |", flush=True
                )
                bug = model.bugs.get(case)
                kind = "healthy" if bug is None else "subtle" if bug.is_subtle else "clear"
                totals.setdefault((group, kind), []).extend(o for column in columns for o in column)
    for (group, kind), outcomes in sorted(totals.items()):
        print(f"{group}, {kind}, {len(outcomes)} runs: {cell(outcomes)}")
    return int(any("FALSE ALARM" in outcomes for outcomes in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
