"""--dequantize: a file that was rounded to the nearest is checked code by code."""

import gguf
import numpy as np
import pytest
import torch
from helpers import by_key, compare, config, kinds, random, save_gguf

from .made import entry_for, rounded, saved, scales_for
from .test_schemes import LAYER, SCHEMES, SOURCE, STORED, decoded

CALIBRATED = ["auto_gptq", "compressed_w4a16_gptq", "modelopt_int4_awq"]
ROUNDED = [scheme for scheme in SCHEMES if scheme not in CALIBRATED]
WEIGHT = 0.02 * random(64, 1024)


def drifted(weight, size):
    return weight + size * weight.std() * random(*weight.shape, seed=1)


def against(scheme, change):
    source = change(decoded(SOURCE).numpy().astype(np.float32))
    return compare({f"{LAYER}.weight": source}, STORED / scheme, dequantize=True)


@pytest.mark.parametrize("scheme", ROUNDED)
def test_a_real_file_has_only_nearest_codes_and_fails_against_a_source_3_percent_off(scheme):
    sound = against(scheme, lambda weight: weight)
    assert sound.ok and sound.entries[0].quantization.misrounded == 0
    assert "revision" not in str(sound)
    assert against(scheme, lambda weight: drifted(weight, 0.03)).verdict == "fail"


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("gain", [1.07, 0.93])
def test_a_real_file_fails_with_weights_7_percent_off_in_size(scheme, gain):
    assert against(scheme, lambda weight: weight / gain).verdict == "fail"


def gguf_entries(name, change=lambda weight: weight):
    source, path = (
        np.load(STORED / "gguf/source.npy").astype(np.float32),
        STORED / f"gguf/{name}.gguf",
    )
    types = [entry.key for entry in compare(path, path).entries if entry.expected.shape]
    return by_key(compare(dict.fromkeys(types, change(source)), path, dequantize=True))


def passing(entries):
    return {key for key, entry in entries.items() if not entry.failed}


def test_every_type_of_llama_cpp():
    for name in "plain", "imatrix":
        assert len(passing(gguf_entries(name))) == 14
        assert not passing(gguf_entries(name, lambda weight: weight / 1.07))
    # IQ3_S codes four weights together, so no single one has a nearest code.
    assert passing(gguf_entries("plain", lambda weight: drifted(weight, 0.03))) == {"IQ3_S"}
    assert passing(gguf_entries("imatrix", lambda weight: drifted(weight, 0.05))) == {"IQ3_S"}


@pytest.mark.parametrize(
    ("rounding", "words"),
    [(np.floor, "floored"), (np.ceil, "rounded up"), (np.trunc, "truncated")],
)
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_another_rounding_is_named(rounding, words, bits):
    entry = entry_for(WEIGHT, saved(*rounded(WEIGHT, bits, rounding), bits))
    assert entry.failed and entry.findings[0].text.startswith(words)


def test_other_weights_are_named_and_the_share_is_true():
    codes, scales = rounded(drifted(WEIGHT, 0.03))
    entry = entry_for(WEIGHT, saved(codes, scales))
    assert entry.failed and kinds(entry) == ["other_weights"]
    # Weights within the arithmetic's error of a tie do not count.
    share = np.mean(rounded(WEIGHT, scales=scales)[0] != codes)
    assert 0.6 * share < entry.quantization.misrounded <= share


def test_wrong_scales_are_named():
    codes, scales = rounded(WEIGHT)
    entry = entry_for(WEIGHT, saved(codes, 1.07 * scales))
    assert entry.findings[0].text == "wrong scales: all are about 7% too large"
    scales[:, :2] *= 1.1
    entry = entry_for(WEIGHT, saved(codes, scales))
    assert entry.failed and "scales" in entry.findings[0].text


def with_other_codes(places):
    """The weights there are given the code on their other side."""
    weight = WEIGHT[:16]
    codes, scales = rounded(weight)
    exact = weight / scales.repeat(128, axis=1)
    is_clear = (np.abs(exact - codes) < 0.4) & (np.abs(codes) < 5)
    chosen = places(np.flatnonzero(is_clear))
    codes.flat[chosen] += np.sign(exact - codes).flat[chosen]
    return entry_for(weight, saved(codes, scales))


@pytest.mark.parametrize(("count", "fails"), [(32, False), (33, True)])
def test_two_codes_in_a_thousand_may_be_others(count, fails):
    assert with_other_codes(lambda clear: clear[::300][:count]).failed == fails


@pytest.mark.parametrize(("count", "fails"), [(3, False), (4, True)])
def test_three_codes_in_a_run_may_be_others(count, fails):
    assert with_other_codes(lambda clear: clear[clear >= 2048][:count]).failed == fails


@pytest.mark.parametrize("place", [np.s_[700], np.s_[1501, 3]], ids=["row", "group"])
@pytest.mark.parametrize("jobs", [1, 3])
def test_wrong_scales_in_one_place_of_a_large_tensor(place, jobs):
    weight = 0.02 * random(2048, 1024)
    codes, scales = rounded(weight)
    scales[place] *= 1.07 if place == 700 else 1.15
    entry = entry_for(weight, saved(codes, scales), jobs=jobs)
    assert entry.failed and f"[{np.ravel(place)[0]}, " in entry.findings[0].text


@pytest.mark.parametrize(("coarser", "fails"), [(1.9, False), (2.2, True)])
def test_nearest_codes_on_steps_that_are_too_coarse(coarser, fails):
    """Rounding gives 0.29 steps, so the limit of 0.6 is reached at 2.07 times the scale."""
    scales = coarser * scales_for(WEIGHT, 4)
    assert entry_for(WEIGHT, saved(*rounded(WEIGHT, scales=scales))).failed == fails


def test_a_quantizer_may_clip_and_work_in_bfloat16():
    assert not entry_for(WEIGHT, saved(*rounded(WEIGHT, scales=0.8 * scales_for(WEIGHT, 4)))).failed
    weight, scales = (torch.tensor(each).bfloat16() for each in (WEIGHT, scales_for(WEIGHT, 8)))
    codes = (weight / scales.repeat_interleave(128, 1)).round().clamp(-128, 127)
    entry = entry_for(WEIGHT, saved(codes.float().numpy(), scales.float().numpy(), 8))
    assert (entry.failed, entry.quantization.misrounded) == (False, 0)


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ("transpose = true", np.transpose),
        ("flip = [1]", np.fliplr),
        ("slice = '8:'", lambda w: w[8:]),
    ],
)
def test_codes_are_checked_through_a_rule(rule, change):
    rules, path = config(f'[[rule]]\nmatch = "*"\n{rule}'), saved(*rounded(WEIGHT))
    assert not entry_for(change(WEIGHT), path, config=rules).failed
    assert entry_for(change(drifted(WEIGHT, 0.03)), path, config=rules).failed


def test_two_quantized_files():
    def verdict(codes, scales, bits=4):
        other = saved(codes, scales, bits, "expected")
        return compare(other, saved(*rounded(WEIGHT)), dequantize=True).verdict

    codes, scales = rounded(WEIGHT)
    assert verdict(codes, torch.tensor(scales).bfloat16().float().numpy()) == "pass"
    assert verdict(*rounded(WEIGHT, 8), 8) == "pass"
    assert verdict(*rounded(drifted(WEIGHT, 0.05), 8), 8) == "fail"
    assert verdict((codes + 1).clip(-8, 7), scales) == "fail"
    assert verdict(*rounded(drifted(WEIGHT, 0.03))) == "fail"
    assert verdict(*rounded(WEIGHT, scales=0.9 * scales)) == "undecided"


def beside_outliers(size):
    weight = WEIGHT.copy()
    weight[:, ::128] = size
    return compare({"w.weight": weight}, saved(*rounded(weight)), dequantize=True)


def test_a_ruined_tensor_is_in_the_verdict_line_and_a_wiped_out_one_fails():
    """Below a 15th of the outlier, all become 0. Half are below 0.0135, and 99% below 0.052."""
    assert "zeros" not in str(beside_outliers(15 * 0.012))
    for size in 15 * 0.015, 15 * 0.05:
        report = beside_outliers(size)
        assert report.ok and "mostly zeros" in str(report).splitlines()[-1]
    assert kinds(beside_outliers(15 * 0.1).entries[0]) == ["zeros"]


def test_a_cast_that_wipes_a_tensor_out():
    def verdict(weight, dtype):
        return compare(
            torch.tensor(weight), torch.tensor(weight).to(dtype), dequantize=True
        ).verdict

    assert verdict(0.05 * random(32, 32), torch.float8_e4m3fn) == "pass"
    assert verdict(2e-4 * random(32, 32), torch.float8_e4m3fn) == "fail"
    assert verdict(1e-9 * random(768), torch.float16) == "undecided"


def test_one_column_that_is_a_little_off():
    source = WEIGHT.copy()
    source[:, 70] *= 1.5
    entry = entry_for(source, saved(*rounded(WEIGHT)))
    assert entry.failed and entry.quantization.misrounded < 0.002


@pytest.mark.parametrize("size", [0, 0.02])
def test_one_expert_of_many_is_of_other_weights(size):
    experts, types = 0.02 * random(32, 64, 512), {"w": gguf.GGMLQuantizationType.Q4_0}
    made_from = experts.copy()
    made_from[5] = drifted(experts[5], size)
    path = save_gguf({"w": made_from}, "a.gguf", types)
    assert compare({"w": experts}, path, dequantize=True).ok == (not size)


def test_a_dead_channel_may_have_wider_steps():
    weight = WEIGHT.copy()
    weight[3] *= 1e-7
    scales = np.maximum(scales_for(weight, 8), 2e-8)
    assert not entry_for(weight, saved(*rounded(weight, 8, scales=scales), 8)).failed
