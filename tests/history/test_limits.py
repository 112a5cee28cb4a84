"""history: each rule, just inside and just outside its limit."""

import ml_dtypes
import numpy as np
import pytest
from helpers import random
from history.runs import RATE, answer, report, walk, write

LONG_GAP = [100, 200, 300, 200_000]  # after which no move is a jump


def unit(*shape, seed=50, across=None):
    """Values with mean 0 and root mean square 1, which have nothing in common with `across`."""
    values = random(*shape, seed=seed, dtype=np.float64)
    values -= values.mean()
    if across is not None:
        other = across - across.mean(dtype=np.float64)
        values -= other * (values * other).sum() / (other * other).sum()
    return (values / np.sqrt(np.mean(values**2))).astype("f4")


def paced(sizes, start=None):
    """A run whose weight `x` moves by exactly these sizes, beside three healthy ones."""
    x = unit(32, 32) if start is None else start
    series = [x]
    for seed, size in enumerate(sizes):
        series.append(series[-1] + size * unit(*x.shape, seed=seed))
    return with_x(series)


def with_x(series, rate=RATE):
    return [s | {"x": x} for s, x in zip(walk(len(series), rate), series, strict=True)]


def kind(cli):
    found = answer(cli)
    return found[2] if isinstance(found, tuple) else found


@pytest.mark.parametrize(
    ("sizes", "steps", "expected"),
    [
        ([1e-3, 1e-3, 9.9e-3], None, "pass"),
        ([1e-3, 1e-3, 10.1e-3], None, "jump"),
        ([1e-3, 29e-3], None, "pass"),
        ([1e-3, 31e-3], None, "jump"),
        ([1e-3, 1e-3, 39e-3], [1, 2, 3, 5], "pass"),
        ([1e-3, 1e-3, 41e-3], [1, 2, 3, 5], "jump"),
        ([1e-6, 1e-6, 0.9e-4], None, "pass"),
        ([1e-6, 1e-6, 1.1e-4], None, "jump"),
        # A settled weight that moves by over half of its size.
        ([0.09, 0.2, 0.49], None, "pass"),
        ([0.09, 0.2, 0.54], None, "jump"),
        ([0.11, 0.2, 0.54], None, "pass"),
        ([0.09, 0.29, 0.56], None, "pass"),
        ([0.09, 0.27, 0.56], None, "jump"),
        # A first move, against later ones and against its peers.
        ([0.29, 1e-2, 1e-2], None, "pass"),
        ([0.31, 1e-2, 1e-2], None, {"too_little_past"}),
        ([0.49, 1e-3, 1e-3], None, {"too_little_past"}),
        ([0.51, 1e-3, 1e-3], None, "jump"),
        ([0.51, 1e-3], None, {"too_little_past"}),
        ([0, 0, 28 * RATE], None, "pass"),
        ([0, 0, 32 * RATE], None, {"too_little_past"}),
        ([0, 0, 0.51], None, "jump"),
    ],
)
def test_jumps(sizes, steps, expected, cli):
    write(paced(sizes), steps)
    assert kind(cli) == expected


def test_a_weight_that_only_decayed_before_its_first_gradient(cli):
    x = unit(32, 32)
    for first, expected in ((x * (1 - 1e-5), "pass"), (x + 1e-5 * unit(32, 32, seed=1), "jump")):
        write(with_x([x, first, first + RATE * unit(32, 32, seed=2)]))
        assert kind(cli) == expected


def after_a_long_gap(change, shape=(32, 32)):
    states = paced([RATE] * 3, unit(*shape))
    states[3]["x"] = change(states[2]["x"])
    write(states, LONG_GAP)


def zeroed(count):
    return lambda x: np.where(np.arange(x.size).reshape(x.shape) < count, 0, x)


def turned(likeness):
    other = np.sqrt(1 - likeness**2)
    return lambda x: (likeness * x + other * unit(*x.shape, seed=7, across=x)).astype("f4")


@pytest.mark.parametrize(
    ("change", "shape", "expected"),
    [
        (np.zeros_like, (32, 32), "zeroed"),
        (np.zeros_like, (2,), "zeroed"),
        (zeroed(41), (64, 64), "zeroed"),
        (zeroed(40), (64, 64), "pass"),
        (zeroed(16), (64,), "zeroed"),
        (zeroed(15), (64,), "pass"),
        (np.ones_like, (64,), "remade"),
        (np.negative, (32, 32), "remade"),
        (turned(0.19), (32, 32), "remade"),
        (turned(0.21), (32, 32), "pass"),
        (turned(0.49), (16,), "remade"),
        (turned(0.51), (16,), "pass"),
        (turned(0.0), (15,), "pass"),
        (lambda x: x * 10.1, (32, 32), "jump"),
        (lambda x: x * 9.9, (32, 32), "pass"),
        (lambda x: x / 10.1, (32, 32), "jump"),
        (lambda x: x / 9.9, (32, 32), "pass"),
    ],
)
def test_damage_whatever_the_gap(change, shape, expected, cli):
    after_a_long_gap(change, shape)
    assert kind(cli) == expected


@pytest.mark.parametrize("change", [np.zeros_like, turned(0.0), lambda x: x * 30])
def test_damage_without_a_past_fails_even_the_gate(change, cli):
    x = unit(32, 32)
    write(with_x([x, change(x)]))
    assert answer(cli)[:2] == answer(cli, "run", "--frozen", "")[:2] == ("step2.pt", "x")


@pytest.mark.parametrize(
    ("shape", "before", "after", "expected"),
    [
        ((32, 32), 1.4, 5, "pass"),
        ((32, 32), 1.6, 5, "remade"),
        ((32, 32), 1, 3.1, "pass"),
        ((32, 32), 1, 2.9, "remade"),
        ((32, 32), 1, 28, "pass"),
        ((32, 32), 1, 32, "remade"),
        ((64,), 9.5, 0.1, "pass"),
        ((64,), 10.5, 0.1, "remade"),
        ((64,), 1.9, 1.9, "pass"),
        ((64,), 2.1, 2.1, "remade"),
    ],
)
def test_training_overwrites_what_is_near_zero(shape, before, after, expected, cli):
    """Its sizes before and after are given in moves of the other weights."""
    states = paced([RATE / 100] * 3, before * RATE * unit(*shape))
    states[3]["x"] = after * RATE * unit(*shape, seed=7, across=states[2]["x"])
    write(states, LONG_GAP)
    assert kind(cli) == expected


@pytest.mark.parametrize(
    ("share", "pace", "expected"),
    [(0.39, 1, "fell_back"), (0.41, 1, "pass"), (0.39, 0.55, "fell_back"), (0.39, 0.45, "pass")],
)
def test_falling_back_and_training_again(share, pace, expected, cli):
    """It goes out and back on one line, by `pace` moves of the other weights."""
    x, way = unit(32, 32), pace * RATE * unit(32, 32, seed=1)
    write(with_x([x, x + (1 + share) * way, x + share * way]))
    assert kind(cli) == expected


@pytest.mark.parametrize(("flips", "expected"), [(15, "pass"), (16, "fell_back")])
def test_a_few_elements_may_round_back(flips, expected, cli):
    x = np.linspace(1, 1.5, 64).astype(ml_dtypes.bfloat16)
    flipped = (x.view("u2") + (np.arange(64) < flips)).astype("u2").view(x.dtype)
    write(with_x([x, flipped, x]))
    assert kind(cli) == expected


@pytest.mark.parametrize("shape", [(3,), (61,), (700, 1009)])
def test_falling_back_at_any_size(shape, cli):
    states = paced([RATE] * 3, unit(*shape))
    write(states)
    assert answer(cli) == "pass"
    states[3]["x"] = np.asfortranarray(states[1]["x"])  # read in other pieces
    write(states)
    first = report(cli)["first_anomaly"]
    assert (first["kind"], first["earlier"]) == ("fell_back", "run/step2.pt")


def test_statistics_may_waver_and_not_be_reset(cli):
    means = [1e-2 * unit(64, seed=n) for n in range(4)]
    for last, expected in ((means[3], "pass"), (means[3] * 0, "zeroed"), (means[0], "fell_back")):
        pairs = zip(walk(4), [*means[:3], last], strict=True)
        write([state | {"bn.running_mean": mean} for state, mean in pairs])
        assert kind(cli) == expected


def test_a_final_cast_is_no_move(cli):
    norms = [1 + 1e-4 * n * unit(64) for n in (1, 2, 3)]
    write(with_x([*norms, norms[2].astype(ml_dtypes.bfloat16)]), [1, 2, 3, "final.pt"])
    assert answer(cli) == "pass"


def test_nothing_trains(cli):
    state = walk(1)[0]
    write([state | {"bn.running_var": unit(8, seed=n) + 9, "step": n} for n in range(3)])
    assert kind(cli) == "stalled"
    assert "nothing trains" in cli("history", "run").out.splitlines()[-1]
    assert answer(cli, "run", "--frozen", "?") == "pass"
    write([{key: w * 0.99**n for key, w in state.items()} for n in range(3)])
    assert kind(cli) == "stalled"


@pytest.mark.parametrize(
    ("last", "rate", "expected"), [(4, 0.1, "stalled"), (4, 0.0, "pass"), ("final.pt", 0.1, "pass")]
)
def test_training_stops(last, rate, expected, cli):
    states = walk(3)
    states.append(states[2] | {"optimizer": {"param_groups": [{"lr": rate}]}})
    write(states, [1, 2, 3, last])
    assert kind(cli) == expected


@pytest.mark.parametrize(("flips", "expected"), [(10, "pass"), (11, "stalled")])
def test_half_precision_may_fade_out(flips, expected, cli):
    x = unit(1024).astype(ml_dtypes.bfloat16).view("u2")
    codes = [x, x + 1, x + 1 + (np.arange(1024) < flips)]
    write([{"x": each.astype("u2").view(ml_dtypes.bfloat16)} for each in (*codes, codes[2])])
    assert kind(cli) == expected


def masked(values, count, value=-np.inf):
    return np.where(np.arange(values.size).reshape(values.shape) < count, value, values)


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (masked(np.zeros((4, 4)), 1), "pass"),
        (masked(np.zeros((4, 4)), 1, np.inf), "nonfinite"),
        (masked(np.zeros((4, 4)), 16), "nonfinite"),
        (masked(np.zeros(1), 1), "pass"),
        (masked(unit(4, 4), 4), "pass"),
        (masked(unit(4, 4), 3), "nonfinite"),
    ],
)
def test_infinity_from_the_start(tensor, expected, cli):
    write(with_x([tensor] * 3))
    assert kind(cli) == expected


def test_what_trains_is_no_mask(cli):
    write([state | {"a": masked(state["a"], 512)} for state in walk(3)])
    assert answer(cli) == ("step1.pt", "a", "nonfinite")
