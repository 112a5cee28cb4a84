"""The format of Meta's and Mistral's own checkpoints: `consolidated.*` beside `params.json`."""

from __future__ import annotations

import re

FILE_STEM, SETTINGS, HEADS = "consolidated.", "params.json", "n_heads"
FIRST_QUERIES = "layers.0.attention.wq.weight"
# Their rotary embedding pairs neighbouring rows, and that of transformers a head's two halves.
ROTATED = re.compile(r".*\.self_attn\.[qk]_proj\.(weight|bias)")
COMPUTED = re.compile(r"(.*\.)?rope\.freqs")
_LAYER = re.compile(r"(layers\.\d+\.)(.+)(\.weight|\.bias)")
_OUTSIDE = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_IN_A_LAYER = {
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}


def name_in_transformers(key: str) -> str | None:
    if (parts := _LAYER.fullmatch(key)) and parts[2] in _IN_A_LAYER:
        return f"model.{parts[1]}{_IN_A_LAYER[parts[2]]}{parts[3]}"
    return _OUTSIDE.get(key)
