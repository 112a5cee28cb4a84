"""Copies of the converted models, to plant faults in. The gguf package reads and writes them."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch

HERE = Path(__file__).parent
FILES = sorted(path.stem for path in HERE.glob("*.gguf"))
WITH_A_TOWER = ("gemma3", "glm4v", "qwen2_5_vl", "qwen3_vl")
TEXT_ONLY = [name for name in FILES if name not in WITH_A_TOWER]


class Converted:
    """A source in the folder `source`, and its GGUF's `fields` and `tensors` as dicts."""

    def __init__(self, name):
        shutil.rmtree("source", ignore_errors=True)
        shutil.copytree(HERE / name.partition(".")[0], "source")
        reader = gguf.GGUFReader(HERE / f"{name}.gguf")
        stored = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self.fields = {key: field.contents() for key, field in stored.items()}
        self.tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        self.architecture = self.fields.pop("general.architecture")
        self.weights = safetensors.torch.load_file("source/model.safetensors")

    def weight(self, ending):
        (key,) = [key for key in self.weights if key.endswith(ending)]
        return self.weights[key].float().numpy()

    def save_weights(self, weights):
        copies = {key: torch.as_tensor(value).clone() for key, value in weights.items()}
        safetensors.torch.save_file(copies, "source/model.safetensors")

    def configure(self, file="config.json", without=(), **settings):
        path = Path("source", file)
        written = json.loads(path.read_text()) if path.exists() else {}
        kept = {name: value for name, value in written.items() if name not in without}
        path.write_text(json.dumps(kept | settings))

    def rename_architecture(self, name):
        old, self.architecture = f"{self.architecture}.", name
        self.fields = {
            f"{name}.{key.removeprefix(old)}" if key.startswith(old) else key: value
            for key, value in self.fields.items()
        }

    def save(self, path="model.gguf"):
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.fields.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(tensor))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path
