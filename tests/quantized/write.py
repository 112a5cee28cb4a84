"""Writes these fixtures with the real quantizers, which are too heavy for the tests themselves.

    python write.py [NAME ...]

Each folder keeps one layer of a tiny model as its library saved it, and the `quantization_config`.
`NAME.decoded.npz` is that library's own dequantization. Made with torch 2.13, transformers 5.21,
llmcompressor 0.15, compressed-tensors 0.20, auto-round 0.16, bitsandbytes 0.50, torchao 0.18 and
mlx-lm 0.32.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
LAYER = "model.layers.0.mlp.down_proj"


def tiny_model(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    import tokenizers

    words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.save_pretrained(folder)


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, **options
    )


def layer_of(model):
    return model.get_submodule(LAYER)


def compressed_tensors(scheme, source, out):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, weights_only = loaded(source), preset_name_to_scheme(scheme, ["re:.*down_proj"])
    weights_only.input_activations = None
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": weights_only}))
    model.save_pretrained(out, save_compressed=True)
    config = transformers.CompressedTensorsConfig(run_compressed=False)
    return layer_of(loaded(out, quantization_config=config)).weight


def auto_round(layout, bits, symmetric, source, out):
    from auto_round import AutoRound

    quantizer = AutoRound(
        str(source),
        iters=0,
        bits=bits,
        group_size=32,
        sym=symmetric,
        device_map="cpu",
        disable_opt_rtn=True,
    )
    quantizer.quantize_and_save(str(out), format=layout)
    (saved,) = out.rglob("config.json")
    if saved.parent != out:
        shutil.copytree(saved.parent, out, dirs_exist_ok=True)
    parts = {
        key.removeprefix(f"{LAYER}."): value
        for key, value in load_file(out / "model.safetensors").items()
    }
    if layout == "auto_awq":
        from auto_round.export.export_to_awq.utils import dequantize_gemm

        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], bits, 32).T
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layer = QuantLinear(bits, 32, 256, 64, False)
    layer.load_state_dict(parts, strict=False)
    return layer(torch.eye(256)).T


def bitsandbytes(options, source, out):
    import bitsandbytes.functional as bnb

    model = loaded(
        source, quantization_config=transformers.BitsAndBytesConfig(**options), device_map="cpu"
    )
    model.save_pretrained(out)
    weight = layer_of(model).weight
    if options.get("load_in_8bit"):
        return bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
    return bnb.dequantize_4bit(weight.data, weight.quant_state)


def torchao(kind, source, out):
    import torchao.quantization as ao

    config = getattr(ao, kind)(version=2)
    model = loaded(source, quantization_config=transformers.TorchAoConfig(config), device_map="cpu")
    model.save_pretrained(out)
    return layer_of(model).weight.dequantize()


def mlx(bits, mode, source, out):
    import mlx.core as mx
    from mlx_lm import convert

    size = {"affine": 64, "mxfp4": 32}[mode]
    convert(str(source), str(out), quantize=True, q_bits=bits, q_group_size=size, q_mode=mode)
    saved = mx.load(str(out / "model.safetensors"))
    parts = [saved.get(f"{LAYER}.{part}") for part in ("weight", "scales", "biases")]
    values = mx.dequantize(*parts, group_size=size, bits=bits, mode=mode)
    return torch.from_numpy(np.array(values.astype(mx.float32)))


def block_fp8(source, out):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 128))
    owner = type("Quantizer", (), {"quantization_config": config})()
    key = f"{LAYER}.weight"
    parts = Fp8Quantize(owner).convert({key: [load_file(source / "model.safetensors")[key]]})
    out.mkdir()
    save_file(parts, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    return Fp8Dequantize(owner)._dequantize_one(parts[key], parts[f"{key}_scale_inv"])


WRITERS = {
    **{
        f"compressed_{scheme.lower()}": partial(compressed_tensors, scheme)
        for scheme in (
            "W4A16",
            "W4A16_ASYM",
            "W8A16",
            "W8A8",
            "FP8",
            "FP8_DYNAMIC",
            "FP8_BLOCK",
            "MXFP4A16",
            "NVFP4A16",
        )
    },
    "block_fp8": block_fp8,
    "gptq_4": partial(auto_round, "auto_gptq", 4, True),
    "gptq_3_asymmetric": partial(auto_round, "auto_gptq", 3, False),
    "gptq_8": partial(auto_round, "auto_gptq", 8, True),
    "awq": partial(auto_round, "auto_awq", 4, False),
    "bnb_nf4": partial(bitsandbytes, {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    "bnb_fp4_double": partial(
        bitsandbytes, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    ),
    "bnb_int8": partial(bitsandbytes, {"load_in_8bit": True}),
    "torchao_int8": partial(torchao, "Int8WeightOnlyConfig"),
    "torchao_fp8": partial(torchao, "Float8WeightOnlyConfig"),
    "mlx_4": partial(mlx, 4, "affine"),
    "mlx_6": partial(mlx, 6, "affine"),
    "mlx_mxfp4": partial(mlx, 4, "mxfp4"),
}


def keep_one_layer(saved, name, decoded=None):
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    with safe_open(saved / "model.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys() if key.startswith(LAYER)}  # noqa: SIM118
        metadata = {k: v for k, v in (file.metadata() or {}).items() if k.startswith(LAYER)}
    save_file(tensors, folder / "model.safetensors", metadata or None)
    config = json.loads((saved / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key.startswith("quantization")}
    (folder / "config.json").write_text(json.dumps(kept, indent=1) + "\n")
    if decoded is not None:
        np.savez_compressed(HERE / f"{name}.decoded.npz", weight=decoded.detach().float().numpy())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        tiny_model(source)
        keep_one_layer(source, "source")
        for name in sys.argv[1:] or WRITERS:
            saved = Path(scratch, name)
            keep_one_layer(saved, name, WRITERS[name](source, saved))
