"""Plants bugs in real models, and counts how often `--trace` names the right module.

    python benchmarks/planted_bugs.py [--models NAME ...]

Needs the `examples` extra, and downloads about 1 GB of models. Each run is compared with a
healthy float32 run of the same input. Exits 1 on a false alarm.
"""

import argparse
import copy
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import tensordiff

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PROMPTS = (
    "The lighthouse keeper climbed the stairs every evening, although no ship had passed in years.",
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n",
    "In 1912, 37 of the 214 delegates voted against; why? Nobody who was there ever said.",
)


def transposed(module):
    module.weight.data = module.weight.data.transpose(-1, -2).contiguous()


def scaled(factor):
    def plant(module):
        for parameter in module.parameters():
            parameter.data = parameter.data * factor

    return plant


def computes(function):
    return lambda module: setattr(module, "forward", function)


def norm_eps(eps):
    return lambda module: setattr(
        module, "eps" if hasattr(module, "eps") else "variance_epsilon", eps
    )


def rotary_theta(module):
    half = len(module.inv_freq)
    module.inv_freq = 10_000.0 ** -(torch.arange(half) / half)


def unmasked(module):
    forward = module.forward

    def without_mask(*args, attention_mask, **kwargs):
        return forward(*args, attention_mask=torch.zeros_like(attention_mask), **kwargs)

    module.forward = without_mask


def bugs(linear, square, activation, wrong_activation, norm, eps, **more):
    """Each bug's name, with the module that gets it and what is done there."""
    return {
        "transposed weight": (square, transposed),
        "wrong activation": (activation, computes(wrong_activation)),
        **{name.replace("_", " "): bug for name, bug in more.items()},
        "scale 1.10": (linear, scaled(1.10)),
        "scale 1.02": (linear, scaled(1.02)),
        f"norm eps {eps:g}": (norm, norm_eps(eps)),
    }


class TimmResNet18:
    """timm's weights in the ResNet of transformers, which saves installing timm."""

    NAMES = (
        (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
        (r"^layer(\d)\.", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers."),
        (r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}"),
        (r"downsample\.(\d)", lambda found: f"shortcut.{('conv', 'bn')[int(found[1])]}"),
        (r"\.conv\.", ".convolution."),
        (r"\.bn\.", ".normalization."),
        (r"^fc", "classifier.1"),
    )

    @classmethod
    def from_pretrained(cls, name, dtype, attn_implementation):
        shape = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
        config = transformers.ResNetConfig(layer_type="basic", **shape)
        model = transformers.ResNetForImageClassification(config)
        weights = load_file(hf_hub_download(name, "model.safetensors"))
        for pattern, text in cls.NAMES:
            weights = {re.sub(pattern, text, key): value for key, value in weights.items()}
        model.load_state_dict(weights)
        return model.to(dtype)


F = torch.nn.functional
STAGE = "resnet.encoder.stages.2.layers.1.layer"
RESNET_BUGS = bugs(
    *(f"{STAGE}.0.convolution", f"{STAGE}.1.convolution"),
    *(f"{STAGE}.0.activation", F.silu, f"{STAGE}.0.normalization", 1e-3),
)
MODELS = {
    "distilbert/distilgpt2": (
        transformers.AutoModelForCausalLM,
        bugs(
            *("transformer.h.2.mlp.c_fc", "transformer.h.3.attn.c_proj"),
            *("transformer.h.2.mlp.act", F.silu, "transformer.h.0.ln_1", 1e-6),
            no_causal_mask=("transformer.h.4.attn", unmasked),
            erf_for_tanh_GELU=("transformer.h.2.mlp.act", computes(F.gelu)),
        ),
    ),
    "HuggingFaceTB/SmolLM2-135M": (
        transformers.AutoModelForCausalLM,
        bugs(
            *("model.layers.20.mlp.up_proj", "model.layers.15.self_attn.o_proj"),
            *("model.layers.10.mlp.act_fn", F.gelu, "model.layers.0.input_layernorm", 1e-6),
            no_causal_mask=("model.layers.12.self_attn", unmasked),
            rotary_theta=("model.rotary_emb", rotary_theta),
        ),
    ),
    "sentence-transformers/all-MiniLM-L6-v2": (
        transformers.AutoModel,
        bugs(
            *("encoder.layer.4.output.dense", "encoder.layer.3.attention.self.query"),
            *("encoder.layer.2.intermediate.intermediate_act_fn", F.silu),
            *("embeddings.LayerNorm", 1e-5),
            no_padding_mask=("encoder.layer.1.attention.self", unmasked),
        ),
    ),
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, RESNET_BUGS),
    "timm/resnet18.a1_in1k": (TimmResNet18, RESNET_BUGS),
}


def image(seed):
    """Random, with detail at every scale as in a photograph."""
    generator = torch.Generator().manual_seed(seed)
    layers = (torch.randn(1, 3, side, side, generator=generator) for side in (4, 8, 16, 32, 128))
    return sum(F.interpolate(layer, 128, mode="bicubic") for layer in layers) / 2


def inputs_for(name):
    if "resnet" in name:
        return [{"pixel_values": image(seed)} for seed in range(3)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if "MiniLM" in name:
        return [dict(tokenizer([p, p[:30]], padding=True, return_tensors="pt")) for p in PROMPTS]
    return [dict(tokenizer(p, return_tensors="pt"), use_cache=False) for p in PROMPTS]


def record(model, inputs, folder):
    shutil.rmtree(folder, ignore_errors=True)
    cast = {k: v.to(model.dtype) if k == "pixel_values" else v for k, v in inputs.items()}
    with torch.no_grad(), tensordiff.record(model, folder):
        model(**cast)
    return folder


def outcome(planted, **options):
    found = tensordiff.compare(trace=True, no_explain=True, **options)
    if found.ok:
        return "missed" if planted else "quiet"
    first = found.first_divergence
    if planted and first.module == planted:
        return "named"
    keys = [entry.key for entry in found.entries]
    downstream = any(key.startswith(f"{planted}.output") for key in keys[: keys.index(first.key)])
    return "flagged later" if downstream else "FALSE ALARM"


def cell(outcomes):
    return ", ".join(f"{count} {name}" for name, count in Counter(outcomes).items())


def try_model(name, folder):
    """For each case, the outcomes by column."""
    loader, its_bugs = MODELS[name]
    inputs = inputs_for(name)

    def load(dtype, attention="eager"):
        return loader.from_pretrained(name, dtype=dtype, attn_implementation=attention).eval()

    def runs(model, label):
        return [record(model, given, folder / f"{label}{n}") for n, given in enumerate(inputs)]

    def outcomes(planted, actual, baselines=(None,) * 3, **options):
        return [
            outcome(planted, expected=e, actual=a, baseline=b, **options)
            for e, a, b in zip(references, actual, baselines, strict=True)
        ]

    references, table = runs(load(torch.float32), "reference"), {}
    for dtype in DTYPES:
        model = load(dtype)
        healthy = runs(model, "healthy")
        table.setdefault("healthy", []).append(outcomes(None, healthy))
        if "resnet" not in name:
            # sdpa returns no attention weights, and may be given no mask.
            sdpa = runs(load(dtype, "sdpa"), "run")
            lenient = {
                "allow_missing": True,
                "allow_unexpected": True,
                "exclude": ["*mask", "*.input/?"],
            }
            table.setdefault("healthy, sdpa", []).append(outcomes(None, sdpa, **lenient))
            if dtype != torch.float32:
                table["healthy, sdpa"].append(outcomes(None, sdpa, healthy, **lenient))
        if dtype != torch.float32:
            table["healthy"].append(outcomes(None, healthy, healthy))
        for bug, (planted, plant) in its_bugs.items():
            broken = copy.deepcopy(model)
            plant(broken.get_submodule(planted))
            actual = runs(broken, "run")
            table.setdefault(bug, []).append(outcomes(planted, actual))
            if dtype != torch.float32:
                table[bug].append(outcomes(planted, actual, healthy))
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Model | Case | bfloat16 | with `--baseline` | float16 | with `--baseline` | float32 |")
    print("|---" * 7 + "|")
    wrong = False
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            for case, columns in try_model(name, Path(folder)).items():
                cells = " | ".join(map(cell, columns))
                print(f"| {name.partition('/')[2]} | {case} | {cells} |", flush=True)
                wrong |= "FALSE" in cells
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
