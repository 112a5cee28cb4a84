"""A GGUF's fields, and the settings of config.json that they must equal."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple


class Absence(Enum):
    """What it means that a GGUF lacks a field, where llama.cpp takes no value in its place."""

    FAILS = auto()
    FAILS_IF_RUNNABLE = auto()  # a file of bare weights has no sizes, and its tensors show them
    IS_NORMAL = auto()  # not every release of the converter writes it


class Like(NamedTuple):
    """llama.cpp takes the value of another field."""

    field: str


class Field(NamedTuple):
    """The first of the settings that the config gives is the one that counts.

    A setting with a space in it is no key of the config: `Settings` derives it from the keys.
    """

    settings: tuple[str, ...]
    if_absent: Absence | Like | float | str = Absence.IS_NORMAL
    times: float = 1
    otherwise: Any = None  # what the model itself takes if the config gives none of them


def of(*settings: str, absent: Absence | Like | float | str = Absence.IS_NORMAL) -> Field:
    return Field(settings, absent)


UNUSED = of()
_FAILS, _SIZE = Absence.FAILS, Absence.FAILS_IF_RUNNABLE
WINDOW = "attention.sliding_window"
SECTIONS = "rope.dimension_sections"
DRAFT_LAYERS = "nextn_predict_layers"
# A file without either holds bare weights, which llama.cpp cannot run.
WIDTH, TOKENIZER_KIND = "embedding_length", "tokenizer.ggml.model"

# How a GGUF numbers the choices that a config spells out.
SCORING_FUNCTIONS = {"softmax": 1, "sigmoid": 2}
POOLING_MODES = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}

# Fields are named without the architecture in front. These mean the same in every architecture.
OF_ANY_ARCHITECTURE = {
    "rope.freq_base": of("rope base"),
    "rope.freq_base_swa": of("rope base of the sliding layers"),
    "rope.scaling.type": of("rope scaling", absent="linear"),
    "rope.scaling.factor": of("rope scaling factor", absent=1.0),
    "rope.scaling.original_context_length": of(
        "context before scaling", absent=Like("context_length")
    ),
    "rope.scaling.yarn_beta_fast": of("beta_fast of YaRN", absent=32.0),
    "rope.scaling.yarn_beta_slow": of("beta_slow of YaRN", absent=1.0),
    "rope.scaling.yarn_attn_factor": of("attention_factor of YaRN"),
    "rope.scaling.yarn_truncate": of("truncate of YaRN"),
    WINDOW: of("sliding_window"),
}
OF_KNOWN_ARCHITECTURES = OF_ANY_ARCHITECTURE | {
    "rope.freq_base": of("rope base", absent=10_000.0),
    "rope.dimension_count": of("rotary size"),
    SECTIONS: of("sections of M-RoPE", absent=_SIZE),
    "rope.scaling.attn_factor": of("attention_factor of LongRoPE", absent=1.0),
    "block_count": of("number of layers", absent=_FAILS),
    DRAFT_LAYERS: of("number of draft layers"),
    "context_length": of("max_position_embeddings", "n_ctx", absent=_SIZE),
    WIDTH: of("hidden_size", "n_embd", absent=_SIZE),
    "feed_forward_length": of("intermediate_size"),
    "attention.head_count": of("num_attention_heads", "n_head", absent=_FAILS),
    "attention.head_count_kv": of("key-value heads", absent=Like("attention.head_count")),
    "attention.key_length": of("head_dim"),
    "attention.value_length": of("head_dim"),
    "attention.layer_norm_rms_epsilon": of("rms_norm_eps", "norm_eps", absent=_FAILS),
    "attention.layer_norm_epsilon": of(
        "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", absent=_FAILS
    ),
    "attention.sliding_window_pattern": of("layers that slide"),
    "attention.recurrent_layers": of("layers of linear attention"),
    "attention.causal": of("causal attention", absent=True),
    "attention.rope_pattern": of("layers with rope"),
    "expert_count": of("num_local_experts", "num_experts", "n_routed_experts", absent=_SIZE),
    "expert_used_count": of("num_experts_per_tok", "top_k_experts", absent=_FAILS),
    "expert_feed_forward_length": of("moe_intermediate_size"),
    "pooling_type": of("pooling mode", absent=0),
}


def windowed(size: int = 0, base: float | None = None) -> dict[str, Field]:
    """Of an architecture whose sliding window llama.cpp applies, with what it takes by default."""
    return {
        WINDOW: of("sliding window", absent=size),
        "rope.freq_base_swa": of(
            "rope base of the sliding layers", absent=base or Like("rope.freq_base")
        ),
    }


PARTLY_ROTARY = {"rope.dimension_count": of("rotary size", absent=_SIZE)}
OWN_MLP_WIDTH = {"feed_forward_length": UNUSED}  # the converter has a formula; the tensors show it
GRANITE = {
    "attention.scale": of("attention_multiplier", absent=1.0),
    "embedding_scale": of("embedding_multiplier", absent=1.0),
    "residual_scale": of("residual_multiplier", absent=1.0),
    "logit_scale": of("logits_scaling", absent=1.0),
}
MISTRAL_3 = {
    "rope.scaling.yarn_log_multiplier": of("mscale_all_dim of YaRN", absent=0.0),
    "attention.temperature_scale": of("llama_4_scaling_beta of YaRN", absent=0.0),
}
LLAMA_4 = {
    "feed_forward_length": of("intermediate_size_mlp"),
    "interleave_moe_layer_step": of("interleave_moe_layer_step", absent=_SIZE),
}
OLMO = {
    "attention.clamp_kqv": of("clip_qkv", absent=0.0),
    "attention.layer_norm_epsilon": Field((), _FAILS, otherwise=1e-5),
}
GEMMA_2 = windowed(4096) | {
    "attn_logit_softcapping": of("attn_logit_softcapping", absent=50.0),
    "final_logit_softcapping": of("final_logit_softcapping", absent=30.0),
}
GEMMA_3 = windowed(base=10_000.0) | {"final_logit_softcapping": of("soft cap", absent=0.0)}
GEMMA_4 = GEMMA_3 | OWN_MLP_WIDTH
GEMMA_4 |= {
    "attention.key_length": of("head size of the full layers"),
    "attention.value_length": of("head size of the full layers"),
    "rope.dimension_count": of("head size of the full layers"),
    "attention.key_length_swa": of("head_dim"),
    "attention.value_length_swa": of("head_dim"),
    "rope.dimension_count_swa": of("head_dim"),
    "attention.sliding_window_pattern": of("layers that slide", absent=_SIZE),
    "attention.shared_kv_layers": of("num_kv_shared_layers", absent=0),
}
_SIGMOID = {"expert_gating_func": Field((), otherwise=SCORING_FUNCTIONS["sigmoid"])}
GROUPED_EXPERTS = PARTLY_ROTARY | {
    "leading_dense_block_count": of("first_k_dense_replace", absent=0),
    "expert_shared_count": of("n_shared_experts"),
    "expert_group_count": of("n_group"),
    "expert_group_used_count": of("topk_group"),
    "expert_weights_scale": of("routed_scaling_factor", absent=1.0),
    "expert_weights_norm": of("norm_topk_prob", absent=False),
}
GLM_4_MIXTURE = GROUPED_EXPERTS | _SIGMOID
DEEPSEEK_2 = GROUPED_EXPERTS | {
    "attention.key_length": UNUSED,  # llama.cpp holds these to the tensors' shapes
    "attention.value_length": UNUSED,
    "attention.value_length_mla": of("v_head_dim"),
    "attention.q_lora_rank": of("q_lora_rank"),
    "attention.kv_lora_rank": of("kv_lora_rank", absent=_SIZE),
    "rope.dimension_count": of("qk_rope_head_dim", absent=_SIZE),
    "rope.scaling.yarn_log_multiplier": Field(("mscale_all_dim of YaRN",), 0.0, times=0.1),
    "expert_gating_func": of("scoring function", absent=1),
}
LINEAR_ATTENTION = PARTLY_ROTARY | {
    "ssm.conv_kernel": of("linear_conv_kernel_dim", absent=_SIZE),
    "ssm.state_size": of("linear_key_head_dim", absent=_SIZE),
    "ssm.group_count": of("linear_num_key_heads", absent=_SIZE),
    "ssm.time_step_rank": of("linear_num_value_heads", absent=_SIZE),
    "full_attention_interval": Field(("full_attention_interval",), 4, otherwise=4),
}
QWEN_3_5 = LINEAR_ATTENTION | {
    SECTIONS: Field(("sections of M-RoPE",), _SIZE, otherwise=[11, 11, 10, 0])
}
LFM_2 = (
    OWN_MLP_WIDTH
    | _SIGMOID
    | {
        "shortconv.l_cache": of("conv_L_cache", absent=_SIZE),
        "leading_dense_block_count": of("num_dense_layers"),
    }
)
GPT_NEOX = PARTLY_ROTARY | {"use_parallel_residual": of("use_parallel_residual", absent=_SIZE)}
COHERE = {"logit_scale": of("logit_scale", absent=1.0)}
COMMAND_R = COHERE | {
    "context_length": of("model_max_length", "max_position_embeddings", absent=_SIZE)
}
BERT = {
    "attention.causal": Field((), True, otherwise=False),
    "context_length": of("number of positions", absent=_SIZE),
}
MAMBA = OWN_MLP_WIDTH | {
    "context_length": UNUSED,
    "attention.layer_norm_epsilon": UNUSED,
    "attention.layer_norm_rms_epsilon": of("layer_norm_epsilon", absent=_FAILS),
    "ssm.conv_kernel": of("conv_kernel", absent=_SIZE),
    "ssm.state_size": of("state_size", absent=_SIZE),
    "ssm.group_count": of("n_groups"),
    "ssm.dt_b_c_rms": of("norms of dt, B and C", absent=False),
    "ssm.time_step_rank": of("num_heads", "time_step_rank", absent=_SIZE),
}

NORMS_DT_B_AND_C = ("falcon_mamba",)  # model types
# The model types whose positions start after the id of the padding token.
POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta")

# The tokenizer's fields, in full.
TOKENS, TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
CHAT_TEMPLATE, TEMPLATE_NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"
PRE_TOKENIZER, GENERIC_PRE_TOKENIZER = "tokenizer.ggml.pre", "default"
MERGES, SCORES = "tokenizer.ggml.merges", "tokenizer.ggml.scores"
NORMAL_TOKEN_TYPE, CONTROL_TOKEN_TYPE, UNUSED_TOKEN_TYPE = 1, 3, 5
# A tokenizer class of transformers appends its usual special tokens to a vocabulary without them.
ADDED_ON_LOADING = ("<|endoftext|>", "<unk>", "<s>", "</s>", "<pad>", "<mask>", "<bos>", "<eos>")
BYTE_PAIR_KIND = "gpt2"
KINDS_WITH_MERGES = (BYTE_PAIR_KIND, "gemma4")
KINDS_THAT_ALWAYS_ADD_BOS = ("gemma4",)  # whatever the field says
SENTENCEPIECE_KIND, WORDPIECE_KIND, UNIGRAM_KIND = "llama", "bert", "t5"
MASK_TOKEN = "<mask>"  # of XLM-RoBERTa; the converter drops it, and llama.cpp fills no masks
SPECIAL_TOKENS = {
    "bos": "tokenizer.ggml.bos_token_id",
    "eos": "tokenizer.ggml.eos_token_id",
    "unk": "tokenizer.ggml.unknown_token_id",
    "sep": "tokenizer.ggml.seperator_token_id",
    "pad": "tokenizer.ggml.padding_token_id",
    "mask": "tokenizer.ggml.mask_token_id",
}
# What llama.cpp takes for an id that is absent, by the kind of tokenizer.
DEFAULT_TOKEN_IDS = {
    "llama": {"bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "gemma4": {"bos": -1, "eos": -1},
    "bert": {"bos": 101, "sep": 102},
    "t5": {"eos": 1},
}
