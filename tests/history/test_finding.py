"""history: every checkpoint in a run's folder is read, in the order of the run."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import placed, random, save_safetensors
from history.runs import answer, report, save, walk, with_nan, write

from tensordiff._history import families
from tensordiff._history.names import grouped, training_steps


def names_in(found):
    return [name.rpartition("/")[2] for name in found["checkpoints"]]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["checkpoint-9", "checkpoint-10", "checkpoint-500"], [9, 10, 500]),
        (["epoch=0-step=24.ckpt", "epoch=0-step=48.ckpt", "epoch=1-step=96.ckpt"], [24, 48, 96]),
        (["epoch=1-val_loss=0.9.ckpt", "epoch=3-val_loss=0.925.ckpt"], [1, 3]),
        (["val_loss=0.9-epoch=1.ckpt", "val_loss=-0.2-epoch=2.ckpt"], [1, 2]),
        (["epoch=1-loss=1e-05.ckpt", "epoch=2-loss=nan.ckpt"], [1, 2]),
        (["weights.01-0.93.h5", "weights.02-0.95.h5"], [1, 2]),
        (["acc91_model_5.pt", "acc12_model_7.pt"], [5, 7]),
        (["resnet50_100.pt", "resnet50_300.pt"], [100, 300]),
        (["epoch1_step90.pt", "epoch2_step10.pt"], [1, 2]),
        (["model_100_9f3a7c1.pt", "model_200_0b11d2e.pt"], [100, 200]),
        (["model-v1.pt", "model-v2.pt"], [1, 2]),
    ],
)
def test_the_steps_in_names(names, steps):
    assert grouped(reversed(names)) == [names]
    assert training_steps(names) == steps


@pytest.mark.parametrize(
    "pattern", ["ema_0.9{}_{}.pt", "seed{}_step{}.pt", "rank{}_{}.pt", "x-v{}-step{}.ckpt"]
)
def test_a_number_that_is_no_step_tells_families_apart(pattern):
    expected = [[pattern.format(own, step) for step in (10, 20)] for own in (1, 2)]
    assert grouped(name for names in expected for name in names) == expected


@pytest.mark.parametrize("name", ["final.pt", "last.ckpt", "model_final.pt", "latest/model.pt"])
def test_the_last_checkpoint_has_no_number(name, cli):
    states = walk(4)
    write(states, [1, 2, 3, name])
    assert (answer(cli), names_in(report(cli))[-1]) == ("pass", name.partition("/")[0])
    save(f"run/{name}", with_nan(states[3]))
    assert answer(cli) == (name.partition("/")[0], "a", "nonfinite")
    save(f"run/{name}", states[0])
    assert answer(cli)[2] == "fell_back"


def test_the_first_checkpoint_has_no_number(cli):
    write(walk(3), ["init.pt", 1, 2])
    assert (answer(cli), names_in(report(cli))) == ("pass", ["init.pt", "step1.pt", "step2.pt"])


def test_a_final_model_saved_without_its_wrapper(cli):
    states = walk(4)
    write([{"ema": states[0] | state, "model": state} for state in states[:3]])
    save("run/final.pt", states[3])
    assert answer(cli) == "pass"
    save("run/final.pt", {"a": states[3]["a"], "b": states[3]["b"]})
    assert answer(cli) == ("final.pt", "model/c", "lost")


def test_a_last_checkpoint_says_itself_how_far_it_is(cli):
    states = walk(3)
    states.append({key: w + 0.05 * random(32, 32, seed=7) for key, w in states[2].items()})
    for last, expected in ((40, "pass"), (4, "fail")):
        counted = [s | {"global_step": n} for s, n in zip(states, (1, 2, 3, last), strict=True)]
        write(counted, [1, 2, 3, "last.ckpt"])
        assert report(cli)["verdict"] == expected


def trainer_run(final, best=None):
    for step, state in enumerate(walk(4), start=1):
        save_safetensors(state, f"run/checkpoint-{step}/model.safetensors")
        document = {"global_step": step, "best_model_checkpoint": best}
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text(json.dumps(document))
    save_safetensors(final, "run/model.safetensors")
    for name in ("config.json", "tokenizer.model", "README.md", "runs/x/events.out.tfevents.1.h"):
        Path(placed(f"run/{name}")).write_text("{}")


def test_a_trainer_s_final_model(cli):
    trainer_run(walk(4)[3])
    assert (answer(cli), report(cli)["checkpoints"][-1]) == ("pass", "run")
    trainer_run(with_nan(walk(4)[3]))
    assert answer(cli) == ("run", "a", "nonfinite")
    assert cli("history", "run").out.endswith("first anomaly at the final model\n")


@pytest.mark.parametrize(("best", "passes"), [(2, True), (3, False), (None, False)])
def test_a_final_model_may_be_the_best_that_the_trainer_names(best, passes, cli):
    trainer_run(walk(4)[1], best and f"/elsewhere/checkpoint-{best}")
    assert answer(cli) == ("pass" if passes else ("run", "a", "fell_back"))


def test_a_step_in_the_names_within_a_checkpoint(cli):
    trainer_run(walk(4)[3])
    for step, state in enumerate(walk(4), start=1):
        save(f"run/checkpoint-{step}/global_step{step}/states.pt", state)
    assert answer(cli) == "pass"
    save("run/checkpoint-3/global_step3/states.pt", with_nan(walk(4)[2]))
    assert answer(cli) == ("checkpoint-3", "global_step*/states/a", "nonfinite")


@pytest.mark.parametrize("spoilt", ["ema_3.pt", "model_3.pt", "ema_final.pt", "final.pt"])
def test_every_family_is_read(spoilt, cli):
    model, average = walk(4), walk(4, seed=1)
    write(model, ["model_1.pt", "model_2.pt", "model_3.pt", "final.pt"])
    write(average, ["ema_1.pt", "ema_2.pt", "ema_3.pt", "ema_final.pt"])
    found = report(cli)
    assert (found["verdict"], names_in(found)[-1]) == ("pass", "final.pt")
    assert [names_in(other)[-1] for other in found["other_families"]] == ["ema_final.pt"]
    save(f"run/{spoilt}", with_nan(model[2]))
    assert answer(cli) == (spoilt, "a", "nonfinite")


def test_the_optimizer_s_own_files_are_checked_for_nan_only(cli):
    write(walk(3))
    moments = [{"m": random(8, 8, seed=n) * 100**n} for n in range(3)]
    write(moments, [f"optimizer_{n}.pt" for n in range(3)])
    assert answer(cli) == answer(cli, "run", "--include", "a") == "pass"
    save("run/optimizer_2.pt", with_nan(moments[2], "m"))
    assert answer(cli) == ("optimizer_2.pt", "m", "nonfinite")


def test_runs_in_folders_below(cli):
    for version in (0, 1):
        write(walk(3, seed=version), folder=f"run/logs/version_{version}/checkpoints")
    assert answer(cli) == "pass"
    save("run/logs/version_1/checkpoints/step2.pt", with_nan(walk(2, seed=1)[1]))
    assert answer(cli) == ("step2.pt", "a", "nonfinite")


def test_a_checkpoint_of_no_known_place_is_held_against_the_nearest(cli):
    states = walk(6)
    write([states[n] for n in (0, 1, 3, 5)])
    for best, expected in (
        (states[0], "pass"),
        (states[2], "pass"),
        (with_nan(states[2]), ("best.pt", "a", "nonfinite")),
        (states[2] | {"a": states[2]["a"] * 0}, ("best.pt", "a", "zeroed")),
        (states[2] | {"a": states[2]["a"] * 1.1}, {"too_little_past"}),
    ):
        save("run/best.pt", best)
        assert answer(cli) == expected


METRICS = ["model-0.93.pt", "model-0.5.pt", "model-0.951.pt", "model-0.93-v1.pt"]


def test_names_with_a_metric_alone_go_by_the_step_within(cli):
    write([state | {"step": n} for n, state in enumerate(walk(4))], METRICS)
    assert (answer(cli), names_in(report(cli))) == ("pass", METRICS)


def test_or_else_by_their_time_if_that_differs(cli):
    write(walk(4), METRICS)
    for second, name in enumerate(METRICS):
        os.utime(f"run/{name}", (second, second))
    assert (answer(cli), names_in(report(cli))) == ("pass", METRICS)
    os.utime(f"run/{METRICS[1]}", (0, 0))
    assert answer(cli) == {"order_unknown"}


def test_a_metric_is_no_gap_that_excuses_a_jump(cli):
    states = walk(4)
    states[3]["a"] = states[3]["a"] * 1.05
    write(states, [f"epoch={n}-loss={x}.ckpt" for n, x in enumerate((0.1, 0.2, 0.3, 0.9999))])
    assert answer(cli)[1:] == ("a", "jump")


@pytest.mark.parametrize("name", ["step2/w.dat", "w.dat", "step4", "x.tflite", "weights.txt"])
def test_an_unknown_file_may_hold_weights(name, cli):
    write(walk(3), [f"step{n}/model.pt" for n in (1, 2, 3)])
    random(64).tofile(f"run/{name}")
    assert answer(cli) == {"not_a_checkpoint"}
    assert answer(cli, "run", "--include", "a") == {"not_a_checkpoint"}
    shown = cli("history", "run", "--exclude", name)
    assert (shown.code, "Left out, files not selected (1)" in shown.words) == (0, True)


def test_configs_logs_and_markers_hold_none(cli):
    write(walk(3), [f"step{n}/model.pt" for n in (1, 2, 3)])
    for name in ("step1/vocab.txt", "step2/DONE", "log_1.txt", "log_2.txt", "wandb/r/run-1.wandb"):
        Path(placed(f"run/{name}")).write_text("text\n")
    assert answer(cli) == "pass"


def test_the_advice_for_unknown_files_works(cli):
    for step, state in enumerate(walk(3)):
        state["a"].tofile(placed(f"run/step{step}/weights.dat"))
    assert "--raw weights.dat=DTYPE" in cli("history", "run").words
    assert answer(cli, "run", "--raw", "weights.dat=float32") == "pass"


def test_weights_that_no_other_checkpoint_has(cli):
    write(walk(3))
    save("run/teacher.pt", {"other": random(4, 4)})
    assert answer(cli) == {"not_a_checkpoint"}
    save("run/teacher.pt", {"other": random(4, 4) * np.nan})
    assert answer(cli) == ("teacher.pt", "other", "nonfinite")


def test_a_checkpoint_that_the_search_drops_is_undecided(cli, monkeypatch):
    write(walk(4), [1, 2, 3, "final.pt"])
    monkeypatch.setattr(families, "_joined", lambda single, homes: True)
    assert answer(cli) == {"unaccounted"}


def test_a_damaged_checkpoint_is_trouble(cli):
    write(walk(4))
    os.truncate("run/step3.pt", 100)
    assert (answer(cli), answer(cli, "run", "--exclude", "step3.pt")) == ("error", "pass")


def test_checkpoints_that_are_given_keep_their_order(cli):
    write(walk(3), [9, 10, 11])
    found = report(cli, "run/step10.pt", "run/step11.pt", "run/step9.pt")
    assert names_in(found) == ["step10.pt", "step11.pt", "step9.pt"]
    assert "not the order of their step numbers" in found["warnings"][0]
