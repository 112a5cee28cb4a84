"""No temporary file outlives a signal, and a full temporary folder is named as the cause."""

import gzip
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import COMMAND, process, random, save_safetensors

import tensordiff
from tensordiff._storage import temporary

W = random(100, 100)


@pytest.fixture(autouse=True)
def own_temporary_folder(in_scratch_folder, monkeypatch):
    os.mkdir("tmp")
    monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def packed():
    plain = Path(save_safetensors({"w": W}, "a.safetensors"))
    Path("a.safetensors.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    return "a.safetensors.gz"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_leaves_no_unpacked_input_or_report(number):
    os.mkfifo("order")
    arguments = ["compare", packed(), packed(), "--trace", "--order=order", "--report=json=r.json"]
    # The pipe opens once both inputs are unpacked.
    with subprocess.Popen([*COMMAND, *arguments]) as child, open("order", "w"):
        child.send_signal(number)
        child.wait(60)
    assert (sorted(os.listdir()), os.listdir("tmp")) == (["a.safetensors.gz", "order", "tmp"], [])


@pytest.mark.parametrize("options", ["", "auto_pair=True"])
def test_compare_models_leaves_no_folder(options):
    script = f"""
import signal, torch, tensordiff
class Ended(torch.nn.Linear):
    def forward(self, x):
        signal.raise_signal(signal.SIGTERM)
expected, actual = Ended(2, 2).eval(), torch.nn.Linear(2, 2).eval()
tensordiff.compare_models(expected=expected, actual=actual, args=(torch.ones(2),), {options})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGTERM
    assert not [name for name in os.listdir("tmp") if "tensordiff" in name]


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_the_handlers_of_a_program_stay_its_own(handler, monkeypatch):
    monkeypatch.setattr(temporary, "_paths", [])
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with temporary.folder() as folder:
            assert (signal.getsignal(signal.SIGTERM) is handler) == (handler is not signal.SIG_DFL)
        assert (signal.getsignal(signal.SIGTERM), os.path.exists(folder)) == (handler, False)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_an_unpacked_tensor_can_go_to_another_process():
    tensor = tensordiff.load(packed())["w"]
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).numpy().sum())"
    total = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(tensor))
    assert np.float32(total) == W.sum()


@pytest.mark.parametrize(("room", "code"), [(W.nbytes, 2), (W.nbytes + 200, 0)])
def test_a_full_temporary_folder_is_not_blamed_on_the_input(room, code):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    done = process("compare", packed(), packed(), preexec_fn=limit)
    assert (done.returncode, "set TMPDIR" in done.stderr) == (code, bool(code))
    assert "cannot be read" not in done.stdout + done.stderr
