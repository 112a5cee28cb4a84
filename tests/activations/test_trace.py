from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import compare, config, random, save_safetensors
from torch import nn

import tensordiff
from tensordiff import TensorDiffError


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.act, self.out = (
            nn.LayerNorm(64),
            nn.Linear(64, 64),
            nn.GELU(),
            nn.Linear(64, 64),
        )
        self.between = 1.0

    def forward(self, x):
        return x + self.out(self.act(self.fc(self.norm(x))) * self.between)


def recorded(folder, dtype, plant=lambda model: None):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(12)))
    with torch.no_grad():
        plant(model)
        with tensordiff.record(model.to(dtype), folder):
            model(torch.from_numpy(random(2, 10, 64)).to(dtype))
    return folder


def traced(expected, actual, **options):
    return compare(expected, actual, trace=True, **options)


HALVES = [torch.bfloat16, torch.float16]
BUGS = {
    "10.fc": lambda model: model[10].fc.weight.copy_(model[10].fc.weight.T.clone()),
    "3.act": lambda model: setattr(model[3], "act", nn.SiLU()),
    "9.out": lambda model: model[9].out.weight.mul_(1.1),
    "2.norm": lambda model: model[2].norm.weight.mul_(1.02),
    "5": lambda model: setattr(model[5], "between", 2.0),
}


@pytest.mark.parametrize("dtype", HALVES)
def test_a_healthy_run_passes_and_says_what_it_cannot_see(dtype, cli):
    runs = recorded("a", torch.float32), recorded("b", dtype)
    outcome = cli("compare", *runs, "--trace")
    assert outcome.code == 0
    assert "norm eps" in outcome.words
    assert traced(*runs).first_divergence is None
    assert cli("compare", *runs, "--json").json["suggestions"][0]["args"] == ["--trace"]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("module", BUGS)
def test_the_planted_module_is_named(dtype, module, cli):
    runs = recorded("a", torch.float32), recorded("b", dtype, BUGS[module])
    found = traced(*runs).first_divergence
    own_code = module == "5"
    assert (found.module, found.input_ok) == (module, not own_code)
    assert found.key == ("5.out.input" if own_code else f"{module}.output")
    shown = cli("compare", *runs, "--trace")
    assert f"module {module}." in shown.words
    assert len(shown.out.splitlines()) < 30


def test_float32_sees_a_wrong_norm_eps():
    def plant(model):
        model[0].norm.eps = 1e-4

    assert (
        traced(
            recorded("a", torch.float32), recorded("b", torch.float32, plant)
        ).first_divergence.module
        == "0.norm"
    )


H = random(1, 20, 64)


def half(array):
    return array.astype(np.float16)


def test_one_bad_row_fails_although_another_holds_all_the_energy():
    expected = H.copy()
    expected[0, 0] *= 1000
    actual = expected.copy()
    actual[0, 7] = 0
    assert not traced({"h": expected}, {"h": actual.astype(ml_dtypes.bfloat16)}).ok


def test_a_near_zero_row_does_not():
    expected, actual = H.copy(), H.copy()
    expected[0, 3], actual[0, 3] = 1e-9, 1e-4
    assert traced({"h": expected}, {"h": half(actual)}).ok


def test_what_still_fails():
    with_nan = half(H)
    with_nan[0, 1, 2] = np.nan
    assert not traced({"h": H}, {"h": with_nan}).ok
    assert not traced({"h": 0 * H}, {"h": half(H)}).ok
    assert not traced({"h": H - 1e5}, {"h": np.full(H.shape, -np.inf, np.float16)}).ok
    assert not traced({"h": H, "g": H}, {"h": half(H)}).ok
    assert not traced({"h": H, "ids": np.array([1000])}, {"h": half(H), "ids": np.array([1001])}).ok


def test_attention_masks_of_two_dtypes_agree():
    masks = [
        np.triu(np.full((1, 1, 8, 8), np.finfo(t).min, t), 1) for t in (np.float32, np.float16)
    ]
    assert traced({"m": masks[0]}, {"m": masks[1]}).ok
    assert not traced({"m": masks[0]}, {"m": np.triu(masks[1], 2)}).ok


def test_no_first_is_claimed_without_an_order(cli):
    a = save_safetensors({"late": H, "soon": H, "start": H}, "a.safetensors")
    b = save_safetensors({"late": -H, "soon": 2 * H, "start": H}, "b.safetensors")
    assert cli("compare", a, b, "--trace", "--json").json["first_divergence"] is None
    assert "order of execution is unknown" in cli("compare", a, b, "--trace").words
    Path("order.txt").write_bytes(b"\xef\xbb\xbfstart\r\n\r\nsoon \r\nlate\r\n")
    assert traced(a, b, order="order.txt").first_divergence.key == "soon"
    Path("order.txt").write_text("other\n")
    with pytest.raises(TensorDiffError, match="none of the keys"):
        traced(a, b, order="order.txt")


def test_a_baseline_a_threshold_and_a_rule_set_the_level():
    def noisy(level, seed):
        return {"h": H + level * random(*H.shape, seed=seed)}

    assert not traced({"h": H}, noisy(0.02, 1)).ok
    assert traced({"h": H}, noisy(0.02, 1), baseline=noisy(0.02, 2)).ok
    assert not traced({"h": H}, noisy(0.08, 1), baseline=noisy(0.02, 2)).ok
    assert traced({"h": H}, noisy(0.02, 1), trace_threshold=0.03).ok
    assert not traced({"h": H}, noisy(0.02, 1), trace_threshold=0.01).ok
    assert not traced(
        {"h": H}, {"h": half(H)}, config=config('[[rule]]\nmatch = "h"\nexact = true')
    ).ok


def test_a_mask_leaves_padding_out():
    mask = (np.arange(20) < 15)[None].astype(np.int64)
    expected = {"mask": mask, "h": H, "heads": random(1, 4, 20, 16), "flat": H[0], "logits": H}
    actual = {key: value.copy() for key, value in expected.items()}
    (
        actual["h"][:, 15:],
        actual["heads"][:, :, 15:],
        actual["flat"][15:],
        actual["logits"][:, 15:],
    ) = np.nan, 0, 9, 0
    assert traced(expected, actual).summary["different"] == 4
    report = traced(expected, actual, mask="mask")
    assert report.ok
    assert (report.entries[-1].logits.positions, report.entries[-1].logits.kl_max) == (15, 0)
    actual["h"][:, 14] = 0
    assert not traced(expected, actual, mask="mask").ok
    with pytest.raises(TensorDiffError, match="must hold 1"):
        traced(expected, actual, mask="h")


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_eight_bit_floats_do_not_pass_everything(dtype):
    expected = save_safetensors({"h": H}, "a.safetensors")
    for actual, passes in ((H, True), (0 * H, False), (H[:, ::-1], False)):
        assert (
            traced(expected, save_safetensors({"h": actual.astype(dtype)}, "b.safetensors")).ok
            == passes
        )


def test_one_sided_keys_fail_but_are_no_divergence():
    report = traced({"lost": H, "h": H}, {"h": half(H), "new": -H[0]})
    assert (report.ok, report.first_divergence) == (False, None)
    assert traced({"lost": H, "h": H}, {"h": -H}).first_divergence.key == "h"


UNIT = 2.0**-7


def drifting(*levels):
    """A run in bfloat16 whose entries have these errors, in units of its rounding."""
    expected = {f"h{n}": random(1, 20, 256, seed=n) for n in range(len(levels))}
    actual = {
        key: (value + level * UNIT * random(1, 20, 256, seed=99 + n)).astype(ml_dtypes.bfloat16)
        for n, (level, (key, value)) in enumerate(zip(levels, expected.items(), strict=True))
    }
    return traced(expected, actual)


def test_the_limit_follows_the_noise_seen_so_far():
    assert drifting(3, 6, 12).ok
    assert drifting(1, 1, 12).first_divergence.key == "h2"


def test_nothing_is_learned_after_the_divergence():
    failed = [entry.failed for entry in drifting(1, 60, 3, 7).entries]
    assert failed == [False, True, False, True]


def test_later_failures_are_counted():
    assert drifting(1, 60, 1, 60, 60).first_divergence.downstream == 2


def test_the_worst_row_has_a_limit_of_its_own():
    def with_one_row_off(share):
        actual = H.copy()
        actual[0, 7] += share * random(64, seed=1)
        return traced({"h": H}, {"h": half(actual)})

    assert with_one_row_off(0.02).ok
    assert not with_one_row_off(0.2).ok


def test_images_are_judged_by_planes_and_not_by_lines():
    expected = np.maximum(random(2, 16, 16, 8), 0)
    line, plane = expected.copy(), expected.copy()
    line[0, 3, 5] *= 1.25
    plane[0, 3] *= 1.2
    assert traced({"x": expected}, {"x": half(line)}).ok
    assert not traced({"x": expected}, {"x": half(plane)}).ok


@pytest.mark.parametrize(("key", "shape"), [("q", (1, 12, 12, 64)), ("fc.weight.grad", (12, 64))])
def test_a_mask_hides_nothing_where_the_token_axis_is_in_doubt(key, shape):
    mask, expected = (np.arange(12) < 8)[None], random(*shape)
    actual = expected.copy()
    actual.reshape(12, -1)[8:] = 0
    sides = ({"mask": mask, key: side} for side in (expected, actual))
    assert not compare(*sides, trace=True, mask="mask").ok


def test_a_sparse_mask_is_sampled_among_the_rows_that_it_keeps():
    mask, expected = np.zeros((1, 1 << 20), bool), random(1, 1 << 20, 2)
    mask[0, :9] = True
    errors = np.zeros((1, 1 << 20, 1), np.float32)
    errors[0, :9, 0] = np.linspace(0.1, 0.9, 9)
    expected /= np.linalg.norm(expected, axis=-1, keepdims=True)
    sides = ({"mask": mask, "h": side} for side in (expected, expected * (1 + errors)))
    (entry,) = (e for e in compare(*sides, trace=True, mask="mask").entries if e.key == "h")
    assert entry.trace.error == pytest.approx(0.5, rel=1e-4)
