"""llama.cpp's own names. What its converter does to each architecture is in `gguf`."""

from __future__ import annotations

from tensordiff._base.patterns import regex

ARCHITECTURE = "general.architecture"
NOT_SAVED = regex(
    r"\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$|(^|\.)embeddings\.position_ids$"
)
ABOUT_THE_QUANTIZATION = regex(r"(^|/)(general\.(file_type|quantization_version)$|quantize\.)")
# How the buffers of the key-value cache, and of a recurrent state, are named at run time.
CACHE_PREFIX = "cache_"
