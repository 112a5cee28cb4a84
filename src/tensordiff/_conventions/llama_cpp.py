"""What llama.cpp's converter does to a Hugging Face model, and what it calls the results."""

from __future__ import annotations

import re

ARCHITECTURE = "general.architecture"
# By GGUF's name for the architecture. Mistral and Mixtral are `llama` there.
INTERLEAVES_Q_AND_K = ("llama",)
ADDS_1_TO_NORMS = ("gemma", "gemma2", "gemma3")
TRANSPOSES_CONV1D = ("gpt2",)
CHANGES_NOTHING = ("qwen2", "qwen2moe", "qwen3", "qwen3moe")
CHECKED = (*INTERLEAVES_Q_AND_K, *ADDS_1_TO_NORMS, *TRANSPOSES_CONV1D, *CHANGES_NOTHING)
# GGUF's fields after the architecture's name, and the keys of config.json that they must equal.
FIELDS = {
    "rope.freq_base": ("rope_theta",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon", "layer_norm_eps"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "block_count": ("num_hidden_layers", "n_layer"),
    "expert_used_count": ("num_experts_per_tok",),
}
EXPERT = re.compile(r"(.*)\.(?:mlp|block_sparse_moe)\.experts\.(?:(\d+)\.)?(\w+?)(?:\.weight)?")
NOT_SAVED = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")
ABOUT_THE_QUANTIZATION = re.compile(r"(^|/)(general\.(file_type|quantization_version)$|quantize\.)")
# How the buffers of the key-value cache, and of a recurrent state, are named at run time.
CACHE_PREFIX = "cache_"
