"""all-MiniLM-L6-v2 against its ONNX export, whose matrices are renamed and transposed."""

from pathlib import Path

from common import run, scratch_folder
from huggingface_hub import hf_hub_download

weights = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
export = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

with scratch_folder():
    Path("model.safetensors").symlink_to(weights)
    Path("model.onnx").symlink_to(export)
    run("tensordiff compare model.safetensors model.onnx", expect=1)
    # The export has no pooler, and its graph has constants, such as shapes, that are no weights.
    run("tensordiff compare model.safetensors model.onnx --auto-pair --allow-unexpected", expect=1)
