"""Without the calls that only POSIX has, and without a compiler."""

import subprocess
import sys

import pytest
from helpers import random, save_safetensors, save_torch

BARE = """
import os, signal, sys
for name in ("preadv", "pread", "sched_getaffinity", "O_NONBLOCK", "posix_fadvise"):
    delattr(os, name)
del signal.SIGHUP
sys.modules["tensordiff._tensor._moves"] = sys.modules["tensordiff._kernel._kernel"] = None
from tensordiff._cli.main import run
run()
"""


@pytest.mark.parametrize(("factor", "code", "text"), [(1, 0, "1 equal"), (2, 1, "expected * 2")])
def test_the_fallbacks_give_the_same_answer(factor, code, text):
    weight = random(1500, 3000)
    paths = save_safetensors({"w": weight}, "a.safetensors"), "b.pt"
    save_torch({"w": (weight.T.copy() * factor).T}, "b.pt")
    command = [sys.executable, "-c", BARE, "compare", *paths, "--report", "json=out.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (code, "")
    assert text in done.stdout
