"""The first NaN or infinity of a recording, with no reference."""

import json

import jsonschema
import pytest
import torch
from helpers import ROOT, compare
from torch import nn

import tensordiff

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(1))


class Calls(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.function(self, *args)


def gated(scale):
    """In float16, the product overflows if the scale is large, and neither factor does."""
    torch.manual_seed(0)
    gate, up, down = (nn.Linear(16, 16) for _ in range(3))
    gate.weight.data *= scale
    up.weight.data *= 2 * scale
    mlp = Calls(lambda m, x: m.down(m.gate(x) * m.up(x)), gate=gate, up=up, down=down)
    return nn.Sequential(nn.Linear(16, 16), mlp, nn.LayerNorm(16)).half()


def record(model, x, folder="run"):
    with torch.no_grad(), tensordiff.record(model, folder):
        model(x)


@pytest.fixture
def first(cli):
    def peek(*more):
        listing = json.loads(cli("peek", "run", "--stats", "--json", *more).out)
        schema = json.loads((ROOT / "docs/report.schema.json").read_text())
        jsonschema.validate(listing, {**schema, "$ref": "#/$defs/listing"})
        return listing["first_nonfinite"]

    return peek


def test_it_leads_with_the_module_and_the_values_nearest_to_overflow(cli, first):
    model = gated(1000)
    record(model, X.half())
    found = first()
    assert (found["key"], found["module"]) == ("1.down.input", "1")
    nearest = found["nearest_overflow"]
    assert [peak["key"] for peak in nearest] == ["1.up.output", "1.gate.output", "input"]
    assert nearest[0]["largest"] == model[1].up(model[0](X.half())).abs().max().item()
    assert nearest[0]["limit"] == 65504
    lines = cli("peek", "run", "--stats").out.splitlines()
    assert lines[0] == "First NaN or infinity: 1.down.input"
    assert "module 1 made them from finite inputs" in " ".join(" ".join(lines[:4]).split())


def test_a_finite_run_has_none(cli, first):
    record(gated(1), X.half())
    assert first() is None
    assert "first_nonfinite" not in json.loads(cli("peek", "run", "--json").out)


def test_a_checkpoint_has_no_first(cli):
    torch.save({"a.output": X / 0}, "file.pt")
    assert json.loads(cli("peek", "file.pt", "--stats", "--json").out)["first_nonfinite"] is None


def test_nan_that_the_model_was_given_blames_no_module(cli, first):
    record(gated(1), X.half().sqrt())
    assert (first()["key"], first()["module"]) == ("input", None)
    assert "in the model's input" in cli("peek", "run", "--stats").out


@pytest.mark.parametrize("has_nan", [False, True])
def test_a_mask_is_no_overflow(has_nan, first):
    def attend(module, x):
        scores = x @ x.T + (mask := torch.full((4, 4), -torch.inf).triu(1))
        return module.last(module.softmax(scores) @ x, mask)

    last = Calls(lambda _, x, mask: x.sqrt() if has_nan else x)
    record(Calls(attend, softmax=nn.Softmax(-1), last=last), X)
    assert (first() and first()["module"]) == ("last" if has_nan else None)


def test_minus_infinity_that_spreads_is_no_mask(first):
    record(nn.Sequential(Calls(lambda _, x: x.relu().log()), nn.Linear(16, 16)), X)
    assert first()["key"] == "0.output"


def test_the_backward_pass_that_made_it_is_named(cli, first):
    root = Calls(lambda _, x: (x * (x > 0)).sqrt())
    model = nn.Sequential(nn.Linear(16, 16), nn.Sequential(root, nn.Linear(16, 16)))
    with tensordiff.record(model, "run", gradients=True):
        model(X).sum().backward()
    assert first()["module"] == "1.0"
    assert "The backward pass of module 1.0" in cli("peek", "run", "--stats").out


def test_a_selection_does_not_vouch_for_what_it_left_out(cli):
    record(gated(1000), X.half())
    text = cli("peek", "run", "--stats", "--include", "2.*").out
    assert "were not read" in text
    assert "finite inputs" not in text


def test_a_trace_that_fails_nan_begins_at_the_overflow():
    record(gated(1000), X.half())
    found = compare("run", "run", trace=True, no_equal_nan=True).first_divergence
    assert (found.key, found.module) == ("1.down.input", "1")


def test_an_input_with_infinities_is_not_called_good():
    for folder, factor in (("run", 1), ("port", 2)):
        clamps = Calls(lambda _, x, factor=factor: factor * x.clamp(-1, 1))
        record(nn.Sequential(Calls(lambda _, x: (30 * x).exp()), clamps), X.half(), folder)
    report = compare("run", "port", trace=True)
    assert (report.first_divergence.key, report.first_divergence.input_ok) == ("1.output", None)
    assert "already holds NaN or infinity" in " ".join(str(report).split())
    assert "still agreed" not in str(report) + report._repr_html_()
