"""Two training logs. `write.py` made those of a real Trainer."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, by_key, compare, config, kinds, placed, save_safetensors

import tensordiff
from tensordiff._base import limits

from .logs import REAL, STEPS, WRITERS, as_events, as_lines, as_state, as_table, loss, rows

LOSS = loss()
LATE = STEPS >= 130


def both(expected, actual, name="loss", **options):
    sides = as_lines("a", rows(**{name: expected})), as_lines("b", rows(**{name: actual}))
    return compare(*sides, **options)


def jitter(size):
    return 1 + size * np.random.default_rng(1).standard_normal(len(STEPS))


@pytest.mark.parametrize("expected", ["whole.json", "whole.tfevents"])
@pytest.mark.parametrize("suffix", ["json", "tfevents"])
def test_a_trainer_that_accumulates_rightly_passes(expected, suffix):
    assert compare(REAL / expected, REAL / f"accumulated.{suffix}").verdict == "pass"


def test_a_trainer_that_does_not_divide_its_loss_has_it_doubled():
    report = compare(REAL / "whole.json", REAL / "undivided.json")
    assert "diverge at step 1," in report.causes[0]
    assert by_key(report)["grad_norm"].findings[0].text.endswith("* 2")
    assert kinds(by_key(report)["loss"]) == ["scaled"]


@pytest.mark.parametrize("suffix", ["json", "tfevents"])
def test_a_trainer_that_loses_its_moments_parts_after_that(suffix):
    # They are lost after step 20, so step 21 moves the weights otherwise, and step 22 sees it.
    report = compare(REAL / f"whole.{suffix}", REAL / f"restarted.{suffix}")
    assert report.verdict == "fail"
    assert "agree up to step 21, and diverge at step 22" in report.causes[0]


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_pairs_with_every_other(write):
    expected = as_lines("expected", rows(loss=LOSS, tokens_per_second=LOSS))
    assert compare(expected, write("same", rows(loss=LOSS, step_time=LOSS))).verdict == "pass"
    report = compare(expected, write("other", rows(loss=LOSS + 0.2 * LATE)))
    assert (by_key(report)["loss"].curve.parts_at, report.verdict) == (130, "fail")


@pytest.mark.parametrize(
    ("actual", "kind", "words"),
    [
        (np.where(LATE, LOSS * 1.5, LOSS), "scaled", "from step 130 on: actual = expected * 1.5"),
        (LOSS - 0.25, "offset", "from step 10 on: actual = expected - 0.25"),
        (np.append(5, LOSS[:-1]), "shifted", "10 steps later"),
        (np.where(LATE, np.nan, LOSS), "nonfinite", "actual is nan at step 130"),
    ],
)
def test_what_holds_after_the_parting_is_the_cause(actual, kind, words):
    (finding,) = by_key(both(LOSS, actual))["loss"].findings
    assert (finding.kind, words in finding.text) == (kind, True)


def test_unrelated_curves_get_no_cause():
    assert not by_key(both(LOSS, LOSS + np.abs(loss(3) - LOSS)))["loss"].findings


@pytest.mark.parametrize(("gap", "verdict"), [(0.9e-4, "pass"), (1.1e-4, "fail")])
def test_the_limit_of_one_step(gap, verdict):
    assert both(LOSS, LOSS * (1 + gap * (STEPS == 200))).verdict == verdict


def test_noise_that_goes_both_ways_is_undecided_and_a_leap_in_it_fails():
    noisy = LOSS * jitter(2e-3)
    assert [each.code for each in both(LOSS, noisy).undecided] == ["curves_drift"]
    assert both(LOSS, noisy, rtol=0.01).verdict == "pass"
    assert both(LOSS, noisy, name="lr").verdict == "fail"
    report = both(LOSS, noisy + 0.5 * LATE)
    assert (report.verdict, report.causes[1][-17:]) == ("fail", "jumps at step 130")


def test_a_rule_gives_one_metric_its_limit():
    rule = config('[[rule]]\nmatch = "loss"\nrtol = 0.1\n')
    assert both(LOSS, LOSS * 1.05, config=rule).verdict == "pass"
    assert by_key(both(LOSS, LOSS + LATE, config=rule))["loss"].curve.parts_at == 130


def test_printed_digits_add_to_the_limit():
    assert both(LOSS, LOSS.round(3)).verdict == "pass"
    assert both(LOSS.round(2), LOSS.round(2)).verdict == "pass"
    assert both(LOSS.round(2), (LOSS + 0.01).round(2)).verdict == "fail"
    assert [each.code for each in both(LOSS, LOSS.round(1)).undecided] == ["too_few_digits"]
    assert both(LOSS, LOSS.round(3), exact=True).verdict == "fail"


@pytest.mark.parametrize("write", [as_lines, as_table])
def test_settings_and_counts_are_exact(write):
    def verdict(expected, actual):
        return compare(write("a", rows(x=expected)), write("b", rows(x=actual))).verdict

    assert verdict([0.001] * 40, [0.002] * 40) == "fail"
    assert verdict(STEPS * 10**6, STEPS * 10**6 + 1) == "fail"
    assert verdict([0.001] * 40, [0.001] * 40) == "pass"


def test_steps_on_one_side_fail_as_keys_do():
    whole, short = as_lines("a", rows(loss=LOSS)), as_lines("b", rows(STEPS[:30], loss=LOSS))
    report = compare(whole, short)
    assert by_key(report)["loss at steps 310 to 400"].status == "missing"
    assert report.coverage.expected == pytest.approx(0.75)
    assert compare(whole, short, allow_missing=True).verdict == "pass"
    assert compare(short, whole, allow_missing=True).verdict == "fail"


def test_lines_pair_by_step_whatever_their_order_and_repeats():
    lines = rows(loss=LOSS)
    expected = as_lines("a", lines)
    assert compare(expected, as_lines("b", [{"event": "start"}, *lines[::-1], lines[3]])).ok
    assert not compare(expected, as_lines("b", [*lines, lines[3] | {"loss": 9.0}])).ok
    assert not compare(expected, as_lines("b", [{"seed": 3}, *lines])).ok


def test_the_steps_that_a_resumed_run_repeats_are_each_judged():
    whole, before = as_lines("a", rows(loss=LOSS)), rows(loss=LOSS)[:25]
    resumed = as_lines("b", before + rows(loss=LOSS * (1 + 1e-6))[20:])
    assert compare(whole, resumed).ok and compare(resumed, whole).ok
    resumed = as_lines("b", before + rows(loss=LOSS * 1.1)[20:])
    assert "agree up to step 200, and diverge at step 210" in compare(whole, resumed).causes[0]


@pytest.mark.parametrize("write", [as_lines, as_state])
def test_a_result_without_a_step_is_judged(write):
    lines = rows(loss=LOSS)
    expected = write("a", [*lines, {"test_accuracy": 0.91234567}])
    assert compare(expected, as_lines("b", [*lines, {"test_accuracy": 0.91234568}])).ok
    assert compare(expected, as_lines("b", [*lines, {"test_accuracy": 0.5}])).verdict == "fail"
    assert compare(expected, as_table("b", lines)).verdict == "fail"


def test_an_error_in_a_log_is_no_remark():
    expected = as_lines("a", lines := rows(loss=LOSS))
    assert compare(expected, as_lines("b", [*lines, {"message": "done"}])).ok
    assert compare(expected, as_lines("b", [*lines, {"error": "no memory"}])).verdict == "fail"


def test_two_runs_that_end_in_nan_are_undecided():
    diverged, skipped = np.where(LATE, np.nan, LOSS), np.where(STEPS == 130, np.nan, LOSS)
    assert [each.code for each in both(diverged, diverged).undecided] == ["nan_in_a_result"]
    assert both(skipped, skipped).ok


@pytest.mark.parametrize(("factor", "verdict"), [(1.09, "pass"), (1.11, "undecided")])
def test_a_curve_that_has_fallen_near_zero_still_counts(factor, verdict):
    fallen = np.where(STEPS > 300, LOSS * 1e-5, LOSS)
    other = np.where(STEPS > 300, fallen * factor, fallen)
    assert (both(fallen, other).verdict, both(fallen, other, atol=1e-4).ok) == (verdict, True)


@pytest.mark.parametrize(
    "name", ["val/memory_recall", "date_f1", "episode_duration", "time/episodes", "attention_time"]
)
def test_a_metric_that_may_be_a_time_is_undecided_if_it_differs(name):
    sides = [as_lines(n, rows(loss=LOSS, **{name: LOSS * k})) for k, n in enumerate("ab", 1)]
    assert [each.code for each in compare(*sides).undecided] == ["may_be_a_time"]
    assert compare(*sides, exclude=[name]).ok and compare(sides[0], sides[0]).ok
    as_text = [as_lines(n, rows(loss=LOSS, **{name: [n] * len(LOSS)})) for n in "ab"]
    assert compare(*as_text).verdict == "undecided"


@pytest.mark.parametrize(
    "name",
    [
        *("train_runtime", "it/s", "step_time_ms", "Wall time", "mfu", "fps", "stepTime", "eta"),
        *("gpu_mem", "grad_sync_time", "timing_s/reward", "attention_ms", "memory/max_active(GiB)"),
    ],
)
def test_times_and_throughput_are_harmless(name):
    sides = [as_lines(n, rows(loss=LOSS, **{name: LOSS * k})) for k, n in enumerate("ab")]
    assert (compare(*sides).verdict, compare(*sides, strict=True).verdict) == ("pass", "fail")


@pytest.mark.parametrize("name", ["time_loss", "ms_ssim", "second_moment", "num_tokens"])
def test_metrics_that_only_sound_like_times_count(name):
    sides = [as_lines(n, rows(loss=LOSS, **{name: LOSS * k})) for k, n in enumerate("ab")]
    assert compare(*sides).verdict == "fail"


def test_a_table_may_have_a_row_for_each_kind_of_line():
    lines = [*rows(loss=LOSS), *rows(STEPS[::10], val_loss=LOSS)]
    assert compare(as_lines("a", lines), as_table("b", lines)).verdict == "pass"


def test_a_trainers_settings_stay_exact():
    state = json.loads((REAL / "whole.json").read_text())
    Path("other.json").write_text(json.dumps(state | {"max_steps": 41}))
    assert by_key(compare(REAL / "whole.json", "other.json"))["max_steps"].failed


def test_in_a_checkpoint_the_state_and_the_events_stay_side_files():
    for folder, run in (("a", "whole"), ("b", "restarted")):
        save_safetensors({"w": np.ones(3, "f4")}, f"{folder}/model.safetensors")
        shutil.copy(REAL / f"{run}.tfevents", f"{folder}/events.out.tfevents.1")
    assert compare("a", "b").verdict == "pass"
    shutil.copy(REAL / "whole.json", "a/trainer_state.json")
    shutil.copy(REAL / "accumulated.json", "b/trainer_state.json")
    report = compare("a", "b")
    assert (report.verdict, [entry.key for entry in report.entries]) == ("fail", ["w"])


def test_the_event_files_of_a_resumed_run_are_one_run():
    lines = rows(loss=LOSS)
    as_events("resumed/runs/monday", lines[:25]), as_events("resumed/runs/monday", lines[20:])
    assert compare(as_events("whole/runs/friday", lines)[:5], "resumed").verdict == "pass"


def test_histograms_and_tensors_in_events_are_judged():
    from torch.utils.tensorboard import SummaryWriter

    for name, (scale, value) in {"a": (1, 1.5), "b": (2, 1.5), "c": (1, 2.5)}.items():
        with SummaryWriter(name) as writer:
            writer.add_histogram("weights", LOSS * scale, 1)
            writer.add_scalar("loss", value, 1, new_style=True)
    assert [compare("a", other).verdict for other in "abc"] == ["pass", "fail", "fail"]


def test_damaged_events_do_not_pass(monkeypatch):
    data = (REAL / "whole.tfevents").read_bytes()
    Path("cut.tfevents").write_bytes(data[:-5])
    assert compare(REAL / "whole.tfevents", "cut.tfevents").verdict == "undecided"
    at = data.index(b"train/loss") + 12
    Path("bad.tfevents").write_bytes(data[:at] + b"\7" + data[at + 1 :])
    with pytest.raises(tensordiff.TensorDiffError, match="damaged"):
        compare(REAL / "whole.tfevents", "bad.tfevents")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(tensordiff.TensorDiffError, match="pip install tensorboard"):
        compare(REAL / "whole.tfevents", "cut.tfevents")


@pytest.mark.parametrize("write", WRITERS)
def test_the_size_limit(write, monkeypatch):
    path = write("a", rows(loss=LOSS))
    monkeypatch.setattr(limits, "LOGGED_NUMBERS", len(LOSS))
    assert compare(path, path).ok
    monkeypatch.setattr(limits, "LOGGED_NUMBERS", len(LOSS) - 1)
    with pytest.raises(tensordiff.TensorDiffError, match="past the limit"):
        compare(path, path)


def test_a_fingerprint_and_plain_arrays_see_the_steps():
    tensordiff.fingerprint(path := as_lines("a", rows(loss=LOSS)), "a.tdfp")
    later = as_lines("b", rows(STEPS + 1, loss=LOSS))
    for expected in ("a.tdfp", {"step": STEPS, "loss": LOSS}):
        assert (compare(expected, path).ok, compare(expected, later).ok) == (True, False)


def test_both_curves_are_drawn(cli):
    import jsonschema

    sides = as_state("a", rows(loss=LOSS)), as_state("b", rows(loss=LOSS + 2 * LATE))
    shown = cli("compare", *sides, "--report", "html=page.html")
    drawn = [line.partition("|")[2] for line in shown.out.splitlines() if " |" in line]
    (marker,) = (line for line in shown.out.splitlines() if "^" in line)
    column = marker.index("^") - 11
    assert {line[column + 2 : column + 3] for line in drawn} >= {"o", "x"}
    assert not set("ox") & set("".join(line[: column - 2] for line in drawn))
    assert max(map(len, shown.out.splitlines())) <= 80
    page = Path("page.html").read_text()
    assert ('class="curve expected"' in page, 'class="curve actual"' in page) == (True, True)
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    jsonschema.validate(cli("compare", *sides, "--json").json, schema)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf, 1e308, -1e-320])
def test_any_curve_can_be_drawn(cli, value):
    sides = as_lines("a", rows(x=[value] * 40)), as_lines("b", rows(x=-LOSS * 1e307))
    for other in sides:
        assert cli("compare", sides[0], other, "--all", "--report", "html=page.html").code != 2


@pytest.mark.parametrize("name", ["checkpoint-{}/pytorch_model.bin", "epoch=0-step={}.ckpt"])
def test_two_folders_of_checkpoints_lead_with_the_step_at_which_they_part(name):
    for run, first_off in (("a", 999), ("b", 100), ("c", 5)):
        for step in (5, 20, 100, 200):
            (path := Path(run, name.format(step))).parent.mkdir(parents=True, exist_ok=True)
            torch.save({"w": torch.ones(3) * step + (step >= first_off), "run": run}, path)
    assert (
        compare("a", "b")
        .causes[0]
        .startswith("the runs agree up to step 20, and diverge at step 100")
    )
    assert "first checkpoint that both have" in compare("a", "c").causes[0]
    assert not compare("a", "a").causes


def test_a_checkpoint_that_lost_tensors_does_not_agree():
    for run, step in itertools.product("ab", (1, 2, 3)):
        state = {"w": torch.ones(3)} | ({} if (run, step) == ("b", 2) else {"m": torch.ones(3)})
        torch.save(state, placed(f"{run}/step{step}.pt"))
    torch.save(state, "a/step0.pt")
    assert compare("a", "b").causes[0].endswith("step 2: in step2, 1 tensor is on one side only")


def test_logs_are_no_checkpoint_of_a_run(cli):
    for step in range(1, 6):
        weights = {"w": np.linspace(1, 2, 64, dtype="f4") + step / 100}
        save_safetensors(weights, f"run/checkpoint-{step}/model.safetensors")
    before = cli("history", "run", "-q")
    for folder in ("run", "run/runs/monday", "run/version_0"):
        shutil.copy(REAL / "whole.tfevents", placed(f"{folder}/events.out.tfevents.1"))
        as_table(f"{folder}/metrics", rows(loss=LOSS))
    as_table("run/checkpoint-2/metrics", rows(loss=LOSS))
    assert cli("history", "run", "-q") == before
