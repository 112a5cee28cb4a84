"""What optimizers and trainers call their state."""

from __future__ import annotations

from tensordiff._base.patterns import regex

# torch keeps a parameter's state under `state/NUMBER`, and the numbers in `param_groups`.
PARAMETER_STATE = regex(r"((?:.*/)?)state/(\d+)/[^/]+")
GROUP_MEMBERS = regex(r"((?:.*/)?)param_groups/\d+/params")
GROUPS = "param_groups/"
LEARNING_RATE = regex(r"(.*/)?param_groups/\d+/lr")
FIRST_MOMENTS = ("exp_avg", "momentum_buffer")
MOMENT = regex(r".*/(exp_avg(_sq)?|momentum_buffer|max_exp_avg_sq)")
OPTIMIZER_STEP = regex(r"(.*/)?(state|optimizer)/.+/step")
RUN_STEP = regex(r"(.*/)?((global_|completed_)?steps?|iter(ation|_num)?|last_epoch)")
# Counters on which all ranks of one checkpoint agree.
SHARED_COUNTER = regex(r"(^|/)(global_)?(steps?|iteration|epoch|last_epoch|_step_count)$")
RANDOM_STATE = regex(r"(.*[/_])?(rng|random)[^/]*(/.*)?")
NOT_OF_THE_MODEL = regex(r"(^|/)(optim|extra_state|rng|lr_sched)")
WORKING_COPIES = "half-precision copies of ZeRO's masters"  # ZeRO 3 saves none

_OPTIMIZER_BRANCH = regex(r"(.*/)?(optim(izer)?|opt_state)/")


def is_optimizer_state(key: str) -> bool:
    is_known_field = MOMENT.fullmatch(key) or PARAMETER_STATE.fullmatch(key)
    return bool(is_known_field or _OPTIMIZER_BRANCH.match(key))
