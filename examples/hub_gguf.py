"""SmolLM2-135M against a quantized GGUF written from it: which tensors does it hurt most?"""

from pathlib import Path

import gguf
from common import run, scratch_folder
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

original = hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30)
TYPES = gguf.GGMLQuantizationType

with scratch_folder():
    Path("model.safetensors").symlink_to(original)
    writer = gguf.GGUFWriter("model.gguf", "llama")
    for key, tensor in load_file(original).items():
        kind = TYPES.F32 if tensor.ndim == 1 else TYPES.Q4_0 if "mlp" in key else TYPES.Q8_0
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = "--auto-pair --tensors-only --ignore-dtype --sort rel-l2"
    run(f"tensordiff compare model.safetensors model.gguf {options}", expect=1)
