"""What models and engines call their token ids, masks, positions and logits."""

from __future__ import annotations

import re

from tensordiff._base.patterns import regex

IDS = regex(r"(^|[./_])(input|ids|tokens)$")
OTHER_IDS = regex(r"pos|type|mask|label|seq|expert|segment")  # `position_ids` and the like
DECODER_IDS = regex(r"decoder_\w*ids$")
ONE_FOR_EACH_TOKEN = regex(r"(^|[./_])(input|ids|tokens|mask)$")
# 1 for a token, 0 for padding. Longformer's `global_attention_mask`, for one, means something else.
ATTENTION_MASK = regex(r"(^|[./])((en|de)coder_|input_)?att(entio)?n_mask$")
PLAIN_MASK = regex(r"(^|\.|input_|token_)mask$")  # it may just as well be 1 for padding
POSITIONS = regex(r"(^|[._])pos(ition)?(s|_ids)?$")
SEQUENCE_STARTS = regex("cu_seq|start_loc")  # of FlashAttention, vLLM and SGLang
KEY_PADDING_MASK = regex(r"key_padding_mask$")  # torch's: true for padding
# A second stream of tokens, which the first one's mask says nothing of.
DECODER_INPUT = regex(r"decoder[._](input/)?(input_ids|inputs_embeds)$")
DECODER_MASK = regex(r"(decoder_attention|tgt_key_padding)_mask$")
ANY_MASK = regex(r"mask[^/]*$")

# A key-value cache among the results, as it is recorded.
CACHE = regex(r"(^|/)past_key_values/")

LOGITS_ENDINGS = ("logits", "lm_head.output")
LOG_PROBS = regex(r"(log_?p(rob(abilitie)?)?s?)(/\d+)?$", re.IGNORECASE)
