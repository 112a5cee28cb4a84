"""The line at fault in a plain function. Each suspect marks the line that should be named."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tensordiff._capture.lines.find import find_line

WIDTH, TOKENS = 32, 6


def inputs():
    return torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(1))


def assert_marked(source):
    assert source and source.code.endswith("# at fault")
    assert Path(source.file).read_text().splitlines()[source.line - 1].strip() == source.code


def test_an_overflow_in_float16():
    def reference(x):
        return (x.float().square().mean(-1, keepdim=True).rsqrt() * x).to(x.dtype)

    def port(x):
        squares = x * x  # at fault
        return x * squares.mean(-1, keepdim=True).rsqrt()

    assert_marked(find_line(reference, port, (inputs().half() * 300,)).source)
    assert find_line(reference, port, (inputs().half(),)) == (None, None)


def test_a_function_that_writes_out_the_steps_of_a_fused_reference():
    def port(x):
        centred = x - x.mean(-1, keepdim=True)
        variance = x.var(-1, keepdim=True)  # at fault
        return centred / (variance + 1e-5).sqrt()

    assert_marked(find_line(lambda x: F.layer_norm(x, (WIDTH,)), port, (inputs(),)).source)


def test_a_function_that_fills_a_buffer_slice_by_slice():
    def turned(x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    def port(x):
        result = torch.empty_like(x)
        result[..., :16] = -x[..., 16:]
        result[..., 16:] = -x[..., :16]  # at fault
        return result

    assert_marked(find_line(turned, port, (inputs(),)).source)


def test_a_line_in_a_loop():
    def reference(x):
        state = torch.zeros(2, WIDTH)
        for token in x.unbind(1):
            decayed = state * 0.9
            state = decayed + token.tanh()
        return state

    def port(x):
        memory = x.new_zeros(2, WIDTH)
        for at in range(TOKENS):
            memory = 0.9 * memory
            memory = memory + x[:, at].sigmoid()  # at fault
        return memory

    assert_marked(find_line(reference, port, (inputs(),)).source)


def test_a_number_that_its_namesake_shows_to_be_wrong():
    def attend(x):
        scale = WIDTH**-0.5
        return (x @ x.mT * scale).softmax(-1)

    reference = attend

    def attend(x):
        scale = WIDTH**-0.25  # at fault
        scores = torch.einsum("btc,bsc->bts", x, x) * scale
        return scores.softmax(-1)

    assert_marked(find_line(reference, attend, (inputs() / 4,)).source)


def test_a_sound_line_just_before_the_fault_is_not_blamed():
    def reference(x):
        return x @ x.mT / 4

    def port(x):
        scaled = x / 4
        return scaled @ x.flip(1).mT

    assert find_line(reference, port, (inputs(),)).source is None


def test_work_that_torch_does_not_see_gets_no_line():
    def port(x):
        outside = torch.from_numpy(x.numpy() ** 3)
        return outside + 1

    assert find_line(lambda x: x**2 + 1, port, (inputs(),)).source is None


def test_compiled_code_is_searched_as_it_was_written():
    def port(x):
        return x.sigmoid()

    compiled = torch.compile(port, backend=lambda *_: pytest.fail("it was compiled"))
    assert find_line(torch.tanh, compiled, (inputs(),)).source.code == "return x.sigmoid()"


def test_the_search_leaves_no_trace():
    def port(x):
        return x.mul_(torch.rand(()))

    given, state, tracer = inputs(), torch.get_rng_state(), sys.gettrace()
    find_line(torch.neg, port, (given,))
    assert torch.equal(given, inputs())
    assert torch.equal(state, torch.get_rng_state())
    assert sys.gettrace() is tracer
