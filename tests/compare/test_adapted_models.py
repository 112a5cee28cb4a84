"""--adapter on models of several families, as peft merges them and transformers saves them."""

import json
import shutil
from pathlib import Path

import gguf
import peft
import pytest
import torch
import transformers
from helpers import compare, config, kinds
from safetensors.torch import load_file, save_file

from tensordiff import TensorDiffError

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SMALL | {"vocab_size": 96, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}
VISION = SMALL | {"image_size": 16, "patch_size": 8}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
TIED = TEXT | {"tie_word_embeddings": True}
ALL = {"target_modules": "all-linear"}
BOTH_PARAMETERS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
KEEP_TIED = {"ensure_weight_tying": True}
QWEN_VISION = {"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 2, "patch_size": 4}

# The model's class, its config, and the adapter's.
MODELS = {
    "trained norms": (
        "LlamaForCausalLM",
        TEXT,
        {"modules_to_save": ["input_layernorm", "lm_head"]},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
        ALL,
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION},
        ALL | {"modules_to_save": ["lm_head"]},
    ),
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        {"text_config": TEXT, "vision_config": QWEN_VISION},
        ALL,
    ),
    "neox": ("GPTNeoXForCausalLM", SMALL | {"vocab_size": 96}, {"target_modules": ["lm_head"]}),
    "vit": ("ViTForImageClassification", VISION, ALL),
    "bert, biases and a classifier": (
        "BertForSequenceClassification",
        SMALL | {"vocab_size": 96},
        ALL | {"task_type": "SEQ_CLS", "bias": "all"},
    ),
    "mixtral": ("MixtralForCausalLM", TEXT | EXPERTS, ALL),
    "qwen3_moe, square": (
        "Qwen3MoeForCausalLM",
        TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        ALL,
    ),
    "granite_moe": ("GraniteMoeForCausalLM", TEXT | EXPERTS, BOTH_PARAMETERS),
    "gpt_oss": ("GptOssForCausalLM", TEXT | EXPERTS | {"intermediate_size": 64}, BOTH_PARAMETERS),
    "gpt_oss, only square": (
        "GptOssForCausalLM",
        TEXT | EXPERTS | {"intermediate_size": 64},
        {"target_parameters": ["experts.down_proj"]},
    ),
    "kept tied, copy": ("LlamaForCausalLM", TIED, KEEP_TIED | {"modules_to_save": ["lm_head"]}),
    "kept tied, LoRA": ("LlamaForCausalLM", TIED, KEEP_TIED | {"target_modules": ["embed_tokens"]}),
    "tied, LoRA on the head": ("LlamaForCausalLM", TIED, {"target_modules": ["lm_head"]}),
    "tied, LoRA on both": (
        "LlamaForCausalLM",
        TIED,
        {"target_modules": ["lm_head", "embed_tokens"]},
    ),
    "untied by the head": ("LlamaForCausalLM", TIED, {"modules_to_save": ["lm_head"]}),
    "untied by the embedding": ("LlamaForCausalLM", TIED, {"modules_to_save": ["embed_tokens"]}),
}


def merged_once(tuned):
    """peft 0.22 adds a shared update for the embedding and again for the head."""
    tokens = torch.arange(1, 9)[None]
    logits = tuned(tokens).logits
    tuned.get_output_embeddings().merge = lambda **options: None
    merged = tuned.merge_and_unload()
    assert logits.dtype != torch.float32 or torch.allclose(logits, merged(tokens).logits, atol=1e-5)
    return merged


def write(name, dtype=torch.float32, size=0.03):
    """Writes base, adapter and merged, and returns the weights of the first and the last."""
    torch.manual_seed(0)
    class_name, sizes, settings = MODELS[name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**sizes)).to(dtype)
    model.save_pretrained("base")
    lora = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q_proj"]} | settings)
    tuned = peft.get_peft_model(model, lora)
    for parameter in (p for p in tuned.parameters() if p.requires_grad):
        parameter.data += size * torch.randn_like(parameter)
    tuned.save_pretrained("adapter")
    merged = merged_once(tuned) if name == "kept tied, LoRA" else tuned.merge_and_unload()
    merged.save_pretrained("merged")
    return load_file("base/model.safetensors"), load_file("merged/model.safetensors")


def against(weights, quantized=False):
    shutil.copytree("merged", "actual", dirs_exist_ok=True)
    weights = {key: value.clone() for key, value in weights.items()}
    if quantized:
        for key in [key for key in weights if key.endswith(".weight") and weights[key].ndim == 2]:
            scale = weights[key].float().abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
            weights[key] = (weights[key] / scale).round().to(torch.int8)
            weights[f"{key}_scale"] = scale
        scheme = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
        declared = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"group_0": {"targets": ["Linear", "Embedding"], "weights": scheme}},
            "ignore": [] if any("lm_head" in key for key in weights) else ["lm_head"],
        }
        settings = json.loads(Path("merged/config.json").read_text())
        settings["quantization_config"] = declared
        Path("actual/config.json").write_text(json.dumps(settings))
    save_file(weights, "actual/model.safetensors", {"format": "pt"})
    return compare("base", "actual", adapter="adapter", dequantize=quantized)


def failures(report):
    return {entry.key: kinds(entry) for entry in report.entries if entry.failed}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_merge_passes_and_each_weight_that_is_left_out_fails(name, dtype):
    base, merged = write(name, dtype)
    changed = [key for key in base if not base[key].equal(merged[key])]
    for quantized in (False, True):
        report = against(merged, quantized)
        assert report.ok, str(report)
        for left_out in (changed, changed[-1:]):
            report = against(merged | {key: base[key] for key in left_out}, quantized)
            assert failures(report) == {key: ["unmerged"] for key in left_out}


@pytest.mark.parametrize("name", ["untied by the head", "untied by the embedding"])
def test_a_merge_that_loses_the_untied_head_fails(name):
    _, merged = write(name)
    del merged["lm_head.weight"]
    assert list(failures(against(merged))) == ["lm_head.weight"]


def test_a_shared_update_that_is_merged_twice_fails():
    base, merged = write("kept tied, LoRA")
    key = "model.embed_tokens.weight"
    report = against(merged | {key: 2 * merged[key] - base[key]})
    assert failures(report) == {key: ["adapter_scale"]} and "merges it twice" in str(report)


def test_one_expert_that_is_left_out_of_a_stack_is_named():
    base, merged = write("gpt_oss", torch.bfloat16, size=0.001)
    assert against(merged).ok
    key = "model.layers.0.mlp.experts.down_proj"
    merged[key][1] = base[key][1]
    (entry,) = (entry for entry in against(merged).entries if entry.failed)
    assert entry.findings[0].text.startswith("in expert 1, the adapter was left out")


def test_a_trained_norm_that_moved_by_one_step_must_be_there():
    base, merged = write("trained norms", torch.bfloat16, size=0.002)
    key = "model.layers.0.input_layernorm.weight"
    assert torch.allclose(base[key], merged[key], rtol=0.016) and against(merged).ok
    assert failures(against(merged | {key: base[key]})) == {key: ["unmerged"]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1, 4])
@pytest.mark.parametrize("how", ["rule", "auto_pair"])
def test_each_part_of_a_fused_weight_must_hold_its_update(dtype, scale, how):
    base, merged = write("mixtral", dtype, size=0.0003)
    names = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]
    fused = "model.layers.0.self_attn.qkv_proj.weight"
    rule = f'[[rule]]\nmatch = "{fused}"\nconcat = {json.dumps(names)}\n'
    if scale != 1:
        rule += f'[[rule]]\nmatch = "{fused}"\nscale = {scale}\nside = "expected"'
    options = {"config": config(rule)} if how == "rule" else {"auto_pair": True}
    for value, found in ((merged[names[2]], []), (base[names[2]], [["unmerged"]])):
        actual = {key: weight for key, weight in merged.items() if key not in names}
        actual[fused] = torch.cat([merged[names[0]], merged[names[1]], value])
        actual[fused] *= scale if how == "rule" else 1
        report = compare(base, actual, adapter="adapter", **options)
        assert list(failures(report).values()) == found


def save_as_gguf(weights, kind):
    """With the experts stacked, as llama.cpp holds them."""
    weights, names = dict(weights), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 1)
    for part in ("gate", "up", "down"):
        experts = [
            weights.pop(f"model.layers.0.mlp.experts.{n}.{part}_proj.weight") for n in range(3)
        ]
        weights[f"model.layers.0.mlp.experts.{part}_proj.weight"] = torch.stack(experts)
    writer = gguf.GGUFWriter("merged.gguf", "qwen3moe")
    for key, weight in weights.items():
        its_kind = kind if "proj" in key else gguf.GGMLQuantizationType.F32
        stored = gguf.quants.quantize(weight.float().numpy(), its_kind)
        writer.add_tensor(names.get_name(key, (".weight",)), stored, raw_dtype=its_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0"])
def test_one_expert_that_is_left_out_of_a_gguf_fails(kind):
    base, merged = write("qwen3_moe, square", torch.bfloat16)
    key = "model.layers.0.mlp.experts.1.up_proj.weight"
    for weights, found in ((merged, {}), (merged | {key: base[key]}, {key: ["unmerged"]})):
        save_as_gguf(weights, getattr(gguf.GGMLQuantizationType, kind))
        report = compare(base, "merged.gguf", adapter="adapter", auto_pair=True, dequantize=True)
        assert (failures(report), report.ok) == (found, not found)


def test_the_update_must_show_through_rescaled_channels():
    base, merged = write("trained norms", torch.bfloat16, size=0.003)
    key, factors = "model.layers.0.self_attn.q_proj.weight", torch.randn(64).mul(0.4).exp()
    rule = config('[[rule]]\nmatch = "*"\nrescaled = true')
    for weights, found in ((dict(merged), []), (merged | {key: base[key]}, [key])):
        weights["model.layers.0.input_layernorm.weight"] = (
            merged["model.layers.0.input_layernorm.weight"] / factors
        )
        for reader in (key.replace("q_proj", f"{part}_proj") for part in "qkv"):
            weights[reader] = weights[reader] * factors
        actual = {name: weight.bfloat16() for name, weight in weights.items()}
        assert list(failures(compare(base, actual, adapter="adapter", config=rule))) == found


@pytest.mark.parametrize(
    ("start", "message"),
    [
        *((start, "which changes") for start in ("pissa_niter_4", "OLoRA", "astra", "lora_ga")),
        ("loftq", "set init_lora_weights to true"),
        ("newer", "which may change"),
    ],
)
def test_a_start_that_changes_the_base_is_named(start, message):
    write("neox")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"init_lora_weights": start}))
    with pytest.raises(TensorDiffError, match=f"{start}.*{message}"):
        compare("base", "merged", adapter="adapter")
