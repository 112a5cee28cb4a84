"""history: the verdict, and that every report tells every problem."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
from history.runs import answer, report, save, walk, with_nan, write


def test_two_checkpoints_are_undecided(cli):
    write(walk(2))
    found, shown = report(cli), cli("history", "run")
    assert (found["ok"], found["schema_version"], answer(cli)) == (False, 1, {"too_little_past"})
    assert shown.out.endswith("3 of 3 weights moved; too few checkpoints to judge a jump\n")
    assert "--allow-undecided" not in shown.out
    write(walk(3))
    assert answer(cli) == "pass"


def test_allow_undecided_changes_only_the_exit_code(cli):
    write(walk(2))
    allowed = cli("history", "run", "--allow-undecided")
    assert (allowed.code, allowed.out) == (0, cli("history", "run").out)
    assert cli("history", "run", "--allow-undecided", "--json").json["verdict"] == "undecided"
    save("run/step2.pt", with_nan(walk(2)[1]))
    assert cli("history", "run", "--allow-undecided").code == 1


@pytest.mark.parametrize(("scale", "expected"), [(1.49, "pass"), (1.51, {"too_little_past"})])
def test_the_gate_needs_no_past_unless_a_weight_stands_out(scale, expected, cli):
    base, tuned = walk(2, rate=1e-3)
    write([base | {"d": base["a"]}, tuned | {"a": base["a"] * scale, "d": base["a"]}])
    assert answer(cli, "run/step1.pt", "run/step2.pt", "--frozen", "d") == expected


def test_it_says_what_was_left_out(cli):
    write([with_nan(state) for state in walk(3)])
    shown = cli("history", "run", "--exclude", "a", "--report", "html=h.html")
    assert (shown.code, "Left out, not selected (1): a." in shown.words) == (0, True)
    assert "Left out, not selected (1): a." in Path("h.html").read_text()
    assert report(cli, "run", "--include", "b")["left_out"] == {"not selected": 2}
    assert answer(cli, "run", "--include", "x") == "error"


def test_every_problem_is_in_every_report(cli):
    states = [state | {"d": walk(1)[0]["a"]} for state in walk(5)]
    states[2] = with_nan(states[2])
    states[4]["b"] = np.zeros((32, 32), "f4")
    write(states)
    write([*walk(2), with_nan(walk(3)[2], "c")], [f"ema_{n}.pt" for n in (1, 2, 4)])
    Path("run/x.dat").write_bytes(b"\1\2")
    shown = cli("history", "run", "--frozen", "", "--report", "html=h.html")
    page = html.unescape(Path("h.html").read_text())
    for text in (
        *("First anomaly, at run/step3.pt", "Also at run/ema_4.pt", "Also at run/step5.pt"),
        *("a has NaN", "c has NaN", "b was set to zero", "Not frozen, but never moved (1)"),
        "run/x.dat: not in a known format",
    ):
        assert text in shown.words
        assert text in page
    assert shown.out.splitlines()[-1].endswith(
        "first anomaly at step3.pt; 1 weight should have moved and did not;"
        " files that may hold weights were not read"
    )
    rows = json.loads(re.search(r'id="rows">(.*?)</script>', page)[1])
    assert {row[2] for row in rows if row[5]} == {"a", "b", "d", "ema_*.pt: c"}
    assert [each["key"] for each in report(cli)["anomalies"]] == ["a", "c", "b"]
