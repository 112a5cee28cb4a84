"""Megatron-Core's GPT model under transformers' names, and how its ranks share each tensor."""

from __future__ import annotations

import re
from typing import NamedTuple

# A distributed checkpoint has no layer numbers, since it stacks the layers.
MARK = re.compile(r"(.*[./]|)decoder\.layers\.(\d+\.)?self_attention\.linear_qkv\.weight")
LAYER = re.compile(r"decoder\.layers\.((?P<number>\d{1,6})\.)?(?P<rest>.+)")
MARK_OF_TRANSFORMERS = re.compile(r"(.*[./]|)layers\.\d+\.self_attn\.o_proj\.weight")
# Transformer Engine makes a norm part of the layer that follows it.
FUSED_NORM = re.compile(r"\.layer_norm_(?=(weight|bias)$)")
# A pipeline stage numbers its layers from 0.
RANK_OF_A_PIPELINE = re.compile(r"mp_rank_\d+_(?P<stage>\d{1,6})")


class Module(NamedTuple):
    names: tuple[str, ...]  # in transformers; the first that the model has
    axis: int | None = None  # of its weight, along which tensor-parallel ranks share it


QKV, GATE_AND_UP = "self_attention.linear_qkv", "mlp.linear_fc1"
_BEFORE_ATTENTION = Module(("input_layernorm",))
_BEFORE_MLP = Module(("pre_feedforward_layernorm", "post_attention_layernorm"))
IN_A_LAYER = {
    "input_layernorm": _BEFORE_ATTENTION,
    f"{QKV}.layer_norm": _BEFORE_ATTENTION,
    "self_attention.q_layernorm": Module(("self_attn.q_norm",)),
    "self_attention.k_layernorm": Module(("self_attn.k_norm",)),
    "self_attention.linear_proj": Module(("self_attn.o_proj",), axis=1),
    "pre_mlp_layernorm": _BEFORE_MLP,
    f"{GATE_AND_UP}.layer_norm": _BEFORE_MLP,
    GATE_AND_UP: Module(("mlp.up_proj",), axis=0),  # where the model has no gate
    "mlp.linear_fc2": Module(("mlp.down_proj",), axis=1),
}
PARTS = {
    QKV: ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    GATE_AND_UP: ("mlp.gate_proj", "mlp.up_proj"),
}
# Some models of transformers fuse them too, one part after the other.
FUSED_IN_TRANSFORMERS = {QKV: "self_attn.qkv_proj", GATE_AND_UP: "mlp.gate_up_proj"}
EMBEDDING, HEAD = "embedding.word_embeddings", "output_layer"
AROUND_THE_LAYERS = {
    EMBEDDING: Module(("embed_tokens",), axis=0),
    "decoder.final_layernorm": Module(("norm",)),
    HEAD: Module(("lm_head",), axis=0),
}
# Each rank's share of the vocabulary is padded to a multiple of this, unless the args say.
VOCABULARY_MULTIPLE = 128

EXTRA_STATE = re.compile(r".*\._extra_state([./].*)?")  # None, or the scales of FP8 training
ARGUMENT = re.compile(r"(.*/)?args/(?P<name>\w+)")
TRAINING_STATE = re.compile(
    r"(.*/)?(args|checkpoint_version|iteration|optimizer|opt_param_scheduler|rng_state"
    r"|rerun_state_machine(_state)?|num_floating_point_operations_so_far|content_metadata)([./].*)?"
)
# The args that decide what the weights compute, with their names in a config.json.
SETTINGS = {
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "norm_epsilon": "rms_norm_eps",
    "layernorm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
    "rotary_interleaved": "rope_interleaved",
}
