"""No command passes a change that matters, also after its own advice. Harmless changes pass.

`--faults 50` is the long mode. A failure names its seed.
"""

import re
import zlib

import numpy as np
import pytest

from . import conversions, logged, texts
from .inputs import KINDS

ROUNDS_OF_ADVICE = 4


def trials(which):
    return [
        pytest.param(kind[0], change, id=f"{name}, {change.__name__}")
        for name, kind in (KINDS | conversions.KINDS | logged.KINDS | texts.KINDS).items()
        for change in kind[which]
    ]


@pytest.fixture
def generators(request, tmp_path, monkeypatch):
    """Each comes with a folder of its own."""

    def each():
        for seed in range(request.config.getoption("faults")):
            (tmp_path / str(seed)).mkdir()
            monkeypatch.chdir(tmp_path / str(seed))
            yield seed, np.random.default_rng([seed, zlib.crc32(request.node.name.encode())])

    return each()


def advice(cli, command, shown):
    """The next steps, and a tolerance if one is offered. A finding's rule is no advice: it accepts
    the very change that it names."""
    if shown.code == 2 or command[0] != "compare":
        return []
    steps = [each["args"] for each in cli(*command, "--json").json["suggestions"]]
    offers = re.findall(r"(--(?:int-)?atol) ([\d.e+-]*\d)", shown.words)
    return [arg for args in (*steps, *offers) if args[0] not in command for arg in args]


@pytest.mark.parametrize(("kind", "change"), trials(1))
def test_a_fault_never_passes(cli, generators, kind, change):
    for seed, generator in generators:
        for command in kind(generator, change):
            for _ in range(ROUNDS_OF_ADVICE):
                shown = cli(*command)
                assert shown.code != 0, f"seed {seed}: {command}\n{shown.out}"
                if not (more := advice(cli, command, shown)):
                    break
                command = [*command, *more]


@pytest.mark.parametrize(("kind", "change"), trials(2))
def test_a_harmless_change_passes(cli, generators, kind, change):
    for seed, generator in generators:
        for command in kind(generator, change):
            shown = cli(*command)
            assert shown.code == 0, f"seed {seed}: {command}\n{shown.out}{shown.err}"
