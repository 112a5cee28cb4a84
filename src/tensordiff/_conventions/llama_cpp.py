"""llama.cpp's own names. What its converter does to each architecture is in `gguf`."""

from __future__ import annotations

import re

from tensordiff._base.patterns import regex

ARCHITECTURE = "general.architecture"
NOT_SAVED = regex(
    r"\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$|(^|\.)embeddings\.position_ids$"
)
ABOUT_THE_QUANTIZATION = regex(r"(^|/)(general\.(file_type|quantization_version)$|quantize\.)")
# How the buffers of the key-value cache, and of a recurrent state, are named at run time.
CACHE_PREFIX = "cache_"

# The log of llama-eval-callback: the key under which its token ids are kept, and its operators.
LOGGED_IDS = "input_ids"
MATRIX_PRODUCT, ADDITION, ROTATION, SORTING = "MUL_MAT", "ADD", "ROPE", "ARGSORT"
ONLY_MOVES = ("RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "DUP", "GET_ROWS")
PARAMETER = regex(r".*\.(weight|bias)")
UNNAMED_NODE = regex(r"(node|leaf)_\d+.*| ?\(.*")
# They are as long as the context, whatever the prompt.
OF_THE_CONTEXT = regex(rf"{CACHE_PREFIX}.*|.*kq_mask.*", re.IGNORECASE)
RESULT_PREFIX = "result_"  # of the last nodes of every graph
