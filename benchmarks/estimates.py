"""The estimate of the relative L2 error from a fingerprint, over the true one."""

import tempfile
from pathlib import Path

import numpy as np

import tensordiff

SHAPES, TRIALS = ((768, 768), (1536, 576), (300, 170), (40, 2000)), 50


def changes(weights, generator):
    rows, columns = weights.shape
    normal, zeros = generator.standard_normal, np.zeros(weights.shape)
    first, second = generator.choice(rows, 2, replace=False)
    in_first = (np.arange(rows) == first)[:, None]
    swapped = weights.copy()
    swapped[[first, second]] = weights[[second, first]]
    return {
        "noise": normal(weights.shape),
        "one element": in_first * (np.arange(columns) == generator.integers(columns)),
        "one row": in_first * normal(columns),
        "two rows swapped": swapped - weights,
        "an offset": zeros + 1,
        "the same vector added to each row": zeros + normal(columns),
        "rank 1": np.outer(normal(rows), normal(columns)),
        "rank 8": normal((rows, 8)) @ normal((8, columns)),
        "an offset in a run of rows": zeros
        + (abs(np.arange(rows) - first) <= second // 4)[:, None],
        "a ramp across the columns": zeros + np.linspace(-1, 1, columns),
        "an offset in a block": (abs(np.arange(rows) - first) <= rows // 8)[:, None]
        * (np.arange(columns) < columns // 4),
        "a diagonal": np.eye(rows, columns, int(first) % 8),
        "blocks along the diagonal": np.equal.outer(
            np.arange(rows) // 16, np.arange(columns) // 16
        ),
        "a checkerboard of blocks": (-1.0)
        ** np.add.outer(np.arange(rows) // 16, np.arange(columns) // 16),
    }


def main():
    generator, ratios = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.tdfp")
        for shape in SHAPES:
            weights = generator.standard_normal(shape)
            tensordiff.fingerprint({"w": weights}, path)
            for _ in range(TRIALS):
                for name, change in changes(weights, generator).items():
                    (entry,) = tensordiff.compare(
                        expected=path, actual={"w": weights + 0.01 * change}
                    ).entries
                    truth = 0.01 * np.linalg.norm(change) / np.linalg.norm(weights)
                    ratios.setdefault(name, []).append(entry.stats.rel_l2 / truth)
    print("| Change | Least | Median | Greatest | Within a factor of two |\n|---|--:|--:|--:|--:|")
    for name, found in ratios.items():
        figures = " | ".join(f"{value:.2f}" for value in np.quantile(found, [0, 0.5, 1]))
        print(f"| {name} | {figures} | {sum(0.5 <= r <= 2 for r in found)} of {len(found)} |")


if __name__ == "__main__":
    main()
