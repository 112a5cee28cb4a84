"""What models and engines call their token ids, masks, positions and logits."""

from __future__ import annotations

import re

IDS = re.compile(r"(^|[./_])(input|ids|tokens)$")
OTHER_IDS = re.compile(r"pos|type|mask|label|seq|expert|segment")  # `position_ids` and the like
DECODER_IDS = re.compile(r"decoder_\w*ids$")
ONE_FOR_EACH_TOKEN = re.compile(r"(^|[./_])(input|ids|tokens|mask)$")
ATTENTION_MASK = re.compile(r"att(entio)?n_mask$")  # 1 for a token, 0 for padding
PLAIN_MASK = re.compile(r"(^|\.|input_|token_)mask$")  # it may just as well be 1 for padding
POSITIONS = re.compile(r"(^|[._])pos(ition)?(s|_ids)?$")
SEQUENCE_STARTS = re.compile("cu_seq|start_loc")  # of FlashAttention, vLLM and SGLang
# Where a recording of a transformers model has its mask, and the arguments of its decoder.
RECORDED_MASK = "input/attention_mask"
RECORDED_DECODER_INPUTS = "input/decoder_"

LOGITS_ENDINGS = ("logits", "lm_head.output")
LOG_PROBS = re.compile(r"(log_?p(rob(abilitie)?)?s?)(/\d+)?$", re.IGNORECASE)
