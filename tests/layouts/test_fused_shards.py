"""A fused tensor whose ranks share another axis than the fused one."""

import numpy as np
import pytest
from helpers import random, save_npz
from layouts.both_ways import assert_passes, both_ways, failures

PARTS = {
    f"layers.0.{x}_proj.weight": random(rows, 24, seed=seed)
    for seed, (x, rows) in enumerate(zip("qkv", (24, 8, 8), strict=True))
}


def ranks_of(tensors, folder, ranks):
    for rank in range(ranks):
        shares = {key: np.split(value, ranks, 1)[rank] for key, value in tensors.items()}
        save_npz(shares, f"{folder}/rank{rank}/model.npz")
    return folder


@pytest.mark.parametrize(("of_the_parts", "of_the_fused"), [(1, 2), (2, 3), (2, 1)])
def test_it_is_cut_in_the_order_of_the_names(of_the_parts, of_the_fused):
    query, key, value = PARTS.values()
    source = ranks_of(PARTS, "source", of_the_parts)

    def fused(*parts):
        return ranks_of({"layers.0.qkv_proj.weight": np.concatenate(parts)}, "port", of_the_fused)

    assert_passes(source, fused(query, key, value), shards=["rank*"])
    assert len(failures(both_ways(source, fused(query, value, key), shards=["rank*"]))) == 2
