import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("quickstart", "rotary interleave"),
        ("weight_sync", "1 different, 1 missing, 4 equal"),
        ("checkpoints", "args/lr: 0.01 -> 0.02"),
        ("consolidate", "--consolidate"),
        ("npy_trees", "1 different, 1 unexpected, 3 equal"),
        ("onnx_node_dumps", "key\tstatus\tmean_rel"),
    ],
)
def test_the_examples_that_need_no_download(name, words):
    assert words in subprocess.check_output(
        [sys.executable, ROOT / f"examples/{name}.py"], text=True
    )
