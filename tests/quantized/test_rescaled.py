"""`rescaled = true` is offered and honoured only for factors that leave the model's outputs alone.

The oracle is the model itself: each change is run through transformers' forward.
"""

import copy
import re

import gguf
import pytest
import torch
import transformers
from helpers import compare, config, save_gguf

RULE = '[[rule]]\nmatch = "*"\nrescaled = true'
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SETTINGS = {"Mixtral": {"num_local_experts": 3}, "Phi": {"num_key_value_heads": 4}}
QKV = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
GATE_UP = ["mlp.gate_proj", "mlp.up_proj"]
BEFORE, AFTER = "input_layernorm", "post_attention_layernorm"


def build(family):
    torch.manual_seed(0)
    settings = getattr(transformers, f"{family}Config")(**SIZES | HEADS | SETTINGS.get(family, {}))
    model = transformers.AutoModelForCausalLM.from_config(settings).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def norm(name, readers, offset=0.0, with_bias=True):
    def change(layer):
        factors, module = torch.randn(64).mul(0.4).exp(), layer.get_submodule(name)
        module.weight.add_(offset).div_(factors).sub_(offset)
        if with_bias and getattr(module, "bias", None) is not None:
            module.bias.div_(factors)
        for reader in readers:
            layer.get_parameter(reader if "experts" in reader else f"{reader}.weight").mul_(factors)

    return change


def rows(name, reader, count, spread=lambda factors: factors):
    def change(layer):
        factors, module = torch.randn(count).mul(0.4).exp(), layer.get_submodule(name)
        module.weight[-count:] /= factors[:, None]
        if module.bias is not None:
            module.bias[-count:] /= factors
        layer.get_submodule(reader).weight.mul_(spread(factors))

    return change


def by_head(factors):
    return factors.view(2, 16).repeat_interleave(2, 0).flatten()


V_TO_O = rows(QKV[2], "self_attn.o_proj", 32, by_head)
UP_TO_DOWN = rows("mlp.up_proj", "mlp.down_proj", 96)
EVERYTHING = [norm(BEFORE, QKV), norm(AFTER, GATE_UP), V_TO_O, UP_TO_DOWN]
CHANGES = {
    "all four": (True, "Qwen2", EVERYTHING),
    "v is forgotten": (False, "Qwen2", [norm(BEFORE, QKV[:2]), *EVERYTHING[1:]]),
    "up is forgotten": (False, "Qwen2", [norm(AFTER, GATE_UP[:1])]),
    "the other norm": (False, "Qwen2", [norm(AFTER, QKV)]),
    "o as a reader": (False, "Qwen2", [norm(BEFORE, ["self_attn.o_proj"])]),
    "v to o": (True, "Qwen2", [V_TO_O]),
    "heads tiled": (False, "Qwen2", [rows(QKV[2], "self_attn.o_proj", 32, lambda f: f.repeat(2))]),
    "q to o": (False, "Qwen2", [rows(QKV[0], "self_attn.o_proj", 64)]),
    "gate to down": (False, "Qwen2", [rows("mlp.gate_proj", "mlp.down_proj", 96)]),
    "fused": (
        True,
        "Phi3",
        [
            norm(BEFORE, ["self_attn.qkv_proj"]),
            rows("self_attn.qkv_proj", "self_attn.o_proj", 32, by_head),
            rows("mlp.gate_up_proj", "mlp.down_proj", 96),
        ],
    ),
    "fused gate": (
        False,
        "Phi3",
        [rows("mlp.gate_up_proj", "mlp.down_proj", 192, lambda f: f[96:])],
    ),
    "parallel blocks": (True, "Phi", [norm(BEFORE, [*QKV, "mlp.fc1"])]),
    "parallel MLP is forgotten": (False, "Phi", [norm(BEFORE, QKV)]),
    "bias is forgotten": (False, "Phi", [norm(BEFORE, [*QKV, "mlp.fc1"], with_bias=False)]),
    "gemma": (
        True,
        "Gemma2",
        [norm(BEFORE, QKV, 1), norm("pre_feedforward_layernorm", GATE_UP, 1)],
    ),
    "gemma without its 1": (False, "Gemma2", [norm(BEFORE, QKV)]),
    "gemma's later norm": (False, "Gemma2", [norm(AFTER, GATE_UP, 1)]),
    "experts": (True, "Mixtral", [norm(AFTER, ["mlp.gate", "mlp.experts.gate_up_proj"])]),
    "router is forgotten": (False, "Mixtral", [norm(AFTER, ["mlp.experts.gate_up_proj"])]),
}


def changed(model, changes):
    other = copy.deepcopy(model)
    for change in changes:
        change(other.model.layers[0])
    return other


def is_offered(report):
    return any(f.rule == "rescaled = true" for entry in report.entries for f in entry.findings)


@pytest.mark.parametrize("name", CHANGES)
def test_the_rule_follows_the_outputs(name):
    cancels, family, changes = CHANGES[name]
    model, tokens = build(family), torch.arange(1, 17)[None]
    other = changed(model, changes)
    assert torch.allclose(model(tokens).logits, other(tokens).logits, atol=1e-4) == cancels
    for dtype in (torch.float32, torch.bfloat16):
        model.to(dtype).save_pretrained("expected")
        other.to(dtype).save_pretrained("actual")
        report = compare("expected", "actual")
        assert (report.verdict, is_offered(report)) == ("fail", cancels), str(report)
        report = compare("expected", "actual", config=config(RULE))
        assert report.ok == cancels, str(report)


def test_the_forgotten_reader_is_named():
    model = build("Qwen2")
    other = changed(model, [norm(BEFORE, QKV[:2])])
    for options in ({}, {"config": config(RULE)}):
        report = compare(model.state_dict(), other.state_dict(), **options)
        assert re.search(r"are missing from \S+v_proj.weight", " ".join(str(report).split()))


def test_a_rule_that_leaves_out_a_reader_is_not_honoured():
    model = build("Qwen2")
    other = changed(model, [norm(BEFORE, QKV)])
    rule = config(RULE.replace('"*"', '["*norm*", "*q_proj*", "*k_proj*"]'))
    report = compare(model.state_dict(), other.state_dict(), config=rule, exclude=["*.bias"])
    assert not report.ok and "must also match" in str(report)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("readers", [QKV, QKV[:2]], ids=["sound", "v is forgotten"])
def test_under_a_quantization_on_either_side(kind, readers):
    model = build("Qwen2")
    other = changed(model, [norm(BEFORE, readers), norm(AFTER, GATE_UP), UP_TO_DOWN])
    weights = {key: value.numpy() for key, value in other.state_dict().items()}
    types = {key: getattr(gguf.GGMLQuantizationType, kind) for key in weights if "proj.w" in key}
    save_gguf(weights, "model.gguf", types)
    for sides in ((model.state_dict(), "model.gguf"), ("model.gguf", model.state_dict())):
        report = compare(*sides, dequantize=True, config=config(RULE))
        assert report.ok == (readers == QKV), str(report)
    assert is_offered(compare(*sides[::-1], dequantize=True)) == (readers == QKV)


@pytest.mark.parametrize("size", [0.001, 0.01])
def test_a_fine_tune_is_not_taken_for_rescaled(size):
    model = build("Phi3")
    for _ in range(10):
        other = copy.deepcopy(model)
        for parameter in other.parameters():
            parameter += size * torch.randn_like(parameter)
        for options in ({}, {"config": config(RULE)}):
            assert "factors" not in str(compare(model.state_dict(), other.state_dict(), **options))


def test_only_tensors_with_factors_count_as_rescaled():
    model = build("Qwen2")
    other = changed(model, [norm(AFTER, GATE_UP)])
    report = compare(model.state_dict(), other.state_dict(), config=config(RULE))
    marked = {entry.key for entry in report.entries if "rescaled" in entry.expected.transforms}
    assert marked == {f"model.layers.0.{name}.weight" for name in (AFTER, *GATE_UP)}


@pytest.mark.parametrize("comes_first", [True, False])
def test_a_norm_after_its_block_has_no_readers(comes_first):
    sizes = {"vocab_size": 64, "hidden_size": 32, "ffn_dim": 48, "num_hidden_layers": 1}
    model = transformers.OPTForCausalLM(
        transformers.OPTConfig(**sizes, num_attention_heads=2, do_layer_norm_before=comes_first)
    )
    model.save_pretrained("a")
    layer, factors = model.model.decoder.layers[0], torch.linspace(0.5, 2, 32)
    layer.final_layer_norm.weight.data /= factors
    layer.fc1.weight.data *= factors
    model.save_pretrained("b")
    assert compare("a", "b", config=config(RULE)).ok == comes_first
