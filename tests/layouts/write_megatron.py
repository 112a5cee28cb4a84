"""A Qwen3 with biases, loaded into Megatron-Core's GPTModel on 1, 2 and 4 ranks. See write.py."""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
import transformers

HEADS, GROUPS, HEAD_SIZE, WIDTH, INNER, TOKENS, MULTIPLE = 4, 2, 4, 16, 24, 21, 8


def source():
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=TOKENS,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        head_dim=HEAD_SIZE,
        num_hidden_layers=2,
        attention_bias=True,
        tie_word_embeddings=False,
    )
    model = transformers.Qwen3ForCausalLM(config).eval()
    for layer in model.model.layers:
        layer.self_attn.o_proj.bias = None  # Megatron's add_qkv_bias leaves this one out
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4)
    return model


def share_of(state, rank, ranks, padded):
    def rows(tensor):
        return tensor.chunk(ranks)[rank]

    def vocabulary(key):
        return rows(torch.cat([state[key], torch.randn(padded - TOKENS, WIDTH)]))

    yield "embedding.word_embeddings.weight", vocabulary("model.embed_tokens.weight")
    yield "output_layer.weight", vocabulary("lm_head.weight")
    yield "decoder.final_layernorm.weight", state["model.norm.weight"]
    for n in range(2):
        old, new = f"model.layers.{n}.", f"decoder.layers.{n}."
        for name in ("weight", "bias"):
            qkv = [
                state[f"{old}self_attn.{x}_proj.{name}"].unflatten(0, (GROUPS, -1)) for x in "qkv"
            ]
            yield f"{new}self_attention.linear_qkv.{name}", rows(torch.cat(qkv, 1).flatten(0, 1))
        halves = [rows(state[f"{old}mlp.{x}_proj.weight"]) for x in ("gate", "up")]
        yield f"{new}mlp.linear_fc1.weight", torch.cat(halves)
        for name, its in (
            ("self_attention.linear_proj", "self_attn.o_proj"),
            ("mlp.linear_fc2", "mlp.down_proj"),
        ):
            yield f"{new}{name}.weight", state[f"{old}{its}.weight"].chunk(ranks, 1)[rank]
        for name, its in (
            ("input_layernorm", "input_layernorm"),
            ("pre_mlp_layernorm", "post_attention_layernorm"),
            ("self_attention.q_layernorm", "self_attn.q_norm"),
            ("self_attention.k_layernorm", "self_attn.k_norm"),
        ):
            yield f"{new}{name}.weight", state[f"{old}{its}.weight"]


def run_rank(rank, ranks, meeting, folder):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.transformer.transformer_config import TransformerConfig

    # Megatron asks for a GPU wherever it makes a buffer or forks the random state.
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: torch.no_grad()
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(ranks)
    settings = {"num_layers": 2, "hidden_size": WIDTH, "ffn_hidden_size": INNER}
    settings |= {"num_attention_heads": HEADS, "num_query_groups": GROUPS, "kv_channels": HEAD_SIZE}
    settings |= {"tensor_model_parallel_size": ranks, "layernorm_epsilon": 1e-6}
    config = TransformerConfig(
        **settings,
        normalization="RMSNorm",
        qk_layernorm=True,
        use_cpu_initialization=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=True,
    )
    padded = -(-TOKENS // (MULTIPLE * ranks)) * MULTIPLE * ranks
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=True)
    model = GPTModel(
        config, spec, padded, 16, position_embedding_type="rope", parallel_output=False
    ).eval()
    reference = source()
    share = dict(share_of(reference.state_dict(), rank, ranks, padded))
    model.load_state_dict(model.state_dict() | share)
    ids = torch.arange(1, 9)[None]
    with torch.no_grad():
        future = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1)
        logits = model(ids, ids - 1, future)[..., :TOKENS]
        torch.testing.assert_close(logits, reference(ids).logits, atol=1e-4, rtol=1e-4)
    args = argparse.Namespace(
        **settings,
        group_query_attention=True,
        rotary_base=10000,
        rotary_interleaved=False,
        make_vocab_size_divisible_by=MULTIPLE,
    )
    place = folder / f"tp{ranks}" / f"mp_rank_{rank:02}"
    place.mkdir(parents=True, exist_ok=True)
    checkpoint = {"args": args, "checkpoint_version": 3.0, "iteration": 1}
    torch.save(checkpoint | {"model": model.state_dict()}, place / "model_optim_rng.pt")


def write(folder):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
    source().save_pretrained(folder / "source")
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.spawn(run_rank, (ranks, f"{scratch}/meeting", folder), ranks)
