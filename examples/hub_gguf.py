"""SmolLM2-135M against quantized GGUFs written from it: a sound one, and one with four faults."""

import json
from pathlib import Path

import gguf
from common import run, scratch_folder
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M"
TYPES = gguf.GGMLQuantizationType


def converted(config):
    """The tensors under llama.cpp's names, in its layout."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for key, tensor in load_file("source/model.safetensors").items():
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            half_a_head = config["hidden_size"] // config["num_attention_heads"] // 2
            tensor = tensor.unflatten(0, (-1, 2, half_a_head)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(key, try_suffixes=[".weight"])] = tensor.float().numpy()
    return tensors


def write(path, tensors, config):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    for name, values in tensors.items():
        kind = TYPES.F32 if values.ndim == 1 else TYPES.Q4_0 if "ffn" in name else TYPES.Q8_0
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


with scratch_folder():
    Path("source").mkdir()
    for name in ("model.safetensors", "config.json"):
        Path("source", name).symlink_to(hf_hub_download(MODEL, name))
    config = json.loads(Path("source/config.json").read_text())
    tensors = converted(config)
    write("sound.gguf", tensors, config)
    run("tensordiff compare source sound.gguf --dequantize --auto-pair", expect=0)

    plain_q = load_file("source/model.safetensors")["model.layers.3.self_attn.q_proj.weight"]
    tensors["blk.3.attn_q.weight"] = plain_q.float().numpy()
    gate, up = "blk.7.ffn_gate.weight", "blk.7.ffn_up.weight"
    tensors[gate], tensors[up] = tensors[up], tensors[gate]
    tensors["blk.20.ffn_down.weight"][100, 64:96] = 0
    write("faulty.gguf", tensors, {**config, "rope_theta": 10_000})
    run("tensordiff compare source faulty.gguf --dequantize --auto-pair", expect=1)
