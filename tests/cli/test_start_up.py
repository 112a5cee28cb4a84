"""A command imports only the code that its inputs call for."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import random, save_safetensors, save_torch

NEVER_FOR_PLAIN_WEIGHTS = (
    r"_formats\.(onnx|gguf|hdf5|flax|stores|oneflow|recording|fingerprint|torch\.distributed)",
    r"_formats\.text\.(?!readers)",
    r"_quantized|_training|_compare\.criteria\.quantized|_compare\.merge",
    r"_explain\.(?!evidence)",
    r"_activations\.(?!tokens)|_compare\.modes\.(activations|replays)|_capture",
    r"_pairing\.infer\.(?!gguf$)|_pairing\.shards\.(ranks|consolidated)",
    r"_fingerprint|_history|_model\.history|_reports\.(html|markdown|junit)",
)
OF_TORCH = r"_formats\.(torch|pickles|numpy)"


def imported_by(*args):
    script = (
        "import sys; from tensordiff._cli.main import main; main(sys.argv[1:]);"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True)
    return done.stdout, [name.removeprefix("tensordiff.") for name in done.stderr.split()]


def among(modules, *patterns):
    return [name for name in modules if any(re.match(pattern, name) for pattern in patterns)]


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    weights = {"w": random(8, 8)}
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama"}')
    save_safetensors(weights, "model/model.safetensors")
    save_safetensors({"w": weights["w"].T.copy()}, "turned.safetensors")
    save_torch(weights, "model.pt")


@pytest.mark.parametrize("path", ["model/model.safetensors", "model"])
def test_a_small_comparison(path):
    output, modules = imported_by("compare", path, path)
    assert output.endswith("PASS: 1 equal\n")
    assert not among(modules, *NEVER_FOR_PLAIN_WEIGHTS, OF_TORCH, "rich", "concurrent")


def test_a_peek():
    output, modules = imported_by("peek", "model.pt")
    assert "1 tensor" in output
    unwanted = "_compare|_explain|_activations|_scan|_kernel|_advice", r"_formats\.safetensors"
    assert not among(modules, *NEVER_FOR_PLAIN_WEIGHTS, *unwanted)


def test_a_failure_brings_in_the_diagnoses():
    output, modules = imported_by("compare", "model.pt", "turned.safetensors")
    assert "transposed" in output
    assert among(modules, OF_TORCH) and "_explain.diagnose" in modules
