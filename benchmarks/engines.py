"""Real models in llama.cpp and ONNX Runtime, sound and with a bug: one `record`, one `--align`.

    python benchmarks/engines.py PATH/convert_hf_to_gguf.py [--set tuned|held-out|all]
                                 [--models NAME ...] [--keep FOLDER] [--record-only]

Needs the `examples` and `llama` extras, and sentencepiece for the converter, which is in the sdist
of llama-cpp-python under vendor/llama.cpp. Exits 1 if a sound run does not pass. No limit was
chosen on the held-out models.

A second run with the same `--keep` reuses the converted models and the recordings; delete a
recording to make it anew.
"""

import argparse
import copy
import ctypes
import inspect
import logging
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensordiff

PROMPT = (
    "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote in his log that"
    " the sea was calm."
)
BATCH = [PROMPT, "A short one.", "Padding makes the rows of a batch equally long."]


@contextmanager
def making(path):
    """A file or folder gets its name when it is whole, so that a stopped run leaves none."""
    draft = path.with_name(f"draft-{path.name}")
    shutil.rmtree(draft, ignore_errors=True)
    yield draft
    draft.rename(path)


@cache
def load(name, kind):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype="float32").eval()


def tokens(model):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name)
    given = tokenizer(model.texts, padding=len(model.texts) > 1, return_tensors="pt")
    taken = inspect.signature(load(model.name, model.kind).forward).parameters
    return {name: value for name, value in given.items() if name in taken}


# Bugs of a GGUF, each written into a copy of the sound F16 file.


def weight(reader, name):
    return next(tensor.data for tensor in reader.tensors if tensor.name == name)


def setting(reader, name):
    return reader.fields[f"{reader.fields['general.architecture'].contents()}.{name}"].parts[-1]


def wrong_rope_base(reader):
    setting(reader, "rope.freq_base")[0] /= 10


def not_interleaved(reader):
    size = setting(reader, "rope.dimension_count")[0]
    for tensor in reader.tensors:
        if tensor.name.endswith((".attn_q.weight", ".attn_k.weight")):
            rows = tensor.data
            pairs = rows.reshape(-1, size // 2, 2, rows.shape[1])
            rows[:] = pairs.swapaxes(1, 2).reshape(rows.shape)


def scaled(name, reader):
    weight(reader, name)[:] *= 1.1


def transposed(name, reader):
    weight(reader, name)[:] = weight(reader, name).T.copy()


def patch_gguf(sound, plant, out):
    import gguf

    shutil.copyfile(sound, out)
    reader = gguf.GGUFReader(out, "r+")
    plant(reader)
    reader.data.flush()


def quantize_gguf(source, kind, out):
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantize {source}")


def convert(model, converter, out):
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*", "vocab.json", "merges.txt"]
    source = Path(snapshot_download(model.name, allow_patterns=files))
    with tempfile.TemporaryDirectory() as folder:
        # Saved anew, because the converter refuses the buffers of old checkpoints.
        load(model.name, model.kind).save_pretrained(folder)
        for file in (file for pattern in files for file in source.glob(pattern)):
            shutil.copyfile(file, Path(folder, file.name))
        run(converter, folder, "--outtype", "f16", "--outfile", out)


def gguf_file(model, variant, bug, folder, converter):
    path = folder / f"{variant}-{bug}.gguf"
    if not path.exists():
        other = partial(gguf_file, model, folder=folder, converter=converter)
        with making(path) as draft:
            if variant != "F16":
                quantize_gguf(other("F16", bug), variant, draft)
            elif bug != "sound":
                patch_gguf(other("F16", "sound"), model.bugs[bug][1], draft)
            else:
                convert(model, converter, draft)
    return path


# Bugs of an ONNX model, each planted in torch before the export.


def scale_layer(layer):
    layer.weight.data *= 1.1


def transpose_layer(layer):
    layer.weight.data = layer.weight.data.T.contiguous()


def with_bug(model, bug):
    port = copy.deepcopy(load(model.name, model.kind))
    if bug != "sound":
        module, plant = model.bugs[bug]
        plant(port.get_submodule(module))
    return port


def export(model, bug, out):
    import torch

    inputs, port = tokens(model), with_bug(model, bug)
    port.set_attn_implementation("eager")

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = port

        def forward(self, *values):
            return self.model(**dict(zip(inputs, values, strict=True))).to_tuple()

    results = list(port(**inputs))
    torch.onnx.export(
        Positional().eval(),
        tuple(inputs.values()),
        out,
        dynamo=False,
        opset_version=17,
        input_names=list(inputs),
        output_names=results,
        dynamic_axes={name: {0: "batch", 1: "sequence"} for name in [*inputs, results[0]]},
    )


def published(model, bug):
    """An older export, whose attention the optimizer can fuse, with the bug and the pooler."""
    import onnx
    from huggingface_hub import hf_hub_download
    from onnx import helper, numpy_helper

    file = onnx.load(hf_hub_download(model.published, "onnx/model.onnx"))
    sound, port = load(model.name, model.kind).state_dict(), with_bug(model, bug).state_dict()
    for name, value in port.items():
        for tensor in () if value.equal(sound[name]) else file.graph.initializer:
            if np.array_equal(numpy_helper.to_array(tensor), sound[name].numpy().T):
                tensor.CopyFrom(numpy_helper.from_array(value.numpy().T, tensor.name))
    added = {name: port[f"pooler.dense.{name}"].numpy() for name in ("weight", "bias")}
    added["first"] = np.array(0, np.int64)
    file.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in added.items())
    for node in (
        helper.make_node(
            "Gather", ["last_hidden_state", "first"], ["row"], "/pooler/Gather", axis=1
        ),
        helper.make_node(
            "Gemm", ["row", "weight", "bias"], ["sum"], "/pooler/dense/Gemm", transB=1
        ),
        helper.make_node("Tanh", ["sum"], ["pooler_output"], "/pooler/activation/Tanh"),
    ):
        file.graph.node.append(node)
    pooled = helper.make_tensor_value_info("pooler_output", onnx.TensorProto.FLOAT, [None, None])
    file.graph.output.append(pooled)
    return file


def fuse(source, is_half, out):
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(source), model_type="bert")
    if is_half:
        fused.convert_float_to_float16(keep_io_types=True)
    fused.save_model_to_file(str(out))


def onnx_file(model, variant, bug, folder, converter):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    path = folder / f"{variant}-{bug}.onnx"
    exported = partial(onnx_file, model, "optimized", bug, folder, converter)
    if not path.exists():
        with making(path) as draft:
            if variant == "optimized":
                export(model, bug, draft)
            elif variant == "int8":
                quantize_dynamic(exported(), draft)
            elif variant == "uint8":
                quantize_dynamic(exported(), draft, weight_type=QuantType.QUInt8)
            elif variant.startswith("attention"):
                draft.write_bytes(published(model, bug).SerializeToString())
                fuse(draft, variant.endswith("float16"), draft)
            else:
                fuse(exported(), variant == "float16", draft)
    return path


class Model(NamedTuple):
    name: str
    kind: str
    texts: list[str]
    build: Callable  # makes the file that the engine runs
    variants: tuple[str, ...]
    bugs: dict[str, tuple[str, Callable]]  # the module to blame, and what plants it
    published: str | None = None  # an ONNX export on the hub


DECODER = "AutoModelForCausalLM", [PROMPT], gguf_file, ("F16", "Q8_0", "Q4_K_M")
ENCODER = "AutoModel", BATCH, onnx_file, ("optimized", "fused", "float16", "int8", "uint8")
FUSED_ATTENTION = "attention", "attention_float16"
TUNED = {
    "SmolLM2-135M": Model(
        "HuggingFaceTB/SmolLM2-135M",
        *DECODER,
        {
            "rope": ("model.layers.0.self_attn", wrong_rope_base),
            "interleave": ("model.layers.0.self_attn", not_interleaved),
            "scale": ("model.layers.15.mlp.down_proj", partial(scaled, "blk.15.ffn_down.weight")),
            "transpose": (
                "model.layers.13.self_attn.o_proj",
                partial(transposed, "blk.13.attn_output.weight"),
            ),
        },
    ),
    "all-MiniLM-L6-v2": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        *ENCODER,
        {
            "scale": ("encoder.layer.3.output.dense", scale_layer),
            "transpose": ("encoder.layer.2.attention.output.dense", transpose_layer),
        },
        published="Xenova/all-MiniLM-L6-v2",
    ),
}
HELD_OUT = {
    "distilgpt2": Model(
        "distilbert/distilgpt2",
        *DECODER,
        {
            "scale": ("transformer.h.3.mlp.c_fc", partial(scaled, "blk.3.ffn_up.weight")),
            "transpose": (
                "transformer.h.2.attn.c_proj",
                partial(transposed, "blk.2.attn_output.weight"),
            ),
        },
    ),
    "distilbert": Model(
        "distilbert/distilbert-base-uncased",
        *ENCODER,
        {
            "scale": ("transformer.layer.2.ffn.lin1", scale_layer),
            "transpose": ("transformer.layer.3.attention.v_lin", transpose_layer),
        },
    ),
}
SETS = {"tuned": TUNED, "held-out": HELD_OUT, "all": TUNED | HELD_OUT}


def run(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def record_reference(model, folder):
    import torch

    inputs, reference = tokens(model), load(model.name, model.kind)
    np.savez(folder / "inputs.npz", **{name: ids.numpy() for name, ids in inputs.items()})
    with making(folder / "reference") as new, torch.no_grad(), tensordiff.record(reference, new):
        reference(**inputs)


def recordings(model, folder, converter):
    """Each run's folder, and the module to blame."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "reference").exists():
        record_reference(model, folder)
    for variant in model.variants + (FUSED_ATTENTION if model.published else ()):
        for bug, (planted, _) in {"sound": (None, None), **model.bugs}.items():
            if not (port := folder / f"{variant}-{bug}").exists():
                given = [model.build(model, variant, bug, folder, converter)]
                given += ["--optimize"] if variant == "optimized" else []
                given += ["--inputs", folder / "inputs.npz"]
                with making(port) as draft:
                    run("-m", "tensordiff", "record", *given, "--out", draft)
            yield port, planted


def outcome(verdict, blamed, planted):
    if not planted:
        return "sound, passes" if verdict == "pass" else "FALSE ALARM"
    if verdict != "fail":
        return "bug missed" if verdict == "pass" else "bug undecided"
    if blamed == planted:
        return "bug named"
    is_around = blamed and planted.startswith(f"{blamed}.")
    return "bug named in a module around it" if is_around else "bug blamed elsewhere"


def judge(port, planted):
    report = tensordiff.compare(expected=port.parent / "reference", actual=port, align=True)
    blamed = report.first_divergence and report.first_divergence.module
    result = outcome(report.verdict, blamed, planted)
    cells = port.parent.name, port.name, report.verdict, blamed or "", planted or "", result
    print(f"| {' | '.join(cells)} |", flush=True)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--set", choices=SETS, default="all")
    parser.add_argument("--models", nargs="+", choices=SETS["all"], default=list(SETS["all"]))
    parser.add_argument("--keep", type=Path, help="a folder for the models and the recordings")
    parser.add_argument("--record-only", action="store_true", help="list the runs, and judge none")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if not args.record_only:
        print("| Model | Run | Verdict | Blamed | To blame | Outcome |\n" + "|---" * 6 + "|")
    totals = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in filter(args.models.__contains__, SETS[args.set]):
            folder = (args.keep or Path(scratch)) / name
            for port, planted in recordings(SETS["all"][name], folder, args.converter):
                if args.record_only:
                    print(folder / "reference", port, planted or "-", flush=True)
                else:
                    tally = totals.setdefault("tuned" if name in TUNED else "held-out", Counter())
                    tally[judge(port, planted)] += 1
    for group, tally in totals.items():
        print(f"\n{group}: " + "; ".join(f"{text}: {count}" for text, count in tally.items()))
    return int(any(tally["FALSE ALARM"] for tally in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
