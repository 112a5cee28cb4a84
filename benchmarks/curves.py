"""How far two sound training runs drift apart, and which verdict each pair of logs gets.

    python benchmarks/curves.py

It trains the tiny Llama of tests/curves with a real Trainer. Needs the `examples` and `tensorboard`
extras.
"""

import contextlib
import io
import runpy
import tempfile
from pathlib import Path

import torch
import transformers

import tensordiff

WRITE = runpy.run_path(str(Path(__file__).resolve().parent.parent / "tests/curves/write.py"))


class InBfloat16(transformers.Trainer):
    def compute_loss(self, *args, **keywords):
        with torch.autocast("cpu", torch.bfloat16):
            return super().compute_loss(*args, **keywords)


RUNS = WRITE["RUNS"] | {"bfloat16": {"kind": InBfloat16}}


def main(scratch):
    for steps in (40, 400):
        for name, how in RUNS.items():
            with contextlib.redirect_stdout(io.StringIO()):
                WRITE["train"](f"{scratch}/{steps}/{name}", steps=steps, **how)
            logs = (f"{scratch}/{steps}/{each}/trainer_state.json" for each in ("whole", name))
            report = tensordiff.compare(expected=next(logs), actual=next(logs))
            gaps = {entry.key: entry.curve.largest_gap for entry in report.entries if entry.curve}
            widest = f"loss {gaps['loss']:.2g}, grad_norm {gaps['grad_norm']:.2g}"
            print(f"{steps} steps, {name}: {report.verdict}; {widest};", *report.causes)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
