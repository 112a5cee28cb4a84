"""Changes one line in an architecture's source, and counts how often `compare_models` names it.

    python benchmarks/lines.py [--set tuned|held-out|all] [--models NAME ...] [--changes N]

Needs the `examples` extra, and downloads nothing. The changes are drawn at random from the
statements of the modeling file that run, and kept if the model still runs and its result moves.
Every second suspect is also rewritten, so that it shares no line and no function with the
reference. Exits 1 if a sound model gets a line.
"""

import argparse
import ast
import copy
import inspect
import itertools
import random
import sys
import tempfile
import types
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers
from mutations import OtherSteps, changes, with_other_text
from small_models import ARCHITECTURES, SETTINGS, as_if_trained

import tensordiff

TUNED = ("llama", "gpt2", "bert", "t5", "mixtral", "swin")
HELD_OUT = ("gemma2", "deberta-v2", "bloom", "convnext")
DTYPES = (torch.float32, torch.bfloat16)
OUTCOMES = ("exact line", "no line", "wrong line", "not failed")
LAYERS = 1  # every layer runs the same lines
LEAST_EFFECT = 1e-4  # relative, on the result in float32


def reference_of(name):
    architecture, config_class = ARCHITECTURES[name], transformers.CONFIG_MAPPING[name]
    settings = {key: value for key, value in SETTINGS.items() if key in config_class().to_dict()}
    settings |= {key: LAYERS for key in settings if "layer" in key}
    torch.manual_seed(0)
    model = architecture.auto_class.from_config(
        config_class(**settings | architecture.settings),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    as_if_trained(model)
    return model.eval()


def lines_run(model, inputs):
    file, lines = inspect.getfile(type(model)), set()

    def note(frame, *_):
        if frame.f_code.co_filename == file:
            lines.add(frame.f_lineno)
            return note
        return None

    sys.settrace(note)
    try:
        model(**inputs)
    finally:
        sys.settrace(None)
    return lines


class Ports:
    """Builds the reference's model from other source."""

    def __init__(self, reference, folder):
        self.reference, self.folder, self.count = reference, folder, itertools.count()

    def load(self, source, is_rewritten=False):
        original = inspect.getmodule(type(self.reference))
        # transformers reads the model's name from the path.
        file = self.folder.joinpath(str(next(self.count)), *Path(original.__file__).parts[-4:])
        file.parent.mkdir(parents=True)
        file.write_text(with_other_text(source) if is_rewritten else source)
        tree = ast.parse(source)
        module = sys.modules[f"{original.__name__}_port"] = types.ModuleType(
            f"{original.__name__}_port"
        )
        module.__package__, module.__file__ = original.__package__, str(file)
        tree = OtherSteps().visit(tree) if is_rewritten else tree
        exec(compile(tree, file, "exec"), vars(module))
        return getattr(module, type(self.reference).__name__)

    def build(self, kind, dtype):
        port = kind._from_config(copy.deepcopy(self.reference.config), dtype=dtype)
        port.load_state_dict(self.reference.state_dict())
        return port.eval()


def with_an_effect(ports, inputs, count):
    """Random changes. The kinds take turns, and so do the statements within a kind."""
    source = inspect.getsource(inspect.getmodule(type(ports.reference)))
    wanted, by_kind = ports.reference(**inputs)[0], defaultdict(list)
    for change in changes(source, lines_run(ports.reference, inputs)):
        by_kind[change.kind].append(change)
    for pending in by_kind.values():
        random.Random(0).shuffle(pending)

    def has_an_effect(change):
        try:
            found = ports.build(ports.load(change.source), torch.float32)(**inputs)[0]
            return not (found - wanted).norm() <= LEAST_EFFECT * wanted.norm()
        except Exception:
            return False

    def of_one_kind(pending):
        seen = set()
        for change in pending:
            if change.lines not in seen and has_an_effect(change):
                seen.add(change.lines)
                yield change

    turns = itertools.zip_longest(*map(of_one_kind, by_kind.values()))
    return source, itertools.islice(filter(None, itertools.chain.from_iterable(turns)), count)


def outcome(report, lines):
    named = [found.source for found in report.divergences if found.source]
    if any(source.line not in lines for source in named):
        return "wrong line"
    return "exact line" if named else "no line" if report.verdict == "fail" else "not failed"


def sweep(name, count, folder, is_verbose):
    """Yields the style, the dtype and the outcome of each run."""
    reference, inputs = reference_of(name), ARCHITECTURES[name].inputs()
    ports = Ports(reference, folder)
    source, planted = with_an_effect(ports, inputs, count)

    def compare(kind, dtype):
        port = ports.build(kind, dtype)
        return tensordiff.compare_models(expected=reference, actual=port, kwargs=inputs)

    for dtype in DTYPES:
        yield "sound", dtype, outcome(compare(ports.load(source, True), dtype), ())
    for at, change in enumerate(planted):
        style = "rewritten" if at % 2 else "copied"
        kind = ports.load(change.source, style == "rewritten")
        for dtype in DTYPES:
            report = compare(kind, dtype)
            result = outcome(report, change.lines)
            if is_verbose and result != "exact line":
                print(f"{name}, {style}, {dtype}, {result}: {change.lines[0]} {change.code}")
                for found in report.divergences[:1]:
                    print(f"    {found.key}\n    {found.source}\n    {found.expected_source}")
            yield style, dtype, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=("tuned", "held-out", "all"), default="all")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--changes", type=int, default=20, help="for each architecture")
    parser.add_argument("--verbose", action="store_true", help="show each line that is missed")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    sets = {"tuned": TUNED, "held-out": HELD_OUT, "all": TUNED + HELD_OUT}
    totals = defaultdict(Counter)
    for name in args.models or sets[args.set]:
        group = "tuned on" if name in TUNED else "held out"
        with tempfile.TemporaryDirectory() as folder:
            for style, dtype, result in sweep(name, args.changes, Path(folder), args.verbose):
                labels = [f"{group}, {style}"] + ([] if style == "sound" else [name, group])
                for label in labels:
                    totals[label, str(dtype).removeprefix("torch.")][result] += 1
        print(name, *(dict(totals[name, each]) for each in ("float32", "bfloat16")), flush=True)
    print(f"| Suspects | dtype | {' | '.join(OUTCOMES)} |\n|---|---{'|--:' * len(OUTCOMES)}|")
    for labels, counts in sorted(totals.items()):
        print(f"| {' | '.join((*labels, *(str(counts[each]) for each in OUTCOMES)))} |")
    return int(any(totals[labels]["wrong line"] for labels in totals if "sound" in labels[0]))


if __name__ == "__main__":
    sys.exit(main())
