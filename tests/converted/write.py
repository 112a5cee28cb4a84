"""Writes tiny models, and their GGUFs with llama.cpp's own converter.

    python write.py PATH_TO_LLAMA_CPP

Made with transformers 5.21, and the llama.cpp in llama-cpp-python 0.3.38.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent
SIZES = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": {**SIZES, "rope_parameters": LLAMA_3, "max_position_embeddings": 65536},
    "mistral": SIZES,
    "mixtral": {**SIZES, "num_local_experts": 3},
    "qwen2": SIZES,
    "qwen2_moe": {**SIZES, **EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {**SIZES, **EXPERTS},
    "gemma": SIZES,
    "gemma2": SIZES,
    "gemma3_text": SIZES,
    "gpt2": {"vocab_size": 16, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_ctx": 8, "n_inner": 32},
    "olmo2": SIZES,
}


def save_model(kind, folder):
    torch.manual_seed(0)
    settings = {"n_positions": 8} if kind == "gpt2" else {}
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # norms and biases start out alike
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    return model.__class__.__name__


def convert(architecture, folder, out):
    import conversion
    import gguf

    converter = conversion.get_model_class(architecture)
    converter.set_vocab = lambda self: None  # these models have no tokenizer
    words = folder / "tokenizer.json"  # by which Gemma 3's embedding is cut to size
    words.write_text(
        json.dumps({"model": {"vocab": {n: n for n in range(16)}}, "added_tokens": []})
    )
    converter(folder, gguf.LlamaFileType.MOSTLY_F16, out).write()
    words.unlink()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for kind in MODELS:
        convert(save_model(kind, HERE / kind), HERE / kind, HERE / f"{kind}.gguf")
