"""Times whole processes, and prints the rows of a table."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import torch
from safetensors.torch import save_file

# BENCHMARK_PYTHON times the tensordiff of another environment, such as an earlier release.
TENSORDIFF = [os.environ.get("BENCHMARK_PYTHON", sys.executable), "-m", "tensordiff"]


def evict(paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


class Run(NamedTuple):
    command: list
    expect: int = 0
    cold: tuple = ()
    kernel: str = ""

    def measure(self):
        """Seconds, and the peak in MiB."""
        evict(self.cold)
        with tempfile.NamedTemporaryFile("r") as usage:
            start = time.perf_counter()
            done = subprocess.run(
                ["time", "-q", "-f", "%M", "-o", usage.name, *map(str, self.command)],
                stdout=subprocess.DEVNULL,
                env=os.environ | {"TENSORDIFF_KERNEL": self.kernel},
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
            )
            seconds = time.perf_counter() - start
            if done.returncode != self.expect:
                raise SystemExit(f"exit {done.returncode}, not {self.expect}: {self.command}")
            return seconds, int(usage.read()) / 1024


def compare(*args, **settings):
    return Run([*TENSORDIFF, "compare", *args], **settings)


def python(script, *args):
    return Run([sys.executable, "-c", script, *args])


def row(name, subject, baseline=None, against="", repeats=3):
    """Medians after a warm-up. The two take turns, since a shared machine's speed drifts."""
    runs = [subject, baseline] if baseline else [subject]
    warm_ups = 1 if repeats > 1 else 0
    rounds = [[run.measure() for run in runs] for _ in range(warm_ups + repeats)][warm_ups:]
    seconds = [statistics.median(r[at][0] for r in rounds) for at in range(len(runs))]
    ratio = f"{seconds[0] / seconds[1]:.2f}x {against} ({seconds[1]:.2f} s)" if baseline else ""
    peak = max(r[0][1] for r in rounds)
    print(f"| {name} | {seconds[0]:.2f} | {peak:.0f} | {ratio} |", flush=True)


def saved(folder, suffix, **dumps):
    paths = [folder / f"{name}.{suffix}" for name in dumps]
    for path, tensors in zip(paths, dumps.values(), strict=True):
        (save_file if suffix == "safetensors" else torch.save)(tensors, path)
    os.sync()
    return paths
