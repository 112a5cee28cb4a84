"""Writes the recordings of a tiny random Llama: in torch, and in the real llama.cpp.

    python write.py PATH_TO_LLAMA_CPP

Made with transformers 5.27, and llama-cpp-python 0.3.38 with the llama.cpp of its sdist.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import tensordiff

HERE = Path(__file__).parent
IDS = [[1, 17, 5, 40, 23, 9, 31, 12]]
CONFIG = {
    "vocab_size": 48,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # at the default, attention is flat and hides the positions
}
# The type of the weights, and what the conversion gets wrong.
RUNS = {
    "f16": ("F16", {}),
    "f16_wrong_rope_base": ("F16", {"rope_base": 1000.0}),
    "f16_not_interleaved": ("F16", {"interleaves": False}),
    "q8_0": ("Q8_0", {}),
}


def tiny_llama():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)  # norms start out alike
    return model.eval()


def convert(folder, out, kind, rope_base=None, interleaves=True):
    import conversion
    import gguf

    converter = conversion.get_model_class("LlamaForCausalLM")(
        folder, gguf.LlamaFileType[f"MOSTLY_{kind}"], out
    )
    converter.set_vocab = lambda: converter.gguf_writer.add_tokenizer_model("none")
    converter.undo_permute = interleaves
    if rope_base:
        converter.rope_parameters["rope_theta"] = rope_base
    converter.write()


def main(scratch):
    for name in ("reference", *RUNS):
        shutil.rmtree(HERE / name, ignore_errors=True)
    model, inputs = tiny_llama(), scratch / "inputs.npz"
    with torch.no_grad(), tensordiff.record(model, HERE / "reference"):
        model(input_ids=torch.tensor(IDS))
    model.save_pretrained(scratch / "model")
    np.savez(inputs, input_ids=IDS)
    for name, (kind, mistakes) in RUNS.items():
        convert(scratch / "model", port := scratch / f"{name}.gguf", kind, **mistakes)
        command = ["tensordiff", "record", port, "--inputs", inputs, "--out", HERE / name]
        subprocess.run([sys.executable, "-m", *command], check=True)


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
