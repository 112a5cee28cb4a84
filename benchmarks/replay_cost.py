"""The time of compare_models in plain forward passes: SmolLM2-135M against itself in bfloat16."""

import resource
import time

import torch
import transformers
from models import MODELS

import tensordiff


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.no_grad()
def main():
    transformers.logging.disable_progress_bar()
    model = MODELS["SmolLM2"]
    reference, suspect = (
        model.load(model.name, t, "sdpa").eval() for t in (torch.float32, torch.bfloat16)
    )
    print(
        "| Tokens | Its four passes, s | In all, s | Ratio | Peak MiB before, after |\n"
        + "|--:" * 5
        + "|"
    )
    for count in (16, 128, 512):
        ids = torch.randint(1000, (1, count))
        wide, half = (
            min(seconds(lambda m=m, x=ids: m(x)) for _ in range(2)) for m in (reference, suspect)
        )
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        total = seconds(
            lambda x=ids: tensordiff.compare_models(expected=reference, actual=suspect, args=(x,))
        )
        after, passes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, 3 * wide + half
        print(
            f"| {count} | {passes:.2f} | {total:.1f} | {total / passes:.1f} | {before}, {after} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
