"""A long report gives up its asides before its problems, and a short one keeps both."""

import numpy as np
import pytest
from helpers import compare, random

import tensordiff

SCREEN = 24


def faulty(count):
    """Each tensor has a cause of its own, and so a rule of its own."""
    expected = {name: random(24, 24, seed=seed) for seed, name in enumerate("abcdef")}
    changes = [np.transpose, np.flipud, lambda w: w * 2, lambda w: w + 1, np.fliplr][:count]
    actual = {key: change(expected[key]) for key, change in zip(expected, changes, strict=False)}
    return expected, expected | actual


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_several_causes_fit_one_screen(count):
    report = compare(*faulty(count))
    text = str(report)
    assert len(text.splitlines()) <= SCREEN
    assert text.count("[[rule]]") == (count if count <= 2 else 1)
    causes = [finding.text for entry in report.entries for finding in entry.findings]
    assert len(causes) == count and all(cause in " ".join(text.split()) for cause in causes)


@pytest.mark.parametrize("has_more_to_say", [False, True])
def test_a_trace_gives_up_its_chart_before_a_problem(has_more_to_say):
    for side in ("e", "a"):
        for layer in range(8):
            value = random(8, 32, seed=layer) * (1 + (side == "a") * (0.5 if layer > 4 else 1e-7))
            tensordiff.dump(value, side, name=f"layers.{layer}.output")
        if has_more_to_say:
            for name in ("first", "second", "third"):
                tensordiff.dump(random(2, len(name)), side, name=f"{name}_of_{side}")
    text = str(compare("e", "a", trace=True, no_explain=True))
    assert "First divergence: layers.5.output" in text
    assert ("first_of_e" in text, "against depth" in text) == (has_more_to_say, not has_more_to_say)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda w: w.astype(np.float64), "FAIL: 1 different (in dtype)"),
        (lambda w: w[:3], "FAIL: 1 different (in shape); judged 0% of the elements"),
        (lambda w: w.astype(np.float64) + 1, "FAIL: 1 different"),
    ],
)
def test_the_verdict_line_says_when_the_values_are_not_what_fails(change, verdict):
    weight = random(4, 4)
    assert str(compare({"w": weight}, {"w": change(weight)})).splitlines()[-1] == verdict
