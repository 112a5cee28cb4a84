"""Plants bugs in real models, and counts how often `--trace` and replay name the right module.

    python benchmarks/planted_bugs.py [--models NAME ...] [--inputs N] [--methods trace replay]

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

METHODS = ("trace", "replay")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def record(model, inputs, folder):
    shutil.rmtree(folder, ignore_errors=True)
    with torch.no_grad(), tensordiff.record(model, folder):
        model(**cast(inputs, model.dtype))
    return folder


def overflows(report, divergence):
    """A sound model can overflow in float16. That is a true fault, though not a planted one."""
    entry = next(entry for entry in report.entries if entry.key == divergence.key)
    return (
        entry.actual.dtype == "float16"
        and entry.stats.actual_nan + entry.stats.actual_inf
        > entry.stats.expected_nan + entry.stats.expected_inf
    )


def outcome(planted, **options):
    found = tensordiff.compare(trace=True, no_explain=True, **options)
    if found.verdict != "fail":
        return "undecided" if found.verdict == "undecided" else "missed" if planted else "quiet"
    first = found.first_divergence
    if first and overflows(found, first) and first.module != planted:
        return "overflow"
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


def replay_outcome(planted, reference, suspect, inputs):
    found = tensordiff.compare_models(expected=reference, actual=suspect, kwargs=inputs)
    blamed = {each.module for each in found.divergences}
    if blamed and all(overflows(found, each) for each in found.divergences):
        return "overflow"
    if found.verdict == "undecided":
        return "undecided"
    if blamed - planted or not (found.ok or blamed):
        print(f"false alarm:\n{found}", file=sys.stderr)
        return "FALSE ALARM"
    return "quiet" if not planted else "named" if blamed == planted else "missed"


def replay_model(model):
    """For each case, the outcome in bfloat16 on the first input; the healthy one in float16 too."""
    reference, inputs = (
        model.load(model.name, torch.float32, "eager").eval(),
        model.inputs(model.name, 0),
    )

    def run(bugs, dtype=torch.bfloat16, attention="eager"):
        suspect = model.load(model.name, dtype, attention).eval()
        for bug in bugs:
            bug.plant(suspect.get_submodule(bug.module))
        return replay_outcome({bug.module for bug in bugs}, reference, suspect, inputs)

    table = {"healthy": [run([]), run([], torch.float16)]}
    if model.has_sdpa:
        table["healthy, sdpa"] = [run([], attention="sdpa")]
    table |= {case: [run([bug])] for case, bug in model.bugs.items()}
    if "scale 1.10" in model.bugs:
        table["two bugs"] = [run([model.bugs["transposed weight"], model.bugs["scale 1.10"]])]
    return table


def kind_of(model, case):
    if case not in model.bugs:
        return case.partition(",")[0]
    return "subtle" if model.bugs[case].is_subtle else "clear"


def trace_model(model, count, folder):
    """For each case, the outcomes by dtype."""
    inputs = [model.inputs(model.name, seed) for seed in range(count)]

    def load(dtype, attention="eager"):
        return model.load(model.name, dtype, attention).eval()

    def outcomes(run, planted=None):
        most = 1 if planted and model.is_slow else count
        return [
            outcome(planted, expected=reference, actual=record(run, given, folder / "run"))
            for reference, given in zip(references[:most], inputs, strict=False)
        ]

    reference, table = load(torch.float32), {}
    references = [record(reference, given, folder / f"r{n}") for n, given in enumerate(inputs)]
    for dtype in DTYPES:
        healthy = load(dtype)
        table.setdefault("healthy", []).append([] if dtype == torch.float32 else outcomes(healthy))
        if model.has_sdpa:
            table.setdefault("healthy, sdpa", []).append(outcomes(load(dtype, "sdpa")))
        for case, bug in model.bugs.items():
            broken = copy.deepcopy(healthy)
            bug.plant(broken.get_submodule(bug.module))
            table.setdefault(case, []).append(outcomes(broken, bug.module))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--inputs", type=int, choices=(1, 2, 3), default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Case | bfloat16 | float16 | float32 | replay |\n" + "|---" * 6 + "|")
    totals = {}
    for name in args.models:
        model = MODELS[name]
        group = "held out" if model.is_held_out else "tuned on"
        with tempfile.TemporaryDirectory() as folder:
            traced = (
                trace_model(model, args.inputs, Path(folder)) if "trace" in args.methods else {}
            )
        replayed = replay_model(model) if "replay" in args.methods else {}
        for case in traced | replayed:
            columns = [*traced.get(case, [[]] * len(DTYPES)), replayed.get(case, [])]
            print(f"| {name} ({group}) | {case} | {' | '.join(map(cell, columns))} |", flush=True)
            for method, outcomes in zip(["trace"] * len(DTYPES) + ["replay"], columns, strict=True):
                totals.setdefault((method, group, kind_of(model, case)), []).extend(outcomes)
    for label, outcomes in sorted(totals.items()):
        if outcomes:
            print(f"{', '.join(label)}, {len(outcomes)} runs: {cell(outcomes)}")
    return int(any("FALSE ALARM" in outcomes for outcomes in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
