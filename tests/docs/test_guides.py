"""The manual's commands give the output that it shows. --tensordiff-update rewrites it."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

PAGES = sorted(path.name for path in ROOT.glob("docs/*.md") if "```console" in path.read_text())
BLOCK = re.compile(r"```(console|toml)\n(?:\$|#) (.*)\n((?:.*\n)*?)```")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides") / "files"
    runpy.run_path(str(ROOT / "examples/guide_files.py"))["write"](folder)
    return folder


def gist(text):
    """The last digits of a float, and so the charts and line breaks, depend on the processor."""
    lines = (
        line
        for line in text.splitlines()
        if not re.search("[░█▁]|first divergence|[+]--|^.{9} [|]", line)
    )
    return re.sub(r"-?\d[\d,]*(\.\d+)?(e-?\d+)?", "0", " ".join(lines)).split()


@pytest.mark.parametrize("page", PAGES)
def test_a_guide_is_true(page, files, cli, request):
    shutil.copytree(files, ".", dirs_exist_ok=True)
    path, updates = ROOT / "docs" / page, request.config.getoption("--tensordiff-update")

    def run(block):
        kind, first_line, shown = block.groups()
        if kind == "toml":
            Path(first_line).write_text(shown)
            return block[0]
        outcome = cli(*shlex.split(first_line)[1:])
        assert outcome.code != 2, outcome.err
        assert updates or gist(outcome.out) == gist(shown)
        return f"```console\n$ {first_line}\n{outcome.out}```"

    text, count = BLOCK.subn(run, path.read_text())
    assert count
    if updates:
        path.write_text(text)
