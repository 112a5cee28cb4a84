import json
from typing import NamedTuple

import pytest

from tensordiff._cli.main import main

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=2, help="seeds for each change in tests/faults")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)

    @property
    def words(self):
        """The output without its line breaks, which depend on the width."""
        return " ".join(self.out.split())


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def run(*args):
        capsys.readouterr()
        code = main([str(arg) for arg in args])
        outcome = Outcome(code, *capsys.readouterr())
        assert "internal error" not in outcome.err, outcome.err
        return outcome

    return run
