"""Meta's own format against a model of transformers."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import compare, config, kinds, placed

HEADS, GROUPS, SIZE = 4, 2, 8
NAMES = {
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{"mlp.gate_proj": "feed_forward.w1", "mlp.down_proj": "feed_forward.w2"},
    **{"mlp.up_proj": "feed_forward.w3", "input_layernorm": "attention_norm"},
    **{"post_attention_layernorm": "ffn_norm", "embed_tokens": "tok_embeddings"},
    **{"lm_head": "output", "model.": ""},
}


def write(is_interleaved, ranks, has_settings=True, stem="consolidated"):
    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    settings = transformers.LlamaConfig(
        **sizes, num_attention_heads=HEADS, num_key_value_heads=GROUPS
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(settings).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("hf")
    for rank in range(ranks):
        pieces = {}
        for key, weight in model.state_dict().items():
            if is_interleaved and ("q_proj" in key or "k_proj" in key):
                weight = weight.view(-1, 2, SIZE // 2, 32).transpose(1, 2).reshape(weight.shape)
            if weight.ndim == 2:
                weight = weight.chunk(ranks, int("o_proj" in key or "down_proj" in key))[rank]
            for old, new in NAMES.items():
                key = key.replace(old, new)
            pieces[key] = weight.clone()
        torch.save(pieces, placed(f"meta/{stem}.0{rank}.pth"))
    if has_settings:
        config(f'{{"n_heads": {HEADS}}}', "meta/params.json")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("sides", [("hf", "meta"), ("meta", "hf")])
@pytest.mark.parametrize("has_settings", [True, False])
def test_queries_and_keys_must_be_interleaved(ranks, sides, has_settings):
    options = {"auto_pair": True, "shards": "consolidated.*" if ranks > 1 else None}
    write(True, ranks, has_settings)
    assert compare(*sides, **options).ok
    write(False, ranks, has_settings)
    failed = [entry for entry in compare(*sides, **options).entries if entry.failed]
    assert [kinds(entry)[0] for entry in failed] == ["permuted"] * 4


@pytest.mark.parametrize("sides", [("hf", "meta"), ("meta", "hf")])
def test_shards_under_other_names_pair_without_the_table(sides):
    write(False, 2, has_settings=False, stem="rank")
    assert compare(*sides, auto_pair=True, shards="rank.*").ok


@pytest.mark.parametrize("is_interleaved", [True, False])
def test_without_the_number_of_heads_it_is_undecided(is_interleaved):
    write(is_interleaved, 1, has_settings=False)
    Path("hf/config.json").unlink()
    report = compare("hf", "meta", auto_pair=True)
    assert report.verdict == "undecided"
    assert {each.code for each in report.undecided} == {"unknown_conversion"}
    assert compare("hf", "meta", auto_pair=True, exclude=["*q_proj*", "*k_proj*"]).ok
