"""Fused tensor-parallel shards, as vLLM holds them, against the unfused weights."""

from pathlib import Path

import pytest
import torch
from helpers import compare, config, save_torch

import tensordiff

HEAD, HIDDEN = 8, 24
RULES = """
[[rule]]
match = "*.qkv_proj.*"
concat = ["*.q_proj.*", "*.k_proj.*", "*.v_proj.*"]
shard_blocks = [{group}, 1, 1]

[[rule]]
match = "*.gate_up_proj.*"
concat = ["*.gate_proj.*", "*.up_proj.*"]
shard_blocks = 2
"""


def weights(group, heads=4, dtype=torch.bfloat16):
    torch.manual_seed(0)
    rows = {"q": group * heads * HEAD, "k": heads * HEAD, "v": heads * HEAD, "gate": 40, "up": 40}
    return {
        f"layers.{layer}.{name}_proj.{kind}": torch.randn(count, *columns).to(dtype)
        for layer in range(2)
        for name, count in rows.items()
        for kind, columns in (("weight", [HIDDEN]), ("bias", []))
    }


def shard_of(state, rank, world, order="qkv"):
    def share(key):
        is_a_head = ".k_" in key or ".v_" in key
        pieces = min(world, len(state[key]) // HEAD) if is_a_head else world
        return state[key].chunk(pieces)[rank * pieces // world]

    return {
        key.replace(f".{first}_", f".{fused}_"): torch.cat(
            [share(key.replace(f".{first}_", f".{part}_")) for part in parts]
        )
        for fused, first, parts in (("qkv", "q", order), ("gate_up", "gate", ("gate", "up")))
        for key in state
        if f".{first}_" in key
    }


def engine(folder, shards):
    for rank, shard in enumerate(shards):
        tensordiff.fingerprint(iter(shard.items()), f"{folder}/rank{rank}.tdfp")
    return folder


def failing(report):
    return [entry.key for entry in report.entries if entry.failed]


@pytest.mark.parametrize("by_rules", [True, False])
@pytest.mark.parametrize(("world", "group"), [(1, 2), (2, 1), (2, 7), (4, 4)])
def test_they_join_and_each_fault_fails(world, group, by_rules):
    how = {"config": config(RULES.format(group=group))} if by_rules else {"auto_pair": True}
    state = weights(group)
    tensordiff.fingerprint(state, "trainer.tdfp")
    shards = [shard_of(state, rank, world) for rank in range(world)]

    def against(folder, shards, trainer="trainer.tdfp"):
        return compare(trainer, engine(folder, shards), shards="rank*", **how)

    assert against("sound", shards).ok
    assert against("sound", shards, state).ok
    misordered = against("qvk", [shard_of(state, rank, world, "qvk") for rank in range(world)])
    assert misordered.verdict == "fail"
    if world > 1:
        assert against("swapped", shards[::-1]).verdict == "fail"
    shards[-1]["layers.1.qkv_proj.weight"].view(torch.int16)[-1, 3] ^= 1
    name = "qkv" if by_rules else "v"
    assert failing(against("bit", shards)) == [f"layers.1.{name}_proj.weight"]


def test_the_distance_of_a_stale_part_is_estimated():
    state, key = weights(4, dtype=torch.float32), "layers.0.k_proj.weight"
    stale = state | {key: state[key] + 0.01 * torch.randn_like(state[key])}
    folder = engine("engine", [shard_of(stale, rank, 2) for rank in range(2)])
    (entry,) = (
        e for e in compare(state, folder, shards="rank*", auto_pair=True).entries if e.failed
    )
    true = float((stale[key] - state[key]).norm() / state[key].norm())
    assert entry.key == key
    assert entry.stats.rel_l2 == pytest.approx(true, rel=0.3)


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("as_values", [True, False])
def test_more_ranks_than_key_value_heads(heads, as_values):
    def against(folder, shards):
        for rank, shard in enumerate(shards if as_values else ()):
            Path(folder).mkdir(exist_ok=True)
            save_torch({k: v.numpy() for k, v in shard.items()}, f"{folder}/rank{rank}.pt")
        folder = folder if as_values else engine(folder, shards)
        return compare(state, folder, shards="rank*", auto_pair=True)

    state = weights(4, heads, torch.float32)
    shards = [shard_of(state, rank, 4) for rank in range(4)]
    assert against("sound", shards).ok
    assert against("lost", shards[:3]).verdict == "fail"
    for rank in range(4):
        changed = [{key: value.clone() for key, value in shard.items()} for shard in shards]
        changed[rank]["layers.0.qkv_proj.weight"][-1, 0] += 1
        assert failing(against(f"off{rank}", changed)) == ["layers.0.v_proj.weight"]


def test_a_cut_that_was_not_kept_is_refused():
    whole = torch.randn(16, HIDDEN)
    halves = [torch.cat([part.chunk(2)[rank] for part in whole.chunk(2)]) for rank in range(2)]
    folder = engine("engine", [{"both": half} for half in halves])
    rule = config('[[rule]]\nmatch = "both"\nshard_blocks = 2')
    with pytest.raises(tensordiff.TensorDiffError, match="cut only between the parts of a fused"):
        compare({"both": whole}, folder, shards="rank*", config=rule)
