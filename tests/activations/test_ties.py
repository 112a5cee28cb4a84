"""A near tie passes where the scores show it, and is otherwise undecided. A wrong choice fails."""

import copy

import pytest
import torch
from helpers import compare, random
from tiny_models import Decoder, recorded, tokens
from torch import nn

import tensordiff

X = torch.from_numpy(random(1, 600, 64))


class Router(nn.Linear):
    """It chooses by its scores plus a bias of its own, if it has one."""

    def forward(self, x):
        scores = super().forward(x)
        return scores, (scores + self.favour).topk(2).indices.sort().values


class Mixture(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.gate = nn.Linear(64, 16) if kind == "no indices" else Router(64, 16)
        self.gate.favour = torch.randn(16) * (kind == "biased")
        self.parts = nn.ModuleList(nn.Linear(64, 64) for _ in range(16))

    def forward(self, x):
        flat = x.flatten(0, 1)
        chosen = (
            self.gate(flat).topk(2).indices if self.kind == "no indices" else self.gate(flat)[1]
        )
        total = torch.zeros_like(flat)
        for number, part in enumerate(self.parts):
            if len(rows := torch.where(chosen == number)[0]):
                total[rows] += part(flat[rows])
        return total.view_as(x)


class Codes(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(256, 64))

    def forward(self, x):
        return self.codes[(x[..., None, :] - self.codes).square().sum(-1).argmin(-1)]


def model_with(kind):
    torch.manual_seed(0)
    chooser = Codes() if kind == "codebook" else Mixture(kind)
    layers = nn.Linear(64, 64), nn.Linear(64, 64), chooser, nn.Linear(64, 64)
    return nn.Sequential(*layers).requires_grad_(False).eval()


def traced(reference, port):
    recorded("a", reference, lambda model: model(X))
    return compare("a", recorded("b", port, lambda model: model(X.bfloat16())), trace=True)


KINDS = {"top-k": "pass", "no indices": "pass", "biased": "undecided", "codebook": "undecided"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_run_in_which_ties_fall(kind):
    reference = model_with(kind)
    port = copy.deepcopy(reference).bfloat16()
    errors = (port(X.bfloat16()) - reference(X)).norm(dim=-1) / reference(X).norm(dim=-1)
    assert 0 < (errors > 0.3).sum() < 40
    report = traced(reference, port)
    assert report.verdict == KINDS[kind]
    assert {each.code for each in report.undecided} <= {"ties_not_shown"}
    assert tensordiff.compare_models(expected=reference, actual=port, args=(X,)).ok


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_fault_is_still_named(kind):
    port = model_with(kind).bfloat16()
    port[3].weight *= 1.1
    assert traced(model_with(kind), port).first_divergence.module == "3"


@pytest.mark.parametrize("kind", ["top-k", "biased"])
def test_a_router_with_another_bias_fails(kind):
    port = model_with(kind).bfloat16()
    port[2].gate.favour = port[2].gate.favour + torch.linspace(-1, 1, 16)
    assert traced(model_with(kind), port).first_divergence.module == "2.gate"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("module", ["1", "2"])
def test_wrong_tokens_at_the_end_are_no_ties(kind, module):
    def spoil(module, args, output):
        output[:, -5:] *= -1

    port = model_with(kind).bfloat16()
    port.get_submodule(module).register_forward_hook(spoil)
    assert not traced(model_with(kind), port).ok


@pytest.mark.parametrize(("gap", "found"), [(0.01, "pass"), (0.5, "fail")])
def test_a_label_may_differ_only_by_a_near_tie_in_its_logits(gap, found):
    logits = torch.from_numpy(random(1, 20, 3000))
    logits[0, 7, :2] = torch.tensor([6, 6 - gap])
    labels = logits.argmax(-1)
    other = labels.clone()
    other[0, 7] = 1
    report = compare(
        {"scores": logits, "labels": labels},
        {"scores": logits.bfloat16(), "labels": other},
        trace=True,
    )
    assert report.verdict == found


def test_in_float32_a_few_other_choices_are_no_ties():
    hidden, chosen = random(100, 64), torch.arange(100)
    other = chosen.clone()
    other[40] = 7
    runs = {"h": hidden, "chosen": chosen}, {"h": hidden * (1 + 2e-7), "chosen": other}
    assert compare(*runs, trace=True).verdict == "fail"


@pytest.mark.parametrize("token", range(3, 40, 4))
def test_one_wrong_token_in_a_dense_model_is_no_tie(token):
    def negate(module, args):
        args[0][0, token] *= -1

    port = Decoder().bfloat16()
    port.layers[1].attn.o.register_forward_pre_hook(negate)
    runs = (recorded(n, m, lambda m: m(tokens(1, 40))) for n, m in (("a", Decoder()), ("b", port)))
    assert compare(*runs, trace=True).first_divergence.module == "layers.1.attn"


@pytest.mark.parametrize(("factor", "found"), [(1, "pass"), (1000, "fail")])
def test_a_rerouted_token_is_still_of_its_size_in_a_result(factor, found):
    scores, result = torch.from_numpy(random(16, 8)), random(16, 64)
    scores[3, :2] = torch.tensor([4, 3.999])
    chosen, other = scores.argmax(1), result.copy()
    tied = chosen.index_fill(0, torch.tensor(3), 1)
    other[3] = factor * random(64)
    expected = {"scores": scores, "chosen": chosen, "output": result}
    actual = {"scores": scores.bfloat16(), "chosen": tied, "output": other}
    assert compare(expected, actual, trace=True).verdict == found
