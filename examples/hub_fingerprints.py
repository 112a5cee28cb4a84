"""Four engine ranks check their shards of distilgpt2 against the trainer, with no gathering."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from common import run, scratch_folder
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import tensordiff

RANKS, STALE = 4, "transformer.h.2.mlp.c_fc.weight"
AXES = {"c_attn.weight": 1, "c_fc.weight": 1, "c_proj.weight": 0, "wte.weight": 0}


def weights(missed=None):
    """After one update."""
    original = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    for key, value in original.items():
        yield key, value if key == missed else value + 1e-4 * (1000 * value).sin()


def engine(rank, folder, missed):
    def shards():
        for key, value in weights(missed):
            axis = AXES.get(".".join(key.split(".")[-2:]))
            yield key, (value if axis is None else value.tensor_split(RANKS, axis)[rank]).bfloat16()

    tensordiff.fingerprint(shards(), f"{folder}/rank{rank}.tdfp")


if __name__ == "__main__":
    with scratch_folder(), ProcessPoolExecutor(RANKS, get_context("spawn")) as processes:
        tensordiff.fingerprint(weights(), "trainer.tdfp", dtype="bfloat16")
        for folder, missed in (("synced", [None] * RANKS), ("stale", [None, None, STALE, None])):
            list(processes.map(engine, range(RANKS), [folder] * RANKS, missed))
            run(
                f"tensordiff compare trainer.tdfp {folder} --shards 'rank*'",
                expect=int(any(missed)),
            )
