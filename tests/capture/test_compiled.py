"""Compiled code is judged as it runs. The backends here miscompile on purpose."""

import copy
import shutil
from functools import partial

import pytest
import torch
from helpers import compare
from torch import nn
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import tensordiff

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
LINE = "return torch.tanh(hidden)"


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def sound(graph, _):
    return graph.forward


def faulty(graph, _, when=lambda node: True):
    for node in graph.graph.nodes:
        if node.target is torch.tanh and when(node):
            node.target = torch.sigmoid
    graph.recompile()
    return graph.forward


def gate(hidden):
    return torch.tanh(hidden)


class Block(nn.Module):
    breaks = False

    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(16, 16), gate

    def forward(self, x):
        first, second = self.linear(x).chunk(2, -1)
        if self.breaks:
            torch._dynamo.graph_break()
        with torch.autocast("cpu", enabled=False):
            gated = self.gate(torch.cat([second, first], -1))
        return x + gated.view(x.shape[0], -1)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), Block(), nn.Linear(16, 16)).eval()


def in_place(model, backend):
    model.compile(backend=backend)


def forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)


def submodule(model, backend):
    model[1] = torch.compile(model[1], backend=backend)


def function(model, backend):
    model[1].gate = torch.compile(gate, backend=backend)


def with_a_break(model, backend):
    model[1].breaks = True
    return torch.compile(model, backend=backend)


WAYS = {
    "whole": lambda model, backend: torch.compile(model, backend=backend, fullgraph=True),
    "dynamic": lambda model, backend: torch.compile(model, backend=backend, dynamic=True),
    "in place": lambda model, backend: in_place(model[1], backend),
    "forward": lambda model, backend: forward(model[1], backend),
    "submodule": submodule,
    "function": function,
    "graph break": with_a_break,
}


def compiled(way, backend, model=None):
    model = network() if model is None else model
    wrapper = WAYS[way](model, backend)
    return model if wrapper is None else wrapper


def judged(actual, expected=None, args=(X,), **options):
    expected = network() if expected is None else expected
    return tensordiff.compare_models(expected=expected, actual=actual, args=args, **options)


def recorded(folder, model, run=lambda model: model(X), **options):
    with tensordiff.record(model, folder, **options):
        run(model)
    return folder


def words(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("way", WAYS)
def test_a_sound_compiler_passes(way):
    model = compiled(way, sound)
    report = judged(model)
    assert report.ok, str(report)
    assert [entry.key for entry in report.entries if "compiled" in entry.key] == [
        "output (compiled)"
    ]
    assert compare(recorded("plain", network()), recorded("port", model), exact=True).ok


@pytest.mark.parametrize("way", WAYS)
def test_a_faulty_compiler_s_module_and_line_are_named(way):
    report = judged(compiled(way, faulty))
    (found,) = report.divergences
    assert (report.verdict, found.module, found.source.code) == ("fail", "1", LINE)
    assert found.source.operation == "tanh"
    assert "the compiler (faulty) is at fault" in words(report)
    assert "vanishes" not in words(report)


@pytest.mark.parametrize("way", WAYS)
def test_a_recording_holds_the_real_results(way):
    model = compiled(way, faulty)
    real = model(X).detach()
    with tensordiff.record(model, "port"):
        assert torch.equal(model(X), real)
    assert (tensordiff.load("port")["output"].numpy() == real.numpy()).all()
    report = compare(recorded("plain", network()), "port", trace=True)
    is_whole = way in ("whole", "dynamic", "graph break")
    assert report.first_divergence.key == ("output" if is_whole else "1.output")
    assert "Compiled code made this value" in words(report)
    with tensordiff.replay(reference := network(), "port", out="replayed"):
        reference(X)
    assert compare("replayed", "port", trace=True).verdict == "fail"


@pytest.mark.parametrize("way", ["whole", "in place", "forward", "submodule"])
def test_a_fault_that_is_there_in_eager_too_is_the_model_s(way):
    def wrong_gate(hidden):
        return hidden.sin()

    model = network()
    model[1].gate = wrong_gate
    report = judged(compiled(way, sound, model))
    assert report.divergences[0].source.code == "return hidden.sin()"
    assert [found.module for found in report.divergences] == ["1"]
    assert "there in eager too" in words(report)


def test_a_miscompiled_reference_fails_too():
    report = judged(network(), expected=compiled("whole", faulty))
    assert report.first_divergence.key == "output (expected, compiled)"


@pytest.mark.parametrize("backend", [sound, faulty])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_compiled_function(backend, dtype):
    report = judged(torch.compile(gate, backend=backend), gate, (X.to(dtype),), gradients=True)
    assert report.ok == (backend is sound)
    assert [found.source.code for found in report.divergences] == ([] if report.ok else [LINE])


def test_a_fault_that_vanishes_when_a_value_is_exposed_still_fails():
    fusing = partial(faulty, when=lambda node: len(node.args[0].users) == 1)
    report = judged(compiled("whole", fusing))
    assert report.divergences[0].source.code == LINE
    assert "inputs are also returned" in words(report)


def test_a_fault_that_no_new_compilation_has_still_fails():
    backends = iter([faulty])
    report = judged(compiled("whole", lambda *given: next(backends, sound)(*given)))
    assert (report.verdict, report.divergences[0].source) == ("fail", None)
    assert "vanishes when the code is compiled afresh" in words(report)


def test_code_that_takes_another_path_when_compiled():
    model = network()
    model[1].gate = lambda x: x if torch.compiler.is_compiling() else gate(x)
    assert "wrong even when they run eagerly" in words(judged(compiled("whole", sound, model)))


def test_the_search_uses_the_model_s_own_options_and_leaves_its_compilation_in_place():
    seen, switch = [], eval_frame._maybe_set_eval_frame

    def backend(graph, inputs, options):
        seen.append(options)
        return faulty(graph, inputs)

    model = torch.compile(network(), backend=backend, options={"level": 3})
    limit = torch._dynamo.config.recompile_limit
    assert not judged(model).ok
    assert len(seen) > 3
    assert all(options == {"level": 3} for options in seen)
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        assert not torch.allclose(model(X), network()(X))
    assert (torch._dynamo.config.recompile_limit, eval_frame._maybe_set_eval_frame) == (
        limit,
        switch,
    )


def test_many_shapes_do_not_make_it_run_eagerly():
    function = torch.compile(gate, backend=faulty, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert not any(judged(function, gate, (X[:rows],)).ok for rows in (2, 3, 4))


def test_a_miscompiled_backward_pass():
    def drops_the_slope(graph, _):
        for node in graph.graph.find_nodes(
            op="call_function", target=torch.ops.aten.tanh_backward.default
        ):
            node.target = torch.ops.aten.mul.Tensor
        graph.recompile()
        return graph.forward

    backend = aot_autograd(fw_compiler=sound, bw_compiler=drops_the_slope)
    model = compiled("whole", backend)
    assert judged(model).ok
    (found,) = judged(model, network().requires_grad_(False), gradients=True).divergences
    assert (found.key, found.source.code) == ("input.grad (compiled)", LINE)

    def step(model):
        model(X).square().sum().backward()

    plain = recorded("plain", network(), step, gradients=True)
    assert not compare(plain, recorded("port", model, step, gradients=True), trace=True).ok
    good = recorded("good", compiled("whole", "aot_eager"), step, gradients=True)
    assert compare(plain, good, trace=True).ok


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout()

    def forward(self, x, cache):
        cache.append(x)
        return self.drop(self.norm(x.mul_(2))) + len(cache)


def test_the_eager_run_leaves_no_trace():
    outcomes = []
    for folder in (None, "run"):
        torch.manual_seed(0)
        model, x, cache = torch.compile(Stateful(), backend=sound), X.clone(), []
        with tensordiff.record(model, folder) if folder else torch.enable_grad():
            results = [model(x, cache), model(x, cache)]
        outcomes.append((results, x, cache, copy.deepcopy(model.state_dict()), torch.rand(1)))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert "1/norm.output" in tensordiff.load("run")


def test_compiled_code_within_gradient_checkpointing():
    def step(model):
        checkpoint(model, X, use_reentrant=False).square().sum().backward()

    port = recorded("port", compiled("in place", "aot_eager"), step, gradients=True)
    assert compare(recorded("plain", network(), step, gradients=True), port, trace=True).ok


def test_results_that_stay_within_compiled_code_are_undecided():
    model = network()
    loss = torch.compile(lambda x: model(x).sum(), backend=faulty, fullgraph=True)
    plain, hidden = recorded("plain", network()), recorded("port", model, lambda _: loss(X))
    report = compare(plain, hidden, trace=True)
    assert (report.verdict, report.undecided[0].code) == ("undecided", "compiled_not_judged")


@pytest.mark.parametrize(("include", "verdict"), [("1.linear", "undecided"), ("1*", "fail")])
def test_eager_values_alone_do_not_pass(include, verdict):
    port = recorded("port", compiled("submodule", faulty), include=include)
    assert compare(recorded("plain", network(), include=include), port).verdict == verdict


def test_two_recordings_at_once_of_a_model_that_is_compiled_within_them():
    reference, model = network(), network()
    with tensordiff.record(reference, "plain"), tensordiff.record(model, "port"):
        reference(X)
        torch.compile(model, backend=faulty)(X)
    assert compare("plain", "port", trace=True).first_divergence.key == "output"


def test_an_error_in_compiled_code_leaves_the_recording_and_torch_usable():
    model = compiled("submodule", sound)
    with tensordiff.record(model, "port"), pytest.raises(RuntimeError):
        model[1](X[:, :5])
    assert not any(module._forward_hooks for module in model.modules())
    assert not judged(compiled("whole", faulty)).ok


class Attention(nn.Module):
    """With as many heads as tokens, inductor 2.13 takes the keys' permutation for a transpose."""

    def __init__(self, keys_are_permuted_once):
        super().__init__()
        self.qkv, self.once = (
            nn.ModuleList(nn.Linear(64, 64) for _ in "qkv"),
            keys_are_permuted_once,
        )

    def forward(self, x):
        q, k, v = (linear(x).view(1, 8, 8, 8) for linear in self.qkv)
        k = k.permute(0, 2, 3, 1) if self.once else k.transpose(1, 2).transpose(-2, -1)
        weights = (q.transpose(1, 2) @ k * 8**-0.5).softmax(-1)
        mixed = weights @ v.transpose(1, 2)
        return mixed.transpose(1, 2).flatten(2)


needs_inductor = pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")


def under_inductor(keys_are_permuted_once, dtype):
    torch.manual_seed(0)
    model, x = nn.Sequential(Attention(keys_are_permuted_once)).eval(), torch.randn(1, 8, 64)
    port = torch.compile(copy.deepcopy(model).to(dtype))
    with torch.no_grad():
        is_right = torch.allclose(model(x), port(x.to(dtype)).float(), atol=0.02)
    return judged(port, model, (x,)), is_right


@needs_inductor
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_real_inductor_passes_where_it_is_right(dtype):
    report, is_right = under_inductor(False, dtype)
    assert is_right
    assert report.ok, str(report)


@needs_inductor
def test_a_real_fault_of_inductor_is_named():
    report, is_right = under_inductor(True, torch.float32)
    if is_right:
        pytest.skip("this release of torch has mended the fault")
    (found,) = report.divergences
    assert (found.module, found.source.code) == ("0", "mixed = weights @ v.transpose(1, 2)")
    assert "fusion" in words(report)
