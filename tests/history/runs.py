"""Small made-up runs, and short ways to ask what `history` makes of them."""

import numpy as np
import torch
from helpers import placed, random, to_torch

RATE = 1e-3


def walk(count, rate=RATE, seed=0):
    """The states of a healthy model of three matrices, each a random walk."""
    state = {key: random(32, 32, seed=100 * seed + n) for n, key in enumerate("abc")}
    states = [state]
    for step in range(1, count):
        noise = np.random.default_rng([seed, step])
        state = {k: w + rate * noise.standard_normal(w.shape, "f4") for k, w in state.items()}
        states.append(state)
    return states


def save(path, state):
    torch.save(_as_torch(state), placed(path))


def _as_torch(value):
    if isinstance(value, dict):
        return {key: _as_torch(child) for key, child in value.items()}
    return to_torch(value) if isinstance(value, np.ndarray) else value


def write(states, names=None, folder="run"):
    """`names` are steps, or names of files."""
    for name, state in zip(names or range(1, len(states) + 1), states, strict=True):
        save(f"{folder}/{name if isinstance(name, str) else f'step{name}.pt'}", state)


def with_nan(state, key="a"):
    return state | {key: state[key] * np.nan}


def report(cli, *args):
    outcome = cli("history", *(args or ["run"]), "--json")
    assert (
        outcome.code == {"pass": 0, "fail": 1, "error": 2, "undecided": 3}[outcome.json["verdict"]]
    )
    return outcome.json


def answer(cli, *args):
    """The first anomaly as (file, key, kind), or the codes of what is undecided, or `pass`."""
    found = report(cli, *args)
    if first := found.get("first_anomaly"):
        return first["checkpoint"].rpartition("/")[2], first["key"], first["kind"]
    if found["verdict"] == "undecided":
        return {each["code"] for each in found["undecided"]}
    return found["verdict"]
