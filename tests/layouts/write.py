"""Writes the files of this folder with the real libraries, which are too heavy for every test run.

    pip install --no-deps --target extra keras namex optree diffusers megatron-core einops
    PYTHONPATH=extra python tests/layouts/write.py [keras] [diffusers] [megatron]

Each conversion is held to its library before it is saved: a Keras port and Megatron's ranks must
compute what their source does, and a single file must come out of diffusers' converter as its
source. Last run with Keras 3.16.0, diffusers 0.43.0 and Megatron-Core 0.16.1.
"""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    for name in sys.argv[1:] or ["keras", "diffusers", "megatron"]:
        importlib.import_module(f"write_{name}").write(Path(__file__).parent / name)
