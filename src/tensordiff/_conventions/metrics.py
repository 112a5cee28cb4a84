"""What trainers and loggers call the columns of their logs."""

from __future__ import annotations

import re

from tensordiff._base.patterns import regex

# In lower case, the best first. Weights & Biases counts its own `_step` beside the trainer's.
STEP_COLUMNS = (
    *("step", "global_step", "train/global_step", "trainer/global_step", "steps", "current_steps"),
    *("iteration", "iter", "iter_num", "_step", "epoch"),
)
EVENT_FILE = regex(r"(.*[./])?tfevents(\.[^/]*)?")
LINES_WITHOUT_A_STEP = "lines without a step"

_SPEED = regex(
    r"\b(wall)?(time|timing|timer|timestamp|runtime|duration|elapsed|latency|date|datetime)\b"
    r"|\b(throughput|t?flops|flos|mfu|tps|wps|memory)\b"
    r"|\b(per|it|tok|tokens|samples|steps) (s|sec|second)\b|\b(ms|secs|seconds|dt)$"
)
_QUALITY = regex(r"\b(loss|acc|accuracy|score|error|reward|norm|ppl|mse|mae|mean|std|grad)\b")
# Where a run was, and how a Trainer laid it out and saved it. The curves show what came of that.
_OF_THE_TRAINER = regex(
    r"run_(name|id)|host(name)?|pid|"
    r"train_batch_size|save_steps|is_(local|world)_process_zero|stateful_callbacks/TrainerControl/.*"
)
# A schedule is computed and not measured, so no noise moves it.
SCHEDULE = regex(r"(.*[/_-])?(lr|learning[_ -]?rate|epoch)([/_-].*)?", re.IGNORECASE)
LOSS = regex(r"(train[/_])?loss", re.IGNORECASE)
TRAINER_BEST_METRIC = "best_metric"


def is_harmless_metric(key: str) -> bool:
    """Whether it tells when or how fast a step ran, and not what it computed."""
    words = " ".join(re.findall("[a-z]+", key.lower()))
    is_speed = _SPEED.search(words) and not _QUALITY.search(words)
    return bool(is_speed or _OF_THE_TRAINER.fullmatch(key))


def as_in_a_trainers_state(tag: str) -> str:
    """A Trainer writes `loss` to TensorBoard as `train/loss`, and `eval_loss` as `eval/loss`."""
    return re.sub("^(eval|test)/", r"\1_", tag.removeprefix("train/"))
