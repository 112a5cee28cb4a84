"""Sweeps a plain `--trace` over architectures of transformers, small and with random weights.

    python benchmarks/architectures.py [--set tuned|held-out|all] [--models NAME ...] [--keep DIR]

Needs the `examples` extra, and downloads nothing. The reference is float32 with eager attention.
The sound run is bfloat16 with sdpa, and should pass. The faulty run is the same with one planted
bug, whose module should be named. Exits 1 on a false alarm.
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from models import cast, scaled, transposed
from small_models import ARCHITECTURES, build
from transformers.pytorch_utils import Conv1D

import tensordiff

BUGS = (("transposed weight", transposed), ("scale 1.10", scaled(1.10)))
PROJECTIONS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, Conv1D)


def called_projections(model, inputs):
    """Their names, call by call. Some models use a module's weight and never call the module."""
    called = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, module in model.named_modules()
        if isinstance(module, PROJECTIONS)
    ]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return called


def choose_bug(name, model, inputs):
    """From one architecture to the next, the bug alternates and moves through a middle layer."""
    place = list(ARCHITECTURES).index(name)
    in_layers = [each for each in called_projections(model, inputs) if re.search(r"\.\d+\.", each)]
    middle = in_layers[len(in_layers) // 2 : len(in_layers) * 3 // 4]
    return middle[place // len(BUGS) % len(middle)], *BUGS[place % len(BUGS)]


def record(model, inputs, folder):
    shutil.rmtree(folder, ignore_errors=True)
    with torch.no_grad(), tensordiff.record(model, folder):
        result = model(**cast(inputs, model.dtype))[0]
    if not result.isfinite().all():
        raise RuntimeError(f"the run in {folder} has results that are not finite")


def record_runs(name, folder):
    """Returns the attention of the bfloat16 runs, the planted bug, and its module."""
    architecture, built = ARCHITECTURES[name], build(name)
    inputs = architecture.inputs()
    attention = "sdpa" if built._supports_sdpa else "eager"
    with tempfile.TemporaryDirectory() as checkpoint:
        # Unlike `model.to`, loading leaves computed buffers such as `inv_freq` in float32.
        built.save_pretrained(checkpoint)
        load = architecture.auto_class.from_pretrained
        reference = load(checkpoint, dtype=torch.float32, attn_implementation="eager")
        suspect = load(checkpoint, dtype=torch.bfloat16, attn_implementation=attention)
        record(reference, inputs, folder / "reference")
        record(suspect, inputs, folder / "sound")
        module, bug, plant = choose_bug(name, reference, inputs)
        plant(suspect.get_submodule(module))
        record(suspect, inputs, folder / "faulty")
    (folder / "planted.txt").write_text(f"{module}\n")
    return attention, bug, module


def describe(report):
    """The verdict, and where it fails or why it is undecided."""
    if report.verdict == "undecided":
        return f"undecided: {', '.join(sorted({each.code for each in report.undecided}))}"
    if report.first_divergence:
        return f"{report.verdict} at `{report.first_divergence.key}`"
    return str(report.verdict)


def blamed(report):
    first = report.first_divergence
    return first.module if first and report.verdict == "fail" else None


def sweep_one(name, folder):
    """Prints the architecture's row, and returns what it adds to the totals."""
    attention, bug, module = record_runs(name, folder)
    sound, faulty = (
        tensordiff.compare(expected=folder / "reference", actual=folder / run, trace=True)
        for run in ("sound", "faulty")
    )
    is_named, architecture = blamed(faulty) == module, ARCHITECTURES[name]
    cells = (
        name + (" (held out)" if architecture.is_held_out else ""),
        architecture.kind,
        attention if attention == "sdpa" else "eager (no sdpa)",
        describe(sound),
        f"{bug} in `{module}`",
        "yes" if is_named else f"NO, {describe(faulty)}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return {
        "architectures": 1,
        "false alarms": int(sound.verdict not in ("pass", "undecided")),
        "undecided": int(sound.verdict == "undecided"),
        "named": int(is_named),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=("tuned", "held-out", "all"), default="all")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, metavar="NAME")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the recordings, as FOLDER/NAME/{reference,sound,faulty,planted.txt}",
    )
    args = parser.parse_args()
    groups = {
        name: "held-out" if ARCHITECTURES[name].is_held_out else "tuned"
        for name in args.models or ARCHITECTURES
    }
    chosen = [name for name, group in groups.items() if args.set in (group, "all")]
    if not chosen:
        parser.error(f"none of those models is in the {args.set} set")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Architecture | Kind | Attention | Sound run | Bug | Named |\n" + "|---" * 6 + "|")
    totals = {}
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            counts = sweep_one(name, Path(args.keep or scratch) / name)
        totals.setdefault(groups[name], Counter()).update(counts)
    print()
    for group, counts in totals.items():
        print(f"{group}: {', '.join(f'{count} {what}' for what, count in counts.items())}")
    return int(any(counts["false alarms"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
