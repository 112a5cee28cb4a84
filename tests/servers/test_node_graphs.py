"""Graphs that the tiny Llama lacks: layers with a bias, and a router. The logs are written here."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import compare
from torch import nn

import tensordiff
from tensordiff._activations.node_log.errors import Errors
from tensordiff._activations.node_log.judging import Measured, rule_on
from tensordiff._base.precisions import PRECISIONS

TOKENS, WIDTH, EXPERTS = 6, 24, 4


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.router, self.head = nn.Linear(WIDTH, EXPERTS, False), nn.Linear(WIDTH, 40, False)
        self.experts = torch.randn(EXPERTS, WIDTH)

    def forward(self, ids):
        hidden = self.up(self.embed(ids))
        return self.head(hidden * self.experts[self.router(hidden).argmax(-1)])


def printed(name, operator, sources, value):
    def ends(entries):
        return entries if len(entries) <= 6 else [*entries[:3], "...", *entries[-3:]]

    extents = f"{{{value.shape[1]}, {value.shape[0]}, 1, 1}}"
    named = ", ".join(f"{source}{{1, 1, 1, 1}}" for source in sources)
    rows = [f"[{', '.join(ends([f'{x:12.4f}' for x in row]))}  ]," for row in value.tolist()]
    head = f"common_debug_cb_eval: {name} = (f32) {operator}({named}}}) = {extents}"
    return "\n".join([head, "[", "[", *ends(rows), "],", "]", f"sum = {value.sum():f}", ""])


def logged(model, noise=5e-4, other_expert_at=None):
    generator = torch.Generator().manual_seed(1)

    def rounded(value):
        return value * (1 + noise * torch.randn(value.shape, generator=generator))

    product = rounded(model.embed.weight @ model.up.weight.T)
    hidden = product + model.up.bias
    scores = rounded(model.router(hidden))
    order = model.router(model.up(model.embed.weight)).argsort(descending=True)
    chosen = order[:, 0].clone()
    if other_expert_at is not None:
        chosen[other_expert_at] = order[other_expert_at, 1]
    mixed = hidden * model.experts[chosen]
    nodes = [
        ("embd", "GET_ROWS", ["token_embd.weight", "inp_tokens"], model.embed.weight),
        ("up-0", "MUL_MAT", ["up.weight", "embd"], product),
        ("up_b-0", "ADD", ["up-0", "up.bias"], hidden),
        ("scores-0", "MUL_MAT", ["router.weight", "up_b-0"], scores),
        ("sorted-0", "ARGSORT", ["scores-0"], order.float()),
        ("topk-0", "VIEW", ["sorted-0"], chosen[:, None].float()),
        ("mixed-0", "MUL", ["up_b-0", "leaf_1"], mixed),
        ("result_output", "MUL_MAT", ["output.weight", "mixed-0"], rounded(model.head(mixed))),
    ]
    Path("eval.log").write_text("".join(printed(*node) for node in nodes))
    return "eval.log"


def against(model, log):
    with tensordiff.record(model, "reference"):
        model(torch.arange(TOKENS))
    return compare("reference", log, align=True)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("noise", "precision"), [(5e-4, "float16"), (0.05, "int4")])
def test_a_product_before_its_bias_is_no_fault(noise, precision):
    report = against(model := Mixture(), logged(model, noise))
    assert (report.verdict, report.trace.precision) == ("undecided", precision)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_layer_with_a_bias_is_named(name):
    log = logged(model := Mixture())
    getattr(model.up, name).neg_()
    found = against(model, log).first_divergence
    assert (found.module, found.actual_key) == ("up", "up_b-0/ADD")


@pytest.mark.parametrize("is_tied", [True, False])
def test_another_expert_is_a_fault_unless_the_scores_are_tied(is_tied):
    model = Mixture()
    hidden = model.up(model.embed.weight)[2]
    (best, second), (_, runner_up) = model.router(hidden).topk(2)
    if is_tied:
        model.router.weight[runner_up] += (best - second - 1e-5) * hidden / hidden.square().sum()
    report = against(model, logged(model, other_expert_at=2))
    assert report.verdict == ("undecided" if is_tied else "fail")
    assert ("ties_not_shown" in [each.code for each in report.undecided]) == is_tied


@pytest.mark.parametrize(("has_weights", "passes"), [(False, True), (True, False)])
def test_a_node_without_weights_inherits_an_unsure_gain(has_weights, passes):
    """The figures of v and of the attention after it, in a sound Q8_0 run of SmolLM2."""

    def measured(place, has_weights, errors):
        node = Mock(place=place, has_weights=has_weights, is_a_product=has_weights)
        node.tensor.shape, node.origin.item.key = (6, 64), f"node {place}"
        return Measured(node, Errors(*errors, of_the_sum=0.0, sums=None))

    values = measured(0, True, (0.034, 0.446, 1.029, 0.032))
    attention = measured(1, has_weights, (0.089, 0.323, 0.93, 0.011))
    assert rule_on([values, attention], PRECISIONS["int8"])[1].passes == passes
