"""Two live modules are compared as two saved ones are."""

import re
import threading
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from helpers import compare
from torch import nn


def model(eps=1e-5, activation=nn.ReLU, **attributes):
    torch.manual_seed(0)
    made = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, eps), activation(), nn.LSTM(4, 4))
    made[0].register_buffer("table", torch.tensor(attributes.pop("table", 1.0)), persistent=False)
    for name, value in attributes.items():
        setattr(made[0], name, value)
    return made


def failing(expected, actual):
    return [entry.key for entry in compare(expected, actual).entries if entry.failed]


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        ({}, []),
        ({"eps": 0.1}, ["1.eps"]),
        ({"activation": nn.SiLU}, ["2.__class__"]),
        ({"table": 2.0}, ["0.table"]),
        ({"mask": torch.ones(2)}, ["0.mask"]),
    ],
)
def test_live_and_saved_fail_alike(change, keys):
    torch.save(model(), "a.pt")
    torch.save(model(**change), "b.pt")
    for sides in (model(), model(**change)), ("a.pt", "b.pt"), ("a.pt", model(**change)):
        assert failing(*sides) == keys
    assert compare(model().state_dict(), model(**change)).ok


def test_what_pickle_refuses_is_still_compared():
    def times(factor):
        return lambda x: x * factor

    assert compare(
        model(f=times(2), lock=threading.Lock()), model(f=times(2), lock=threading.Lock())
    ).ok
    assert failing(model(f=times(2)), model(f=times(3))) == ["0.f/factor"]
    assert failing(model(f=lambda x: x + 1), model(f=lambda x: x - 1)) == ["0.f/code"]


def parametrized(module):
    nn.utils.parametrizations.weight_norm(module[0])
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrized,
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda module: torch.jit.trace(module, torch.ones(4)),
        lambda module: torch.export.export(module, (torch.ones(4),)).module(),
    ],
)
def test_modules_of_other_kinds(wrap):
    expected = wrap(model()[:3])
    assert compare(expected, wrap(model()[:3])).ok
    assert compare(expected, wrap(model(eps=0.1)[:3])).verdict == "fail"


def test_a_dict_s_attributes_are_compared():
    class Outputs(dict):
        pass

    expected, actual = Outputs(x=torch.ones(2)), Outputs(x=torch.ones(2))
    expected.loss, actual.loss = 1.0, 2.0
    assert failing(expected, actual) == ["loss"]


def test_the_order_of_named_children_counts():
    children = [("fc", nn.Linear(4, 4)), ("act", nn.ReLU())]
    first, second = (nn.Sequential(OrderedDict(each)) for each in (children, children[::-1]))
    assert (failing(first, first), failing(first, second)) == ([], ["__order__"])


def test_a_pattern_is_compared_and_a_config_s_dtype_is_harmless():
    def with_config(pattern, dtype):
        return model(config=SimpleNamespace(pattern=re.compile(pattern), dtype=dtype))

    assert compare(with_config("a", "float32"), with_config("a", torch.float32)).ok
    assert failing(with_config("a", "float32"), with_config("b", "float32")) == ["0.config/pattern"]


def test_a_config_that_all_layers_share_is_compared_once():
    def layers(last_label):
        config = SimpleNamespace(labels=dict(enumerate(map(str, [*range(5000), last_label]))))
        made = nn.Sequential(model()[0], *(nn.Identity() for _ in range(500)))
        for layer in made:
            layer.config = config
        return made

    torch.save(layers("a"), "a.pt")
    assert (failing("a.pt", layers("a")), failing(layers("a"), layers("b"))) == (
        [],
        ["0.config/labels/5000"],
    )


def test_deep_nesting_is_not_taken_for_sharing():
    deep = nn.Linear(2, 2)
    for _ in range(24):
        deep = nn.Sequential(deep)
    assert compare(deep, deep).ok
