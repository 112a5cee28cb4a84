"""compare_models on what lies beside a call's results: weights, writes, state and draws."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tensordiff

BF16 = torch.bfloat16
in_both = pytest.mark.parametrize("dtype", [torch.float32, BF16])


def verdict(expected, actual, *args, **options):
    return tensordiff.compare_models(expected=expected, actual=actual, args=args, **options).verdict


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def with_gradient_times(factor, tensor):
    return tensor.detach() + factor * (tensor - tensor.detach())


class Model(nn.Module):
    def __init__(self, call, dtype=torch.float32):
        super().__init__()
        self.weight, self.call = nn.Parameter(normal(16, seed=1)), call
        self.register_buffer("cache", torch.zeros(4, 16))
        self.eval().to(dtype)

    def forward(self, *args):
        return self.call(self, *args)


def compiled(model, run):
    torch._dynamo.reset()
    return torch.compile(model, backend=lambda graph, _: lambda *inputs: run(graph, inputs))


@in_both
def test_a_result_that_only_the_reference_detaches_fails(dtype):
    def reference(x):
        return x * 2, x.detach() * 3

    x = normal(4, 16, dtype=dtype)
    assert verdict(reference, lambda x: (x + x, (x * 3).detach()), x, gradients=True) == "pass"
    assert verdict(reference, lambda x: (x + x, x * 3), x, gradients=True) == "fail"


@in_both
@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (2, "fail")])
def test_the_weights_of_a_closure_or_a_method_get_gradients(dtype, factor, wanted):
    x, weight = normal(4, 16, dtype=dtype), nn.Parameter(normal(16, dtype=dtype, seed=1))
    closures = (lambda x: x * weight, lambda x: x * with_gradient_times(factor, weight))
    assert verdict(*closures, x, gradients=True) == wanted
    assert (weight.grad, weight.dtype) == (None, dtype)
    port = Model(lambda self, x: x * with_gradient_times(factor, self.weight), dtype)
    reference = Model(lambda self, x: x * self.weight)
    assert verdict(reference, port.forward, x, gradients=True) == wanted


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (2, "fail")])
def test_equal_weights_of_two_held_models_pair_by_name(factor, wanted):
    reference, port = (nn.Sequential(nn.RMSNorm(16), nn.Tanh(), nn.RMSNorm(16)) for _ in range(2))
    port[0].weight.register_hook(lambda gradient: factor * gradient)
    sides = (lambda x: reference(x) * 2, lambda x: 2 * port(x))
    assert verdict(*sides, normal(4, 16), gradients=True) == wanted


def test_a_weight_that_only_one_function_trains_is_undecided_unless_it_is_excluded():
    weight = nn.Parameter(normal(16))
    sides = (lambda x: x * weight, lambda x: x * weight.detach(), normal(4, 16))
    assert verdict(*sides, gradients=True) == "undecided"
    assert verdict(*sides, gradients=True, exclude="weight.grad") == "pass"


def test_a_graph_of_the_user_s_is_left_whole():
    weight = nn.Parameter(normal(16))
    scale = weight.exp()
    assert (
        verdict(lambda x: x * scale, lambda x: scale * x, normal(4, 16), gradients=True) == "pass"
    )
    scale.sum().backward()
    assert torch.equal(weight.grad, scale)


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (2, "fail")])
def test_a_compiled_closure_s_weights_get_gradients(factor, wanted):
    def run(graph, inputs):
        return graph(*(with_gradient_times(factor, x) if x is weight else x for x in inputs))

    weight = nn.Parameter(normal(16))
    actual = compiled(lambda x: x * weight, run)
    assert verdict(lambda x: x * weight, actual, normal(4, 16), gradients=True) == wanted


class Holder:
    def __init__(self):
        self.keys = torch.zeros(4, 16)


@pytest.mark.parametrize(
    ("holder", "write"),
    [
        (Holder(), lambda holder, x: holder.keys.add_(x)),
        ({"keys": torch.zeros(4, 16)}, lambda holder, x: holder.update(keys=x)),
        ([], list.append),
    ],
)
def test_what_a_function_puts_into_an_argument_is_a_result(holder, write):
    def function(factor):
        return lambda x, holder: (write(holder, x * factor), x * 3)[1]

    assert verdict(function(2), function(2), normal(4, 16), holder) == "pass"
    assert verdict(function(2), function(4), normal(4, 16), holder) == "fail"


@in_both
@pytest.mark.parametrize(
    ("places", "wanted"), [((2, 2), "pass"), ((2, 3), "fail"), ((2, 0), "fail"), ((0, 2), "fail")]
)
def test_what_a_module_writes_to_an_argument_is_a_result(dtype, places, wanted):
    def writing(rows):
        def call(self, x, cache):
            cache[:rows] = x[:rows]
            return x * self.weight

        return call

    expected, actual = Model(writing(places[0])), Model(writing(places[1]), dtype)
    assert verdict(expected, actual, normal(4, 16), torch.zeros(4, 16)) == wanted


def with_state(self, x):
    self.cache[:] = self.cache + x.detach()
    return x * self.weight + self.cache


@in_both
def test_a_model_s_own_cache_is_left_as_it_was(dtype):
    expected, actual = Model(with_state), Model(with_state, dtype)
    assert verdict(expected, actual, normal(4, 16), gradients=True) == "pass"
    assert not expected.cache.any()
    assert not actual.cache.any()


@pytest.mark.parametrize(("passed", "wanted"), [(lambda x: x, "pass"), (torch.clone, "fail")])
def test_a_compiler_that_loses_a_write_to_a_buffer_fails(passed, wanted):
    def call(self, x):
        self.cache.add_(x)
        return x * self.weight

    actual = compiled(Model(call), lambda graph, inputs: graph(*map(passed, inputs)))
    assert verdict(Model(call), actual, normal(4, 16)) == wanted


@in_both
@pytest.mark.parametrize("draw", [torch.randn_like, lambda x: torch.empty_like(x).uniform_()])
def test_random_numbers_are_not_taken_for_rounding(dtype, draw):
    x = normal(4, 16, dtype=dtype)
    assert verdict(lambda x: x + draw(x), lambda x: draw(x) + x, x, gradients=True) == "pass"
    assert verdict(lambda x: x + draw(x) / 100, lambda x: x + draw(x) / 90, x) == "fail"


def test_a_compiler_with_its_own_random_numbers_is_undecided():
    def noisy(x):
        return x + torch.randn_like(x)

    def with_its_own(graph, inputs):
        torch.rand(1)
        return graph(*inputs)

    x = normal(4, 16)
    assert verdict(noisy, compiled(noisy, with_its_own), x) == "undecided"
    assert verdict(noisy, compiled(noisy, lambda graph, inputs: graph(*inputs)), x) == "pass"
    assert verdict(noisy, compiled(noisy, lambda g, inputs: [g(*inputs)[0] * 1.01]), x) == "fail"


@pytest.mark.parametrize(("eps", "wanted"), [(2.0**-23, "pass"), (3e-7, "fail")])
def test_the_default_eps_of_rms_norm_is_not_taken_for_rounding(eps, wanted):
    def actual(x):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    assert verdict(lambda x: functional.rms_norm(x, (16,)), actual, normal(4, 16) / 300) == wanted


def test_a_reference_may_fill_a_new_buffer_through_a_view():
    def reference(x):
        result = torch.zeros(x.shape)
        result.flatten().add_(x.flatten())
        return result

    assert verdict(reference, torch.clone, normal(4, 16)) == "pass"
    assert verdict(reference, torch.zeros_like, normal(4, 16)) == "fail"


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (2, "fail")])
def test_an_added_mask_of_zeros_is_not_padding(factor, wanted):
    def function(factor):
        return lambda x, attention_mask: with_gradient_times(factor, x) + attention_mask[..., None]

    options = {"kwargs": {"attention_mask": torch.zeros(2, 4)}, "gradients": True}
    assert verdict(function(1), function(factor), normal(2, 4, 8), **options) == wanted


@pytest.mark.parametrize(("last", "wanted"), [(1, "pass"), (0, "fail")])
def test_masked_scores_do_not_hide_a_skipped_element(last, wanted):
    def function(factor):
        def call(x):
            x.data_ptr()
            factors = torch.ones_like(x)
            factors[-1, -1], factors[0, 0] = factor, torch.finfo(x.dtype).min
            return x * factors

        return call

    assert verdict(function(1), function(last), torch.ones(4, 4097, dtype=BF16)) == wanted


@in_both
def test_a_result_that_is_a_python_float_has_rounding(dtype):
    def loss(x):
        return x.square().mean().item()

    x = normal(4, 16, dtype=dtype)
    assert verdict(loss, lambda x: loss(x.T.contiguous()), x) == "pass"
    assert verdict(loss, lambda x: loss(x) * 1.001, x) == "fail"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_error_too_large_for_float32_raises_no_warning():
    x = normal(2, 8, 16, dtype=torch.float64)
    assert verdict(lambda x: x * 1e-30, lambda x: x * 1e30, x) == "fail"


def test_a_write_to_an_argument_can_be_excluded():
    sides = (Model(lambda self, x: x + self.weight), Model(lambda self, x: x.add_(self.weight) * 1))
    assert verdict(*sides, normal(4, 16)) == "fail"
    assert verdict(*sides, normal(4, 16), exclude="output/changed *") == "pass"
