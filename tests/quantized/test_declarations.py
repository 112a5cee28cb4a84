"""What a quantizer's files declare: the scheme of each layer, calibration, and added tensors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, by_key, compare, config, kinds, placed

import tensordiff

STORED = ROOT / "tests/quantized"
SOURCE = STORED / "source"
LAYER = "model.layers.0.mlp.down_proj"
KEY = f"{LAYER}.weight"


def tensors_of(scheme, layer=LAYER):
    tensors = safetensors.torch.load_file(STORED / scheme / "model.safetensors")
    return {key.replace(LAYER, layer): value.clone() for key, value in tensors.items()}


def settings_of(scheme):
    return json.loads((STORED / scheme / "config.json").read_text())["quantization_config"]


def folder(name, tensors, whole_config):
    config(json.dumps(whole_config), placed(f"{name}/config.json"))
    safetensors.torch.save_file(tensors, f"{name}/model.safetensors")
    return name


def with_settings(scheme, tensors=None, name="q", **settings):
    whole = {"quantization_config": {**settings_of(scheme), **settings}}
    return folder(name, {**tensors_of(scheme), **(tensors or {})}, whole)


def is_calibrated(path):
    return tensordiff.load(path, dequantize=True)[KEY].grid.is_calibrated


def trouble(cli, path, source=SOURCE):
    outcome = cli("compare", source, path, "--dequantize")
    assert outcome.code == 2
    return " ".join((outcome.words + outcome.err).split())


def test_which_of_the_real_files_declare_calibration():
    folders = [path.name.partition(".")[0] for path in STORED.glob("*.decoded.npz")]
    declared = {name for name in folders if is_calibrated(STORED / name)}
    assert declared == {"auto_gptq", "compressed_w4a16_gptq", "modelopt_int4_awq"}


@pytest.mark.parametrize("scheme", ["gptq_4", "awq"])
@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, True),
        ({"autoround_version": "0.16.1"}, True),
        ({"autoround_version": "0.5.1", "iters": 0}, False),
        ({"autoround_version": "0.16.1", "iters": 50, "enable_quanted_input": False}, True),
        ({"method": "RTN"}, False),
    ],
)
def test_a_method_declares_calibration_unless_its_writer_only_rounded(scheme, settings, wanted):
    plain = {key: settings_of(scheme)[key] for key in ("quant_method", "bits", "group_size")}
    path = folder("q", tensors_of(scheme), {"quantization_config": plain | settings})
    assert is_calibrated(path) is wanted


@pytest.mark.parametrize("scheme", ["auto_gptq", "awq"])
def test_the_names_of_tensors_declare_nothing(scheme):
    assert not is_calibrated(folder("q", tensors_of(scheme), {}))


def with_recipe(modifier):
    config(f"stage:\n  any_modifiers:\n    {modifier}\n", placed("q/recipe.yaml"))
    return with_settings("compressed_w4a16")


@pytest.mark.parametrize(
    ("modifier", "wanted"),
    [
        ("GPTQModifier: {targets: Linear, ignore: null}", True),
        ("AutoRoundModifier: {targets: [Linear], iters: 200}", True),
        ("AWQModifier: {mappings: !!python/tuple [a, b]}", True),
        ("GPTQModifier: {targets: ['re:.*self_attn']}", False),
        ("GPTQModifier: {targets: [Linear], config_groups: {a: {targets: ['re:.*attn']}}}", False),
        ("GPTQModifier: {targets: [Linear], ignore: ['re:.*down_proj']}", False),
        ("QuantizationModifier: {targets: [Linear]}  # not GPTQModifier", False),
    ],
)
def test_a_recipe_declares_calibration_for_its_own_layers(modifier, wanted):
    assert is_calibrated(with_recipe(modifier)) is wanted


def test_a_recipe_is_never_run(cli):
    assert not is_calibrated(with_recipe("A: !!python/object/apply:os.mkdir [made]"))
    assert not Path("made").exists()
    assert "recipe.yaml: its YAML is not valid" in trouble(cli, with_recipe("A: [unclosed"))


def group(scheme, *targets, **weights):
    own = settings_of(scheme)["config_groups"]["group_0"]
    return {**own, "targets": list(targets), "weights": own["weights"] | weights}


def test_actorder_declares_calibration():
    groups = {"a": group("compressed_w4a16", "Linear", actorder="weight")}
    assert is_calibrated(with_settings("compressed_w4a16", config_groups=groups))


@pytest.mark.parametrize("scheme", ["compressed_w4a16", "gptq_4"])
def test_a_config_inside_text_config(scheme):
    path = folder(
        "q", tensors_of(scheme), {"text_config": {"quantization_config": settings_of(scheme)}}
    )
    report = compare(SOURCE / "model.safetensors", f"{path}/model.safetensors", dequantize=True)
    assert report.ok and not report.warnings


def test_a_compression_config_without_a_method_is_told_by_its_settings(cli):
    tensors, settings = tensors_of("compressed_w4a16"), settings_of("compressed_w4a16")
    del settings["quant_method"]
    for older in (settings, {"quantization_config": settings}):
        assert compare(
            SOURCE, folder("q", tensors, {"compression_config": older}), dequantize=True
        ).ok
    words = trouble(cli, folder("q", tensors, {"compression_config": {"ratio": 2}}))
    assert "has no quant_method" in words and "gptq" not in words


@pytest.mark.parametrize("kept", ["config.json", "hf_quant_config.json", None])
def test_modelopts_nvfp4_with_either_config_or_none(kept):
    shutil.copytree(STORED / "modelopt_nvfp4", "q")
    for name in {"config.json", "hf_quant_config.json"} - {kept}:
        Path("q", name).unlink()
    assert compare(SOURCE / "model.safetensors", "q/model.safetensors", dequantize=True).ok


def test_a_whole_number_may_be_written_as_a_float():
    assert compare(SOURCE, with_settings("gptq_4", group_size=32.0, bits=4.0), dequantize=True).ok


@pytest.mark.parametrize(
    ("scheme", "settings", "words"),
    [
        ("gptq_4", {"bits": "4"}, 'bits = "4", which is not a whole number'),
        ("awq", {"group_size": 32.5}, "group_size = 32.5, which is not a whole number"),
        ("gptq_4", {"desc_act": "false"}, 'desc_act = "false", which is not true or false'),
        ("gptq_4", {"quant_method": ["gptq"]}, 'quant_method = ["gptq"], which is not a string'),
        ("block_fp8", {"weight_block_size": 128}, "128, which is not two whole numbers"),
        ("compressed_w4a16", {"config_groups": []}, "config_groups = [], which is not a table"),
        ("compressed_w4a16", {"ignore": 3}, "ignore = 3, which is not a list of names"),
        ("compressed_w4a16", {"ignore": ["re:("]}, "pattern '(' is not valid"),
        ("compressed_w4a16", {"ignore": ["re:.*mlp"]}, "its config's `ignore` has 're:.*mlp'"),
        ("modelopt_fp8", {"ignore": ["*.mlp.*"]}, "its config's `ignore` has '*.mlp.*'"),
        ("modelopt_fp8", {"quant_algo": "NVFP4"}, "says NVFP4, but its codes are float8_e4m3fn"),
        ("modelopt_nvfp4", {"group_size": 32}, "group_size = 32, but its tensors have 16"),
        ("awq", {"modules_to_not_convert": [LAYER]}, "its config's `modules_to_not_convert` has"),
        ("gptq_4", {"dynamic": {"-:.*mlp": {}}}, "its config's `dynamic` has '-:.*mlp'"),
        ("gptq_4", {"dynamic": {"+:.*mlp": {"bits": 8}}}, "bits = 8, but its tensors have 4"),
    ],
)
def test_a_wrong_setting_is_named(cli, scheme, settings, words):
    assert words in trouble(cli, with_settings(scheme, **settings))


@pytest.mark.parametrize(
    "own",
    [
        {"dynamic": {"-:.*attn": {}, "+:.*mlp": {"bits": 4}}},
        {"extra_config": {LAYER: {"bits": 4}}},
        {"extra_config": {r".*mlp\.down": {"bits": 4}}},
    ],
)
def test_a_gptq_layer_has_its_own_settings(own):
    assert compare(SOURCE, with_settings("gptq_4", bits=8, **own), dequantize=True).ok


@pytest.mark.parametrize(
    "target", [LAYER, "re:.*down", "model.language_model.layers.0.mlp.down_proj"]
)
def test_a_layer_is_decoded_by_its_own_group(target):
    groups = {
        "a": group("compressed_w8a8", "Linear", num_bits=4),
        "b": group("compressed_w8a8", target),
    }
    path = with_settings("compressed_w8a8", config_groups=groups)
    assert by_key(compare(SOURCE, path, dequantize=True))[KEY].quantization.scheme == "int8"


def verdict_with(other_layer, is_quantized=False, **settings):
    """Of a model with a second layer."""
    source = folder("s", tensors_of("source") | tensors_of("source", other_layer), {})
    more = tensors_of("compressed_w4a16" if is_quantized else "source", other_layer)
    groups = {"a": group("compressed_w4a16", *settings.pop("targets"))}
    path = with_settings("compressed_w4a16", more, config_groups=groups, **settings)
    try:
        return compare(source, path, dequantize=True).verdict
    except tensordiff.TensorDiffError as error:
        assert "config's targets" in str(error)
        return "error"


NEXT = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("layer", "targets", "ignore", "verdict"),
    [
        (NEXT, ["Linear"], [NEXT], "pass"),
        (NEXT, ["Linear"], ["model.language_model.layers.1.mlp.down_proj"], "pass"),
        (NEXT, ["Linear"], [], "error"),
        (NEXT, ["re:.*down_proj"], [], "error"),
        (NEXT, [LAYER], [], "pass"),
        ("model.embed_tokens", ["Linear"], [], "pass"),
        ("language_model.lm_head", ["Linear"], ["lm_head"], "pass"),
        ("lm_head", ["Linear"], [], "undecided"),
    ],
)
def test_a_plain_layer_is_no_target_or_is_ignored(layer, targets, ignore, verdict):
    assert verdict_with(layer, targets=targets, ignore=ignore) == verdict


@pytest.mark.parametrize(
    ("targets", "verdict"),
    [([LAYER, NEXT], "pass"), ([LAYER], "error"), ([LAYER, "re:decoder.*"], "undecided")],
)
def test_a_quantized_layer_is_a_target(targets, verdict):
    assert verdict_with(NEXT, is_quantized=True, targets=targets) == verdict


def test_static_activations_need_their_scale(cli):
    groups = {"a": group("compressed_fp8", "Linear") | {"input_activations": {"dynamic": False}}}
    assert "input_scale" in trouble(cli, with_settings("compressed_fp8", config_groups=groups))
    scale = {f"{LAYER}.input_scale": torch.ones(1)}
    assert compare(
        SOURCE, with_settings("compressed_fp8", scale, config_groups=groups), dequantize=True
    ).ok


@pytest.mark.parametrize("scheme", ["modelopt_fp8", "modelopt_nvfp4"])
def test_modelopts_static_activations_without_any_scale_are_undecided(scheme):
    assert compare(SOURCE, with_settings(scheme), dequantize=True).ok
    tensors = tensors_of(scheme)
    del tensors[f"{LAYER}.input_scale"]
    path = folder("lost", tensors, {"quantization_config": settings_of(scheme)})
    assert compare(SOURCE, path, dequantize=True).verdict == "undecided"


def test_a_shuffled_g_idx_contradicts_a_config_without_desc_act(cli):
    shutil.copytree(STORED / "auto_gptq", "q")
    assert compare(SOURCE / "model.safetensors", "q/model.safetensors", dequantize=True).ok
    path = Path("q/quantize_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"desc_act": False}))
    words = trouble(cli, "q/model.safetensors", SOURCE / "model.safetensors")
    assert "desc_act = false, but its g_idx is out of order" in words


SCALES = [f"{LAYER}.input_scale", "model.layers.0.self_attn.k_scale"]


@pytest.mark.parametrize("key", SCALES)
def test_a_scale_on_both_sides_is_compared(key):
    first, same, other = (
        with_settings("compressed_fp8", {key: torch.tensor([scale])}, name)
        for name, scale in (("a", 0.01), ("b", 0.01), ("c", 0.011))
    )
    assert compare(first, same, dequantize=True).ok
    assert by_key(compare(first, other, dequantize=True))[key].failed


def test_a_copy_that_has_lost_one_layers_scale_fails():
    kept, lost = (f"model.layers.{number}.self_attn.k_scale" for number in (0, 1))
    whole = with_settings("compressed_fp8", {kept: torch.ones(1), lost: torch.ones(1)}, "a")
    report = compare(whole, with_settings("compressed_fp8", {kept: torch.ones(1)}), dequantize=True)
    assert [entry.key for entry in report.entries if entry.failed] == [lost]


@pytest.mark.parametrize("key", SCALES)
@pytest.mark.parametrize("value", [1e-30, 0.0, -1.0, torch.inf, torch.nan])
def test_a_scale_on_one_side_is_finite_and_positive(key, value):
    path = with_settings("compressed_fp8", {key: torch.tensor([0.5, value])})
    for sides in (SOURCE, path), (path, SOURCE), (STORED / "modelopt_mxfp8", path):
        report = compare(*sides, dequantize=True)
        assert report.verdict == ("pass" if value == 1e-30 else "fail")
        assert report.ok or kinds(by_key(report)[key]) == ["bad_scale"]
    assert compare(SOURCE, path, dequantize=True, exclude=[key]).ok


def test_only_the_cache_may_be_quantized():
    settings = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    tensors = tensors_of("source") | {SCALES[1]: torch.ones(1)}
    assert compare(
        SOURCE, folder("q", tensors, {"quantization_config": settings}), dequantize=True
    ).ok


def test_gptqs_bias_may_be_alone_only_if_it_is_all_zeros():
    key, bias = f"{LAYER}.bias", torch.zeros(64)
    assert compare(SOURCE, with_settings("gptq_4", {key: bias}), dequantize=True).ok
    bias[5] = 1e-6
    source = folder("s", tensors_of("source") | {key: 1 + bias}, {})
    assert by_key(compare(source, "q", dequantize=True))[key].failed
    assert by_key(compare(SOURCE, with_settings("gptq_4", {key: bias}), dequantize=True))[
        key
    ].failed


def test_a_config_may_be_on_one_side_only_if_it_tells_of_nothing_but_the_quantization():
    Path(folder("s", tensors_of("source"), {}), "config.json").unlink()
    assert compare("s", with_settings("gptq_4"), dequantize=True).ok
    whole = {"quantization_config": settings_of("gptq_4"), "rope_theta": 1e4}
    assert not compare("s", folder("q", tensors_of("gptq_4"), whole), dequantize=True).ok


def test_each_of_mlxs_experts_has_its_own_global_scale():
    experts = {key: torch.stack([value] * 2) for key, value in tensors_of("mlx_nvfp4").items()}
    peaks = {f"{LAYER}.global_scale": torch.tensor([1.0, 4.0]) * 6 * 448}
    path = folder("q", experts | peaks, {"quantization": settings_of("mlx_nvfp4")})
    plain = np.load(STORED / "mlx_nvfp4.decoded.npz")["weight"]
    np.testing.assert_array_equal(tensordiff.load(path, dequantize=True)[KEY], [plain, 4 * plain])


MODEL = {"architectures": ["LlamaForCausalLM"]}


def test_a_models_config_must_declare_its_quantization():
    source = folder("source", tensors_of("source"), MODEL)
    lost = folder("lost", tensors_of("compressed_fp8"), MODEL)
    assert [u.code for u in compare(source, lost, dequantize=True).undecided] == ["targets_unsure"]
    whole = MODEL | {"quantization_config": settings_of("compressed_fp8")}
    assert compare(source, folder("q", tensors_of("compressed_fp8"), whole), dequantize=True).ok


def with_its_group(scheme, **changes):
    settings = settings_of(scheme)
    [group] = settings["config_groups"].values()
    weights = group["weights"] | changes.pop("weights", {})
    return with_settings(scheme, config_groups={"g": group | changes | {"weights": weights}})


def test_a_group_must_fit_its_tensors(cli):
    path = with_its_group("compressed_fp8_dynamic", weights={"strategy": "tensor"})
    assert "each row has one" in trouble(cli, path)
    assert "are packed" in trouble(cli, with_its_group("compressed_w4a16", format="int-quantized"))
    path = with_its_group("compressed_w4a16_asym", weights={"symmetric": True})
    assert compare(SOURCE, path, dequantize=True).verdict == "fail"


@pytest.mark.parametrize(("ignore", "verdict"), [(["lm_head"], "pass"), ([], "undecided")])
def test_a_tied_head_must_be_ignored(ignore, verdict):
    settings, model = settings_of("compressed_fp8"), MODEL | {"tie_word_embeddings": True}
    [group] = settings["config_groups"].values()
    settings |= {"config_groups": {"g": group | {"targets": ["Linear"]}}, "ignore": ignore}
    path = folder("q", tensors_of("compressed_fp8"), model | {"quantization_config": settings})
    source = folder("source", tensors_of("source"), model)
    assert compare(source, path, dequantize=True).verdict == verdict
