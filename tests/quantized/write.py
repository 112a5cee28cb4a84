"""Writes these fixtures with the real quantizers, which are too heavy for the tests themselves.

    python write.py [NAME ...]

Each folder keeps one layer of a tiny model as its library saved it, and the `quantization_config`.
`NAME.decoded.npz` is that library's own dequantization. Made with torch 2.13, transformers 5.21,
llmcompressor 0.15, compressed-tensors 0.20, auto-round 0.16, bitsandbytes 0.50, torchao 0.18,
mlx-lm 0.32, ModelOpt 0.49, FBGEMM GenAI 1.9, AutoGPTQ 0.7.1 and GPTQModel 7.7.
"""

import copy
import importlib.util
import json
import runpy
import shutil
import sys
import tempfile
import types
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
LAYER = "model.layers.0.mlp.down_proj"
QUANTIZER_FILES = ("hf_quant_config.json", "quantize_config.json", "recipe.yaml")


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


def samples():
    return torch.randint(64, (16, 64), generator=torch.Generator().manual_seed(0))


def llmcompressor_gptq(source, out):
    """Without `actorder`, so that only the recipe tells of GPTQ."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    model = loaded(source)
    recipe = GPTQModifier(targets=["re:.*down_proj"], scheme="W4A16", actorder=None)
    data = torch.utils.data.DataLoader([{"input_ids": row} for row in samples()])
    oneshot(model=model, recipe=recipe, dataset=data, num_calibration_samples=len(data))
    model.save_pretrained(out, save_compressed=True)
    config = transformers.CompressedTensorsConfig(run_compressed=False)
    return layer_of(loaded(out, quantization_config=config)).weight


def modelopt(preset, source, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model, config = loaded(source), copy.deepcopy(getattr(mtq, preset))
    for others in ("*self_attn*", "*gate_proj*", "*up_proj*"):
        config["quant_cfg"].append({"quantizer_name": others, "enable": False})
    mtq.quantize(model, config, lambda model: model(samples()))
    layer = layer_of(model)
    # It has decoders for the formats that it simulates only on a GPU.
    decoder = (
        getattr(qtensor, f"{preset.partition('_')[0]}QTensor")
        if "FP4" in preset or "MX" in preset
        else None
    )
    values = None if decoder else layer.weight_quantizer(layer.weight.float())
    export_hf_checkpoint(model, export_dir=out)
    parts = parts_in(out)
    if decoder:
        values = decoder(torch.Size((64, 256)), torch.float32, parts["weight"]).dequantize(
            dtype=torch.float32,
            scale=parts["weight_scale"],
            double_scale=parts.get("weight_scale_2"),
            block_sizes={-1: 32 if "MX" in preset else 16},
        )
    return values * parts.get("pre_quant_scale", 1)


def parts_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return {key.removeprefix(f"{LAYER}."): value for key, value in tensors.items()}


def save_layer(layer, settings, out):
    out.mkdir()
    tensors = {f"{LAYER}.{key}": value.contiguous() for key, value in layer.state_dict().items()}
    save_file(tensors, out / "model.safetensors")
    (out / "config.json").write_text("{}")
    (out / "quantize_config.json").write_text(json.dumps(settings, indent=1) + "\n")


def without_its_init(package):
    """Lets a package's modules be imported, where its `__init__` needs what is not installed."""
    module = types.ModuleType(package)
    module.__path__ = importlib.util.find_spec(package).submodule_search_locations
    sys.modules[package] = module


def auto_gptq(source, out):
    """Its model classes need an old transformers, so this takes their steps for one layer."""
    without_its_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None  # which it calls on any device
    model = loaded(source).float()
    solver = GPTQ(layer_of(model))
    solver.quantizer.configure(4, perchannel=True, sym=True, mse=False)
    layer_of(model).register_forward_hook(lambda _, x, y: solver.add_batch(x[0].data, y.data))
    model(samples())
    scales, zeros, groups = solver.fasterquant(group_size=32, actorder=True)
    layer = QuantLinear(4, 32, 256, 64, True)  # as `make_quant` does: with a bias, always
    layer.pack(layer_of(model).half(), scales, zeros, groups)
    settings = {"bits": 4, "group_size": 32, "damp_percent": 0.01, "desc_act": True, "sym": True}
    save_layer(layer, settings, out)
    return layer(torch.eye(256).half()).T


def gptqmodel(source, out):
    """2 bits in groups of 16, of which some have a zero point of 0."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import RTNConfig
    from gptqmodel.quantization.rtn import RTN
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear = layer_of(loaded(source)).half()
    config = RTNConfig(bits=2, group_size=16, sym=False, offload_to_disk=False)
    linear.weight.data, scales, zeros, groups, *_ = RTN(linear, config).quantize()
    assert (zeros == 0).any()
    layer = TorchLinear(
        bits=2, group_size=16, sym=False, desc_act=False, in_features=256, out_features=64
    )
    layer.pack_original(linear, scales, zeros, groups)
    layer.post_init()
    values = layer.dequantize_weight().T
    convert_gptq_v2_to_v1_format_module(layer, config)
    save_layer(layer, config.to_dict(), out)
    return values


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
    parts = parts_in(out)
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


def torchao(kind, source, out, group=None, **options):
    import torchao.quantization as ao

    if group:
        options["granularity"] = ao.PerGroup(group)
    config = getattr(ao, kind)(version=2, **options)
    model = loaded(source, quantization_config=transformers.TorchAoConfig(config), device_map="cpu")
    model.save_pretrained(out)
    return layer_of(model).weight.dequantize()


def torchao_packed_int4(source, out):
    """torchao takes two functions from MSLK, or once from FBGEMM, whose import needs a GPU."""
    import torchao.quantization as ao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization.quantize_.workflows.int4 import int4_tensor

    (package,) = importlib.util.find_spec("fbgemm_gpu").submodule_search_locations
    sys.modules["fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm"] = mock.Mock()
    fbgemm = runpy.run_path(f"{package}/experimental/gen_ai/quantize.py")
    int4_tensor.int4_row_quantize_zp = fbgemm["int4_row_quantize_zp"]
    int4_tensor.pack_int4 = fbgemm["pack_int4"]
    key = f"{LAYER}.weight"
    weight = load_file(source / "model.safetensors")[key]
    tensors, metadata = flatten_tensor_state_dict({key: ao.Int4Tensor.from_hp(weight, [1, 32])})
    out.mkdir()
    save_file(tensors, out / "model.safetensors", metadata)
    config = transformers.TorchAoConfig(ao.Int4WeightOnlyConfig(group_size=32)).to_dict()
    (out / "config.json").write_text(json.dumps({"quantization_config": config}))
    # Only a GPU's kernel decodes it, so these are the codes before they were packed.
    codes, scales, offsets = fbgemm["int4_row_quantize_zp"](weight, 32)
    return codes * scales.T.repeat_interleave(32, 1) + offsets.T.repeat_interleave(32, 1)


def mlx(bits, mode, source, out, among=None):
    import mlx.core as mx
    from mlx_lm import convert

    size = {"affine": 64, "mxfp4": 32, "mxfp8": 32, "nvfp4": 16}[mode]
    options = {"q_bits": bits, "q_group_size": size, "q_mode": mode}
    if among:  # the layer has settings of its own, without a mode
        own = {"bits": bits, "group_size": size}
        options = {"q_mode": among, "quant_predicate": lambda path, _: path != LAYER or own}
    convert(str(source), str(out), quantize=True, **options)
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
    "mlx_mxfp8": partial(mlx, 8, "mxfp8"),
    "mlx_nvfp4": partial(mlx, 4, "nvfp4"),
    "mlx_8_among_mxfp4": partial(mlx, 8, "affine", among="mxfp4"),
    "torchao_int4_in_bytes": partial(
        torchao, "IntxWeightOnlyConfig", group=32, weight_dtype=torch.int4
    ),
    "torchao_int4": torchao_packed_int4,
    "modelopt_fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt_fp8_block": partial(modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt_nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt_mxfp4": partial(modelopt, "MXFP4_DEFAULT_CFG"),
    "modelopt_mxfp8": partial(modelopt, "MXFP8_DEFAULT_CFG"),
    "modelopt_int4_awq": partial(modelopt, "INT4_AWQ_CFG"),
    "compressed_w4a16_gptq": llmcompressor_gptq,
    "auto_gptq": auto_gptq,
    "gptqmodel_2_borrowed": gptqmodel,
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
    for file in QUANTIZER_FILES:
        if (saved / file).exists():
            shutil.copy(saved / file, folder)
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
