"""Hugging Face models against what llama.cpp's converter made of them, and stacked tensors."""

import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
from helpers import ROOT, compare, config, kinds, random, statuses

import tensordiff

CONVERTED = ROOT / "tests/converted"
MODELS = sorted(path.stem for path in CONVERTED.glob("*.gguf"))
LAYER = "model.layers.0"


def against_gguf(source, converted):
    return compare(source, converted, dequantize=True, auto_pair=True)


def failures(report):
    return {entry.key: kinds(entry) for entry in report.entries if entry.failed}


def opened(model):
    """A copy whose tensors and fields can be changed in place."""
    shutil.copy(CONVERTED / f"{model}.gguf", "changed.gguf")
    reader = gguf.GGUFReader("changed.gguf", "r+")
    return reader, {tensor.name: tensor.data for tensor in reader.tensors}


def source_of(model, key):
    tensors = safetensors.torch.load_file(CONVERTED / model / "model.safetensors")
    return tensors[key].float().numpy()


@pytest.mark.parametrize("model", MODELS)
def test_a_real_conversion_passes_whole(model):
    report = against_gguf(CONVERTED / model, CONVERTED / f"{model}.gguf")
    assert report.ok, failures(report)
    assert report.to_dict()["coverage"] == {"expected": 1.0, "actual": 1.0}
    assert against_gguf(CONVERTED / f"{model}.gguf", CONVERTED / model).ok


def test_an_architecture_whose_transforms_are_unknown_says_so(cli):
    flags = "--dequantize", "--auto-pair"
    outcome = cli("compare", CONVERTED / "olmo2", CONVERTED / "olmo2.gguf", *flags)
    assert "needs for olmo2 were not checked" in outcome.words


@pytest.mark.parametrize(
    ("model", "name", "key"),
    [
        ("llama", "attn_q", f"{LAYER}.self_attn.q_proj.weight"),
        ("mixtral", "attn_k", f"{LAYER}.self_attn.k_proj.weight"),
        ("gemma2", "attn_norm", f"{LAYER}.input_layernorm.weight"),
        ("gpt2", "attn_output", "transformer.h.0.attn.c_proj.weight"),
    ],
)
def test_a_required_transform_that_was_left_out_fails(model, name, key):
    _, tensors = opened(model)
    tensors[f"blk.0.{name}.weight"][...] = source_of(model, key)
    found = failures(against_gguf(CONVERTED / model, "changed.gguf"))
    assert list(found) == [key] and found[key]


def test_gate_and_up_swapped():
    _, tensors = opened("qwen2")
    gate, up = tensors["blk.0.ffn_gate.weight"], tensors["blk.0.ffn_up.weight"]
    gate[...], up[...] = up.copy(), gate.copy()
    assert failures(against_gguf(CONVERTED / "qwen2", "changed.gguf")) == {
        f"{LAYER}.mlp.{role}_proj.weight": ["swapped"] for role in ("gate", "up")
    }


def test_experts_in_the_wrong_order():
    _, tensors = opened("qwen3_moe")
    experts = tensors["blk.0.ffn_down_exps.weight"]
    experts[...] = experts[[0, 2, 1]]
    assert failures(against_gguf(CONVERTED / "qwen3_moe", "changed.gguf")) == {
        f"{LAYER}.mlp.experts.{n}.down_proj.weight": ["swapped"] for n in (1, 2)
    }


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("rope.freq_base", 10_000),
        ("attention.layer_norm_rms_epsilon", 1e-5),
        ("attention.head_count_kv", 4),
    ],
)
def test_a_field_that_contradicts_the_config_fails(field, value):
    reader, _ = opened("llama")
    reader.fields[f"llama.{field}"].parts[-1][0] = value
    assert list(failures(against_gguf(CONVERTED / "llama", "changed.gguf"))) == [f"llama.{field}"]


def test_rope_scaling_is_checked():
    shutil.copytree(CONVERTED / "llama", "source")
    with open("source/config.json") as file:
        settings = json.load(file)
    settings["rope_parameters"]["factor"] = 32.0
    config(json.dumps(settings), "source/config.json")
    report = against_gguf("source", CONVERTED / "llama.gguf")
    assert list(failures(report)) == ["rope_freqs.weight"]


def experts(count=12):
    return {f"mlp.experts.{n}.down_proj.weight": random(8, 16, seed=n) for n in range(count)}


def test_the_stack_rule_goes_by_number():
    parts = experts()
    rules = config(
        '[[rule]]\nmatch = "mlp.down"\nstack = "mlp.experts.{n}.down_proj.weight"\n'
        'side = "expected"'
    )
    stacked = np.stack(list(parts.values()))
    assert compare(dict(sorted(parts.items())), {"mlp.down": stacked}, config=rules).ok
    by_text = np.stack([parts[key] for key in sorted(parts)])
    assert not compare(parts, {"mlp.down": by_text}, config=rules).ok
    del parts["mlp.experts.3.down_proj.weight"]
    with pytest.raises(tensordiff.TensorDiffError, match="number 3 is missing"):
        compare(parts, {"mlp.down": np.delete(stacked, 3, 0)}, config=rules)


def test_auto_pair_cuts_a_stacked_tensor_and_names_misordered_experts():
    parts = experts()
    stacked = np.stack(list(parts.values()))
    assert compare(parts, {"mlp.experts.down_proj": stacked}, auto_pair=True).ok
    stacked[[2, 10]] = stacked[[10, 2]]
    assert failures(compare(parts, {"mlp.experts.down_proj": stacked}, auto_pair=True)) == {
        f"mlp.experts.{n}.down_proj.weight": ["swapped"] for n in (2, 10)
    }


def test_auto_pair_cuts_a_fused_tensor_by_names_and_not_by_content():
    q, k, v = random(32, 16), random(8, 16), random(8, 16, seed=1)
    parts = {f"attn.{name}_proj.weight": part for name, part in zip("qkv", (q, k, v), strict=True)}
    report = compare(parts, {"attn.qkv_proj.weight": np.concatenate([q, k, v])}, auto_pair=True)
    assert set(statuses(report).values()) == {"equal"}
    assert any("q_proj then k_proj then v_proj" in text for text in report.warnings)
    report = compare(parts, {"attn.qkv_proj.weight": np.concatenate([q, v, k])}, auto_pair=True)
    assert failures(report) == {f"attn.{name}_proj.weight": ["swapped"] for name in "kv"}


def test_the_flip_rule():
    kernel = random(4, 3, 5, 5)
    rules = config('[[rule]]\nmatch = "w"\nflip = [2, 3]')
    assert compare({"w": kernel}, {"w": kernel[:, :, ::-1, ::-1]}, config=rules).ok
    assert not compare({"w": kernel}, {"w": kernel}, config=rules).ok


def test_the_constants_of_a_graph_are_left_out_only_against_another_format():
    import onnx
    from onnx import helper, numpy_helper

    def save(shape, path):
        constant = numpy_helper.from_array(np.array(shape))
        nodes = [
            helper.make_node("Constant", [], ["shape"], value=constant),
            helper.make_node("Reshape", ["w", "shape"], ["y"]),
        ]
        weights = [numpy_helper.from_array(random(4, 4), "w")]
        onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], weights)), path)
        return path

    assert compare({"w": random(4, 4)}, save([2, 8], "a.onnx"), auto_pair=True).ok
    assert not compare("a.onnx", save([8, 2], "b.onnx"), auto_pair=True).ok
    assert len(tensordiff.load("a.onnx")) == 2
