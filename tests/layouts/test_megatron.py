"""Megatron-Core's ranks against the model of transformers whose logits they gave."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import compare, placed
from layouts.both_ways import assert_passes, both_ways, failures, swapped

HERE = Path(__file__).parent / "megatron"
SOURCE, RANKS = HERE / "source", {"shards": ["mp_rank_*"]}
QKV, FC1 = (
    "decoder.layers.1.self_attention.linear_qkv.weight",
    "decoder.layers.1.mlp.linear_fc1.weight",
)


def weights():
    return safetensors.torch.load_file(SOURCE / "model.safetensors")


def loaded(ranks=2):
    files = sorted(HERE.glob(f"tp{ranks}/*/*.pt"))
    return [torch.load(file, weights_only=False) for file in files]


def saved(checkpoints, names=None):
    for rank, checkpoint in enumerate(checkpoints):
        name = names[rank] if names else f"{rank:02}"
        torch.save(checkpoint, placed(f"port/mp_rank_{name}/model_optim_rng.pt"))
    return "port"


def with_shares(key, shares):
    checkpoints = loaded(len(shares))
    for checkpoint, share in zip(checkpoints, shares, strict=True):
        checkpoint["model"][key] = share.clone()
    return saved(checkpoints)


def of_layer_1(*names):
    return [weights()[f"model.layers.1.{name}_proj.weight"] for name in names]


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_sound_ranks_pass_without_inference(ranks):
    assert_passes(SOURCE, HERE / f"tp{ranks}", **RANKS)
    report = compare(SOURCE, HERE / f"tp{ranks}", known_layouts=True, **RANKS)
    assert report.verdict == "pass"
    assert {entry.key for entry in report.entries} >= weights().keys()


def under_transformer_engines_names(state):
    """As the local spec's `sharded_state_dict_keys_map` has them."""
    return {
        key.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_").replace(
            "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"
        ): torch.zeros(5, dtype=torch.uint8) if value is None else value
        for key, value in state.items()
    }


def test_transformer_engines_names():
    ranks = [each | {"model": under_transformer_engines_names(each["model"])} for each in loaded()]
    assert compare(SOURCE, saved(ranks), known_layouts=True, **RANKS).verdict == "pass"


def test_layers_that_are_stacked_as_in_a_distributed_checkpoint():
    (checkpoint,) = loaded(1)
    state = {key: value for key, value in checkpoint["model"].items() if value is not None}
    for key in [key for key in state if ".layers.0." in key]:
        both = [state.pop(key), state.pop(key.replace(".0.", ".1."))]
        state[key.replace(".0.", ".")] = torch.stack(both)
    assert_passes(SOURCE, state | {"args": checkpoint["args"]})


@pytest.mark.parametrize("stages", [("000", "001"), ("001", "000")])
def test_pipeline_stages_number_their_layers_anew(stages):
    checkpoints, names = [], []
    for rank, whole in enumerate(loaded()):
        last = {
            k: v for k, v in whole["model"].items() if ".1." in k or "final" in k or "output" in k
        }
        first = {key: value for key, value in whole["model"].items() if key not in last}
        last = {key.replace(".1.", ".0."): value for key, value in last.items()}
        checkpoints += [whole | {"model": first}, whole | {"model": last}]
        names += [f"{rank:02}_{stage}" for stage in stages]
    report = both_ways(SOURCE, saved(checkpoints, names), **RANKS)
    assert {entry.key for entry in report.entries} >= weights().keys()
    assert bool(failures(report)) == (stages[0] != "000")


def test_against_a_model_that_fuses_in_its_own_way():
    source = weights()
    for fused, parts in (("qkv", "qkv"), ("gate_up", ("gate", "up"))):
        for key in [key for key in source if f".{parts[0]}_proj" in key]:
            names = [key.replace(f".{parts[0]}_", f".{part}_") for part in (*parts, fused)]
            source[names[-1]] = torch.cat([source.pop(name) for name in names[:-1]])
    assert_passes(source, HERE / "tp2", **RANKS)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_qkv_that_is_not_interleaved_fails(ranks):
    port = with_shares(
        QKV, torch.cat(of_layer_1("self_attn.q", "self_attn.k", "self_attn.v")).chunk(ranks)
    )
    found = failures(both_ways(SOURCE, port, **RANKS))
    assert found.keys() == {f"model.layers.1.self_attn.{x}_proj.weight" for x in "qkv"}
    assert all("packing" in its_kinds for its_kinds in found.values())


def test_ranks_that_each_hold_their_q_then_their_k_then_their_v():
    """With one group on a rank that is Megatron's order, so this model has four groups."""
    source, ranks = weights(), loaded()
    for key in [key for key in source if "k_proj" in key or "v_proj" in key]:
        source[key] = torch.cat([source[key], source[key] * 2])
    for rank, each in enumerate(ranks):
        each["args"].num_query_groups = 4
        for key in [key for key in each["model"] if re.search(r"qkv\.(weight|bias)", key)]:
            name = key.replace("decoder", "model").replace(
                "self_attention.linear_qkv", "self_attn.{}_proj"
            )
            each["model"][key] = torch.cat([source[name.format(x)].chunk(2)[rank] for x in "qkv"])
    report = both_ways(source, saved(ranks), **RANKS)
    (cause,) = {entry.findings[0].text for entry in report.entries if entry.failed}
    assert cause == "actual has q, k and v end to end on each rank, not in Megatron's order"


def test_gate_and_up_swapped():
    port = with_shares(FC1, [each["model"][FC1].roll(12, 0) for each in loaded()])
    found = failures(both_ways(SOURCE, port, **RANKS))
    assert found.keys() == {f"model.layers.1.mlp.{x}_proj.weight" for x in ("gate", "up")}
    assert all("swapped" in its_kinds for its_kinds in found.values())


def test_gate_on_one_rank_and_up_on_the_other_fails():
    port = with_shares(FC1, of_layer_1("mlp.gate", "mlp.up"))
    report = both_ways(SOURCE, port, **RANKS)
    causes = [entry.findings[0].text for entry in report.entries if entry.failed]
    assert causes == ["actual has gate and up end to end, not in Megatron's order"] * 2


def test_layers_swapped():
    ranks = [
        each | {"model": swapped(each["model"], "layers.0.", "layers.1.")} for each in loaded()
    ]
    found = failures(both_ways(SOURCE, saved(ranks), **RANKS))
    assert "swapped" in found["model.layers.0.self_attn.k_proj.weight"]


def test_every_layer_shared_on_the_wrong_axis_fails():
    ranks, keys = loaded(), [f"model.layers.{n}.self_attn.o_proj.weight" for n in range(2)]
    for n, key in enumerate(keys):
        for each, share in zip(ranks, weights()[key].chunk(2), strict=True):
            each["model"][f"decoder.layers.{n}.self_attention.linear_proj.weight"] = share.clone()
    assert failures(both_ways(SOURCE, saved(ranks), **RANKS)).keys() == set(keys)


def test_a_lost_rank_fails():
    assert both_ways(SOURCE, saved(loaded(4)[:2]), **RANKS).verdict == "fail"


@pytest.mark.parametrize(("tokens", "passes"), [(17, True), (16, False)])
def test_only_megatrons_own_padding_is_dropped(tokens, passes):
    """Two ranks pad to a multiple of 16, and hold 32 rows."""
    source = weights()
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        source[key] = source[key][:tokens]
    assert both_ways(source, HERE / "tp2", **RANKS).ok == passes


def test_tokens_that_the_args_count_are_no_padding():
    ranks = loaded()
    for each in ranks:
        each["args"].vocab_size = 22
    assert len(failures(both_ways(SOURCE, saved(ranks), **RANKS))) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("rotary_base", 500_000), ("rotary_interleaved", True), ("layernorm_epsilon", 1e-5)],
)
def test_an_arg_that_contradicts_the_config_fails(name, value):
    ranks = loaded()
    for each in ranks:
        setattr(each["args"], name, value)
    (key,) = (e.key for e in both_ways(SOURCE, saved(ranks), **RANKS).entries if e.failed)
    assert key.endswith(name)


def test_the_query_groups_come_from_a_config_or_are_undecided():
    ranks = [{"model": each["model"]} for each in loaded()]
    options = {"exclude": ["*embed*", "lm_head*"], **RANKS}  # their padding needs the args
    Path("source").mkdir()
    shutil.copy(SOURCE / "model.safetensors", "source")
    report = both_ways("source", saved(ranks), **options)
    assert report.verdict == "undecided"
    assert {each.code for each in report.undecided} == {"query_groups_unknown"}
    assert not any("q_proj" in entry.key for entry in report.entries)

    config = json.loads((SOURCE / "config.json").read_text())
    for groups, verdict in ((2, "pass"), (1, "fail")):
        Path("source/config.json").write_text(json.dumps(config | {"num_key_value_heads": groups}))
        assert both_ways("source", "port", **options).verdict == verdict


def test_two_megatron_checkpoints_pair_by_their_own_names():
    report = compare(HERE / "tp1", HERE / "tp2", auto_pair=True, **RANKS)
    assert any(entry.key.endswith(QKV) and entry.status == "equal" for entry in report.entries)
