"""compare_models on what is easily left out: parts of results, state, and some gradients."""

import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
import transformers
from helpers import config
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensordiff

from .test_what_a_call_hides import BF16, Model, in_both, normal, verdict, with_gradient_times

X = normal(4, 16)
sound_or_not = pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (-5, "fail")])


class KVCache:
    def __init__(self, keys, lengths):
        self.keys, self.lengths = keys, lengths


@dataclasses.dataclass
class Result:
    hidden: torch.Tensor


def with_a_cache(x, factor):
    return x * 2, KVCache(x + 1, torch.tensor([4, 4]) * factor)


def with_an_attribute(make):
    def call(x, factor):
        result = make(x * 2)
        result.scale = x[0] * factor
        return result

    return call


@sound_or_not
@pytest.mark.parametrize("call", [with_a_cache, *map(with_an_attribute, (Result, torch.clone))])
def test_every_tensor_of_a_result_counts(call, factor, wanted):
    assert verdict(lambda x: call(x, 1), lambda x: call(x, factor), X) == wanted
    assert verdict(Model(lambda _, x: call(x, 1)), Model(lambda _, x: call(x, factor)), X) == wanted


@in_both
@sound_or_not
def test_what_a_module_stores_in_its_buffer_counts(factor, wanted, dtype):
    def storing(times):
        return lambda model, x: (model.cache.copy_(x * times), x * 2)[1]

    expected = Model(storing(1))
    assert verdict(expected, Model(storing(factor), dtype), X) == wanted
    assert not expected.cache.any()
    assert verdict(expected, checkpoint_wrapper(Model(storing(factor), dtype)).eval(), X) == wanted


def test_a_buffer_that_an_earlier_call_has_filled_is_no_difference():
    def filling(model, x):
        model.cache.fill_(1)
        return x * 2

    warm = Model(filling)
    warm(X)
    assert verdict(warm, Model(filling), X) == verdict(Model(filling), warm, X) == "pass"


def test_a_computed_buffer_that_was_cast_with_the_model_passes_with_gradients():
    expected = Model(lambda model, x: x * model.frequencies)
    expected.register_buffer("frequencies", normal(16, seed=2).exp(), persistent=False)
    assert verdict(expected, copy.deepcopy(expected).to(BF16), X, gradients=True) == "pass"


@sound_or_not
def test_an_attached_tensor_carries_a_gradient(factor, wanted):
    def call(times):
        def with_a_scale(x):
            result = x * 2
            result.scale = with_gradient_times(times, x).sin()
            return result

        return with_a_scale

    assert verdict(call(1), call(factor), X, gradients=True) == wanted


def test_a_gradient_that_is_zero_but_for_rounding_passes_in_float64():
    def centred(x, bias):
        return x + bias - (x + bias).mean(0)

    def by_hand(x, bias):
        return x + bias - (x + bias).sum(0) * (1 / len(x))

    args = normal(7, 16).double(), normal(16).double()
    assert verdict(centred, by_hand, *args, gradients=True) == "pass"


def test_a_complex128_kernel_must_not_compute_in_complex64():
    z = torch.polar(torch.ones(4, 16).double(), X.double())
    assert verdict(torch.exp, lambda z: torch.e**z, z) == "pass"
    assert verdict(torch.exp, lambda z: z.cfloat().exp().cdouble(), z) == "undecided"


@sound_or_not
@pytest.mark.parametrize("order", "<>")
def test_what_a_function_writes_to_an_array_counts(factor, wanted, order):
    def filling(value):
        return lambda x, out: (out.fill(value), x * 2)[1]

    assert verdict(filling(1), filling(factor), X, np.zeros(4, f"{order}f8")) == wanted


@sound_or_not
def test_a_complex_argument_gets_a_gradient(factor, wanted):
    def turned(times):
        return lambda x, z: (x * with_gradient_times(times, z)).real

    z = torch.polar(torch.ones(4, 16), X)
    assert verdict(turned(1), turned(factor), X, z, gradients=True) == wanted


@in_both
@sound_or_not
def test_a_closure_s_computed_tensor_gets_a_gradient(factor, wanted, dtype):
    scale = normal(16, seed=1, dtype=dtype).requires_grad_().exp()

    def scaling(times):
        return lambda x: x * with_gradient_times(times, scale)

    assert verdict(scaling(1), scaling(factor), X.to(dtype), gradients=True) == wanted


def test_a_gradient_within_an_object_is_undecided():
    def scaled(x, holder):
        return x * holder.weight

    args = scaled, scaled, X, types.SimpleNamespace(weight=normal(16, seed=1).requires_grad_())
    assert verdict(*args) == "pass"
    assert verdict(*args, gradients=True) == "undecided"
    assert verdict(*args, gradients=True, exclude="input/1/weight.grad") == "pass"


@pytest.mark.parametrize(("sequence", "wanted"), [(0, "fail"), (1, "pass")])
def test_padding_excuses_only_its_own_elements(sequence, wanted):
    def skipping(x, attention_mask):
        result = x * 2 + 3
        result[sequence, -1, -1] = 0
        result.data_ptr()  # as a Triton kernel takes it, so that no run in float32 follows
        return result

    mask = torch.ones(2, 8, dtype=torch.long)
    mask[1, -1] = 0
    x, given = normal(2, 8, 1024, dtype=BF16), {"attention_mask": mask}
    assert verdict(lambda x, attention_mask: x * 2 + 3, skipping, x, kwargs=given) == wanted


@pytest.mark.parametrize(
    "text",
    [
        '[[rule]]\nmatch = "*"\nexact = true',
        '[[rule]]\nmatch = "*"\nexact = true\nallow_missing = true',
        "[defaults]\ntrace_threshold = 1e-9",
    ],
)
def test_a_config_sets_the_limits_of_two_modules(text):
    expected = nn.Sequential(nn.Linear(16, 16)).eval()
    actual = copy.deepcopy(expected)
    assert verdict(expected, actual, X, config=config(text)) == "pass"
    actual[0].weight.data *= 1 + 4e-7
    assert verdict(expected, actual, X) == "pass"
    assert verdict(expected, actual, X, config=config(text)) == "fail"


@pytest.mark.parametrize(
    ("change", "is_ok"),
    [
        (lambda y: torch.cat([y, y[..., :8] * 0], -1), True),
        (lambda y: torch.cat([y, y * 0 + 1e4], -1), False),
        (lambda y: torch.stack(y.chunk(2, -1), -1).flatten(-2), False),
    ],
    ids=["a padded vocabulary", "twice as wide", "interleaved"],
)
def test_an_alignment_does_not_rearrange_a_result(change, is_ok):
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(16, 64)).eval()
    port = Model(lambda _, x: change(nn.functional.linear(x, *expected[0].parameters())))
    for model, folder in (expected, "a"), (port, "b"):
        with torch.no_grad(), tensordiff.record(model, folder):
            model(normal(1, 8, 16))
    assert tensordiff.compare(expected="a", actual="b", align=True).ok == is_ok


@pytest.mark.parametrize(("with_results", "wanted"), [(9, "pass"), (1, "undecided")])
@torch.no_grad()
def test_each_step_of_a_port_needs_its_result(with_results, wanted):
    torch.manual_seed(0)
    model, ids = (
        nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50)),
        torch.randperm(50)[None, :12],
    )
    with tensordiff.record(model, "a"):
        model(ids)
    for step, part in enumerate([ids[:, :4], *ids[:, 4:].split(1, 1)]):
        values = {"input_ids": part, "hidden": model[0](part), "logits": model(part)}
        for name in list(values)[: 3 if step < with_results else 2]:
            tensordiff.dump(values[name], "b", name=name, step=step)
    assert tensordiff.compare(expected="a", actual="b", align=True).verdict == wanted


@pytest.mark.parametrize(("steps", "wanted"), [(3, "pass"), (1, "undecided")])
@torch.no_grad()
def test_a_rank_that_stops_early_is_seen_in_a_model_without_submodules(steps, wanted, monkeypatch):
    def record(folder, count):
        with tensordiff.record(model, folder):
            for x in normal(3, 4, 16)[:count]:
                model(x)

    model = nn.Linear(16, 16)
    record("a", 3)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, count in enumerate([3, steps]):
        monkeypatch.setenv("RANK", str(rank))
        record("b", count)
    assert (
        tensordiff.compare(expected="a", actual="b", trace=True, shards="rank*").verdict == wanted
    )


@torch.no_grad()
def test_a_static_cache_lines_up_with_one_pass():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
    with tensordiff.record(model.eval(), "steps"):
        ids = model.generate(
            torch.arange(3, 8)[None], max_new_tokens=4, cache_implementation="static"
        )
    with tensordiff.record(model, "whole"):
        model(ids[:, :-1])
    with tensordiff.record(model, "static"):
        model(ids[:, :-1], past_key_values=transformers.StaticCache(model.config, max_cache_len=16))
    for actual in "steps", "static":
        assert tensordiff.compare(expected="whole", actual=actual, align=True).ok

    def move_to_later_slots(module, inputs, output):
        for layer in output.past_key_values.layers:
            for held in layer.keys, layer.values:
                held.copy_(held.roll(3, 2))

    model.model.register_forward_hook(move_to_later_slots)
    with torch.no_grad(), tensordiff.record(model, "moved"):
        model(ids[:, :-1], past_key_values=transformers.StaticCache(model.config, max_cache_len=16))
    for expected in "whole", "static":
        assert tensordiff.compare(expected=expected, actual="moved", align=True).verdict == "fail"
