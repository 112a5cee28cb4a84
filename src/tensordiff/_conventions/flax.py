"""What Flax's layers call their variables, in linen and in nnx."""

from __future__ import annotations

import re

# nnx saves each variable as a box with one value.
VARIABLE = re.compile(
    r"(?P<module>(.*[./])?)(?P<name>kernel|embedding|scale|bias|mean|var)([./]+(raw_)?value)?"
)
TORCH_NAMES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# linen keeps a batch norm's statistics in a tree of their own, beside that of the parameters.
STATISTICS = re.compile(r"(?<![^./])batch_stats(?=[./])")
PARAMETERS = "params"
RANDOM_STATE = re.compile(r"(.*[./])?rngs([./]\w+)?[./](count|key)([./]+(raw_)?value)?")
TRANSPOSED_CONV = re.compile(r"(.*[./])?ConvTranspose_\d+[./]")  # as linen names one
