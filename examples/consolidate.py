"""What DeepSpeed and FSDP2 saved on two ranks, against whole weights and against four ranks."""

import contextlib
from pathlib import Path

from common import run

with contextlib.chdir(Path(__file__).parent.parent / "tests/training"):
    run("tensordiff compare zero3_2.safetensors zero3_2 --exact", expect=0)
    run("tensordiff compare fsdp2_2 fsdp2_4 --consolidate", expect=0)
