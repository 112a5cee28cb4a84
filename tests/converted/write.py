"""Writes tiny models, and their GGUFs with llama.cpp's own converter.

    python write.py PATH_TO_LLAMA_CPP [MODEL ...]

Made with transformers 5.27, and the llama.cpp in llama-cpp-python 0.3.38.
"""

import io
import json
import shutil
import sys
from pathlib import Path

import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent
TOKEN_IDS = {"vocab_size": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WIDTHS = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4}
PLAIN = TOKEN_IDS | WIDTHS | {"num_hidden_layers": 1}
GROUPED = PLAIN | {"num_key_value_heads": 2}
SIZES = GROUPED | {"head_dim": 4}
TWO_LAYERS = {"num_hidden_layers": 2}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0]}
ROUTING = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXPERTS = ROUTING | {"num_experts": 3}
LOCAL_EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 8}
GROUPS = ROUTING | {"n_routed_experts": 3, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}
LATENT = PLAIN | GROUPS | {"num_key_value_heads": 4, "kv_lora_rank": 6, "v_head_dim": 3}
LATENT |= {"qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "first_k_dense_replace": 0}
LINEAR = SIZES | TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"linear_key_head_dim": 3, "linear_value_head_dim": 2}
WINDOWED = TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA_3 = SIZES | {"query_pre_attn_scalar": 4, "sliding_window": 512}
GEMMA_4 = SIZES | WINDOWED | {"global_head_dim": 8, "vocab_size_per_layer_input": 16}
CONVOLVED = GROUPED | TWO_LAYERS | {"layer_types": ["conv", "full_attention"]}
MULTIPLIERS = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0}
VISION = WIDTHS | {"num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_heads": 1,
    "patch_size": 2,
}
QWEN_VISION |= {"out_hidden_size": 16, "deepstack_visual_indexes": []}
SECTIONS = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 0]}
STATE_SPACE = TOKEN_IDS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
# By transformers' model type. What follows a dash tells two models of one type apart.
MODELS = {
    "llama": SIZES | {"head_dim": 8, "rope_parameters": LLAMA_3, "max_position_embeddings": 65536},
    "llama-linear": SIZES
    | {"rope_parameters": {"rope_type": "linear", "factor": 8.0}, "attention_bias": True},
    "mistral": SIZES,
    "mixtral": SIZES | LOCAL_EXPERTS,
    "ministral3": SIZES,
    "smollm3": SIZES,
    "granite": GROUPED | MULTIPLIERS,
    "granitemoe": GROUPED | MULTIPLIERS | LOCAL_EXPERTS,
    "olmo": GROUPED | {"clip_qkv": 8.0},
    "olmo2": GROUPED,
    "olmo3": GROUPED | WINDOWED,
    "olmoe": GROUPED | EXPERTS,
    "gemma": SIZES,
    "gemma2": GEMMA_3,
    "gemma3_text": GEMMA_3 | {"vocab_size": 24},
    "gemma3": {"text_config": GEMMA_3, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4_text": GEMMA_4 | {"hidden_size_per_layer_input": 4},
    "gemma4_text-experts": GEMMA_4
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "attention_k_eq_v": True}
    | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
    | {"num_global_key_value_heads": 1},
    "qwen2": SIZES | {"rope_parameters": YARN, "max_position_embeddings": 256},
    "qwen2_moe": SIZES | SHARED_EXPERT,
    "qwen3": SIZES,
    "qwen3_moe": SIZES | EXPERTS,
    "qwen3_next": LINEAR | SHARED_EXPERT,
    "qwen3_5_text": LINEAR | {"mtp_num_hidden_layers": 1},
    "qwen3_5_moe_text": LINEAR | SHARED_EXPERT,
    "gpt_oss": SIZES | LOCAL_EXPERTS,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT | {"q_lora_rank": 8},
    "glm4_moe": SIZES
    | GROUPS
    | {"first_k_dense_replace": 0, "use_qk_norm": True}
    | {"vocab_size": 20},
    "lfm2": CONVOLVED | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": CONVOLVED | EXPERTS | {"num_dense_layers": 1},
    "llama4_text": SIZES | LOCAL_EXPERTS | {"intermediate_size_mlp": 16},
    "phi": PLAIN,
    "phi3": GROUPED
    | {"rope_parameters": LONG_ROPE}
    | {"max_position_embeddings": 256, "original_max_position_embeddings": 64},
    "starcoder2": GROUPED,
    "gpt_neox": PLAIN | {"num_attention_heads": 2},
    "glm4": SIZES | {"vocab_size": 20},
    "glm4v": {
        "text_config": GROUPED
        | {"vocab_size": 20, "num_attention_heads": 2}
        | {"rope_parameters": SECTIONS | {"partial_rotary_factor": 0.5}},
        "vision_config": QWEN_VISION | {"image_size": 4},
    },
    "cohere": GROUPED,
    "cohere2": GROUPED | WINDOWED,
    "exaone4": GROUPED | WINDOWED,
    "seed_oss": SIZES,
    "qwen2_5_vl": {
        "text_config": GROUPED | {"rope_parameters": SECTIONS},
        "vision_config": QWEN_VISION,
    },
    "qwen3_vl": {
        "text_config": SIZES | {"rope_parameters": SECTIONS},
        "vision_config": QWEN_VISION | {"num_position_embeddings": 4},
    },
    "roberta": PLAIN | {"max_position_embeddings": 8},
    "gpt2": TOKEN_IDS | {"n_embd": 16, "n_layer": 1, "n_head": 4, "n_ctx": 8, "n_positions": 8},
    "bloom": TOKEN_IDS | {"hidden_size": 16, "n_layer": 1, "n_head": 4},
    "bert": WIDTHS | {"vocab_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 8},
    "mamba": STATE_SPACE,
    "mamba2": STATE_SPACE | {"num_heads": 4, "head_dim": 8, "n_groups": 2},
}
# The converter reads these keys, which published configs have and transformers no longer writes.
OLDER_SPELLINGS = {"gpt_neox": {"rotary_pct": 0.25}, "cohere2": {"rotary_pct": 1.0}}
FUSED = {"fuse_gate_up_exps": True, "fuse_qkv": True}  # options of the converter
WITH_SENTENCEPIECE = ("mistral", "gemma", "gemma2", "gemma3", "phi3")


def save_model(name, folder):
    torch.manual_seed(0)
    kind = name.partition("-")[0]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(MODELS[name])))
    auto = transformers.AutoModelForCausalLM
    if "bert" in kind:
        auto = transformers.AutoModel
    elif kind.endswith(("_vl", "4v")):
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config)
    for parameter in model.state_dict().values():
        parameter += 0.05 * torch.randn_like(parameter)  # norms and biases start out alike
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if kind in OLDER_SPELLINGS:
        written = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(written | OLDER_SPELLINGS[kind], indent=2))
    if kind in ("glm4_moe", "deepseek_v3", "qwen3_5_text"):
        add_draft_layer(folder / "model.safetensors", is_apart=kind == "qwen3_5_text")
    return type(model).__name__


def add_draft_layer(path, is_apart):
    """Published checkpoints hold a layer for multi-token prediction, which transformers lacks."""
    tensors = safetensors.torch.load_file(path)
    last = "model.layers.1." if is_apart else "model.layers.0."
    if is_apart:
        layer, stem, names = "mtp.layers.0.", "mtp.", ("fc", "pre_fc_norm_embedding")
        names += ("pre_fc_norm_hidden", "norm")
    else:
        layer = stem = "model.layers.1."
        names = "eh_proj", "enorm", "hnorm", "shared_head.norm"
    for key in [key for key in tensors if key.startswith(last)]:
        tensors[key.replace(last, layer)] = torch.randn_like(tensors[key])
    for name, shape in zip(names, [(16, 32), (16,), (16,), (16,)], strict=True):
        tensors[f"{stem}{name}.weight"] = torch.randn(shape).bfloat16()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def save_tokenizer(name, folder):
    if name in WITH_SENTENCEPIECE:
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["abc cab bad dab add cad"]),
            model_writer=model,
            model_type="bpe",
            vocab_size=14,
            normalization_rule_name="identity",
            minloglevel=2,
        )
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        (folder / "added_tokens.json").write_text(json.dumps({"<turn>": 14}))
        return
    if name == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcde", "##a", "##b", "ab", "##ab", "cd"]
        model = tokenizers.models.WordPiece({word: at for at, word in enumerate(words)})
        special = {f"{word[1:-1].lower()}_token": word for word in words[:4]}
    else:
        words = ["<pad>", "<s>", "</s>", *"abcdeĠ", "ab", "cd", "Ġa", "abcd"]
        merges = [("a", "b"), ("c", "d"), ("Ġ", "a"), ("ab", "cd")]
        vocabulary = {word: at for at, word in enumerate(words)}
        model = tokenizers.models.BPE(vocabulary, merges, byte_fallback="gemma4" in name)
        special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens([*special.values(), "<turn>"])
    if "gemma4" in name:
        tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
        tokenizer.add_tokens(["<one>", "<two>"])
    if "glm4" in name:  # its converter looks these up
        tokenizer.add_special_tokens(["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"])
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def convert(architecture, folder, out, kind="MOSTLY_F16", **options):
    import conversion
    import gguf

    converter = conversion.get_model_class(architecture)
    # It knows pre-tokenizers by a hash, and none of them is ours.
    converter.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    converter.no_mtp = folder.name in ("qwen3_next", "qwen3_5_moe_text")
    if folder.name in OLDER_SPELLINGS:
        options["hparams"] = json.loads((folder / "config.json").read_text())
    converter(folder, gguf.LlamaFileType[kind], out, **options).write()


def write(name):
    folder = HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    architecture = save_model(name, folder)
    save_tokenizer(name, folder)
    convert(architecture, folder, HERE / f"{name}.gguf")
    if name == "qwen3_5_moe_text":
        convert(architecture, folder, HERE / f"{name}.fused.gguf", **FUSED)


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for name in sys.argv[2:] or MODELS:
        write(name)
