"""Ports of MiniLM and SmolLM2 that share no names with the reference, each with one `--align`.

    python benchmarks/ports.py [--ports NAME ...] [--keep FOLDER]

Needs the `examples` extra, flax and onnxscript. Exits 1 unless every healthy port passes, and
every bug is blamed on its module, or on the innermost one around it that the port exposes.
"""

import argparse
import copy
import logging
import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import flax.linen as linen
import jax
import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from models import MODELS, F, computes, scaled, transposed

import tensordiff

HALVES = ("float32", "float16", "bfloat16")
WEIGHT_BUGS = {
    "healthy": (None, None),
    "transposed in layer 0": ("encoder.layer.0.attention.self.query", transposed),
    "transposed in layer 3": ("encoder.layer.3.attention.output.dense", transposed),
    "scale 1.10": ("encoder.layer.4.output.dense", scaled(1.10)),
}
SILU = {"wrong activation": ("encoder.layer.2.intermediate.intermediate_act_fn", computes(F.silu))}


def exported(dynamo, model, inputs, dtype, folder):
    path = folder.with_suffix(".onnx")
    model = model.to(getattr(torch, dtype))
    options = {"dynamo": dynamo, "input_names": list(inputs), "verbose": False}
    torch.onnx.export(Encoder(model).eval(), tuple(inputs.values()), path, **options)
    run_onnx(path, inputs, folder)


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, types, mask):
        return self.model(ids, mask, types).to_tuple()


def xenova(model, inputs, dtype, folder):
    """The published file, with whatever weights the bug has changed."""
    graph = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    healthy = load("MiniLM").state_dict()
    for name, value in model.state_dict().items():
        for tensor in graph.graph.initializer if not torch.equal(value, healthy[name]) else ():
            if np.array_equal(onnx.numpy_helper.to_array(tensor), healthy[name].numpy().T):
                tensor.CopyFrom(onnx.numpy_helper.from_array(value.numpy().T, tensor.name))
    onnx.save(graph, folder.with_suffix(".onnx"))
    run_onnx(folder.with_suffix(".onnx"), inputs, folder)


def run_onnx(path, inputs, folder):
    np.savez(folder.with_suffix(".npz"), **inputs)
    command = ["record", path, "--inputs", folder.with_suffix(".npz"), "--out", folder]
    subprocess.run([sys.executable, "-m", "tensordiff", *command], check=True, capture_output=True)


def in_flax(model, inputs, dtype, folder):
    weights = {name: value.numpy() for name, value in model.state_dict().items()}

    def dense(source, shape, **axes):
        kernel, bias = weights[f"{source}.weight"].T, weights[f"{source}.bias"]
        inits = {
            "kernel_init": lambda _, s, *a: kernel.reshape(s),
            "bias_init": lambda _, s, *a: bias.reshape(s),
        }
        return linen.DenseGeneral(shape, dtype=dtype, **inits, **axes)

    def norm(source):
        scale, bias = weights[f"{source}.weight"], weights[f"{source}.bias"]
        return linen.LayerNorm(1e-12, dtype, scale_init=lambda *_: scale, bias_init=lambda *_: bias)

    class Block(linen.Module):
        source: str

        @linen.compact
        def __call__(self, x, mask):
            at = f"{self.source}.attention"
            k, v, q = (
                dense(f"{at}.self.{name}", (12, 32))(x) for name in ("key", "value", "query")
            )
            heads = linen.dot_product_attention(q, k, v, mask=mask[:, None, None, :] > 0)
            x = norm(f"{at}.output.LayerNorm")(
                x + dense(f"{at}.output.dense", 384, axis=(-2, -1))(heads)
            )
            inner = dense(f"{self.source}.intermediate.dense", 1536)(x)
            inner = (
                jax.nn.silu(inner) if uses_silu(model, self.source) else jax.nn.gelu(inner, False)
            )
            return norm(f"{self.source}.output.LayerNorm")(
                x + dense(f"{self.source}.output.dense", 384)(inner)
            )

    class Port(linen.Module):
        @linen.compact
        def __call__(self, ids, mask):
            words, places, types = (
                weights[f"embeddings.{n}_embeddings.weight"]
                for n in ("word", "position", "token_type")
            )
            x = norm("embeddings.LayerNorm")(
                jax.numpy.take(words, ids, 0) + places[: ids.shape[1]] + types[0]
            )
            for layer in range(6):
                x = Block(f"encoder.layer.{layer}")(x, mask)
            return x, jax.numpy.tanh(dense("pooler.dense", 384)(x[:, 0]))

    port, given = Port(), (inputs["input_ids"].numpy(), inputs["attention_mask"].numpy())
    variables = port.init(jax.random.key(0), *given)
    with tensordiff.record(port, folder):
        jax.jit(port.apply)(variables, *given)


def uses_silu(model, layer):
    return model.get_submodule(f"{layer}.intermediate.intermediate_act_fn").forward is F.silu


def in_an_engine(model, inputs, dtype, folder):
    """Packed tokens, one product for q, k and v, and a few dumps under names of its own."""
    model, kept = model.to(getattr(torch, dtype)), inputs["attention_mask"].bool()
    ids, lengths = inputs["input_ids"][kept], kept.sum(1).tolist()
    positions = torch.cat([torch.arange(length) for length in lengths])
    tensordiff.dump({"tokens": ids, "positions": positions}, folder)
    x = model.embeddings(ids[None], torch.zeros_like(ids)[None], positions[None])[0]
    tensordiff.dump(x, folder, "embedded")
    for number, layer in enumerate(model.encoder.layer):
        own = layer.attention.self
        parts = own.query, own.key, own.value
        qkv = F.linear(x, torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts]))
        sequences = (s.view(-1, 3, 12, 32).permute(1, 2, 0, 3) for s in qkv.split(lengths))
        heads = torch.cat([F.scaled_dot_product_attention(*s).transpose(0, 1) for s in sequences])
        middle = layer.attention.output(heads.flatten(1), x)
        inner = layer.intermediate(middle)
        down = layer.output.dense(inner)
        x = layer.output.LayerNorm(middle + down)
        values = {"qkv": qkv, "ctx": heads, "mid": middle, "act": inner, "down": down, "out": x}
        tensordiff.dump(values, folder, f"blk{number}")
    tensordiff.dump(model.pooler(x[positions == 0][:, None]), folder, "pooled")


def decoding(model, inputs, dtype, folder):
    model, ids = model.to(getattr(torch, dtype)), inputs["input_ids"]
    if dtype != "float32":  # `to` has rounded the frequencies, which an engine would not
        model.model.rotary_emb.inv_freq = load("SmolLM2").model.rotary_emb.inv_freq
    with tensordiff.record(model, folder):
        cache = model(ids[:, :-5], logits_to_keep=1).past_key_values
        for token in ids[:, -5:].T:
            model(token[:, None], past_key_values=cache)


def stuck_position(module):
    forward = module.forward
    module.forward = lambda x, position_ids: forward(x, position_ids - position_ids.min())


def forgets_the_cache(module):
    forward = module.forward

    def forgetful(**kwargs):
        if kwargs["hidden_states"].shape[1] == 1:
            kwargs = {k: v for k, v in kwargs.items() if not isinstance(v, transformers.Cache)}
            kwargs["attention_mask"] = None
        return forward(**kwargs)

    module.forward = forgetful


DECODING_BUGS = {
    "healthy": (None, None),
    "position stays 0": ("model.rotary_emb", stuck_position),
    "one layer forgets its cache": ("model.layers.9.self_attn", forgets_the_cache),
    "transposed": ("model.layers.15.self_attn.o_proj", transposed),
}
PORTS = {
    "xenova": ("MiniLM", xenova, HALVES[:1], WEIGHT_BUGS),
    "legacy": ("MiniLM", partial(exported, False), HALVES[:2], WEIGHT_BUGS | SILU),
    "dynamo": ("MiniLM", partial(exported, True), HALVES[:2], WEIGHT_BUGS | SILU),
    "flax": ("MiniLM", in_flax, HALVES, WEIGHT_BUGS | SILU),
    "engine": ("MiniLM", in_an_engine, HALVES, WEIGHT_BUGS | SILU),
    "decoding": ("SmolLM2", decoding, HALVES, DECODING_BUGS),
}


def load(name):
    return MODELS[name].load(MODELS[name].name, torch.float32, "eager").eval()


def outcome(report, planted):
    blamed = report.first_divergence and report.first_divergence.module
    if report.ok:
        return "MISSED" if planted else "passes"
    if planted and blamed == planted:
        return "named"
    is_around = planted and blamed and planted.startswith(f"{blamed}.")
    return f"in {blamed}" if is_around else f"WRONG: {blamed}"


@torch.no_grad()
def try_port(name, folder):
    source, run, dtypes, bugs = PORTS[name]
    reference, inputs = load(source), MODELS[source].inputs(MODELS[source].name, 0)
    with tensordiff.record(reference, folder / "reference"):
        reference(**inputs)
    for number, (case, (planted, plant)) in enumerate(bugs.items()):
        cells = []
        for dtype in dtypes:
            model, port = copy.deepcopy(reference), folder / f"{dtype}-{number}"
            if planted:
                plant(model.get_submodule(planted))
            run(model, inputs, dtype, port)
            lacks_pooler = name == "xenova"
            report = tensordiff.compare(
                expected=folder / "reference", actual=port, align=True, allow_missing=lacks_pooler
            )
            cells.append(outcome(report, planted))
        yield f"| {name} | {case} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ports", nargs="+", choices=PORTS, default=list(PORTS))
    parser.add_argument("--keep", type=Path, help="a folder for the recordings")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"| Port | Case | {' | '.join(HALVES)} |\n" + "|---" * 5 + "|")
    wrong = False
    for name in args.ports:
        with tempfile.TemporaryDirectory() as folder:
            for row in try_port(name, Path(folder)):
                print(row, flush=True)
                wrong |= "WRONG" in row or "MISSED" in row
            if args.keep:
                shutil.copytree(folder, args.keep / name, ignore=shutil.ignore_patterns("*.onnx*"))
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
