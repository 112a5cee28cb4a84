"""Tensor-parallel recordings against one process. The whole model is the oracle."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from helpers import by_key, compare, config, random
from torch import nn

import tensordiff
from tensordiff import TensorDiffError

IDS = torch.randint(3, 90, (2, 11), generator=torch.Generator().manual_seed(1))
MODES = [{"align": True}, {"trace": True, "shards": "rank*"}]
both_modes = pytest.mark.parametrize("mode", MODES, ids=["align", "trace"])


def language_model(kind="Llama"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 0}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 3}
    settings = getattr(transformers, kind + "Config")(**sizes, **heads, initializer_range=0.1)
    return transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")


def shard_of(model, rank, world):
    """Cut as Megatron and vLLM cut it."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        own = name.rpartition(".")[2]
        if own.endswith("_proj"):
            blocks = {"qkv_proj": [64, 32, 32], "gate_up_proj": 96}.get(own, len(module.weight))
            axis = int(own in ("o_proj", "down_proj"))
            parts = [part.chunk(world, axis)[rank] for part in module.weight.data.split(blocks)]
            module.weight.data = torch.cat(parts)
        if own == "self_attn" and hasattr(module, "qkv_proj"):
            module.config = copy.copy(module.config)
            module.config.num_attention_heads //= world
            module.num_key_value_heads //= world
    return model


class Group:
    """An all-reduce among threads. It then gives the same sums to the ranks one after another."""

    def __init__(self, world):
        self.barrier, self.terms, self.is_live = threading.Barrier(world, timeout=60), {}, True

    def all_reduce(self, name, rank, counts, module, args, output):
        counts[name] = counts.get(name, 0) + 1
        terms = self.terms.setdefault((name, counts[name]), {})
        value = output[0] if isinstance(output, tuple) else output
        if self.is_live:
            terms[rank] = value
            self.barrier.wait()
        total = sum(terms[each] for each in sorted(terms))
        return (total, *output[1:]) if isinstance(output, tuple) else total


def forward(model, **more):
    with torch.no_grad():
        model(IDS, **more)


def record_ranks(folder, model, world, change=None, unreduced=(), run=forward, wrap=lambda m: m):
    group, counts = Group(world), [{} for _ in range(world)]
    shards = [shard_of(model, rank, world) for rank in range(world)]
    for rank, shard in enumerate(shards):
        for name, module in shard.named_modules():
            if name.endswith((".self_attn", ".mlp")) and not name.endswith(unreduced):
                module.register_forward_hook(partial(group.all_reduce, name, rank, counts[rank]))
        if change:
            change(shard, rank)
    with ThreadPoolExecutor(world) as threads:
        list(threads.map(run, shards))
    group.is_live = False
    for rank, shard in enumerate(map(wrap, shards)):
        counts[rank].clear()
        place = {"RANK": str(rank), "WORLD_SIZE": str(world)}
        with mock.patch.dict(os.environ, place), tensordiff.record(shard, f"{folder}{rank}"):
            run(shard)
        # One process may not record twice to one path.
        os.rename(f"{folder}{rank}", f"{folder}{rank + 1}" if rank + 1 < world else folder)
    return folder


def record_whole(model, run=forward):
    with tensordiff.record(model, "whole"):
        run(model)
    return "whole"


def scaling(name, on_rank, factor=1.2):
    def change(shard, rank):
        if rank == on_rank:
            shard.get_submodule(name).weight.data *= factor

    return change


def told(report):
    return [finding.text for finding in report.first_divergence.findings]


@both_modes
@pytest.mark.parametrize(
    ("kind", "world", "dtype"),
    [("Llama", 2, torch.float32), ("Llama", 4, torch.bfloat16), ("Phi3", 2, torch.float32)],
)
def test_sound_ranks_pass_with_every_value_judged(kind, world, dtype, mode):
    model = language_model(kind)
    whole, ranks = record_whole(model), record_ranks("ranks", model.to(dtype), world)
    for sides in ((whole, ranks), (ranks, whole)):
        report = compare(*sides, **mode)
        assert report.ok, str(report)
        assert not (report.summary["missing"] or report.summary["unexpected"])
    how = by_key(report)["model.layers.1.mlp.down_proj.output"].expected.transforms
    assert f"{world} ranks summed" in how


@both_modes
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", ["mlp.up_proj", "post_attention_layernorm"])
def test_a_fault_on_one_rank_names_it(name, rank, mode):
    model, name = language_model(), f"model.layers.1.{name}"
    ranks = record_ranks("ranks", model, 4, scaling(name, rank))
    report = compare(record_whole(model), ranks, **mode)
    assert report.first_divergence.module == name
    assert f"of 4 ranks of actual, only rank{rank} differs" in told(report)


@both_modes
def test_a_wrong_partial_result_and_a_wrong_last_replica_fail(mode):
    model = language_model()
    whole = record_whole(model)
    for name in ("model.layers.0.mlp.down_proj", "lm_head"):
        report = compare(whole, record_ranks(name, model, 2, scaling(name, 1, 1.01)), **mode)
        assert report.first_divergence.module == name


@both_modes
def test_a_layer_without_its_all_reduce_is_blamed(mode):
    model = language_model()
    ranks = record_ranks("ranks", model, 2, unreduced=("layers.1.mlp",))
    report = compare(record_whole(model), ranks, **mode)
    assert report.first_divergence.key == "model.layers.1.mlp.output"


@both_modes
def test_a_result_is_never_a_partial_sum(mode):
    x, weight = random(9, 16), random(16, 16, seed=1)
    tensordiff.dump({"input": x, "output": x @ weight}, "whole")
    for rank, part in enumerate((slice(0, 8), slice(8, 16))):
        tensordiff.dump({"input": x, "output": x[:, part] @ weight[part]}, f"ranks/rank{rank}")
        tensordiff.dump({"input": x, "output": x @ weight}, f"reduced/rank{rank}")
    assert compare("whole", "reduced", **mode).ok
    assert compare("whole", "ranks", **mode).verdict == "fail"


@both_modes
def test_swapped_ranks_fail(mode):
    model, name = language_model(), "model.layers.2.mlp.gate_proj"

    def swap(shard, rank):
        shard.get_submodule(name).weight = shard_of(model, 1 - rank, 2).get_submodule(name).weight

    report = compare(record_whole(model), record_ranks("ranks", model, 2, swap), **mode)
    assert report.first_divergence.module == name


@both_modes
def test_padding_is_still_left_out(mode):
    mask = torch.ones_like(IDS)
    mask[0, 6:] = 0
    model, run = language_model(), partial(forward, attention_mask=mask)

    def spoil_padding(shard, rank):
        shard.model.norm.register_forward_hook(lambda m, a, out: out * mask[..., None])

    ranks = record_ranks("ranks", model, 2, spoil_padding, run=run)
    assert compare(record_whole(model, run), ranks, **mode).ok


class Engine(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def test_ranks_with_other_names_are_joined_by_content():
    model, name = language_model(), "model.layers.1.mlp.up_proj"
    whole = record_whole(model)
    report = compare(whole, record_ranks("sound", model, 2, wrap=Engine), align=True)
    assert report.ok, str(report)
    for key in (f"{name}.output", "model.layers.1.mlp.down_proj.output"):
        assert by_key(report)[key].status in ("equal", "close")
    for name_off in (name, "model.layers.1.input_layernorm", "lm_head"):
        ranks = record_ranks(name_off, model, 2, scaling(name_off, 1), wrap=Engine)
        report = compare(whole, ranks, align=True)
        assert report.first_divergence.module == name_off
        assert "of 2 ranks of actual, only rank1 differs" in told(report)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_ranks_that_decode_against_one_pass():
    def decode(model):
        with torch.no_grad():
            cache = model(IDS[:, :9]).past_key_values
            for at in (9, 10):
                model(IDS[:, at : at + 1], past_key_values=cache)

    model = language_model()
    whole = record_whole(model)
    report = compare(whole, record_ranks("sound", model, 2, run=decode), align=True)
    assert report.ok, str(report)
    for name in ("model.layers.1.mlp.down_proj", "lm_head"):
        ranks = record_ranks(name, model, 2, scaling(name, 1), run=decode)
        assert not compare(whole, ranks, align=True).ok


@both_modes
def test_ranks_against_ranks(mode):
    model, name = language_model(), "model.layers.1.input_layernorm"
    two, four = record_ranks("two", model, 2), record_ranks("four", model, 4)
    off = record_ranks("off", model, 2, scaling(name, 1))
    assert compare(two, two, **mode).ok
    assert compare(two, off, **mode).first_divergence.module.startswith("rank1/model.layers.1.")
    for sides in ((two, four), (four, two)):
        assert compare(*sides, **mode).ok
    for sides in ((off, four), (four, off)):
        assert compare(*sides, **mode).first_divergence.module == name


def test_a_rule_decides_and_what_does_not_join_is_undecided():
    x, hidden = random(9, 16), random(9, 16, seed=1)
    tensordiff.dump({"input": x, "a.output": hidden, "output": -x}, "whole")
    for rank in range(2):
        values = {"input": x, "a.output": hidden / 2, "output": -x}
        tensordiff.dump(values, f"halves/rank{rank}")
        odd = {"a.output": hidden.astype(np.float64 if rank else np.float32)}
        tensordiff.dump(values | odd, f"odd/rank{rank}")
        lacking = {"a.output": hidden, "b.output": x * 3} if rank else {"b.output": x * 3}
        tensordiff.dump({"input": x, **lacking, "output": -x}, f"lacking/rank{rank}")
    assert not compare("whole", "halves", strict=True, **MODES[1]).ok
    rule = config('[[rule]]\nmatch = "a.output"\nshard_sum = true')
    assert compare("whole", "halves", config=rule, strict=True, **MODES[1]).ok
    for folder, code in (("odd", "parts_do_not_join"), ("lacking", "rank_lacks_keys")):
        report = compare("whole", folder, align=True)
        assert [each.code for each in report.undecided] == [code]
    os.rename("halves/rank1", "halves/rank2")
    with pytest.raises(TensorDiffError, match="a gap in the ranks"):
        compare("whole", "halves", align=True)


def test_shards_are_advised_and_work_without_a_trace():
    model = language_model()
    whole, ranks = record_whole(model), record_ranks("ranks", model, 2)
    assert [each.args for each in compare(whole, ranks, trace=True).suggestions] == [
        ("--shards", "rank*")
    ]
    assert compare(whole, ranks, shards="rank*", include="*layers.0.self_attn.q_proj.*").ok
    rough = record_ranks("rough", model.bfloat16(), 2)
    assert compare(whole, rough, baseline=rough, **MODES[1]).ok
