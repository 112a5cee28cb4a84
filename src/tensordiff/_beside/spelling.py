"""Brings two configs into one spelling, so that a value that only moved is no difference."""

from __future__ import annotations

from typing import Any

from tensordiff._conventions import configs
from tensordiff._conventions.configs import Config


def standardized(name: str, document: Any) -> Any:
    """What needs no look at the other side: merges as pairs, and sets in order."""
    if not isinstance(document, dict):
        return document
    if name == configs.TOKENIZER:
        return _tokenizer(document)
    if name == configs.ADAPTER_CONFIG:
        sets = (key for key in configs.UNORDERED if isinstance(document.get(key), list))
        return document | {key: sorted(document[key], key=str) for key in sets}
    return document


def as_pairs(merges: list[Any]) -> list[Any]:
    return [each.split(" ", 1) if isinstance(each, str) else each for each in merges]


def _tokenizer(document: dict[str, Any]) -> dict[str, Any]:
    model = document.get("model")
    if isinstance(model, dict) and isinstance(model.get("merges"), list):
        document = document | {"model": model | {"merges": as_pairs(model["merges"])}}
    adds_nothing = document.get("post_processor") == configs.IDLE_POST_PROCESSOR
    return document | {"post_processor": None} if adds_nothing else document


def tokens_like(document: Any, other: Any) -> Any:
    """With each special token as its text, and with how it is matched if both sides say that."""
    if not (isinstance(document, dict) and isinstance(other, dict)):
        return document
    return {
        key: _token_like(value, other.get(key)) if "_token" in key else value
        for key, value in document.items()
    }


def _token_like(token: Any, other: Any) -> Any:
    if isinstance(token, list):
        others = (
            other if isinstance(other, list) and len(other) == len(token) else [None] * len(token)
        )
        return list(map(_token_like, token, others))
    if not (isinstance(token, dict) and "content" in token):
        return token
    if not (isinstance(other, dict) and "content" in other):
        return token["content"]
    return {"content": token["content"]} | {n: bool(token.get(n)) for n in configs.TOKEN_MATCHING}


def spelled_like(config: Config, other: Config) -> dict[str, Any]:
    """One level of a config, with the newer spellings that the other one uses."""
    result = dict(config)
    for old, new in configs.RENAMED.items():
        if old in result and old not in other and new in other and not result.get(new):
            result[new] = result.pop(old)
    if result.get("model_type") == "":
        del result["model_type"]
    if result.get("use_sliding_window") is False:
        result.pop("sliding_window", None)
    for key in configs.CLASS_NAMES:
        if isinstance(result.get(key), str):
            result[key] = (
                result[key].removesuffix("Fast").replace("TokenizersBackend", "PreTrainedTokenizer")
            )
    for key in configs.SIZES:
        if type(result.get(key)) is int and isinstance(other.get(key), dict):
            result[key] = dict.fromkeys(other[key], result[key])
    if isinstance(other.get("rope_parameters"), dict) and result.get("rope_parameters") is None:
        result["rope_parameters"] = _rope_parameters(result, other)
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(result.get(key), dict):
            result[key] = _with_rope_type(result[key])
    return result


def _rope_parameters(config: dict[str, Any], other: Config) -> Any:
    """Takes the rotary settings out of an older config."""
    scaling = config.pop("rope_scaling", None) or {}
    if not isinstance(scaling, dict):
        return scaling
    newer = other["rope_parameters"]
    moved = {
        new: config[old]
        for old, new in configs.MOVED_INTO_ROPE.items()
        if config.get(old) is not None
    }
    for old in configs.MOVED_INTO_ROPE.keys() - other.keys():  # some are kept in both places
        config.pop(old, None)
    parameters = _with_rope_type(scaling | moved)
    if not {"full_attention", "sliding_attention"} & newer.keys():
        return parameters
    local = [config.pop(key) for key in configs.LOCAL_ROPE_THETAS if key in config]
    by_layer = {
        "full_attention": parameters,
        "sliding_attention": {"rope_theta": local[0]} if local else parameters,
    }
    return {kind: by_layer[kind] for kind in by_layer if kind in newer}


def _with_rope_type(parameters: Config) -> dict[str, Any]:
    result = dict(parameters)
    if "type" in result and result.setdefault("rope_type", result["type"]) == result["type"]:
        del result["type"]
    return result
