"""How transformers, tokenizers and peft have spelled their configs, and what they default to."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tensordiff._base.patterns import regex
from tensordiff._base.records import NamedTuple

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
ADDED_TOKENS = "added_tokens.json"
ADAPTER_CONFIG = "adapter_config.json"
# Later releases leave out of these what the class or tokenizer.json says too.
PRUNED_BY_LATER_RELEASES = regex(r"(tokenizer|\w*processor)_config\.json")
# peft writes these from sets, in any order.
UNORDERED = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")
LISTED_TOKENS = "added_tokens_decoder"  # in a tokenizer's config
TOKEN_MATCHING = ("lstrip", "rstrip", "single_word")  # of a special token
# What a tokenizer.json holds too, so that transformers 5 no longer saves it.
OLDER_TOKENIZER_FILES = (
    *("vocab.json", "vocab.txt", "merges.txt", ADDED_TOKENS),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
# The files with which one framework loads a model. An export for another has no use for them.
FOR_LOADING = regex(
    r".*config\.(json|ya?ml)|config_.*\.json|tokenizer.*|.*\.(jinja|py|tiktoken)|latest"
    r"|(special_tokens_map|modules|params|metadata|trainer_state|chat_template)\.json|"
    + "|".join(map(re.escape, OLDER_TOKENIZER_FILES))
)
# By these, a JSON file or an object within one is known to hold settings.
NAME_OF_SETTINGS = regex(r"(.*config.*|(.*_)?(args|h?params|settings)|tokenizer)\.json")
KEYS_OF_A_CONFIG = frozenset(
    {"model_type", "architectures", "_class_name", "peft_type", "transformers_version"}
    | {"image_processor_type", "feature_extractor_type", "rope_scaling", "rope_parameters"}
)
# Each of these is a model's weights as transformers loads them.
TRANSFORMERS_WEIGHTS = regex(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")

RELEASE_STAMPS = ("transformers_version", "_diffusers_version", "peft_version")
# Older names, with today's.
RENAMED = {
    "torch_dtype": "dtype",
    "additional_special_tokens": "extra_special_tokens",
    "num_experts": "num_local_experts",
}
# transformers 5 keeps these in `rope_parameters`, with all that `rope_scaling` held.
MOVED_INTO_ROPE = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}
OF_ROPE = ("rope_theta", "rope_type", "partial_rotary_factor")
LOCAL_ROPE_THETAS = ("rope_local_base_freq", "local_rope_theta")  # of the sliding layers
CLASS_NAMES = ("tokenizer_class", "image_processor_type")  # with or without `Fast`
SIZES = ("size", "crop_size")  # one number, or the same for each edge

Config = Mapping[str, Any]


@cache
def _defaults_by_model_type() -> dict[str, Config]:
    return dict(json.loads(Path(__file__).with_name("config_defaults.json").read_bytes()))


def defaults_of(model_type: object) -> Config:
    """What transformers takes for a key that is absent; see tools/config_defaults.py."""
    return _defaults_by_model_type().get(model_type, {}) if isinstance(model_type, str) else {}


# transformers 4 wrote these into each part of a config, and 5 no longer does.
OF_EVERY_OLDER_CONFIG: Config = {
    **dict.fromkeys(("torchscript", "use_bfloat16", "tf_legacy_loss", "early_stopping"), False),
    **dict.fromkeys(("output_scores", "return_dict_in_generate", "remove_invalid_values"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "tie_encoder_decoder"), False),
    **dict.fromkeys(("is_encoder_decoder", "_attn_implementation_autoset"), False),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("diversity_penalty", "encoder_no_repeat_ngram_size"), 0),
    **{"chunk_size_feed_forward": 0, "return_dict": True, "pruned_heads": {}},
}


class Setting(NamedTuple):
    """A key that is known to change results, and the values that mean the same as its absence."""

    neutral: tuple[Any, ...] = ()  # in every model
    usual: tuple[Any, ...] = ()  # in the models whose older configs lack the key
    derived: Callable[[Config], Any] | None = None  # from the rest of the config
    has_no_fixed_default: bool = False  # each model has its own, so only its loss tells


def _head_dim(config: Config) -> Any:
    return config["hidden_size"] // config["num_attention_heads"]


def _key_value_heads(config: Config) -> Any:
    if config.get("multi_query"):
        return 1
    return config.get("num_kv_heads") or config.get("n_head") or config["num_attention_heads"]


def _layer_types(config: Config) -> Any:
    """All full, all sliding, or one full layer after each few sliding ones."""
    is_sliding = config.get("use_sliding_window", config.get("sliding_window") is not None)
    period = config.get("sliding_window_pattern") or config.get("_sliding_window_pattern")
    period = period or config.get("global_attn_every_n_layers")
    period = period or (2 if "attn_logit_softcapping" in config else None)
    first_sliding = config.get("max_window_layers", 0)
    offset = 0 if "global_attn_every_n_layers" in config else 1

    def slides(layer: int) -> bool:
        return bool((layer + offset) % period) if period else is_sliding and layer >= first_sliding

    layers = range(config["num_hidden_layers"])
    return ["sliding_attention" if slides(layer) else "full_attention" for layer in layers]


_OFF = Setting(neutral=(False,))
_ON = Setting(neutral=(True,))
_OWN = Setting(has_no_fixed_default=True)
_NONE = Setting()
SETTINGS: dict[str, Setting] = {
    # The shape of a model.
    **dict.fromkeys(("model_type", "architectures", "auto_map", "vocab_size", "hidden_size"), _OWN),
    **dict.fromkeys(("intermediate_size", "num_attention_heads", "max_position_embeddings"), _OWN),
    **dict.fromkeys(("num_experts_per_tok", "num_local_experts"), _OWN),
    "id2label": Setting(neutral=({"0": "LABEL_0", "1": "LABEL_1"},)),
    "label2id": Setting(neutral=({"LABEL_0": 0, "LABEL_1": 1},), has_no_fixed_default=True),
    **dict.fromkeys(("n_head", "n_embd", "n_layer", "num_heads", "d_model", "d_kv"), _OWN),
    "num_hidden_layers": Setting(derived=lambda config: config["encoder_layers"]),
    "num_key_value_heads": Setting(derived=_key_value_heads),
    "head_dim": Setting(derived=_head_dim),
    "layer_types": Setting(derived=_layer_types),
    "tie_word_embeddings": Setting(usual=(True,)),
    "quantization_config": _NONE,
    # Its arithmetic.
    **dict.fromkeys(("hidden_act", "hidden_activation", "activation_function"), _OWN),
    "feed_forward_proj": Setting(usual=("relu",)),
    "rms_norm_eps": Setting(usual=(1e-6, 1e-5)),
    **dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon"), Setting(usual=(1e-12, 1e-6, 1e-5))),
    "rope_theta": Setting(usual=(10_000,)),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "sliding_window", "clip_qkv"), _NONE),
    "rope_type": Setting(neutral=("default",)),
    "partial_rotary_factor": Setting(neutral=(1,), usual=(0.25, 0.5)),
    "position_embedding_type": Setting(neutral=("absolute",)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), _NONE),
    **dict.fromkeys(("query_pre_attn_scalar", "logit_scale", "logits_scaling"), _OWN),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), Setting(neutral=(1,))),
    **dict.fromkeys(("attention_multiplier", "routed_scaling_factor"), Setting(neutral=(1,))),
    **dict.fromkeys(("attention_bias", "norm_topk_prob"), Setting(usual=(False, True))),
    **dict.fromkeys(("mlp_bias", "use_sliding_window", "add_cross_attention"), _OFF),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "scale_embedding", "use_qk_norm"), _OFF),
    **dict.fromkeys(("use_bidirectional_attention", "is_decoder", "alibi"), _OFF),
    "scale_attn_weights": _ON,
    "pretraining_tp": Setting(neutral=(1,)),
    # Generation.
    **dict.fromkeys(
        ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"), _OWN
    ),
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), Setting(neutral=(1,))),
    **dict.fromkeys(("length_penalty", "num_beams"), Setting(neutral=(1,))),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length"), Setting(neutral=(0,))),
    **dict.fromkeys(("max_new_tokens", "min_p", "forced_bos_token_id"), _NONE),
    **dict.fromkeys(("suppress_tokens", "forced_eos_token_id"), _OWN),
    "max_length": Setting(neutral=(20,), has_no_fixed_default=True),
    "top_k": Setting(neutral=(50,)),
    "do_sample": _OFF,
    # Tokenizers and image processors.
    **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token", "mask_token"), _OWN),
    **dict.fromkeys(("model_max_length", "do_lower_case"), _OWN),
    "backend": Setting(neutral=("tokenizers",)),
    **dict.fromkeys(("padding_side", "truncation_side"), Setting(usual=("right",))),
    **dict.fromkeys(("image_mean", "image_std", "size", "crop_size", "resample"), _OWN),
    **dict.fromkeys(("do_normalize", "do_resize", "do_rescale"), _ON),
    "rescale_factor": Setting(neutral=(1 / 255,)),
    "add_prefix_space": Setting(usual=(False, True)),
    "chat_template": _NONE,
    # Adapters.
    **dict.fromkeys(("r", "lora_alpha", "target_modules", "modules_to_save"), _NONE),
    **dict.fromkeys(("use_rslora", "use_dora", "fan_in_fan_out", "lora_bias"), _OFF),
    **dict.fromkeys(("alpha_pattern", "rank_pattern"), Setting(neutral=({},))),
}
# The fields of a tokenizer.json that later releases of tokenizers write out or leave out.
TOKENIZER_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "use_regex": (True,),
    "split": (True,),
    "byte_fallback": (False,),
    "ignore_merges": (False,),
    "fuse_unk": (False,),
    "direction": ("Right",),
    "continuing_subword_prefix": ("",),
    "end_of_word_suffix": ("",),
    "prepend_scheme": ("always",),
    "add_prefix_space": (True,),
    "str_rep": ("\u2581",),
    "type": ("Unigram", "BPE", "WordPiece"),
}


# What transformers 5 saves in place of none.
IDLE_POST_PROCESSOR = {
    "type": "TemplateProcessing",
    "single": [{"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {},
}
