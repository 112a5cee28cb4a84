"""The fields of the responses of OpenAI-style servers: vLLM, SGLang and llama-server."""

from __future__ import annotations

import re

# The keys that a completion has in a dump, below that of its choice.
LOGPROBS, TOKENS, TOP_LOGPROBS, TOP_TOKENS = "logprobs", "tokens", "top_logprobs", "top_tokens"
PARTS = (LOGPROBS, TOKENS, TOP_LOGPROBS, TOP_TOKENS)

# A recording has `3/output/logits` for a later call, and `generate` returns `logits/3`.
LOGITS_OF_A_CALL = re.compile(r"(\d+/)?(output/)?logits(/\d+)?")

FLOOR = -9999.0  # what vLLM and OpenAI write for the log-probability of an impossible token
TOKEN_BY_ID = re.compile(rb"token_id:(\d{1,9})")  # vLLM's `return_tokens_as_token_ids`
# llama-server leaves the text of such a token empty.
SPECIAL_TOKEN = re.compile(rb"<[^\s<>]+>")

_STAMP = re.compile(
    r"(.*/)?(id|id_slot|created|model|object|system_fingerprint|service_tier"
    r"|tokens_(cached|predicted|evaluated)|(usage|timings|metadata|kv_transfer_params)(/.*)?)"
)
_IN_A_CHOICE = re.compile(r"(.*/)?choices/.*")
_OF_A_TEXT = re.compile(r"((?:.*/)?choices/[^/]+)/(?!prompt)")
_OF_ONE_SERVER = re.compile(r".*/(stop_reason|matched_stop|token_ids|prompt_token_ids)")


def is_harmless_field(key: str, is_on_both_sides: bool) -> bool:
    """Ids, times and usage; and what one kind of server adds to a response and another does not."""
    if _STAMP.fullmatch(key) and not is_an_error(key):
        return True
    is_an_addition = _OF_ONE_SERVER.fullmatch(key) or not _IN_A_CHOICE.fullmatch(key)
    return not is_on_both_sides and bool(is_an_addition) and not is_an_error(key)


def is_an_error(key: str) -> bool:
    return "error" in key.split("/")


def choice_with(key: str) -> str | None:
    """The choice whose generated text this field depends on."""
    found = _OF_A_TEXT.match(key)
    return found[1] if found else None
