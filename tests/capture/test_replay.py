"""Replay and compare_models: every module alone."""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
from helpers import by_key, compare, random
from tiny_models import HEADS, Attention, Cache, Decoder, decode, recorded, tokens, transposed
from torch import nn

import tensordiff
from tensordiff import TensorDiffError

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
IDS = tokens(2, 20)


def judged(actual, expected=None, args=(IDS,), **more):
    return tensordiff.compare_models(
        expected=expected or Decoder(), actual=actual, args=args, **more
    )


def modules(report):
    assert report.ok == (not report.divergences)
    return [found.module for found in report.divergences]


def replayed(run=lambda model: model(IDS), model=None, **options):
    model = model or Decoder()
    with tensordiff.replay(model, "port", out="replayed", **options):
        run(model)
    return compare("replayed", "port", trace=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("with_experts", [False, True])
def test_a_healthy_model_passes(dtype, with_experts):
    report = judged(Decoder(with_experts).to(dtype), Decoder(with_experts), (tokens(1, 200),))
    assert modules(report) == []
    assert ("were rounded" in " ".join(report.warnings)) == (dtype != torch.float32)
    assert report.coverage.expected == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_faulty_module_and_no_other(dtype):
    model = transposed(Decoder(), "layers.0.attn.v")
    model.layers[1].norm.eps = 1e-3
    model.layers[2].between = 1.1
    model.layers[3].mlp[1] = nn.GELU("tanh")
    report = judged(model.to(dtype))
    assert modules(report) == ["layers.0.attn.v", "layers.1.norm", "layers.2", "layers.3.mlp.1"]
    assert report.first_divergence == report.divergences[0]
    assert report.divergences[0].findings[0].kind == "transposed"
    assert "eps is 1e-05 in expected, and 0.001 in actual" in str(report)
    assert len(str(report).splitlines()) < 40
    assert "layers.1.norm" in report._repr_html_()
    assert len(report.to_dict()["divergences"]) == 4


def test_a_fault_that_follows_the_dtype_shows_too():
    class Angles(nn.Module):
        in_own_dtype = False

        def forward(self, x):
            kind = x.dtype if self.in_own_dtype else torch.float32
            return x * (torch.arange(300, dtype=kind)[:, None] * 0.7).cos().to(x.dtype)

    expected = nn.Sequential(nn.Linear(32, 32), Angles()).eval()
    actual = copy.deepcopy(expected).bfloat16()
    args = (torch.from_numpy(random(300, 32)),)
    assert judged(actual, expected, args).ok
    actual[1].in_own_dtype = True
    assert modules(judged(actual, expected, args)) == ["1"]


def test_one_token_one_overflow_and_a_wrong_choice():
    def spoil(name, change, with_experts=False):
        model = Decoder(with_experts).half()
        module = model.get_submodule(name)
        module.forward = lambda x, forward=module.forward: change(forward(x))
        recorded(name, model, lambda m: m(IDS))
        reference = Decoder(with_experts)
        with tensordiff.replay(reference, name, out=f"{name}-replayed"):
            reference(IDS)
        return modules(compare(f"{name}-replayed", name, trace=True))

    scale = torch.ones(20, 1).half()
    scale[7] = 1.02
    assert spoil("layers.1.mlp.0", lambda y: y * scale) == ["layers.1.mlp.0"]
    assert spoil("layers.0.attn.k", lambda y: y * 1e6) == ["layers.0.attn.k"]
    router = "layers.2.mlp.router"
    assert spoil(router, lambda y: (*y[:2], (y[2] + 1) % 16), with_experts=True) == [router]


def test_a_recording_alone_shows_a_native_operation_that_rounds_wrongly():
    model = Decoder().bfloat16()
    model.layers[0].norm.eps = 3e-3
    recorded("port", model, lambda m: m(IDS))
    report = replayed()
    assert modules(report) == ["layers.0.norm"]
    assert report.first_divergence.findings[0].kind == "misrounded"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_key_value_cache(is_wrong):
    model = Decoder().bfloat16()
    model.layers[1].attn.window = 11 if is_wrong else 99
    recorded("port", model, partial(decode, ids=IDS))
    assert modules(replayed(partial(decode, ids=IDS))) == ["layers.1.attn"] * is_wrong


def test_a_cache_among_the_arguments_is_not_changed():
    class Cached(Decoder):
        def __init__(self):
            super().__init__()
            for number, layer in enumerate(self.layers):
                layer.attn.number = number

    class ByNumber(Cache):
        def extended(self, layer, *new):
            return super().extended(layer.number, *new)

    expected, cache = Cached(), ByNumber()
    expected(IDS[:, :19], cache=cache)
    given = {"positions": torch.tensor([[19]]), "cache": cache}
    assert judged(Cached().bfloat16(), expected, (IDS[:, 19:],), kwargs=given).ok
    assert cache.layers[0][0].shape[2] == 19


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.act = nn.Linear(32, 32), nn.ReLU(inplace=True)
        self.attention = nn.MultiheadAttention(32, 4)
        self.eval()

    def forward(self, x):
        hidden = self.fc(x)
        self.act(hidden)
        hidden += self.fc(input=hidden)
        return self.attention(hidden, hidden, hidden)[0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_in_place_keywords_and_two_calls(mode):
    args, actual = (torch.from_numpy(random(9, 32)),), InPlace().bfloat16()
    with mode():
        assert judged(actual, InPlace(), args).ok
    actual.fc.bias.data += 0.1
    assert modules(judged(actual, InPlace(), args)) == ["fc"]


def test_nothing_is_changed_even_by_an_exception():
    expected, actual = Decoder(), Decoder().bfloat16()
    actual.head.register_forward_hook(lambda *_: torch.rand(1).sum() > 2 or None)
    before = [copy.deepcopy(model.state_dict()) for model in (expected, actual)]
    state = torch.get_rng_state()
    assert judged(actual, expected).ok
    with pytest.raises(IndexError):
        judged(actual, expected, (IDS + 1000,))
    expected.layers[2].forward = lambda *args, **kwargs: 1 / 0
    with pytest.raises(ZeroDivisionError):
        judged(actual, expected)
    assert torch.equal(state, torch.get_rng_state())
    for model, stored, hooks in zip((expected, actual), before, (0, 1), strict=True):
        assert compare(stored, model, exact=True).ok
        assert (
            sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()) == hooks
        )
    assert (torch.ones(1).half() * 2).dtype == torch.float16
    assert not os.listdir()


def test_what_cannot_be_replayed_is_refused():
    with pytest.raises(TensorDiffError, match="training mode"):
        judged(Decoder().train())
    recorded("port", Decoder(), lambda m: (m(IDS), m(IDS)))
    tensordiff.dump({"unrelated": random(5)}, "other")
    for number, (source, ids, message) in enumerate(
        [
            ("port", IDS.flip(1), "other inputs"),
            ("port", IDS[:, :5], "other inputs"),
            ("port", IDS, "2 calls"),
            ("other", IDS, "pairs with"),
        ]
    ):
        model = Decoder()
        replay = tensordiff.replay(model, source, out=f"out{number}")
        with pytest.raises(TensorDiffError, match=message), replay:
            model(ids)
        assert "incomplete" in tensordiff.load(f"out{number}").warnings[-1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_port_with_other_names_and_packed_tokens(dtype):
    mask = (torch.arange(20) < torch.tensor([[20], [6]])).long()
    model = transposed(transposed(Decoder(), "layers.0.mlp.2"), "layers.2.attn.o").to(dtype)
    padded = tensordiff.load(recorded("padded", model, lambda m: m(IDS, mask=mask)))
    names = [key for key in padded if key.endswith("output") and "place" not in key]
    values = {f"v{n}": padded[key].numpy()[mask.bool()] for n, key in enumerate(names)}
    tensordiff.dump(values, "port")
    report = replayed(lambda m: m(IDS, mask=mask), align=True)
    assert modules(report) == ["layers.0.mlp.2", "layers.2.attn"]  # the input of o is not exposed
    assert by_key(report)["layers.0.norm.output"].actual.key == "v1"
    tensordiff.dump({key: np.zeros_like(value) for key, value in values.items()}, "later")
    with pytest.raises(TensorDiffError, match="replay of other values"):
        compare("replayed", "later", trace=True)


def test_a_wrapped_model_and_a_rename():
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transposed(Decoder(), "layers.1.attn.q").bfloat16()

        def forward(self, ids):
            return self.inner(ids)

    assert modules(judged(Wrapped().eval())) == ["layers.1.attn.q"]
    assert modules(judged(Wrapped().eval(), rename=r"^inner\.(?=.*\.)=>")) == ["layers.1.attn.q"]


def test_a_recording_that_lacks_the_result_never_passes():
    model = Decoder()
    with tensordiff.record(model, "port", include="layers.0*"):
        model(IDS)
    assert replayed().first_divergence.key == "output"


def test_padding_and_autocast_are_no_faults():
    class Padded(Decoder):
        def forward(self, ids, attention_mask):
            return super().forward(ids, mask=attention_mask)

    mask, actual = (torch.arange(20) >= torch.tensor([[0], [6]])).long(), Padded()
    norm = actual.layers[1].norm
    norm.forward = lambda x, forward=norm.forward: forward(x) * mask[..., None]
    assert judged(actual, Padded(), kwargs={"attention_mask": mask}).ok
    actual = Decoder()
    actual.forward = torch.autocast("cpu", torch.bfloat16)(actual.forward)
    assert judged(actual).ok
    with pytest.raises(TensorDiffError, match="wider dtype as expected"):
        judged(Decoder(), Decoder().bfloat16())


def test_large_scores_are_allowed_for_when_queries_and_keys_are_equal():
    class Fused(Attention):
        def forward(self, x, **_):
            parts = (
                f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
            )
            mixed = nn.functional.scaled_dot_product_attention(
                *(part.double() for part in parts), is_causal=True
            )
            return self.o(mixed.float().transpose(1, 2).flatten(2))

    expected = Decoder()
    expected.layers[2].attn.q.bias += 60
    expected.layers[2].attn.k.bias += 60
    actual = copy.deepcopy(expected)
    actual.layers[2].attn.__class__ = Fused
    report = judged(actual, expected)
    assert by_key(report)["layers.2.attn.o.input"].trace.worst_row > 5e-5
    assert modules(report) == []
    expected.layers[2].attn.window = 12
    assert modules(judged(actual, expected)) == ["layers.2.attn"]
