"""The test that the guide to kernels shows passes, and fails as the guide says."""

import itertools
import re

import pytest
import torch
from helpers import ROOT

GUIDE = (ROOT / "docs/kernels.md").read_text()
CODE, SHOWN = (
    re.search(f"```{kind}\n(.*?)```", GUIDE, re.DOTALL)[1] for kind in ("python", "text")
)
TERM = " - unit * (weighted * unit).mean(-1, keepdim=True)"


def defined_by(code):
    """The guide's test, and the arguments of each of its cases."""
    exec(code, names := {})
    marks = [mark.args for mark in names["test_rms_norm"].pytestmark]
    choices = itertools.product(*(values for _, values in marks))
    cases = [dict(zip((name for name, _ in marks), each, strict=True)) for each in choices]
    assert len(cases) == 9
    return names["test_rms_norm"], cases


def without_figures(text):
    return re.sub(r"-?\d[\d,]*(\.\d+)?(e-?\d+)?", "0", text).split()


def test_the_sound_kernel_passes():
    test, cases = defined_by(CODE)
    for case in cases:
        test(**case)


def test_without_the_term_every_case_fails():
    test, cases = defined_by(CODE.replace(TERM, ""))
    for case in cases:
        with pytest.raises(AssertionError, match=r"first at input\.grad") as failure:
            test(**case)
        if case == {"shape": (16, 1000), "dtype": torch.bfloat16}:
            assert without_figures(str(failure.value)) == without_figures(SHOWN)
