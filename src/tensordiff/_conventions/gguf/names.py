"""What each tensor of a source is called in a GGUF, and the steps that it takes on the way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple


class Step(Enum):
    """A transform that llama.cpp requires. Its value is what a report calls it."""

    INTERLEAVE_QUERIES = "query heads interleaved"
    INTERLEAVE_KEYS = "key heads interleaved"
    HALVES_FOR_SECTIONS = "rotary pairs in two halves"
    PLUS_1 = "plus 1"
    MINUS_EXP = "as -exp(A_log)"
    TRANSPOSE = "transposed"
    SQUEEZE = "squeezed"
    AS_A_COLUMN = "as a column"
    BY_GROUP = "with a row for each group"
    QKV_APART = "with q, k and v each together"
    WITHOUT_PADDING_POSITIONS = "without the positions before the first token"
    # Of the stacked experts' gate and up.
    FIRST_HALF = "the first half"
    SECOND_HALF = "the second half"
    EVEN_ROWS = "the even rows"
    ODD_ROWS = "the odd rows"
    # Of latent attention's kv_b_proj.
    LATENT_KEYS = "the keys of each head"
    LATENT_VALUES = "the values of each head"
    # Of linear attention.
    QKV_OF_QKVZ = "q, k and v of each head"
    Z_OF_QKVZ = "z of each head"
    TILE_VALUE_ROWS = "rows of value heads tiled"
    TILE_VALUE_COLUMNS = "columns of value heads tiled"
    TILE_VALUES_OF_QKV = "value heads tiled after q and k"


class Target(NamedTuple):
    """A tensor of the GGUF, without `blk.N.`. The source's name gives it `.weight` or `.bias`."""

    name: str
    steps: tuple[Step, ...] = ()
    part: str = ""  # what to call it, if the source's tensor is cut into several


Names = Mapping[str, tuple[Target, ...]]


def to(name: str, *steps: Step) -> tuple[Target, ...]:
    return (Target(name, steps),)


def as_they_are(names: Mapping[str, str]) -> dict[str, tuple[Target, ...]]:
    return {source: to(name) for source, name in names.items()}


def cut(**parts: tuple[Target, ...]) -> tuple[Target, ...]:
    return tuple(target._replace(part=part) for part, (target,) in parts.items())


def with_norms_plus_1(names: Names) -> dict[str, tuple[Target, ...]]:
    """These models multiply by `1 + weight`, and llama.cpp by the weight alone."""
    return {
        source: to(targets[0].name, Step.PLUS_1) if targets[0].name.endswith("norm") else targets
        for source, targets in names.items()
    }


# The modules that only hold a language model, and the place of its layers.
WRAPPERS = re.compile(
    r"(?:.*/)?(?:(?:model|language_model|text_model|thinker|transformer|backbone|gpt_neox"
    r"|bert|roberta|distilbert|base_model|module|_orig_mod)\.)*"
)
LAYER = re.compile(r"(?:encoder\.)?(?:layers|layer|h)\.(\d{1,9})\.(.+)")
NUMBERED_EXPERT = re.compile(r"(.*experts)\.(\d{1,9})(\..+)")
SUFFIXES = {"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"}
WHOLE_NAME = re.compile(r"ssm_[ad]|.*\.(bias|scale)")  # a target that takes no suffix
EMBEDDING, HEAD = "token_embd.weight", "output.weight"

# Layers for multi-token prediction. They follow the last layer, or lie under `mtp`.
DRAFT_LAYER = re.compile(r"mtp\.(?:layers\.(\d{1,9})\.)?(.+)")
# What the converter writes into a second file, `mmproj-*.gguf`, whose architecture is `clip`.
PROJECTOR_ARCHITECTURE = "clip"
TOWER = re.compile(
    r"(vision_(tower|model|encoder)|visual|audio_(tower|encoder)|embed_(vision|audio)|vpm"
    r"|(multi_modal|mm|audio)_projector|connector|resampler|mlp1)\.|image_newline$"
)
TOWER_IN_A_GGUF = ("v.", "a.", "mm.")  # how its tensors' names start
# A tensor that a GGUF may hold in the place of several, which are joined by their rows.
MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

# Names that most models share. `*` stands for a layer, and `#` for an expert.
DECODER = as_they_are(
    {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "*.input_layernorm": "attn_norm",
        "*.post_attention_layernorm": "ffn_norm",
        "*.self_attn.q_proj": "attn_q",
        "*.self_attn.k_proj": "attn_k",
        "*.self_attn.v_proj": "attn_v",
        "*.self_attn.o_proj": "attn_output",
        "*.self_attn.q_norm": "attn_q_norm",
        "*.self_attn.k_norm": "attn_k_norm",
        "*.mlp.gate_proj": "ffn_gate",
        "*.mlp.up_proj": "ffn_up",
        "*.mlp.down_proj": "ffn_down",
    }
)
INTERLEAVED = {
    "*.self_attn.q_proj": to("attn_q", Step.INTERLEAVE_QUERIES),
    "*.self_attn.k_proj": to("attn_k", Step.INTERLEAVE_KEYS),
}
NORMS_AFTER = as_they_are(
    {
        "*.post_attention_layernorm": "post_attention_norm",
        "*.pre_feedforward_layernorm": "ffn_norm",
        "*.post_feedforward_layernorm": "post_ffw_norm",
    }
)
GATE_THEN_UP = cut(
    gate=to("ffn_gate_exps", Step.FIRST_HALF), up=to("ffn_up_exps", Step.SECOND_HALF)
)
DRAFT = as_they_are(
    {
        "*.eh_proj": "nextn.eh_proj",
        "*.enorm": "nextn.enorm",
        "*.hnorm": "nextn.hnorm",
        "*.embed_tokens": "nextn.embed_tokens",
        "*.shared_head.head": "nextn.shared_head_head",
        "*.shared_head.norm": "nextn.shared_head_norm",
        "*.fc": "nextn.eh_proj",
        "*.pre_fc_norm_embedding": "nextn.enorm",
        "*.pre_fc_norm_hidden": "nextn.hnorm",
        "*.norm": "nextn.shared_head_norm",
    }
)


def mixture(block: str) -> dict[str, tuple[Target, ...]]:
    """A mixture of experts in the module `block`, saved one by one or stacked."""
    names = {
        "gate": "ffn_gate_inp",
        "router": "ffn_gate_inp",
        "gate.e_score_correction_bias": "exp_probs_b.bias",
        "e_score_correction_bias": "exp_probs_b.bias",
        "expert_bias": "exp_probs_b.bias",
        "shared_expert_gate": "ffn_gate_inp_shexp",
        "experts.down_proj": "ffn_down_exps",
    }
    for role, number in (("gate", 1), ("down", 2), ("up", 3)):
        for name in (f"experts.#.{role}_proj", f"experts.#.w{number}"):
            names[name] = f"ffn_{role}_exps"
        for name in (f"shared_expert.{role}_proj", f"shared_experts.{role}_proj"):
            names[name] = f"ffn_{role}_shexp"
    targets = as_they_are(names) | {"experts.gate_up_proj": GATE_THEN_UP}
    return {f"*.{block}.{name}": target for name, target in targets.items()}
