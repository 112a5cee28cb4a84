"""--align lines up what engines do by design, and still judges it."""

import numpy as np
import pytest
import torch
from helpers import by_key, compare, random
from tiny_models import HEADS, Decoder, recorded, tokens, transposed
from torch import nn

import tensordiff

IDS = tokens(1, 14)
DTYPES = [torch.float32, torch.bfloat16]


def interleaved(rows):
    return rows.unflatten(-1, (HEADS, 2, -1)).transpose(-1, -2).flatten(-3)


def engine(model, design):
    """Its names are its own, and it has no batch axis."""
    x = (model.embed(IDS) + model.place(torch.arange(14)))[0]
    values = {"embedded": x}
    for number, layer in enumerate(model.layers):
        normed = layer.norm(x)
        q, k, v = (f(normed) for f in (layer.attn.q, layer.attn.k, layer.attn.v))
        parts = {"a": q, "b": k, "c": v}
        if design == "interleaved":
            parts |= {"a": interleaved(q), "b": interleaved(k)}
        if design == "fused":
            parts = {"abc": torch.cat([q, k, v], -1)}
        if design == "all at once":
            parts = {"abc": torch.cat([interleaved(q), interleaved(k), v], -1)}
        x = x + layer.attn(normed[None])[0]
        x = x[-1] if design in ("last token", "all at once") and number == 3 else x
        wide = layer.mlp[0](again := layer.norm2(x))
        shown = wide - layer.mlp[0].bias if design == "late bias" else wide
        x = x + layer.mlp[2](activated := layer.mlp[1](wide))
        made = {
            "normed": normed,
            **parts,
            "again": again,
            "wide": shown,
            "activated": activated,
            "stream": x,
        }
        values |= {f"{name}-{number}": value for name, value in made.items()}
    logits = model.head(x)
    padded = nn.functional.pad(logits, (0, 8)) if design in ("padded", "all at once") else logits
    tensordiff.dump(values | {"result": padded}, "port")
    return "port"


def aligned(port):
    return compare(recorded("reference", Decoder(), lambda model: model(IDS)), port, align=True)


DESIGNS = {
    "interleaved": "layers.2.attn.k",
    "fused": "layers.2.attn.v",
    "late bias": "layers.2.mlp.0",
    "last token": "layers.3.mlp.0",
    "padded": "layers.3.attn.q",
    "all at once": "layers.1.attn.k",
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("design", DESIGNS)
def test_a_sound_engine_passes(design, dtype):
    report = aligned(engine(Decoder().to(dtype), design))
    assert report.verdict == "pass"
    assert by_key(report)[f"{DESIGNS[design]}.output"].actual or design == "late bias"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("fault", ["scaled", "transposed"])
def test_a_wrong_value_is_judged_in_the_engine_s_form(design, dtype, fault):
    port, module = Decoder(), DESIGNS[design]
    if fault == "scaled":
        port.get_submodule(module).weight *= 1.15
    else:
        transposed(port, module)
    assert aligned(engine(port.to(dtype), design)).first_divergence.module == module


def test_a_padded_vocabulary_does_not_hide_a_wrong_head():
    assert aligned(engine(transposed(Decoder(), "head"), "padded")).verdict == "fail"


def test_a_wrong_bias_is_blamed_although_it_shifts_all_that_follows():
    port = Decoder()
    port.layers[1].attn.v.bias += 0.5
    assert aligned(engine(port, "plain")).first_divergence.module == "layers.1.attn.v"


def test_a_bias_that_is_never_added_fails():
    port = Decoder()
    for layer in port.layers:
        layer.mlp[0].bias.zero_()
    assert aligned(engine(port, "plain")).first_divergence.module == "layers.0.mlp.0"


def test_a_missing_bias_that_a_softmax_dilutes_is_not_taken_for_a_late_one():
    port = Decoder()
    for layer in port.layers:
        layer.attn.q.bias.zero_()
    assert aligned(engine(port.half(), "plain")).first_divergence.module == "layers.0.attn.q"


def test_a_value_that_is_wrong_in_every_layer_is_blamed_in_the_first():
    port = Decoder()
    for number in range(4):
        transposed(port, f"layers.{number}.mlp.0")
    assert aligned(engine(port, "plain")).first_divergence.module.startswith("layers.0")


@pytest.mark.parametrize(
    ("ids", "says"),
    [
        (torch.cat([IDS[:, :1], IDS], 1), "twice"),
        (torch.cat([IDS, IDS[:, :1]], 1), "actual has 1 more token at position 14"),
        (IDS[:, 1:], "expected has 1 more token at position 0"),
        (IDS.index_fill(1, torch.tensor(5), 0), "token 5 is"),
    ],
)
def test_other_tokens_are_named_and_no_module_is_blamed(ids, says):
    found = aligned(recorded("port", Decoder(), lambda model: model(ids))).first_divergence
    assert (found.key, found.module) == ("input", None)
    assert says in found.findings[0].text


@pytest.mark.parametrize("scales_inside", [False, True])
def test_pixels_of_0_to_255(scales_inside):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).requires_grad_(False)
    pixels = torch.from_numpy(np.abs(random(1, 3, 16, 16)) * 80).round()
    recorded("reference", model, lambda model: model(pixels / 255))
    given = pixels / 255 if scales_inside else pixels
    report = compare(
        "reference", {"image": pixels, "a": model[0](given), "b": model(given)}, align=True
    )
    found = report.first_divergence
    assert report.ok == scales_inside
    assert scales_inside or (found.key, found.module, found.findings[0].kind) == (
        "input",
        None,
        "scaled",
    )
