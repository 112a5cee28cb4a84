"""Records all-MiniLM-L6-v2 in ONNX Runtime at fp32 and fp16, and traces one against the other."""

from pathlib import Path

import numpy as np
import onnx
from common import run, scratch_folder
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import AutoTokenizer

NAME = "Xenova/all-MiniLM-L6-v2"
export = hf_hub_download(NAME, "onnx/model.onnx")
texts = ["The fp16 model should say the same as the fp32 one.", "Does it?"]
inputs = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="np")

with scratch_folder():
    Path("model.onnx").symlink_to(export)
    np.savez("inputs.npz", **inputs)
    half = convert_float_to_float16(onnx.load(export))
    onnx.save(half, "model_fp16.onnx")
    run("tensordiff record model.onnx --inputs inputs.npz --out fp32", expect=0)
    run("tensordiff record model_fp16.onnx --inputs inputs.npz --out fp16", expect=0)
    run("tensordiff compare fp32 fp16 --trace", expect=0)

    # Now with one element of one bias damaged.
    bias = next(t for t in half.graph.initializer if t.name == "encoder.layer.3.output.dense.bias")
    values = onnx.numpy_helper.to_array(bias).copy()
    values[5] += 3
    bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    onnx.save(half, "broken.onnx")
    run("tensordiff record broken.onnx --inputs inputs.npz --out broken", expect=0)
    run("tensordiff compare fp32 broken --trace", expect=1)
