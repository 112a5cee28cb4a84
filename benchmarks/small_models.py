"""Architectures of transformers in small sizes, with seeded random weights, and their inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from models import images, seeded, waveform

VOCABULARY, TOKENS, HIDDEN, LAYERS, HEADS = 512, 48, 128, 4, 4
WINDOW = 24  # shorter than the input, so that a sliding window takes effect
IMAGE, PATCH, MEL_BINS = 56, 8, 80

# Architectures spell one setting in several ways. Each gets the spellings that its config has.
SPELLINGS = (
    (VOCABULARY, "vocab_size"),
    (HIDDEN, "hidden_size n_embd d_model dim"),
    (2 * HIDDEN, "intermediate_size n_inner ffn_dim ffn_hidden_size d_ff hidden_dim"),
    (2 * HIDDEN, "encoder_ffn_dim decoder_ffn_dim"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
    (LAYERS, "encoder_layers decoder_layers num_decoder_layers"),
    (HEADS, "num_attention_heads n_head n_heads num_heads"),
    (HEADS, "encoder_attention_heads decoder_attention_heads"),
    (HEADS // 2, "num_key_value_heads"),
    (HIDDEN // HEADS, "head_dim d_kv query_pre_attn_scalar"),
    (128, "max_position_embeddings n_positions"),
    (8, "num_experts num_local_experts n_routed_experts"),
    (2, "num_experts_per_tok"),
    (HIDDEN // 2, "moe_intermediate_size"),
    (IMAGE, "image_size"),
    (PATCH, "patch_size"),
    (0.05, "initializer_range init_std"),  # at the usual 0.02, attention is nearly uniform
    (0, "pad_token_id"),
    (1, "bos_token_id cls_token_id decoder_start_token_id"),
    (2, "eos_token_id sep_token_id"),
)
SETTINGS = {name: value for value, names in SPELLINGS for name in names.split()}


def token_ids(batch=1, tokens=TOKENS, seed=0):
    return torch.randint(3, VOCABULARY, (batch, tokens), generator=seeded(seed))


def prompt():
    """As a tokenizer gives it."""
    ids = token_ids()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def padded_batch():
    mask = (torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS // 2]])).long()
    return {"input_ids": token_ids(batch=2) * mask, "attention_mask": mask}


def translation():
    return padded_batch() | {"decoder_input_ids": token_ids(batch=2, tokens=40, seed=1)}


def image():
    return images(IMAGE)("", 0)


def one_second():
    return {"input_values": waveform("", 0)["input_values"][:, :16_000]}


def transcription():
    features = torch.randn(1, MEL_BINS, 2 * TOKENS, generator=seeded(0))
    return {"input_features": features, "decoder_input_ids": token_ids(tokens=40)}


class Architecture(NamedTuple):
    kind: str
    auto_class: type
    inputs: Callable
    settings: dict  # beyond the common ones
    is_held_out: bool  # it had no part in the tuning of any limit


def family(kind, auto_class, inputs):
    def architecture(held_out=False, **settings):
        return Architecture(kind, auto_class, inputs, settings, held_out)

    return architecture


decoder = family("decoder", transformers.AutoModelForCausalLM, prompt)
mixture = family("mixture of experts", transformers.AutoModelForCausalLM, prompt)
hybrid = family("state-space or hybrid", transformers.AutoModelForCausalLM, prompt)
encoder = family("encoder", transformers.AutoModelForMaskedLM, padded_batch)
translator = family("encoder-decoder", transformers.AutoModelForSeq2SeqLM, translation)
transcriber = family("encoder-decoder", transformers.AutoModelForSpeechSeq2Seq, transcription)
vision = family("vision", transformers.AutoModel, image)
audio = family("audio", transformers.AutoModelForCTC, one_second)

ALTERNATING = ["sliding_attention", "full_attention"] * (LAYERS // 2)
WAVE_ENCODER = {"conv_dim": [64] * 7, "num_conv_pos_embeddings": 16, "vocab_size": 32}

# By the `model_type` of transformers.
ARCHITECTURES = {
    "llama": decoder(),
    "mistral": decoder(sliding_window=WINDOW),
    "qwen2": decoder(held_out=True),
    "qwen3": decoder(),
    "gemma": decoder(held_out=True),
    "gemma2": decoder(sliding_window=WINDOW),
    "gemma3_text": decoder(sliding_window=WINDOW, layer_types=ALTERNATING),
    "phi": decoder(),
    "phi3": decoder(held_out=True),
    "gpt2": decoder(),
    "gpt_neox": decoder(),
    "falcon": decoder(),
    "opt": decoder(word_embed_proj_dim=HIDDEN),
    "bloom": decoder(),
    "olmo2": decoder(held_out=True),
    "cohere": decoder(),
    "granite": decoder(held_out=True, embedding_multiplier=12.0, attention_multiplier=1 / 32),
    "stablelm": decoder(held_out=True),
    "starcoder2": decoder(sliding_window=WINDOW),
    "mixtral": mixture(),
    "qwen3_moe": mixture(held_out=True, norm_topk_prob=True),
    "deepseek_v3": mixture(
        first_k_dense_replace=1,
        n_group=4,
        topk_group=2,
        num_key_value_heads=HEADS,
        q_lora_rank=64,
        kv_lora_rank=32,
        head_dim=16,
        qk_rope_head_dim=16,
        qk_nope_head_dim=32,
        v_head_dim=32,
    ),
    "olmoe": mixture(),
    "granitemoe": mixture(held_out=True, attention_multiplier=1 / 32),
    "gpt_oss": mixture(sliding_window=WINDOW, max_position_embeddings=131_072),
    "bert": encoder(),
    "roberta": encoder(),
    "modernbert": encoder(local_attention=WINDOW),
    "electra": encoder(held_out=True),
    "albert": encoder(),
    "deberta-v2": encoder(held_out=True, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "bart": translator(),
    "t5": translator(),
    "mt5": translator(held_out=True),
    "pegasus": translator(held_out=True),
    "whisper": transcriber(max_source_positions=TOKENS, begin_suppress_tokens=None),
    "vit": vision(),
    "clip_vision_model": vision(),
    "siglip_vision_model": vision(held_out=True),
    "swin": vision(embed_dim=64, patch_size=4, depths=[2, 2], num_heads=[2, 4], num_layers=2),
    "convnext": vision(
        held_out=True,
        patch_size=4,
        num_stages=2,
        hidden_sizes=[64, 128],
        depths=[2, 2],
        layer_scale_init_value=0.5,
    ),
    "resnet": vision(embedding_size=32, hidden_sizes=[64, 128], depths=[2, 2]),
    "wav2vec2": audio(**WAVE_ENCODER),
    "hubert": audio(held_out=True, **WAVE_ENCODER),
    "mamba": hybrid(),
    "mamba2": hybrid(num_heads=8, n_groups=1, state_size=16, chunk_size=16),
    "lfm2": hybrid(held_out=True, full_attn_idxs=[1, 3]),
    "jamba": hybrid(attn_layer_period=2, attn_layer_offset=1, num_experts=1),
}


def as_if_trained(model):
    """Norms and biases start as constants, with which bfloat16 would be unusually exact."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1 and tensor.min() == tensor.max():
            tensor += torch.randn_like(tensor) * (0.1 if tensor[0] else 0.05)


def build(name):
    architecture, config_class = ARCHITECTURES[name], transformers.CONFIG_MAPPING[name]
    known = config_class().to_dict()
    settings = {key: value for key, value in SETTINGS.items() if key in known}
    torch.manual_seed(0)
    model = architecture.auto_class.from_config(config_class(**settings | architecture.settings))
    as_if_trained(model)
    return model
