"""Memory, open files and bytes read. Speed is for the benchmarks."""

import os
import resource
import tracemalloc

import numpy as np
import pytest
from helpers import FORMATS, compare, placed, process, random

BIG = {"w": random(4096, 6144)}
SIZE = BIG["w"].nbytes


@pytest.mark.parametrize(
    "name", ["safetensors", "torch", "legacy", "npz", "onnx", "distributed", "gguf"]
)
def test_peek_and_structure_only_read_no_bulk_data(name, cli, monkeypatch):
    path, counts, preadv = FORMATS[name][0]({"w": random(2000, 2000)}, "a"), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    assert cli("peek", path).code == cli("compare", path, path, "--structure-only").code == 0
    assert 0 < sum(counts) < 400_000


@pytest.mark.parametrize(
    ("key", "change", "options"),
    [
        ("w", lambda w: w * 2, {}),
        ("w", lambda w: np.asfortranarray(w), {}),
        ("w", lambda w: np.roll(w, 1024, 0), {}),
        ("w", lambda w: w.astype(np.float16), {"trace": True}),
        ("logits", lambda w: w + 1, {}),
    ],
)
def test_no_tensor_is_held_whole(key, change, options):
    a, b = (
        FORMATS["safetensors"][0]({key: BIG["w"]}, "a"),
        FORMATS["torch"][0]({key: change(BIG["w"])}, "b"),
    )
    tracemalloc.start()
    try:
        assert compare(a, b, jobs=1, **options).entries[0].stats.count == BIG["w"].size
        assert tracemalloc.get_traced_memory()[1] < 0.7 * SIZE
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("more", "passes"), [([], 1), (["--report", "html=r.html"], 2)])
def test_a_trace_with_logits_reads_its_inputs_once(cli, monkeypatch, more, passes):
    run = {"layer.output": random(700, 1000), "lm_head.output": random(300, 5000)}
    noisy = {key: value * (1 + 1e-7 * random(*value.shape, seed=1)) for key, value in run.items()}
    paths = FORMATS["torch"][0](run, "a"), FORMATS["torch"][0](noisy, "b")
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    outcome = cli("compare", *paths, "--trace", "-j", 1, *more)
    assert outcome.code == 0
    assert "top-1 agreement" in outcome.out
    assert sum(counts) == pytest.approx(passes * sum(map(os.path.getsize, paths)), rel=0.01)


def test_many_files_with_few_descriptors():
    for number in range(300):
        np.save(placed(f"a/{number}.npy"), np.ones(2))
    done = process(
        "compare",
        "a",
        "a",
        "-q",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)),
    )
    assert done.stdout == "PASS: 300 equal\n"


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


@pytest.mark.parametrize("name", ["recording", "npz"])
def test_aligning_reads_little_more_than_a_trace(cli, name):
    run = {f"layers.{n}.output": random(2, 40, 512, seed=n) for n in range(24)}
    noisy = {key: value * (1 + 1e-7 * random(*value.shape, seed=99)) for key, value in run.items()}
    paths, counts = (FORMATS[name][0](run, "a"), FORMATS[name][0](noisy, "b")), {}
    for flag in ("--align", "--trace", "--align"):  # the first also imports
        before = bytes_read()
        assert cli("compare", *paths, flag).code == 0
        counts[flag] = bytes_read() - before
    assert counts["--align"] < 1.2 * counts["--trace"]
