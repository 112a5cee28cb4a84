"""history: all that a checkpoint holds is judged, each thing as what it is."""

import json
from math import inf, nan
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import ROOT, random, save_npz
from history.runs import answer, report, walk, with_nan, write

from tensordiff._history import reading


def beside(name, values):
    write([state | {name: value} for state, value in zip(walk(3), values, strict=True)])


@pytest.mark.parametrize(
    ("name", "values", "fails_at"),
    [
        ("loss", [1.0, 0.5, 900.0], None),
        ("loss", [1.0, 0.5, nan], 3),
        ("val_loss", [inf, inf, inf], 1),
        ("losses", [[1.0], [1.0, nan], [1.0, nan, 0.5]], 2),
        ("metrics/f1", [0.5, nan, 0.5], 2),
        ("loss", [torch.tensor(x) for x in (1.0, 0.0, 900.0)], None),
        ("loss", [torch.tensor(x) for x in (1.0, inf, 1.0)], 2),
        ("best_loss", [inf, inf, 0.5], None),
        ("best_loss", [inf, 0.5, nan], 3),
        ("hyper_parameters/missing", [nan] * 3, None),
        ("scheduler/mode_worse", [inf] * 3, None),
        ("grad_norm", [1.0, inf, nan], None),
        ("callbacks/Saver/best_model_score", [torch.tensor(x) for x in (inf, 9.0, 0.0)], None),
        ("callbacks/Saver/current_score", [torch.tensor(x) for x in (1.0, 1.0, inf)], 3),
        ("optimizer/state/0/exp_avg_sq", [torch.full((2,), inf)] * 3, 1),
    ],
)
def test_numbers(name, values, fails_at, cli):
    beside(name, values)
    assert answer(cli) == ((f"step{fails_at}.pt", name, "nonfinite") if fails_at else "pass")
    assert [entry["key"] for entry in report(cli)["entries"] if entry["is_weight"]] == list("abc")
    assert answer(cli, "run", "--exclude", name) == "pass"


@pytest.mark.parametrize("name", ["callbacks/EMA/w", "loss", "config/w", "loss.weight"])
def test_a_name_does_not_excuse_a_matrix(name, cli):
    beside(name, [random(8, 8), random(8, 8), np.zeros((8, 8), "f4")])
    assert answer(cli) == ("step3.pt", name, "zeroed")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ({"loss": 1.0, "grad_norm": nan}, "pass"),
        ({"loss": nan}, ("checkpoint-2", "trainer_state.json/loss", "nonfinite")),
        ({"eval_loss": inf}, ("checkpoint-2", "trainer_state.json/eval_loss", "nonfinite")),
        ("{", {"side_file_unread"}),
    ],
)
def test_a_trainer_s_log(text, expected, cli):
    write(walk(3), [f"checkpoint-{n}/model.pt" for n in (1, 2, 3)])
    text = text if isinstance(text, str) else json.dumps({"log_history": [{"loss": 2.0}, text]})
    Path("run/checkpoint-2/trainer_state.json").write_text(text)
    assert answer(cli) == expected
    assert answer(cli, "run", "--exclude", "trainer_state.json") == "pass"


def test_a_new_tensor_is_read_and_did_not_move(cli):
    states = walk(3)
    states[2]["head"] = random(4)
    write(states)
    assert cli("history", "run").out.endswith("3 of 4 weights moved; no anomaly\n")
    assert answer(cli, "run", "--frozen", "") == "pass"
    assert answer(cli, "run", "--frozen", "head") == {"too_little_past"}
    assert report(cli, "run", "--frozen", "head")["moved_though_frozen"] == []
    write([*states[:2], with_nan(states[2], "head")])
    assert answer(cli) == ("step3.pt", "head", "nonfinite")


def test_integers(cli):
    beside("batches", [np.array([n]) for n in range(3)])
    assert answer(cli) == "pass"
    beside("qweight", [np.ones((4, 4), "i1")] * 3)
    assert answer(cli) == "pass"
    beside("qweight", [np.full((4, 4), n, "i1") for n in (1, 1, 0)])
    assert answer(cli) == {"codes_changed"}


def test_a_run_without_weights(cli):
    write([{"rng_state": np.full(8, n, "u1")} for n in range(3)])
    assert answer(cli) == {"no_weights"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (1.0, "pass"),
        (nan, ("step2", "copy@rank1", "nonfinite")),
        (1.0001, {"replicas_differ"}),
    ],
)
def test_every_replica(change, expected, cli):
    for step, state in enumerate(walk(3)):
        for file in sorted(ROOT.glob("tests/training/fsdp2_2/model_*")):
            copy = Path(f"run/step{step}/{file.name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            factor = change if (step, file.stem[-1]) == (2, "1") else 1.0
            saved = torch.load(file, weights_only=False)
            torch.save({**saved, "copy": torch.tensor(state["a"]) * factor}, copy)
    assert answer(cli, "run", "--consolidate") == expected


def test_a_key_that_reading_drops_is_undecided(cli, monkeypatch):
    write(walk(3))
    members_of = reading.members_of
    monkeypatch.setattr(reading, "members_of", lambda d: dict(list(members_of(d).items())[1:]))
    assert answer(cli) == {"unaccounted"}


@pytest.mark.parametrize("trains", [True, False])
def test_an_evaluation_s_results_are_no_weights(cli, trains):
    states = walk(4, rate=1e-3 * trains)
    write(
        [
            state | {"val_preds": random(8 + n, 4), "per_class_f1": random(4, seed=n)}
            for n, state in enumerate(states)
        ]
    )
    assert cli("history", "run").code == (0 if trains else 1)


def test_a_first_checkpoint_without_weights_is_no_pass(cli):
    write([{"step": 1}, *(state | {"step": 2 + n} for n, state in enumerate(walk(4)))])
    assert cli("history", "run").code != 0


def test_an_array_without_a_dtype_is_undecided(cli):
    for step, state in enumerate(walk(3), start=1):
        arrays = {key: np.asarray(value) for key, value in state.items()}
        save_npz(arrays | {"a": arrays["a"].astype(ml_dtypes.bfloat16)}, f"run/step{step}.npz")
    assert cli("history", "run").code == 3
    assert cli("history", "run", "--raw", "*=bfloat16").code == 0


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("val_embed", random(8, 8), random(8, 8) + 0.01), ("ids", np.arange(8), np.arange(3))],
)
def test_what_is_frozen_by_name_must_not_change(name, first, last, cli):
    beside(name, [first] * 3)
    assert cli("history", "run", "--frozen", f"{name}*").code == 0
    beside(name, [first, first, last])
    assert cli("history", "run", "--frozen", f"{name}*").code == 1
