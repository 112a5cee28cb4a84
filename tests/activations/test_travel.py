"""What differs between two versions of a model without being a fault, and what still is one."""

import pytest
import torch
from helpers import compare
from tiny_models import HEADS, Attention, Decoder, Layer, recorded, tokens, transposed
from torch import nn

import tensordiff

IDS = tokens(2, 12)
DTYPES = [torch.float32, torch.bfloat16]


def traced(reference, port, *, run=lambda model: model(IDS), **options):
    return compare(recorded("a", reference, run), recorded("b", port, run), trace=True, **options)


def replayed(reference, port):
    return tensordiff.compare_models(expected=reference, actual=port, args=(IDS,))


def blamed(report):
    assert report.ok == (not report.divergences)
    return [found.module for found in report.divergences]


def with_a_scale_in_two_places():
    reference, port = Decoder(), Decoder()
    reference.head.register_forward_pre_hook(lambda module, args: (args[0] / 8,))
    port.head.weight /= 8
    return reference, port


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("judged", [traced, replayed])
@pytest.mark.parametrize("faulty", [None, "layers.2.mlp.0", "head"])
def test_a_scale_that_moved_into_a_module(judged, dtype, faulty):
    class Scaled(Decoder):
        def forward(self, ids):
            x = self.embed(ids) * self.scale + self.place(torch.arange(ids.shape[1]))
            for layer in self.layers:
                x = layer(x)
            return self.head(x)

    reference, port = Scaled(), Scaled()
    reference.scale, port.scale = 2, 1
    port.embed.register_forward_hook(lambda module, args, output: 2 * output)
    if faulty:
        port.get_submodule(faulty).weight *= 1.1
    assert blamed(judged(reference, port.to(dtype))) == [faulty] * bool(faulty)


def test_it_is_counted_and_fails_under_strict():
    report = traced(*with_a_scale_in_two_places())
    assert (report.ok, report.left_out) == (
        True,
        {"values that differ although everything after them agrees": 1},
    )
    assert "head.input" in str(report)
    assert compare("a", "b", trace=True, strict=True).verdict == "fail"


@pytest.mark.parametrize(("factor", "passes"), [(1.2, False), (1.3, True)])
def test_only_a_gross_difference_is_another_quantity(factor, passes):
    reference, port = Decoder(), Decoder()
    port.head.register_forward_pre_hook(lambda module, args: (args[0] * factor,))
    port.head.weight /= factor
    assert traced(reference, port).ok == passes


@pytest.mark.parametrize("layers", [[1], [0, 1, 2, 3]])
def test_a_fault_that_is_only_diluted_still_fails(layers):
    """The branch is so small a part of the stream that this stays within bfloat16's limits."""
    reference, port = Decoder(), Decoder()
    for model in (reference, port):
        for layer in model.layers:
            layer.between = 0.12
    for number in layers:
        transposed(port, f"layers.{number}.mlp.2")
    assert blamed(traced(reference, port.bfloat16())) == [f"layers.{layers[0]}.mlp.2"]


class Eager(Attention):
    """It is given a mask to add, returns its weights too, and has a dropout."""

    def forward(self, hidden, attention_mask):
        q, k, v = (
            f(hidden).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        weights = self.dropout((q @ k.transpose(2, 3) / 4 + attention_mask).softmax(-1))
        return self.o((weights @ v).transpose(1, 2).flatten(2)), weights


class Fused(Attention):
    def forward(self, x, attention_mask=None):
        parts = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(
            *parts, attention_mask, is_causal=attention_mask is None
        )
        return self.o(mixed.transpose(1, 2).flatten(2))


CAUSAL = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()


class EagerLayer(Layer):
    def forward(self, x, **_):
        mask = torch.zeros(CAUSAL.shape).masked_fill(~CAUSAL, -1e9)
        x = x + self.attn(hidden=self.norm(x), attention_mask=mask)[0]
        return x + self.mlp(self.norm2(x))


class FusedLayer(Layer):
    def forward(self, x, **_):
        x = x + self.attn(self.norm(x), attention_mask=self.mask)
        return x + self.mlp(self.norm2(x))


def eager():
    model = Decoder()
    for layer in model.layers:
        layer.__class__, layer.attn.__class__ = EagerLayer, Eager
        layer.attn.dropout = nn.Dropout().eval()
    return model


def fused(mask=None):
    model = Decoder()
    for layer in model.layers:
        layer.__class__, layer.attn.__class__, layer.mask = FusedLayer, Fused, mask
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("judged", [traced, replayed])
@pytest.mark.parametrize("mask", [None, CAUSAL, CAUSAL[0, 0]], ids=["none", "bool", "other shape"])
def test_another_way_to_call_an_attention_passes(judged, mask, dtype):
    report = judged(eager(), fused(mask).to(dtype))
    assert (report.verdict, report.suggestions) == ("pass", ())


@pytest.mark.parametrize("judged", [traced, replayed])
def test_a_mask_in_another_spelling_must_hide_the_same_tokens(judged):
    nearly = CAUSAL.clone()
    nearly[..., 11, 0] = False
    assert judged(eager(), fused(nearly).bfloat16()).verdict == "fail"


def test_a_tuple_does_not_hide_a_wrong_first_output():
    port = fused()
    port.layers[1].attn.register_forward_hook(lambda module, args, output: 1.1 * output)
    assert blamed(traced(eager(), port)) == ["layers.1.attn"]


def test_a_whole_missing_module_fails():
    port = Decoder()
    port.layers[1].mlp.forward = lambda x, mlp=port.layers[1].mlp: mlp[2](
        nn.functional.gelu(mlp[0](x))
    )
    report = traced(Decoder(), port)
    assert [e.key for e in report.entries if e.failed] == [
        "layers.1.mlp.1.input",
        "layers.1.mlp.1.output",
    ]


class Padded(Decoder):
    def forward(self, ids, attention_mask):
        return super().forward(ids, mask=attention_mask)


@pytest.mark.parametrize("how", ["trace", "align"])
@pytest.mark.parametrize(("zeroed_from", "passes"), [(7, True), (6, False)])
def test_padding_is_left_out_by_the_mask_of_each_call(how, zeroed_from, passes):
    masks = [(torch.arange(12) < torch.tensor([[12], [n]])).long() for n in (4, 7)]
    port, starts = Padded(), iter([4, zeroed_from])

    def zero_padding(module, args, output):
        output[1, next(starts) :] = 0

    def run(model):
        return [model(IDS, attention_mask=mask) for mask in masks]

    port.layers[3].register_forward_hook(zero_padding)
    assert (
        compare(recorded("a", Padded(), run), recorded("b", port, run), **{how: True}).ok == passes
    )


def test_the_mask_of_an_encoder_hides_nothing_in_its_decoder():
    mask, hidden = torch.arange(12)[None] < 7, torch.randn(1, 12, 32)
    expected = {"input/attention_mask": mask, "encoder.output": hidden, "output": hidden}
    actual = expected | {
        "encoder.output": hidden * mask[..., None],
        "output": hidden * mask[..., None],
    }
    assert compare(expected, actual, trace=True).ok
    decoder = {"input/decoder_input_ids": IDS[:1]}
    assert not compare(decoder | expected, decoder | actual, trace=True).ok


@pytest.mark.parametrize("how", ["trace", "align"])
@pytest.mark.parametrize("fault", [torch.neg, torch.tanh, lambda x: x.flip(1)])
def test_a_branch_that_has_no_effect_vouches_for_nothing(how, fault):
    reference, port = Decoder(), Decoder()
    for layer in (*reference.layers, *port.layers):
        layer.between = 1e-7
    for layer in port.layers:
        layer.mlp[2].register_forward_hook(lambda module, args, output: 3 * fault(output))
    runs = (
        recorded(name, model, lambda m: m(IDS)) for name, model in (("a", reference), ("b", port))
    )
    assert compare(*runs, **{how: True}).first_divergence.module == "layers.0.mlp.2"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_residual_that_moved_into_a_module(dtype):
    class Inside(Layer):
        def forward(self, x, **more):
            x = self.stream = x + self.attn(self.norm(x), **more)
            return self.mlp(self.norm2(x))

    port = Decoder()
    for layer in port.layers:
        layer.__class__ = Inside
        layer.mlp[2].register_forward_hook(lambda m, args, output, at=layer: output + at.stream)
    assert traced(Decoder(), port.to(dtype)).ok


@pytest.mark.parametrize(("change", "passes"), [("interleaved", True), ("other weights", False)])
def test_a_layer_that_returns_something_unrelated_has_other_weights(change, passes):
    """One token attends to itself whatever its query is, so nothing follows from either."""
    port, order = Decoder(), torch.arange(64).view(HEADS, 2, -1).transpose(1, 2).flatten()
    for number, layer in enumerate(port.layers):
        for parameter in (*layer.attn.q.parameters(), *layer.attn.k.parameters()):
            parameter.copy_(parameter[order])
        if change == "other weights":
            transposed(port, f"layers.{number}.attn.q")
    assert traced(Decoder(), port, run=lambda model: model(IDS[:, :1])).ok == passes


@pytest.mark.parametrize(
    "given",
    [
        {"input/global_attention_mask": torch.arange(12)[None] < 7},
        {"input/attention_mask": torch.stack([torch.arange(12) < 7, torch.arange(12) < 0])},
        {"input": IDS[:1], "input/1": IDS[1:], "input/attention_mask": torch.arange(12)[None] < 7},
    ],
    ids=["another mask", "true for padding", "a second stream"],
)
def test_a_mask_whose_meaning_is_in_doubt_hides_nothing(given):
    mask = next(value for key, value in given.items() if "mask" in key)
    hidden = torch.randn(len(mask), 12, 32)
    runs = (given | {"output": output} for output in (hidden, hidden * mask[..., None]))
    assert compare(*runs, trace=True).verdict == "fail"
