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

# These match a name's words, in lower case and with spaces between them.
_SPEED = regex(
    r"\b(wall)?(time|timings?|timers?|timestamp|runtime|duration|elapsed|latency|date|datetime)\b"
    r"|\b(throughput|speed|t?flops|flos|mfu|[fistw]ps|mem|memory|vram|wall|dt)\b"
    r"|^(eta|ts|created at|gpu util(ization)?)$"
)
_UNIT_OF_SPEED = regex(
    r"\b(per|it|iter|tok|tokens|samples|steps) (s|sec|second)\b|\b(ms|secs|seconds|[gm]i?b)$"
    r"|^(timing s|timers?) "
)
# What a logger times or weighs. Any other word may name a task, as in `memory_recall`.
_AROUND_A_SPEED = regex(
    r"\b(train|training|eval|val|valid|validation|test|predict|perf|system|global|step|iter"
    r"|iteration|epoch|batch|data|load|loading|forward|backward|fwd|bwd|optimizer|update|grad|sync"
    r"|save|checkpoint|model|preparation|gpu|cpu|cuda|device|tokens?|samples?|total|remaining"
    r"|relative|clock|start|end|avg|mean|min|max|peak|allocated|reserved|active|used|usage|per"
    r"|s|sec|run|log|current|utc|unix)\b"
)
_QUALITY = regex(r"\b(loss|acc|accuracy|score|error|reward|norm|ppl|mse|mae)\b")
# After one of these, `ms` or `gb` is a language or a country. `f` is what is left of `f1`.
_OF_A_TASK = regex(r"\b(bleu|rouge|chrf|comet|f|em|wer|cer|auc|precision|recall|ndcg|mrr)\b")
# A line of text under such a name is more than a remark.
TROUBLE = regex(r".*(error|exception|traceback).*", re.IGNORECASE)
# Where a run was, and how a Trainer laid it out and saved it. The curves show what came of that.
_OF_THE_TRAINER = regex(
    r"run_(name|id)|host(name)?|pid|"
    r"train_batch_size|save_steps|is_(local|world)_process_zero|stateful_callbacks/TrainerControl/.*"
)
# A schedule is computed and not measured, so no noise moves it.
SCHEDULE = regex(r"(.*[/_-])?(lr|learning[_ -]?rate|epoch)([/_-].*)?", re.IGNORECASE)
LOSS = regex(r"(train[/_])?loss", re.IGNORECASE)
# Any loss that is logged for as long as the run goes on.
LOSS_OF_EACH_STEP = regex(r"(?!eval|val(?!ue)|test|warmup).*loss.*", re.IGNORECASE)
TRAINER_BEST_METRIC = "best_metric"


def is_harmless_metric(key: str) -> bool:
    """Whether it tells when or how fast a step ran, and not what it computed."""
    words = _words_of(key)
    if unit := _UNIT_OF_SPEED.search(words):
        return unit[0].startswith("tim") or not (_QUALITY.search(words) or _OF_A_TASK.search(words))
    is_all_known = not _AROUND_A_SPEED.sub("", _SPEED.sub("", words)).strip()
    return bool((_SPEED.search(words) and is_all_known) or _OF_THE_TRAINER.fullmatch(key))


def may_be_a_time(key: str) -> bool:
    """As `attention_time` is, and `survival_time` is not."""
    words = _words_of(key)
    return bool(_SPEED.search(words)) and not _QUALITY.search(words)


def _words_of(key: str) -> str:
    name = key.removeprefix(LINES_WITHOUT_A_STEP)
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("iB", "ib"))).lower()


def as_in_a_trainers_state(tag: str) -> str:
    """A Trainer writes `loss` to TensorBoard as `train/loss`, and `eval_loss` as `eval/loss`."""
    return re.sub("^(eval|test)/", r"\1_", tag.removeprefix("train/"))
