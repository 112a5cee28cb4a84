"""What the noise rule must see, and what it must not take for a fault."""

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import by_key, compare, random
from tiny_models import Decoder, recorded, tokens, transposed
from torch import nn

import tensordiff
from tensordiff._scan import rows

BF16 = ml_dtypes.bfloat16


def traced(expected, actual, **options):
    return compare(expected, actual, trace=True, **options)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_a_fill_hides_nothing_in_its_row(fill, dtype):
    expected, other = random(4, 64, 64), random(4, 64, 64, seed=1)
    expected[..., 40:] = other[..., 40:] = fill
    assert traced({"x": expected}, {"x": expected.astype(dtype)}).ok
    assert not traced({"x": expected}, {"x": other.astype(dtype)}).ok


def test_huge_negative_values_are_still_judged():
    expected = random(4, 64) - 20_000
    assert not traced({"x": expected}, {"x": expected * 1.002}).ok


@pytest.mark.parametrize(("dtype", "error"), [(BF16, 0.06), (np.float16, 0.008)])
def test_only_the_later_tokens_are_wrong(dtype, error):
    expected = random(2, 128, 256)
    actual = expected.copy()
    actual[:, 100:] += error * random(2, 28, 256, seed=1)
    (entry,) = traced({"x": expected}, {"x": actual.astype(dtype)}).entries
    assert (entry.failed, entry.trace.from_token) == (True, 100)


def test_error_that_grows_evenly_with_the_position_is_noise():
    expected = random(1, 512, 64)
    actual = expected + np.linspace(0, 0.07, 512)[:, None] * random(1, 512, 64, seed=1)
    assert traced({"x": expected}, {"x": actual.astype(BF16)}).ok


@pytest.mark.parametrize("shape", [(3, 4, 1500, 32), (60_000, 24), (5, 300_000)])
def test_one_wrong_row_among_more_than_are_kept(shape, monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 4)
    expected = random(*shape).astype(BF16)
    for row in (1, 524_288 // shape[-1], -1):  # the second is cut by a chunk's end
        actual = expected.copy()
        actual.reshape(-1, shape[-1])[row % (actual.size // shape[-1])] = 0
        assert traced({"x": expected}, {"x": actual}).entries[0].trace.worst_row == pytest.approx(1)


def test_a_row_may_grow_worse_only_where_it_was_off_already():
    def run(row):
        expected = {name: random(1, 20, 64, seed=n) for n, name in enumerate("abcd")}
        actual = {name: value.copy() for name, value in expected.items()}
        actual["a"][0, 3] *= 1.03
        actual["b"][0, 3] *= 1.3
        actual["c"][0, row] *= 2.2
        return traced(expected, {name: value.astype(BF16) for name, value in actual.items()})

    assert run(3).ok
    assert run(4).first_divergence.key == "c"


def run_on(ids):
    return lambda model: model(ids)


def test_large_attention_scores_are_too_noisy_to_decide():
    def sharp():
        model = Decoder()
        model.layers[2].attn.q.bias += 30
        model.layers[2].attn.k.bias += 30
        return model

    run = run_on(tokens(1, 40))
    recorded("a", sharp(), run)
    report = traced("a", recorded("b", sharp().half(), run))
    assert (report.verdict, report.undecided[0].code) == ("undecided", "too_noisy")
    assert "--baseline" in report.undecided[0].text
    wrong = recorded("c", transposed(sharp(), "layers.2.attn.v").half(), run)
    assert traced("a", wrong).first_divergence.module == "layers.2.attn.v"
    scaled = sharp()
    scaled.head.weight *= 1.5
    assert traced("a", recorded("d", scaled.half(), run)).first_divergence.module == "head"


@pytest.mark.parametrize("how", ["trace", "align"])
def test_near_ties_in_routing_are_noise_and_a_wrong_router_is_not(how):
    run = run_on(tokens(1, 200))
    expected = tensordiff.load(recorded("a", Decoder(with_experts=True), run))
    actual = tensordiff.load(recorded("b", Decoder(with_experts=True).bfloat16(), run))
    keys = [f"layers.{n}.mlp.router.output/2" for n in range(4)]
    differing = (np.sort(expected[key].numpy()) != np.sort(actual[key].numpy()) for key in keys)
    count = np.any(list(differing), axis=(0, 2)).sum()
    report = compare("a", "b", **{how: True})
    assert report.ok
    assert f"rerouted {count} of 200 tokens" in " ".join(report.warnings)
    assert report.coverage.expected < 1

    late = transposed(Decoder(with_experts=True), "layers.3.attn.o").bfloat16()
    assert (
        compare("a", recorded("c", late, run), **{how: True}).first_divergence.module
        == "layers.3.attn.o"
    )

    def one_token_astray(module, args, output):
        output[2][7, 1] = output[0][7].argmin()

    wrong = Decoder(with_experts=True).bfloat16()
    wrong.layers[0].mlp.router.register_forward_hook(one_token_astray)
    assert compare("a", recorded("d", wrong, run), **{how: True}).first_divergence.key == keys[0]


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return 1.5 * gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc, self.act, self.between = (
            nn.LayerNorm(32),
            nn.Linear(32, 32),
            nn.Tanh(),
            torch.clone,
        )

    def forward(self, x):
        return x + self.act(self.between(self.fc(self.norm(x))))


@pytest.mark.parametrize("module", ["1.norm", "1.fc", "2.act", "1"])
def test_a_fault_in_the_backward_pass_is_blamed_on_its_module(module):
    for folder in "ab":
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block(), Block())
        faulty = model.get_submodule(module)
        if folder == "b" and module == "1":
            faulty.between = WrongBackward.apply
        elif folder == "b":
            faulty.forward = lambda x, forward=faulty.forward: forward(WrongBackward.apply(x))
        with tensordiff.record(model, folder, gradients=True):
            model(torch.from_numpy(random(6, 32))).square().sum().backward()
    assert traced("a", "b").first_divergence.module == module


def test_gradients_recorded_without_those_of_inputs_still_compare():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with tensordiff.record(model, "new", gradients=True):
        model(torch.ones(4)).sum().backward()
    values = tensordiff.load("new")
    tensordiff.dump({key: values[key] for key in values if not key.endswith("input.grad")}, "old")
    report = traced("old", "new")
    assert report.ok
    assert "1.input.grad" not in by_key(report)
    assert sum(report.left_out.values()) == 1
