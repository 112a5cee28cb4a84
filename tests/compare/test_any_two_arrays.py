"""Any two small arrays get a verdict and every report, without a crash or a NumPy warning."""

import numpy as np
import pytest
from helpers import ONNX, numpy_type

from tensordiff._commands.answer import answer
from tensordiff._reports import formats, terminal
from tensordiff._reports.text import as_text

TYPES = [*map(numpy_type, ONNX), *map(np.dtype, ("g", "U3", "S2", "M8[s]", "V2", "i2,f4"))]
SHAPES = [
    (),
    (0,),
    (1,),
    (5,),
    (0, 3),
    (4, 4),
    (3, 6),
    (6, 3),
    (2, 1, 4),
    (2, 2, 2, 2),
    (1, 2, 1, 2, 2),
]
VALUES = [0, 0, 1, -1, 2, 0.1, 3e4, 1e-40, 1e-310, 1.7e308, -3e38, np.nan, np.inf, -np.inf]
CHANGES = [np.copy, np.transpose, np.flip, np.negative, np.ravel, np.zeros_like, lambda x: x + 1]
OPTIONS = [
    {},
    {"exact": True},
    {"trace": True},
    {"max_kl": 1, "logits": "*"},
    {"no_equal_nan": True},
    {"auto_pair": True},
]


def as_type(values, dtype):
    with np.errstate(all="ignore"):
        values = np.asarray(values)
        return (
            values.astype("i2")
            if dtype.kind in "VM" and dtype.type.__module__ == "numpy"
            else values
        ).astype(dtype)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_random_pairs(seed):
    generator = np.random.default_rng(seed)

    def pick(choices):
        return choices[generator.integers(len(choices))]

    for _ in range(60):
        expected, actual, options = {"logits": np.ones(2)}, {"logits": np.ones(2)}, pick(OPTIONS)
        for number in range(4):
            pool, dtype = VALUES[: pick([4, 6, 9, None])], pick(TYPES)
            values = generator.choice(pool, pick(SHAPES))
            other = pick([pick(CHANGES)(values), generator.choice(pool, pick(SHAPES))])
            expected[f"e{number}"] = as_type(values, dtype)
            actual[f"{pick('eea')}{number}"] = as_type(other, pick([dtype, pick(TYPES)]))
        assert answer(expected, expected, {"allow_undecided": True}).ok
        report = answer(expected, actual, options, with_pictures=True)
        has_failed = report.discrepancies or any(entry.failed for entry in report.entries)
        assert report.exit_code in ([1] if has_failed else [0, 3])
        assert all(formats.render(name, report, None) for name in formats.FORMATS)
        for view in (terminal.View(), terminal.View(everything=True), terminal.View(sort="rel-l2")):
            assert f"\n{report.verdict.upper()}" in as_text(terminal.render(report, view))
