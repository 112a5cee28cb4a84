"""Nulls, counts, comments and names that could take a difference out of the comparison."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import compare
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

from .logs import STEPS, as_lines, as_table, loss, rows

LOSS = loss()


@pytest.mark.parametrize(
    ("is_null", "verdict"),
    [(STEPS >= 390, "undecided"), (STEPS == 400, "pass"), (STEPS % 50 != 10, "pass")],
)
@pytest.mark.parametrize("name", ["loss", "train/lm_loss", "value_loss"])
def test_a_curve_that_turns_null_ends_in_nan(is_null, verdict, name):
    path = as_lines("a", rows(lr=1 / STEPS, **{name: np.where(is_null, None, LOSS)}))
    assert compare(path, path).verdict == verdict


def test_a_metric_of_the_first_steps_may_turn_null():
    path = as_lines("a", rows(loss=LOSS, warmup=np.where(STEPS < 80, LOSS, None)))
    assert compare(path, path).ok


@pytest.mark.parametrize("write", [as_lines, as_table])
def test_a_count_is_exact_in_any_format(write):
    tokens = 100_000 + 4096 * STEPS
    expected = write("a", rows(loss=LOSS, tokens=tokens))
    assert compare(expected, write("b", rows(loss=LOSS, tokens=tokens))).ok
    assert not compare(expected, write("b", rows(loss=LOSS, tokens=tokens + (STEPS == 80)))).ok


@pytest.mark.parametrize(("accuracy", "verdict"), [(0.91, "pass"), (0.12, "undecided")])
def test_the_comments_of_a_table_are_compared(accuracy, verdict):
    for name, figure in ("a", 0.91), ("b", accuracy):
        path = Path(as_table(name, rows(loss=LOSS)))
        path.write_text(path.read_text() + f"# final accuracy: {figure}\n")
    assert compare("a.csv", "b.csv").verdict == verdict


@pytest.mark.parametrize(
    ("name", "is_a_time"), [("bleu_ms", False), ("f1_ms", False), ("attn_ms", True)]
)
def test_ms_may_be_a_language(name, is_a_time):
    sides = (as_lines(str(n), rows(loss=LOSS, **{name: n * LOSS})) for n in (1, 10))
    assert compare(*sides).ok == is_a_time


def test_the_order_within_a_logged_tensor_counts():
    for folder, values in ("a", [0.9, 0.5, 0.1]), ("b", [0.9, 0.5, 0.1]), ("c", [0.1, 0.5, 0.9]):
        value = summary_pb2.Summary.Value(tag="by_class", tensor=make_tensor_proto(values))
        writer = EventFileWriter(folder)
        writer.add_event(event_pb2.Event(step=1, summary=summary_pb2.Summary(value=[value])))
        writer.close()
    assert compare("a", "b").ok
    assert compare("a", "c").verdict == "fail"


def test_the_cause_of_an_allowed_drift_is_no_failure_in_junit(cli):
    drifting = LOSS * (1 + 1e-3 * np.random.default_rng(1).standard_normal(len(STEPS)))
    sides = as_lines("a", rows(loss=LOSS)), as_lines("b", rows(loss=drifting))
    shown = cli("compare", *sides, "--allow-undecided", "--report", "junit=report.xml")
    assert (shown.code, "Likely cause" in shown.out) == (0, True)
    assert ElementTree.parse("report.xml").find(".//failure") is None
