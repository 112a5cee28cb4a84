"""The fields of the responses of OpenAI-style servers: vLLM, SGLang and llama-server."""

from __future__ import annotations

import re

# The keys that a completion has in a dump, below that of its choice.
LOGPROBS, TOKENS, TOP_LOGPROBS, TOP_TOKENS = "logprobs", "tokens", "top_logprobs", "top_tokens"
PARTS = (LOGPROBS, TOKENS, TOP_LOGPROBS, TOP_TOKENS)
TEXT, FINISH_REASON = "text", "finish_reason"
# Any other, such as `abort`, says that the server gave up.
_USUAL_ENDS = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence")
CUT_OFF = "cut off"  # stands for the `finish_reason` of a stream that has none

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
_OF_A_TOOL_CALL = re.compile(r".*/tool_calls/\d+/(id|index)")
_IN_A_CHOICE = re.compile(r"(.*/)?choices/.*")
_OF_A_TEXT = re.compile(r"((?:.*/)?choices/[^/]+)/(?!prompt)")
_OF_ONE_SERVER = re.compile(r".*/(stop_reason|matched_stop|token_ids|prompt_token_ids)")


def is_harmless_field(key: str, is_on_both_sides: bool) -> bool:
    """Ids, times and usage; and what one kind of server adds to a response and another does not."""
    if is_an_error(key):
        return False
    if _IN_A_CHOICE.fullmatch(key):
        is_an_addition = not is_on_both_sides and _OF_ONE_SERVER.fullmatch(key)
        return bool(is_an_addition or _OF_A_TOOL_CALL.fullmatch(key))
    return not is_on_both_sides or bool(_STAMP.fullmatch(key))


def is_broken_off(key: str, value: object) -> bool:
    return key.endswith(f"/{FINISH_REASON}") and value not in _USUAL_ENDS


def is_of_a_prompt(key: str) -> bool:
    return key.split("/")[-2:-1] == ["prompt"]


def is_an_error(key: str) -> bool:
    return "error" in key.split("/")


def choice_with(key: str) -> str | None:
    """The choice whose generated text this field depends on."""
    found = _OF_A_TEXT.match(key)
    return found[1] if found else None
