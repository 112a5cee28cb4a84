"""What frameworks and model families call their modules and parameters."""

from __future__ import annotations

import re

from tensordiff._base.patterns import regex

# The query, key and value projections, in the order in which a fused tensor holds them.
QKV = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
)
FUSED_QKV = ("qkv_proj", "qkv", "wqkv", "Wqkv", "W_pack", "to_qkv", "query_key_value", "c_attn")
GATE_AND_UP = (("gate_proj", "up_proj"), ("w1", "w3"))
FUSED_GATE_AND_UP = ("gate_up_proj", "w13", "w13_weight", "gate_up", "linear_fc1")
# The names of a fused tensor, and those of its parts. torch's MultiheadAttention has `in_proj`,
# which is not among FUSED_QKV since Mamba's holds other things.
FUSIONS = (
    *(((*FUSED_QKV, "in_proj"), parts) for parts in QKV),
    *((FUSED_GATE_AND_UP, parts) for parts in GATE_AND_UP),
)
_MOST_QUERIES_TO_A_KEY = 64
# Modules whose output is what an attention's scores are made of.
QUERIES = frozenset({*(query for query, _, _ in QKV), "q_norm"})
KEYS = frozenset({*(key for _, key, _ in QKV), "k_norm"})
_PROJECTION_OF_WORD = {
    **dict.fromkeys(("q", "query", "wq", "qcur"), "query"),
    **dict.fromkeys(("k", "key", "wk", "kcur"), "key"),
    **dict.fromkeys(("v", "value", "wv", "vcur"), "value"),
    **{word: word for word in ("gate", "up", "down")},
}
# Words that mean the same in the names of weights.
ROLE_OF_WORD = {
    **_PROJECTION_OF_WORD,
    **dict.fromkeys(("embed", "embedding", "embeddings", "emb", "embd", "wte"), "embedding"),
    **dict.fromkeys(("attn", "attention"), "attention"),
    **dict.fromkeys(("mlp", "ff", "ffn"), "mlp"),
    **dict.fromkeys(("ln", "norm", "layernorm"), "norm"),
    **dict.fromkeys(("var", "variance"), "variance"),
    **dict.fromkeys(("o", "wo", "out", "output", "head", "logits", "unembed"), "output"),
    **dict.fromkeys(("vision", "visual", "image"), "vision"),
    **dict.fromkeys(("enc", "encoder"), "encoder"),
    **dict.fromkeys(("dec", "decoder"), "decoder"),
}
# Names whose words would mislead, and what each stands for.
MEANING_OF_NAME = {
    **dict.fromkeys(("input_layernorm", "ln_1", "norm1", "layer_norm1"), "attention norm"),
    **dict.fromkeys(("layernorm_before", "sa_norm", "self_attn_layer_norm"), "attention norm"),
    **dict.fromkeys(("post_attention_layernorm", "ln_2", "norm2", "layer_norm2"), "mlp norm"),
    **dict.fromkeys(("layernorm_after", "final_layer_norm"), "mlp norm"),
    **dict.fromkeys(("post_attention_norm", "post_attn_norm", "post_attention_ln"), "mlp norm"),
    **dict.fromkeys(("input_norm", "input_ln"), "attention norm"),
    **{"norm_1": "attention norm", "norm_2": "mlp norm"},
    **dict.fromkeys(("encoder_attn", "EncDecAttention", "crossattention"), "cross attention"),
    "encoder_decoder_attention": "cross attention",
    **{"encoder_attn_layer_norm": "cross attention norm", "proj_attn": "output"},
    **{"feed_forward": "mlp", "block_sparse_moe": "mlp"},
}
# Where only one of two names has such a word, they are hardly the same tensor.
TELLING_WORDS = frozenset({"attention", "cross", "vision"})
# Tables that are looked up by row, whatever a framework does to the weights that it multiplies by.
LOOKED_UP = regex(
    r"(emb(ed|eddings?|d)?(_tokens|_positions|_in)?|wte|wpe|shared|relative_attention_bias)"
    r"([./](weight|w))?$",
    re.IGNORECASE,
)
# Modules that choose among experts or codes.
CHOOSER = regex(r"moe|expert|router|quantiz|codebook|(^|[._])r?vq", re.IGNORECASE)
SCRIPTED_CLASS = "__torch__."  # how the name of a TorchScript class starts
# A counter of the process tells TorchScript's like-named classes apart.
MANGLING = regex(r"___torch_mangle_\d+\.")

# Meta's and Mixtral's names, with those of transformers.
SAME_MODULE = {
    "w1": "gate_proj",
    "w2": "down_proj",
    "w2_weight": "down_proj",
    "w3": "up_proj",
    "block_sparse_moe": "mlp",
}
# TensorFlow's and Flax's names, with those of torch.
SAME_PARAMETER = {"gamma": "weight", "kernel": "weight", "scale": "weight", "beta": "bias"}
PARAMETER_OR_ITS_GRADIENT = regex(r"(weight|bias|kernel)(\.grad)?$")
_DERIVED_BUFFER = regex(
    r"(^|[./])(inv_freq|cos_cached|sin_cached|masked_bias|position_ids|token_type_ids"
    r"|num_batches_tracked)$"
)
_CAUSAL_MASK = regex(r"att(entio)?n\.(bias|causal_mask)$")
# torch's own modules that compute in float32 and round their result once.
ROUND_ONCE = ("LayerNorm", "GELU", "SiLU", "ReLU", "Tanh", "Sigmoid")


def fused_proportions(key: str, extent: int) -> list[tuple[int, ...]]:
    """Those that the parts of a tensor may have, if its key names a fused one."""
    words = {word.removesuffix("_bias").removesuffix("_weight") for word in re.split("[./]", key)}
    counts = {len(parts) for fused, parts in FUSIONS if not words.isdisjoint(fused)}
    found: list[tuple[int, ...]] = [(1, 1)] if 2 in counts else []
    if 3 in counts:
        found += [(queries, 1, 1) for queries in range(1, _MOST_QUERIES_TO_A_KEY + 1)]
    return [blocks for blocks in found if extent and extent % sum(blocks) == 0]


def is_derived_buffer(key: str, shape: tuple[int, ...]) -> bool:
    """A model makes these again from its config, so some releases save them and others do not."""
    is_one_square = len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3]
    return bool(_DERIVED_BUFFER.search(key) or (is_one_square and _CAUSAL_MASK.search(key)))


def projections_in(name: str) -> set[str]:
    """Which of a transformer's projections a module's or a graph node's name speaks of."""
    words = re.findall("[a-z]+", name.lower())
    return {_PROJECTION_OF_WORD[word] for word in words if word in _PROJECTION_OF_WORD}
