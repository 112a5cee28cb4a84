"""What trainers call their checkpoints, and what they keep in and beside them."""

from __future__ import annotations

from tensordiff._base.patterns import regex

# The word before a number in a checkpoint's name says what the number is.
STEP_WORDS = (
    "step",
    "steps",
    "iter",
    "iters",
    "iteration",
    "it",
    "update",
    "updates",
    "batch",
    "ba",
)
EPOCH_WORDS = ("epoch", "epochs", "ep")
PART_WORDS = ("rank", "shard", "of", "size", "tp", "pp", "mp")  # as in `world_size_2_rank_0`
VERSION_WORD = "v"  # Lightning appends `-v1` to a name that is taken
_METRICS = (
    "loss(es)?|acc|accuracy|score|metrics?|error|reward"
    "|wer|cer|bleu|ppl|perplexity|auc|iou|fid|psnr"
)
METRIC_WORD = regex(rf"(val|valid|eval|test|train|best)?({_METRICS})")

# The words of a name without a step say where in the run it belongs, in this order.
FIRST_WORDS = ("init", "initial", "start")
LAST_WORDS = ("last", "latest", "final")
BEST_WORD = "best"
AVERAGE_WORDS = ("ema", "swa", "averaged", "avg")  # also in keys
CHECKPOINTS_FOLDER = "checkpoints"
CHECKPOINT_WORDS = ("checkpoint", "ckpt")

# Files that hold no weights, beside those of `harmless` and `configs.FOR_LOADING`.
LOG_FILE = regex(r".*\.(wandb|gif|mp4|wav|ipynb|lock|pid|md5|sha256|patch|diff|gin)")
# Text is harmless unless its name says otherwise.
WEIGHTS_AS_TEXT = regex(r"(model_)?(weights?|state_dict)([_.-]?\d+)?\.(txt|csv|tsv|json)")

# A Trainer's own file, and its fields.
TRAINER_STATE = "trainer_state.json"
TRAINER_LOG = "log_history"
TRAINER_STEP = "global_step"
TRAINER_BEST = "best_model_checkpoint"  # `load_best_model_at_end` makes it the final model
# The keys under which a checkpoint says how far the run has come, the finest first.
PROGRESS_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num", "iter", "epoch")

# A file's name, less its numbers, or the first parts of a key.
OPTIMIZER_FILE = regex(r"opt|optim|optimizer")
OPTIMIZER_STATE = regex(r"(.*/)?(opt|optim\w*)(/\d+)?/(state|param_groups)/.*")
# What DeepSpeed and FSDP add to a Trainer's checkpoint, and not to its final model.
COPY_FOR_RESUMING = regex(r"(global_step\*|pytorch_model_fsdp(_\d+)?)/.*")
_BOOKKEEPING = (
    r"(lr_)?schedulers?|(amp_|grad_|loss_)?scaler|(\w+_)?(rng|random)_states?|loops|MixedPrecision"
)
BOOKKEEPING_FILE = regex(_BOOKKEEPING)
BOOKKEEPING = regex(rf"(.*/)?({_BOOKKEEPING})(_\d+|_state|_state_dict)?(/.*)?")
SETTING = regex(r"(.*/)?((\w+_)?hyper_parameters|hparams|(\w+_)?args|config|cfg)(/.*)?")
# The start of a key that an export of the weights leaves behind.
STATE_OF_A_RUN = regex(
    rf"(opt|optim\w*|callbacks|hyper_parameters|(\w+_)?args|{_BOOKKEEPING})"
    r"(_\d+|_states?|_state_dict)?(/|$)|(epoch|global_step|step|iteration)$"
)
CALLBACK = regex(r"callbacks/.*")  # Lightning's; only one that averages holds weights

# The last part of a key. A module's own tensors have a dot in theirs.
_PROGRESS = r"(global_)?steps?|epoch|iter|iteration|lr|learning_rate|time|norm"
FIGURE = regex(rf"(\w+_)?({_METRICS})(_\w+)?|(\w+_)?({_PROGRESS})|best(_\w+)?")
# What an evaluation gave, under a key at the top of a checkpoint.
EVALUATION = regex(r"(val|valid|validation|eval|test|per_class|confusion)_\w+")
# Lightning saves a monitored NaN as an infinite `current_score`.
LOSS = regex(r"(\w+_)?loss(es)?(_history)?|current_score")
BEST_SO_FAR = regex(r"(\w+_)?(best|min|max|lowest)(_\w+)?")  # it starts at infinity
GRADIENT_NORM = regex(r"(\w+_)?grad_norm")  # not finite in each step that float16 skips

# Tensors that follow the data, and that no optimizer moves: those of batch norm in torch, Flax
# and Keras, and the vectors of spectral norm.
STATISTIC = regex(
    r"(.*[./])?((running|moving)_(mean|var|variance)(:0)?|weight_u|_[uv])"
    r"|(.*/)?batch_stats/.*"
)
OBSERVED_RANGE = regex(r".*\.(min|max)_val")  # of torch's observers; it starts at infinity
