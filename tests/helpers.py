"""Fixtures written by the real libraries, and short ways to ask about a report."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import h5py
import ml_dtypes
import numpy as np
import onnx
import safetensors.torch
import torch

import tensordiff

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "tensordiff"]


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def compare(expected, actual, **options):
    return tensordiff.compare(expected=expected, actual=actual, **options)


def only(expected, actual, **options):
    (entry,) = compare(expected, actual, **options).entries
    return entry


def statuses(report):
    return {entry.key: entry.status for entry in report.entries}


def by_key(report):
    return {entry.key: entry for entry in report.entries}


def kinds(entry):
    return [finding.kind for finding in entry.findings]


def process(*args, **settings):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **settings)


def config(text, name="rules.toml"):
    Path(name).write_text(text)
    return name


def placed(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def to_torch(array):
    """Keeps the strides, and the types that only ml_dtypes gives NumPy."""
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def save_safetensors(arrays, path):
    tensors = {key: to_torch(array).contiguous().clone() for key, array in arrays.items()}
    safetensors.torch.save_file(tensors, placed(path))
    return str(path)


def save_torch(arrays, path, **options):
    torch.save({key: to_torch(array) for key, array in arrays.items()}, placed(path), **options)
    return str(path)


def save_npz(arrays, path, save=np.savez):
    save(placed(path), **arrays)
    return str(path)


def save_each(arrays, folder, suffix, save):
    for key, array in arrays.items():
        save(placed(f"{folder}/{key}{suffix}"), array)
    return str(folder)


def save_indexed(arrays, folder, save, name):
    files = {key: f"part-{n % 2}.{name.partition('.')[2]}" for n, key in enumerate(arrays)}
    for file in set(files.values()):
        save({key: arrays[key] for key in arrays if files[key] == file}, f"{folder}/{file}")
    Path(folder, f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    return str(folder)


def save_onnx(arrays, path, **options):
    initializers = [onnx.numpy_helper.from_array(array, key) for key, array in arrays.items()]
    graph = onnx.helper.make_graph([], "weights", [], [], initializers)
    onnx.save(onnx.helper.make_model(graph), placed(path), **options)
    return str(path)


def save_proto(path, array, typed=False):
    proto = onnx.numpy_helper.from_array(array, "x")
    if typed:
        proto = onnx.helper.make_tensor("x", proto.data_type, array.shape, array.reshape(-1))
    onnx.save_tensor(proto, path, "protobuf")


def save_hdf5(arrays, path, **options):
    with h5py.File(placed(path), "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **(options if array.size > 1 else {}))
    return str(path)


def save_gguf(arrays, path, types=None, **options):
    writer = gguf.GGUFWriter(placed(path), "llama", **options)
    for key, array in arrays.items():
        kind = (types or {}).get(key)
        data = gguf.quantize(array, kind) if kind else np.ascontiguousarray(array)
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def save_distributed(arrays, folder):
    import warnings

    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({k: to_torch(v) for k, v in arrays.items()}, checkpoint_id=folder, no_dist=True)
    return folder


def save_recording(arrays, folder):
    tensordiff.dump(arrays, folder)
    return folder


def save_oneflow(path, array):
    """OneFlow has no wheel for this Python, so this follows its documented layout."""
    names = {"float32": "Float", "float64": "Double", "uint8": "UInt8"}
    kind = names.get(array.dtype.name, array.dtype.name.capitalize())
    dims = "".join(f"  dim: {extent}\n" for extent in array.shape)
    Path(path).write_bytes(array.tobytes())
    Path(path).with_name("meta").write_text(f"shape {{\n{dims}}}\ndata_type: k{kind}\n")


SIGNED = ["float16", "float32", "float64", "int8", "int16", "int32", "int64"]
NUMPY = [*SIGNED, "bool", "uint8", "uint16", "uint32", "uint64", "complex64", "complex128"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
TORCH = [*NUMPY, "bfloat16", *FLOAT8]
SAFETENSORS = [name for name in TORCH if name != "complex128"]
LEGACY = [*SIGNED, "bool", "uint8", "complex64", "complex128", "bfloat16"]
ONNX = [*TORCH, "int4", "uint4", "int2", "float4_e2m1fn"]

# For each format: how to write a dict of arrays under a name, and the dtypes that it holds.
FORMATS = {
    "safetensors": (lambda a, n: save_safetensors(a, f"{n}.safetensors"), SAFETENSORS),
    "torch": (lambda a, n: save_torch(a, f"{n}.pt"), TORCH),
    "legacy": (
        lambda a, n: save_torch(a, f"{n}.pth", _use_new_zipfile_serialization=False),
        LEGACY,
    ),
    "pickled arrays": (
        lambda a, n: torch.save(a, f"{n}.ckpt") or f"{n}.ckpt",
        [*NUMPY, "bfloat16"],
    ),
    "npz": (lambda a, n: save_npz(a, f"{n}.npz"), NUMPY),
    "deflated npz": (lambda a, n: save_npz(a, f"{n}.npz", np.savez_compressed), NUMPY),
    "npy": (lambda a, n: save_each(a, n, ".npy", np.save), NUMPY),
    "big-endian npy": (
        lambda a, n: save_each(
            a, n, ".npy", lambda p, x: np.save(p, x.astype(x.dtype.newbyteorder(">")))
        ),
        NUMPY,
    ),
    "safetensors index": (
        lambda a, n: save_indexed(a, n, save_safetensors, "model.safetensors"),
        SAFETENSORS,
    ),
    "bin index": (lambda a, n: save_indexed(a, n, save_torch, "pytorch_model.bin"), TORCH),
    "onnx": (lambda a, n: save_onnx(a, f"{n}.onnx"), ONNX),
    "onnx external": (
        lambda a, n: (
            save_onnx(
                a, f"{n}/model.onnx", save_as_external_data=True, size_threshold=0, location="data"
            )
            and n
        ),
        ONNX,
    ),
    "tensorproto": (lambda a, n: save_each(a, n, ".tensorproto", save_proto), ONNX),
    "typed tensorproto": (
        lambda a, n: save_each(a, n, ".pb", lambda p, x: save_proto(p, x, True)),
        ONNX,
    ),
    "oneflow": (lambda a, n: save_each(a, n, "/out", save_oneflow), [*SIGNED, "uint8", "bool"]),
    "distributed": (save_distributed, TORCH),
    "recording": (save_recording, TORCH),
    "hdf5": (lambda a, n: save_hdf5(a, f"{n}.h5"), NUMPY),
    "gzip hdf5": (lambda a, n: save_hdf5(a, f"{n}.h5", compression="gzip"), NUMPY),
    "gguf": (lambda a, n: save_gguf(a, f"{n}.gguf"), SIGNED),
}


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))
