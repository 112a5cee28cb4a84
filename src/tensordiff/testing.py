"""Assertions for test suites."""

from __future__ import annotations

import warnings
from typing import Any, Unpack

from ._api.functions import compare
from ._base.errors import TensorDiffWarning
from ._base.phrases import some
from ._options.keywords import Keywords
from ._reports import summary, terminal
from ._reports.text import as_text

__all__ = ["assert_close"]


def assert_close(actual: Any, expected: Any, **options: Unpack[Keywords]) -> None:
    """Raise AssertionError, with the command line's report, unless `compare` passes.

    The order of the arguments is that of `torch.testing.assert_close`. Trouble, such as an
    unreadable file, raises TensorDiffError. What limits a pass is a TensorDiffWarning.
    """
    __tracebackhide__ = True
    report = compare(expected=expected, actual=actual, **options)
    if not report.ok:
        hint = "Here a flag is a keyword: --allow-missing is allow_missing=True.\n"
        text = as_text(terminal.render(report, terminal.View()))
        lead = "tensors differ" if report.verdict == "fail" else "the comparison is undecided"
        raise AssertionError(f"{lead}\n{hint if report.suggestions else ''}{text}")
    texts = [*summary.cautions(report), *dict.fromkeys(each.text for each in report.undecided)]
    if tiny := [e.key for e in report.entries if any(f.kind == "below_atol" for f in e.findings)]:
        texts.append(f"these pass only because their values are below atol: {some(tiny)}")
    for text in texts:
        warnings.warn(text, TensorDiffWarning, stacklevel=2)
