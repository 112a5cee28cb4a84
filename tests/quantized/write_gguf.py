"""Writes gguf/ with llama.cpp's own quantizer: one small tensor of each type, and their source.

python write_gguf.py PATH/TO/libggml-base.so
"""

import ctypes
import sys
from pathlib import Path

import gguf
import numpy as np

HERE = Path(__file__).parent / "gguf"
NEAREST = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4")
TYPES = (*NEAREST, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ3_S")


def quantized(library, weight, kind, importances):
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.empty((len(weight), weight.shape[1] // length * size), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (weight, blocks)]
    extents = map(ctypes.c_int64, (0, *weight.shape))
    weighting = None if importances is None else ctypes.c_void_p(importances.ctypes.data)
    library.ggml_quantize_chunk(int(kind), *pointers, *extents, weighting)
    return blocks


def write(library, name, weight, importances):
    writer = gguf.GGUFWriter(HERE / f"{name}.gguf", "llama")
    if importances is not None:
        writer.add_string("quantize.imatrix.file", "imatrix.gguf")
    for kind in map(gguf.GGMLQuantizationType.__getitem__, TYPES):
        writer.add_tensor(kind.name, quantized(library, weight, kind, importances), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    HERE.mkdir(exist_ok=True)
    generator, library = np.random.default_rng(0), ctypes.CDLL(sys.argv[1])
    weight = (0.02 * generator.standard_t(8, (16, 512))).astype(np.float16)
    np.save(HERE / "source.npy", weight)
    write(library, "plain", weight.astype(np.float32), None)
    importances = np.exp(2 * generator.standard_normal(512)).astype(np.float32)
    write(library, "imatrix", weight.astype(np.float32), importances)
