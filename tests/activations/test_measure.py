"""What a row's error must not hide, each beside the sound run that must still pass."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import compare, random, save_safetensors
from torch import nn

import tensordiff

BF16 = ml_dtypes.bfloat16
UNIT = 2.0**-7


def traced(expected, actual, **options):
    return compare(expected, actual, trace=True, **options)


def verdict(expected, actual, key="hidden", dtype=BF16, **options):
    return traced({key: expected}, {key: actual.astype(dtype)}, **options).verdict


def with_offset(rows):
    return 2.5 * rows - 100


def with_huge_channels(rows):
    rows = rows.copy()
    rows[..., [7, 30, 99]] = 2000, -700, 300
    return rows


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("hide", [with_offset, with_huge_channels])
@pytest.mark.parametrize("tokens", [slice(None), slice(5, 6)], ids=["all", "one"])
def test_an_offset_or_huge_channels_hide_nothing(hide, tokens, dtype):
    rows = random(1, 16, 256)
    wrong = rows.copy()
    wrong[:, tokens] = random(1, 16, 256, seed=1)[:, tokens]
    assert verdict(hide(rows), hide(rows), dtype=dtype) == "pass"
    assert verdict(hide(rows), hide(wrong), dtype=dtype) != "pass"


@pytest.mark.parametrize(("error", "found"), [(8 * UNIT, "pass"), (12 * UNIT, "fail")])
def test_the_ordinary_channels_have_twice_the_limit(error, found):
    rows = random(1, 16, 256)
    noisy = rows + error * random(1, 16, 256, seed=1)
    assert verdict(with_huge_channels(rows), with_huge_channels(noisy)) == found


@pytest.mark.parametrize("change", [np.zeros_like, np.negative, lambda x: x[::-1], lambda x: 2 * x])
@pytest.mark.parametrize("shape", [(66, 4096), (300, 8192)])
def test_a_column_that_is_wrong_in_every_row(change, shape, cli):
    expected = random(*shape)
    actual = expected.copy()
    actual[:, -1] = change(actual[:, -1])
    assert verdict(expected, expected) == "pass"
    tensordiff.dump({"h": expected}, "a")
    tensordiff.dump({"h": actual.astype(BF16)}, "b")
    shown = cli("compare", "a", "b", "--trace")
    assert shown.code == 1
    assert f"column {shape[1] - 1:,} is off" in shown.words


@pytest.mark.parametrize(("share", "found"), [(0.8, "pass"), (1.2, "fail")])
def test_a_column_may_be_off_by_four_times_the_median_limit(share, found):
    expected = random(32, 1024).clip(-0.9, 0.9)
    actual = expected.copy()
    sizes = np.maximum(np.abs(expected[:, 3]), np.sqrt((expected**2).mean(axis=1)))
    actual[:, 3] += share * 4 * 5 * UNIT * sizes
    assert verdict(expected, actual) == found


def test_one_wrong_logit_in_a_long_row():
    expected = 2 * random(1, 4, 50_000)
    actual = expected.copy()
    actual[0, 2, 17] = 14
    assert verdict(expected, expected, "logits") == "pass"
    assert verdict(expected, actual, "logits") == "fail"


@pytest.mark.parametrize(("flipped", "found"), [(4, "pass"), (5, "undecided"), (8, "undecided")])
def test_no_pass_where_most_top_tokens_are_others(flipped, found):
    expected = random(1, 8, 512)
    expected[..., :2] = 8.02, 8
    actual = expected.copy()
    actual[0, :flipped, :2] = 8, 8.06
    assert verdict(expected, actual, "logits") == found


def test_half_precision_loosens_only_what_comes_after_it():
    first, second = random(16, 64), random(16, 64, seed=1)
    off = first + 0.01 * random(16, 64, seed=2)
    assert traced({"h": second, "x": first}, {"h": second.astype(BF16), "x": off}).ok
    report = traced({"x": first, "h": second}, {"x": off, "h": second.astype(BF16)})
    assert report.first_divergence.key == "x"


@pytest.mark.parametrize(
    ("units", "found"), [(4, "pass"), (6, "undecided"), (14, "undecided"), (18, "fail")]
)
def test_without_an_order_only_one_rounding_passes(units, found):
    expected = random(16, 256)
    actual = (expected + units * UNIT * random(16, 256, seed=1)).astype(BF16)
    files = [
        save_safetensors({"h": x}, f"{n}.safetensors") for n, x in enumerate((expected, actual))
    ]
    assert traced(*files).verdict == found


def creeping(last, dtype=BF16):
    """The error grows by less than half from each value to the next."""
    levels = last / 1.3 ** np.arange(40)[::-1]
    expected = {f"h{n}": random(20, 256, seed=n) for n in range(len(levels))}
    noisy = (
        x + e * random(20, 256, seed=99 + n)
        for n, (e, x) in enumerate(zip(levels, expected.values(), strict=True))
    )
    return traced(expected, {key: x.astype(dtype) for key, x in zip(expected, noisy, strict=True)})


@pytest.mark.parametrize(
    ("dtype", "cap"), [(BF16, 0.125), (np.float16, 64 * 2.0**-10), (np.float32, 64 * 24 * 2.0**-23)]
)
def test_error_that_creeps_past_the_cap_is_undecided(dtype, cap):
    assert creeping(0.9 * cap, dtype).verdict == "pass"
    report = creeping(1.1 * cap, dtype)
    assert (report.verdict, report.undecided[0].code) == ("undecided", "too_noisy")


@pytest.mark.parametrize(
    ("error", "found"), [(0.15, "pass"), (0.22, "undecided"), (0.55, "undecided"), (0.8, "fail")]
)
def test_one_token_of_a_result_may_be_off_by_24_units(error, found):
    expected = random(1, 32, 512)
    actual = expected.copy()
    actual[0, -1] += error * random(512, seed=1)
    assert verdict(expected, actual, "output") == found


@pytest.mark.parametrize(("error", "found"), [(0.2, "pass"), (0.3, "undecided")])
def test_a_baseline_that_is_itself_far_off_decides_nothing(error, found):
    expected = random(32, 512)
    actual, baseline = (expected + error * random(32, 512, seed=seed) for seed in (1, 2))
    report = traced({"h": expected}, {"h": actual}, baseline={"h": baseline})
    assert report.verdict == found


def test_nan_in_both_results_hides_the_rest_unless_it_is_padding():
    hidden, mask = random(1, 8, 32), np.arange(8)[None] < 6
    hidden[0, 6:] = np.nan
    assert traced({"output": hidden}, {"output": hidden}).undecided[0].code == "nan_in_a_result"
    both = {"input/attention_mask": mask, "output": hidden}
    assert traced(both, both).ok


def test_the_first_token_that_is_off_is_given_however_much_worse_the_later_ones_are():
    expected = random(1, 40, 64)
    errors = np.where(np.arange(40) < 9, 0, np.geomspace(1e-4, 1, 40))[:, None]
    actual = (expected + errors * random(1, 40, 64, seed=1)).astype(np.float32)
    assert traced({"h": expected}, {"h": actual}).entries[0].trace.from_token == 9


@pytest.mark.parametrize(("error", "found"), [(1e-6, "pass"), (1e-3, "fail")])
def test_a_bias_gradient_that_cancels_is_held_to_the_size_of_its_terms(error, found):
    for folder, seed in (("a", 1), ("b", 2)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
        stray = torch.from_numpy(error * random(32, seed=seed))
        model[0].bias.register_hook(lambda gradient, stray=stray: gradient + stray)
        with tensordiff.record(model, folder, gradients=True):
            (model(torch.randn(64, 32)) * torch.randn(64, 32)).sum().backward()
    assert traced("a", "b").verdict == found
