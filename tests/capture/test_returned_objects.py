"""What a recording holds of caches, distributions and other objects, and of what it cannot hold."""

import json
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import compare, random
from torch import distributions, nn

import tensordiff

X = torch.from_numpy(random(2, 3, 32))


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.wrap = nn.Linear(32, 32), wrap
        self.eval()

    def forward(self, x, **_):
        return self.wrap(self.fc(x))


def recorded(model, folder="run", **kwargs):
    with tensordiff.record(model, folder):
        model(X, **kwargs)
    return tensordiff.load(folder)


def results(wrap, folder="run"):
    keys = recorded(Returning(wrap), folder)
    return [key.removeprefix("output/") for key in keys if key.startswith("output")]


def verdict(expected, actual, **options):
    models = {"expected": Returning(expected), "actual": Returning(actual)}
    return tensordiff.compare_models(**models, args=(X,), **options).verdict


class ListCache:
    def __init__(self, *layers):
        self.key_cache, self.value_cache = map(list, zip(*layers, strict=True))
        self.seen_tokens, self.is_sliding = 3, torch.ones(len(layers), dtype=torch.bool)


class ModuleCache(ListCache, nn.Module):
    def __init__(self, *layers):
        nn.Module.__init__(self)
        ListCache.__init__(self, *layers)
        self.register_buffer("key_cache_0", self.key_cache[0])


class LayerCache:
    def __init__(self, *layers):
        self.layers = [
            SimpleNamespace(keys=k, values=v, dtype=k.dtype, length=torch.tensor(3), ready=True)
            for k, v in layers
        ]


class EncoderDecoderCache:
    def __init__(self, own, cross):
        self.self_attention_cache, self.cross_attention_cache = own, cross
        self.is_updated = {0: True}


@pytest.mark.parametrize("kind", [ListCache, ModuleCache, LayerCache])
def test_a_cache_pairs_with_the_tuple_of_old(kind):
    def layers(y):
        return (y, 2 * y), (3 * y, 4 * y)

    recorded(Returning(layers), "tuple")
    recorded(Returning(lambda y: kind(*layers(y))), "cache")
    assert compare("tuple", "cache", exact=True).ok
    recorded(Returning(lambda y: [sum(layers(y), ())]), "four")
    recorded(Returning(lambda y: EncoderDecoderCache(*map(kind, layers(y)))), "halves")
    assert compare("four", "halves", exact=True).ok
    assert verdict(layers, lambda y: kind(*layers(y))) == "pass"
    assert verdict(layers, lambda y: kind((y, 2 * y), (3 * y, 0 * y))) == "fail"


def test_a_cache_of_transformers_has_one_name_in_every_release():
    kind = type("DynamicCache", (LayerCache,), {"__module__": "transformers.cache_utils"})
    assert results(lambda y: {"cache": kind((y, y))})[0] == "past_key_values/0/0"
    assert results(lambda y: {"cache": LayerCache((y, y))}, "other")[0] == "cache/0/0"


def test_other_state_of_a_cache_keeps_its_name():
    def hybrid(y):
        cache = LayerCache((y, y))
        cache.layers.append(SimpleNamespace(keys=torch.tensor([]), conv_states={0: y, 1: None}))
        cache.ssm_states = [y]
        return cache

    assert results(hybrid) == ["0/0", "0/1", "1/conv_states/0", "ssm_states/0"]


def test_only_the_result_s_cache_is_recorded_and_no_argument_is_opened():
    inner = Returning(lambda y: (y, ListCache((y, y)), SimpleNamespace(mean=y, name="a")))
    model = Returning(lambda y: y[0])
    model.fc = inner
    loaded = recorded(model, cache=ListCache((X, X)))
    assert [key for key in loaded if "/" in key] == ["fc.output/0", "fc.output/2/mean"]
    assert not loaded.warnings
    loaded = recorded(model, "other", state=SimpleNamespace(x=X))
    assert "input/state/x" not in loaded
    assert compare("other", "other").ok


def squashed(y, scale=2.0):
    normal = distributions.Independent(distributions.Normal(y, y.exp()), 1)
    moves = [distributions.TanhTransform(cache_size=1), distributions.AffineTransform(0, scale).inv]
    return distributions.TransformedDistribution(normal, moves)


DISTRIBUTIONS = [
    squashed,
    lambda y: distributions.Categorical(logits=y),
    lambda y: distributions.Geometric(probs=y.sigmoid()),
    lambda y: distributions.OneHotCategorical(probs=y.softmax(-1)),
    lambda y: distributions.Beta(y.exp(), 2.0),
    lambda y: distributions.MultivariateNormal(y, torch.diag_embed(y.exp())),
]


@pytest.mark.parametrize("make", DISTRIBUTIONS)
def test_a_distribution_is_its_parameters_whatever_it_has_cached(make):
    def used(y):
        made = make(y)
        made.log_prob(made.sample())
        for name in ("probs", "logits", "scale_tril", "precision_matrix"):
            getattr(made, name, None)
        return made

    assert verdict(make, used) == "pass"
    assert results(make) == results(used, "used")
    assert verdict(make, lambda y: make(1.01 * y)) == "fail"


def test_a_distribution_s_class_and_transforms_count():
    assert results(lambda y: distributions.Normal(y, 1.0)) == ["class", "loc", "scale"]
    assert verdict(lambda y: distributions.Normal(y, 1), lambda y: distributions.Laplace(y, 1)) == (
        "fail"
    )
    assert verdict(squashed, lambda y: squashed(y, 3.0)) == "fail"


class Slotted:
    __slots__ = ("__boxes", "unset")

    def __init__(self, boxes):
        self.__boxes = boxes


class Detections:
    def __init__(self, y):
        self.parts, self.count, self.itself = [Slotted(y)], 3, self
        self.model, self.act, self.dtype = nn.Linear(2, 2), torch.relu, y.dtype

    @cached_property
    def best(self):
        return X.max()


def test_an_ordinary_object():
    def asked(y):
        made = Detections(y)
        assert made.best
        return made

    assert results(asked) == ["parts/0/_Slotted__boxes", "count"]
    assert verdict(Detections, asked) == "pass"
    assert verdict(Detections, lambda y: Detections(-y)) == "fail"


def deep(y):
    for _ in range(30):
        y = SimpleNamespace(inner=y)
    return y


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda y: (row for row in y), "generator"),
        (lambda y: object(), "object"),
        (lambda y: lambda: y, "function"),
        (lambda y: y.to("meta"), "meta tensor"),
        (lambda y: nn.Tanh(), "Tanh"),
        (deep, "SimpleNamespace"),
    ],
)
def test_a_result_that_cannot_be_recorded_is_undecided(make, kind):
    def wrap(y):
        return y, make(y)

    recorded(Returning(wrap))
    (doubt,) = compare("run", "run", trace=True).to_dict()["undecided"]
    assert (doubt["code"], doubt["key"][:8]) == ("result_not_recorded", "output/1")
    assert f"of type {kind}" in doubt["text"]
    assert verdict(wrap, wrap) == "undecided"
    assert verdict(wrap, wrap, exclude="output/1*") == "pass"
    model = Returning(lambda y: y[0])
    model.fc = Returning(wrap)
    assert len(recorded(model, "inner").warnings) == 1
    assert compare("inner", "inner", trace=True).ok


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"warning": "not recorded: arguments and results of type DynamicCache"}, "undecided"),
        ({"warning": "not recorded: meta tensors and DTensors"}, "undecided"),
        ({"warning": "not recorded: the nodes inside If, Loop and Scan bodies"}, "pass"),
        ({"note": "not recorded: arguments and inner values of type object"}, "pass"),
        ({"undecided": "a_later_code", "text": "why", "keys": [], "label": ""}, "undecided"),
    ],
)
def test_what_a_manifest_says(line, expected):
    tensordiff.dump(X, "run")
    manifest = Path("run/tensordiff.jsonl")
    header, *rest = manifest.read_text().splitlines(keepends=True)
    manifest.write_text("".join([header, json.dumps(line), "\n", *rest]))
    report = compare("run", "run")
    assert report.verdict == expected
    is_old = "warning" in line and expected != "pass"
    assert ("record the run again" in report.warnings[0]) == is_old
