"""--dequantize, held to each library's own dequantization and to planted faults."""

import json
import shutil

import gguf
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import ROOT, by_key, compare, config, kinds, only, placed, random, save_gguf

import tensordiff

STORED = ROOT / "tests/quantized"
SOURCE = STORED / "source"
SCHEMES = sorted(path.name.partition(".")[0] for path in STORED.glob("*.decoded.npz"))
LAYER = "model.layers.0.mlp.down_proj"


def decoded(path, key=f"{LAYER}.weight"):
    return tensordiff.load(path, dequantize=True)[key]


def library_values(scheme):
    return np.load(STORED / f"{scheme}.decoded.npz")["weight"]


def changed(scheme, part=None, change=None, **settings):
    """A copy of a fixture, with one of its tensors or its config changed."""
    shutil.copytree(STORED / scheme, "changed")
    if part:
        tensors = safetensors.torch.load_file(STORED / scheme / "model.safetensors")
        tensors[f"{LAYER}.{part}"] = change(tensors[f"{LAYER}.{part}"].clone()).contiguous()
        safetensors.torch.save_file(tensors, "changed/model.safetensors")
    whole = json.loads((STORED / scheme / "config.json").read_text())
    whole["quantization_config"].update(settings)
    config(json.dumps(whole), "changed/config.json")
    return "changed"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_values_are_the_librarys_own(scheme):
    tensor, wanted = decoded(STORED / scheme), library_values(scheme)
    if scheme == "modelopt_int4_awq":  # ModelOpt only simulates it, and breaks two ties otherwise
        ties = ([24, 57], [139, 213])
        wanted[ties] = tensor.numpy()[ties]
    # The libraries round their result to 16 bits.
    np.testing.assert_allclose(tensor.numpy(), wanted, rtol=2**-7, atol=2**-8 * abs(wanted).max())
    flat, ranges = tensor.numpy().ravel(), np.random.default_rng(0).integers(0, 16384, (20, 2))
    for start, stop in np.sort(ranges).tolist():
        np.testing.assert_array_equal(tensor.values(start, stop), flat[start:stop])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sound_file_passes_on_either_side_and_against_another_scheme(scheme):
    for sides in (SOURCE, STORED / scheme), (STORED / scheme, SOURCE):
        entry = only(*sides, dequantize=True)
        assert (entry.status, entry.findings) == ("close", ())
    # Two files of one scheme that differ are undecided, since neither is the other's source.
    wanted = "undecided" if scheme == "auto_gptq" else "pass"
    assert compare(STORED / "gptq_4", STORED / scheme, dequantize=True).verdict == wanted


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_wrong_group_fails(scheme):
    weight = decoded(SOURCE).numpy().astype(np.float32)
    weight[17, 128:256] *= -1
    entry = only({f"{LAYER}.weight": weight}, STORED / scheme, dequantize=True)
    assert entry.failed


def swap_nibbles(words):
    return (words >> 4 & 0x0F0F0F0F) | (words & 0x0F0F0F0F) << 4


def ruin_a_group(scales):
    scales[5, 1] *= 3
    return scales


@pytest.mark.parametrize(
    ("scheme", "part", "change", "cause"),
    [
        ("compressed_fp8", "weight_scale", lambda scale: scale / 2, "scaled"),
        ("compressed_w4a16", "weight_scale", lambda scale: scale / 2, "scaled"),
        ("compressed_w4a16", "weight_packed", swap_nibbles, "packing"),
        ("compressed_w4a16", "weight_scale", ruin_a_group, "localized"),
        ("gptq_4", "qweight", swap_nibbles, "packing"),
        ("gptq_4", "qzeros", lambda zeros: zeros + 0x11111111, "packing"),
        ("awq", "qweight", swap_nibbles, "packing"),
        ("bnb_nf4", "weight", lambda codes: codes >> 4 | codes << 4, "packing"),
        ("block_fp8", "weight_scale_inv", lambda s: s * torch.tensor([1, 3]), "block_scaled"),
    ],
)
def test_a_planted_fault_fails_with_its_cause(scheme, part, change, cause):
    entry = only(SOURCE, changed(scheme, part, change), dequantize=True)
    assert (entry.status, kinds(entry)) == ("different", [cause])


def test_the_config_gives_the_zero_point_convention():
    version_2 = changed("gptq_4", "qzeros", lambda z: z + 0x11111111, checkpoint_format="gptq_v2")
    np.testing.assert_array_equal(decoded(version_2), decoded(STORED / "gptq_4"))


def test_g_idx_gives_each_column_its_group():
    order = torch.randperm(32, generator=torch.Generator().manual_seed(0))  # of words of 8 columns
    columns = (8 * order[:, None] + torch.arange(8)).ravel()
    folder = changed("gptq_4", "qweight", lambda words: words[order], desc_act=True)
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    tensors = {key: value.clone() for key, value in tensors.items()}
    safetensors.torch.save_file(
        {**tensors, f"{LAYER}.g_idx": (columns // 32).int()}, f"{folder}/model.safetensors"
    )
    np.testing.assert_array_equal(decoded(folder), decoded(STORED / "gptq_4").numpy()[:, columns])
    source = {f"{LAYER}.weight": decoded(SOURCE).numpy()[:, columns]}
    assert compare(source, folder, dequantize=True).ok


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "hqq"}, "'hqq' is not known"),
        ({"bits": 8}, "bits"),
        ({"group_size": 128}, "GPTQ"),
        ({"quant_method": "bitsandbytes"}, "its config says bitsandbytes"),
        ({"checkpoint_format": "marlin"}, "'marlin' is not known"),
    ],
)
def test_a_config_that_is_unknown_or_contradicts_the_tensors_is_trouble(cli, settings, words):
    outcome = cli("compare", SOURCE, changed("gptq_4", **settings), "--dequantize")
    assert outcome.code == 2 and words in outcome.words + outcome.err


def test_without_the_flag_the_report_offers_it_and_blames_no_constant(cli):
    outcome = cli("compare", SOURCE, STORED / "compressed_fp8_dynamic")
    assert outcome.code == 1 and "--dequantize" in outcome.out
    assert "scaled by a constant" not in outcome.words


def test_gpt_oss_experts():
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (3, 8, 2, 16), np.uint8)
    scales = rng.integers(120, 130, (3, 8, 2), np.uint8)
    # GGUF has the same codes, with a block's halves in the low and high nibbles.
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(3, 8, 2, 2, 16)
    stored = np.concatenate([scales[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], -1)
    wanted = gguf.dequantize(stored.reshape(3, 8, -1), gguf.GGMLQuantizationType.MXFP4)
    np.savez("oss.npz", down_proj_blocks=blocks, down_proj_scales=scales)
    np.testing.assert_array_equal(decoded("oss.npz", "down_proj"), wanted.transpose(0, 2, 1))


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4"])
def test_gguf_types_pass_unless_one_block_is_wrong(name):
    weight, types = random(256, 512), {"w": gguf.GGMLQuantizationType[name]}
    assert compare({"w": weight}, save_gguf({"w": weight}, "a.gguf", types), dequantize=True).ok
    wrong = weight.copy()
    wrong[100, 64:96] = 0
    entry = only({"w": weight}, save_gguf({"w": wrong}, "b.gguf", types), dequantize=True)
    assert entry.failed and "[100, 64:96]" in entry.findings[0].text


def quantize_with_onnx_runtime(how, source, out):
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    if how.startswith("dynamic"):
        quantization.quantize_dynamic(source, out, per_channel="channel" in how)
    elif how.startswith("static"):
        batches = iter([{"x": np.eye(64, dtype=np.float32)}])
        reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
        quantization.quantize_static(source, out, reader, per_channel="channel" in how)
    else:
        layout = quantization.QuantFormat["QDQ" if "QDQ" in how else "QOperator"]
        quantizer = MatMulNBitsQuantizer(
            onnx.load(source), block_size=32, is_symmetric="symmetric" in how, quant_format=layout
        )
        quantizer.process()
        onnx.save(quantizer.model.model, out)


@pytest.mark.parametrize(
    "how",
    [
        "dynamic",
        "dynamic by channel",
        "static",
        "static by channel",
        "4 bits",
        "4 bits, symmetric",
        "4 bits, QDQ",
    ],
)
def test_onnx_runtime_weights(how):
    helper, weight = onnx.helper, random(64, 48)
    ends = [[helper.make_tensor_value_info(n, 1, [64, size])] for n, size in (("x", 64), ("y", 48))]
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "layer")
    graph = helper.make_graph([node], "g", *ends, [onnx.numpy_helper.from_array(weight, "w")])
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), placed("a/m.onnx"))
    quantize_with_onnx_runtime(how, "a/m.onnx", placed("b/m.onnx"))
    session = onnxruntime.InferenceSession("b/m.onnx")
    (computed,) = session.run(None, {"x": np.eye(64, dtype=np.float32)})
    rounding = 0.04 if how.startswith("static") else 1e-5  # which quantizes its output too
    np.testing.assert_allclose(decoded("b/m.onnx", "w"), computed, atol=rounding)
    assert only("a/m.onnx", "b/m.onnx", dequantize=True).status == "close"
    weight[3] *= -1
    assert by_key(compare({"w": weight}, "b/m.onnx", dequantize=True))["w"].failed


def test_a_plain_cast_is_a_scheme():
    weight = torch.from_numpy(random(64, 64))
    assert compare(weight, weight.bfloat16(), dequantize=True).ok
    truncated = (weight.view(torch.int32) & -65536).view(torch.float32).bfloat16()
    assert not compare(weight, truncated, dequantize=True).ok
    assert not compare(weight, weight.bfloat16().float(), dequantize=True).ok


def test_norm_gates():
    weight = random(64, 64)
    noisy = weight + 0.05 * random(64, 64, seed=1)
    error = np.linalg.norm(noisy - weight) / np.linalg.norm(weight)
    assert compare(weight, noisy, max_rel_l2=1.01 * error).ok
    assert not compare(weight, noisy, max_rel_l2=0.99 * error).ok
    assert compare(weight, noisy, min_cosine=0.99).ok
    assert not compare(weight, noisy, min_cosine=0.9999, max_rel_l2=1.0).ok
    assert not compare(weight, 0 * weight, min_cosine=0.5).ok
    noisy[0, 0] = np.nan
    assert not compare(weight, noisy, max_rel_l2=1.0).ok


def test_rescaled_channels_are_named_and_accepted_only_if_they_cancel(cli):
    norm, weight = 1 + 0.1 * random(64), random(96, 64)
    factors = np.exp(0.5 * random(64, seed=1))
    np.savez("a.npz", **{"h.0.norm.weight": norm, "h.0.up.weight": weight})
    np.savez("b.npz", **{"h.0.norm.weight": norm / factors, "h.0.up.weight": weight * factors})
    np.savez("c.npz", **{"h.0.norm.weight": norm / factors, "h.0.up.weight": weight / factors})
    outcome = cli("compare", "a.npz", "b.npz", "--dequantize")
    assert outcome.code == 1 and "rescaled = true" in outcome.out
    rules = config('[[rule]]\nmatch = "*"\nrescaled = true')
    assert compare("a.npz", "b.npz", config=rules).ok
    assert not compare("a.npz", "c.npz", config=rules).ok


@pytest.mark.parametrize("scheme", ["compressed_w4a16", "gptq_4", "bnb_nf4", "compressed_fp8"])
def test_one_wrong_column_does_not_pass_for_calibration(scheme):
    weight = decoded(SOURCE).numpy().astype(np.float32)
    weight[:, 70] *= -1
    assert not compare({f"{LAYER}.weight": weight}, STORED / scheme, dequantize=True).ok


def test_each_rank_is_decoded_before_the_pieces_are_joined():
    for rank in (0, 1):
        shutil.copytree(STORED / "compressed_w4a16", f"ranks/rank{rank}")
    key, weight = f"{LAYER}.weight", decoded(SOURCE).numpy()
    options = {"dequantize": True, "shards": ["rank*"]}
    assert compare({key: np.concatenate([weight, weight])}, "ranks", **options).ok
    assert not compare({key: np.concatenate([weight, -weight])}, "ranks", **options).ok


def test_bitsandbytes_is_never_taken_for_calibrated():
    wrong = changed("bnb_fp4_double", "weight.nested_absmax", lambda scales: 2 * scales)
    assert compare(SOURCE, wrong, dequantize=True).verdict == "fail"


def test_bitsandbytes_is_held_to_its_rounding():
    wrong = changed("bnb_fp4_double", "weight.absmax", lambda codes: codes // 2)
    entry = only(SOURCE, wrong, dequantize=True)
    assert entry.failed and entry.quantization.error < entry.quantization.limit
