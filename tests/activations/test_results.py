"""Every result of the reference needs its partner, in a trace, an alignment and a replay alike."""

import numpy as np
import pytest
import torch
from helpers import compare, random, save_npz
from tiny_models import Cache, Decoder, decode, recorded, tokens
from torch import nn

import tensordiff

X = torch.from_numpy(random(16, 32))


class Heads(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.start, self.end = (nn.Linear(32, 32) for _ in range(3))
        self.finish = finish
        self.eval()

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.finish(self.start(hidden), self.end(hidden))


def by_recordings(reference, port, **options):
    with torch.no_grad():
        runs = [
            recorded(name, m, lambda model: model(X)) for name, m in (("a", reference), ("b", port))
        ]
    return compare(*runs, **options)


WAYS = {
    "trace": lambda a, b, **more: by_recordings(a, b, trace=True, **more),
    "align": lambda a, b, **more: by_recordings(a, b, align=True, **more),
    "replay": lambda a, b, **more: tensordiff.compare_models(
        expected=a, actual=b, args=(X,), **more
    ),
    "aligned replay": lambda a, b, **more: tensordiff.compare_models(
        expected=a, actual=b, args=(X,), align=True, **more
    ),
}
FAULTS = {
    "swapped": (lambda a, b: (a, b), lambda a, b: (b, a)),
    "swapped names": (lambda a, b: {"x": a, "y": b}, lambda a, b: {"y": a, "x": b}),
    "lost": (lambda a, b: (a, b), lambda a, b: (a,)),
    "renamed and wrong": (
        lambda a, b: {"x": a, "y": b.sigmoid()},
        lambda a, b: {"x": a, "z": b.tanh()},
    ),
    "integer": (lambda a, b: (a, b.argmax(-1)), lambda a, b: (a, b.argmin(-1))),
    "plain": (lambda a, b: (a, 2.3), lambda a, b: (a, 9.9)),
    "lost plain": (lambda a, b: (a, 2.3), lambda a, b: (a,)),
    "nan": (lambda a, b: (a, b), lambda a, b: (a, b * torch.nan)),
    "nothing": (lambda a, b: b, lambda a, b: None),
    "one more step": (lambda a, b: a, lambda a, b: a.softmax(-1)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_result_fails(way, fault, monkeypatch, tmp_path):
    right, wrong = FAULTS[fault]
    assert WAYS[way](Heads(right), Heads(wrong)).verdict == "fail"
    (tmp_path / "twin").mkdir()
    monkeypatch.chdir(tmp_path / "twin")
    assert WAYS[way](Heads(right), Heads(right)).verdict == "pass"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("fault", "passes"), [("lost", True), ("renamed and wrong", False)])
def test_only_a_port_that_returns_fewer_can_be_allowed(way, fault, passes):
    assert WAYS[way](*map(Heads, FAULTS[fault]), allow_missing=True).ok == passes


@pytest.mark.parametrize("way", ["align", "aligned replay"])
def test_aligned_results_may_have_other_names_and_a_port_may_return_more(way):
    port = Heads(lambda a, b: (a, b, a + b))
    assert WAYS[way](Heads(lambda a, b: {"start": a, "end": b}), port).ok


def test_a_module_that_is_exact_is_not_blamed():
    found = WAYS["align"](Heads(lambda a, b: b), Heads(lambda a, b: -b)).first_divergence
    assert (found.key, found.module) == ("output", "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("names", [["start", "end"], ["first", "second"]])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_the_outputs_of_an_onnx_export_go_by_name_or_else_by_position(cli, names, is_swapped):
    with torch.no_grad():
        recorded("reference", Heads(lambda a, b: {"end": b, "start": a}), lambda model: model(X))
    in_order = (names[0] == "start") != is_swapped
    port = Heads(lambda a, b: (a, b) if in_order else (b, a))
    torch.onnx.export(port, (X,), "port.onnx", input_names=["x"], output_names=names, dynamo=False)
    inputs = save_npz({"x": X.numpy()}, "inputs.npz")
    assert cli("record", "port.onnx", "--inputs", inputs, "--out", "port").code == 0
    assert compare("reference", "port", align=True).ok != is_swapped


@pytest.mark.parametrize("fault", [None, "noise", "swapped", "lost"])
def test_the_gradients_of_weights_are_results(fault):
    port = nn.ModuleDict({"inner": Heads(torch.mul)})
    port.forward = lambda x: port["inner"](x)
    start, end = port["inner"].start.weight, port["inner"].end.weight
    reference = Heads(torch.mul)
    with tensordiff.record(reference, "reference", gradients=True):
        reference(X).square().sum().backward()
    if fault == "noise":
        end.register_hook(torch.randn_like)
    if fault == "swapped":
        start.register_hook(lambda _: reference.end.weight.grad)
        end.register_hook(lambda _: reference.start.weight.grad)
    end.requires_grad_(fault != "lost")
    with tensordiff.record(port, "port", gradients=True):
        port(X).square().sum().backward()
    assert compare("reference", "port", align=True).verdict == ("fail" if fault else "pass")


H, A, B = (random(8, 32, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    ("expected", "actual", "found"),
    [
        ({"h": H, "logits": A}, {"x": H, "y": A}, "pass"),
        ({"h": H, "unexposed": B, "logits": A}, {"x": H, "y": A}, "pass"),
        ({"h": H, "logits": A}, {"x": H, "its own": B, "y": A}, "pass"),
        ({"arr_0": H, "arr_1": A}, {"arr_0": H, "arr_1": B, "arr_2": A}, "pass"),
        ({"h": H, "boxes": B, "logits": A}, {"x": H, "b": -B, "y": A}, "undecided"),
        ({"h": H, "logits": A}, {"x": H, "y": A, "out": np.exp(A) / 9}, "undecided"),
        ({"logits": A, "labels": A.argmax(1)}, {"y": A}, "undecided"),
        ({"logits": A, "loss": 2.3}, {"y": A, "cost": 9.9}, "undecided"),
        ({"logits": A, "loss": 2.3}, {"y": A, "loss": 2.3}, "pass"),
        ({"logits": A, "loss": 2.3}, {"y": A, "loss": 9.9}, "fail"),
        ({"h": H, "start": A, "end": B}, {"h": H, "start": B, "end": A}, "fail"),
        ({"h": H, "start": A, "end": B}, {"h": H, "end": A, "start": B}, "fail"),
    ],
)
def test_in_a_plain_dump_any_value_may_be_a_result(expected, actual, found):
    assert compare(expected, actual, align=True).verdict == found


@pytest.mark.parametrize(
    ("order", "passes"), [([0, 1, 2], True), ([0, 1], False), ([0, 2, 1], False)]
)
def test_each_step_needs_its_own_result(order, passes):
    expected = {
        f"{n}/{key}": random(8, 32, seed=n + at)
        for n in range(3)
        for key, at in (("h", 0), ("logits", 9))
    }
    actual = {}
    for step, source in enumerate(order):
        actual |= {f"{step}/x": expected[f"{step}/h"], f"{step}/y": expected[f"{source}/logits"]}
    assert compare(expected, actual, align=True).ok == passes


class Cached(Decoder):
    """It returns its cache, as transformers' models do."""

    is_spoiled = False

    def forward(self, ids, cache, **more):
        logits = super().forward(ids, cache=cache, **more)
        layers = [
            [each * (not self.is_spoiled) for each in layer] for layer in cache.layers.values()
        ]
        return {"logits": logits, "past_key_values": layers}


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_a_returned_cache_is_lined_up_with_decoding(is_spoiled):
    ids, port = tokens(2, 14), Cached().bfloat16()
    port.is_spoiled = is_spoiled
    recorded("reference", Cached(), lambda model: model(ids, cache=Cache()))
    recorded("port", port, lambda model: decode(model, ids))
    assert compare("reference", "port", align=True).verdict == ("fail" if is_spoiled else "pass")
