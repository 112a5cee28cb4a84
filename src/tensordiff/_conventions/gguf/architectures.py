"""The architectures whose conversion is known. Each is held to a real one in tests/converted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from . import families, fields
from .fields import Field
from .names import DECODER, INTERLEAVED, NORMS_AFTER, Names


class Architecture(NamedTuple):
    names: Names
    own_fields: Mapping[str, Field] = {}  # beside, or in the place of, those that all share
    cuts_vocabulary: bool = False  # its embedding may lose the rows that belong to no token
    # The modules that the converter drops, since llama.cpp gives only the encoder's output.
    unused_heads: tuple[str, ...] = ()
    unsplit: Mapping[str, str] = {}  # the names of what older releases did not cut into parts


# By GGUF's name for it. Mistral and Mixtral are `llama` there, and OLMo 3 is `olmo2`.
ARCHITECTURES = {
    "llama": Architecture(families.LLAMA),
    "llama4": Architecture(families.LLAMA_4, fields.LLAMA_4),
    "mistral3": Architecture(families.LLAMA, fields.MISTRAL_3),
    "smollm3": Architecture(families.LLAMA),
    "granite": Architecture(families.GRANITE, fields.GRANITE),
    "granitemoe": Architecture(families.GRANITE, fields.GRANITE),
    "olmo": Architecture(DECODER | INTERLEAVED, fields.OLMO),
    "olmo2": Architecture(DECODER | NORMS_AFTER, fields.windowed()),
    "olmoe": Architecture(families.MIXTURE),
    "gemma": Architecture(families.GEMMA),
    "gemma2": Architecture(families.GEMMA_2, fields.GEMMA_2),
    "gemma3": Architecture(families.GEMMA_2, fields.GEMMA_3, cuts_vocabulary=True),
    "gemma4": Architecture(families.GEMMA_4, fields.GEMMA_4, cuts_vocabulary=True),
    "qwen2": Architecture(DECODER),
    "qwen2vl": Architecture(DECODER),
    "qwen2moe": Architecture(families.MIXTURE),
    "qwen3": Architecture(DECODER),
    "qwen3vl": Architecture(DECODER),
    "qwen3moe": Architecture(families.MIXTURE),
    "qwen3next": Architecture(
        families.QWEN_3_NEXT,
        fields.LINEAR_ATTENTION,
        unsplit={"*.linear_attn.in_proj_qkvz": "ssm_in"},
    ),
    "qwen35": Architecture(families.QWEN_3_5, fields.QWEN_3_5),
    "qwen35moe": Architecture(families.QWEN_3_5, fields.QWEN_3_5),
    "gpt-oss": Architecture(families.GPT_OSS, fields.windowed()),
    "deepseek2": Architecture(
        families.DEEPSEEK_2, fields.DEEPSEEK_2, unsplit={"*.self_attn.kv_b_proj": "attn_kv_b"}
    ),
    "glm4": Architecture(families.GLM_4, fields.PARTLY_ROTARY),
    "glm4moe": Architecture(families.GLM_4_MIXTURE, fields.GLM_4_MIXTURE),
    "lfm2": Architecture(families.LFM_2, fields.LFM_2),
    "lfm2moe": Architecture(families.LFM_2, fields.LFM_2),
    "phi2": Architecture(families.PHI_2, fields.PARTLY_ROTARY | fields.OWN_MLP_WIDTH),
    "phi3": Architecture(families.PHI_3),
    "command-r": Architecture(DECODER, fields.COMMAND_R),
    "cohere2": Architecture(DECODER, fields.COHERE | fields.windowed()),
    "exaone4": Architecture(DECODER | NORMS_AFTER, fields.windowed()),
    "seed_oss": Architecture(families.SEED),
    "starcoder2": Architecture(families.STARCODER_2),
    "gpt2": Architecture(families.GPT_2, fields.OWN_MLP_WIDTH),
    "gptneox": Architecture(families.GPT_NEOX, fields.GPT_NEOX),
    "bloom": Architecture(families.BLOOM, fields.OWN_MLP_WIDTH),
    "bert": Architecture(
        families.BERT,
        fields.BERT,
        unused_heads=("pooler.", "cls.predictions.", "cls.seq_relationship.", "lm_head."),
    ),
    "mamba": Architecture(families.MAMBA, fields.MAMBA),
    "mamba2": Architecture(families.MAMBA_2, fields.MAMBA),
}
