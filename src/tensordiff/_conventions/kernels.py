"""How Keras and Flax lay out a layer's tensors, and what torch calls them."""

from __future__ import annotations

import re
from enum import Enum


class Layout(Enum):
    """The stored axes. Each value is how a report tells of the way to torch's order."""

    AS_IN_TORCH = "in torch's layout"
    DENSE = "from [in, out]"
    CONV = "from [*window, in, out]"
    # Flax's ConvTranspose does not mirror its window, as torch's and Keras's do.
    UNMIRRORED = "from [*window, in, out], mirrored"
    DEPTHWISE = "from [*window, in, multiplier]"
    TO_HEADS = "from [in, heads, size]"
    FROM_HEADS = "from [heads, size, out]"
    BIAS = "as a vector"


# The keys that show a side to be in torch's layouts, if they hold a matrix or a kernel.
TORCH_WEIGHT = re.compile(r"(^|[./])(weight|in_proj_weight|weight_[ih]h(_l\d+)?)$")
# transformers' Conv1D is a dense layer that is stored as [in, out]. Under this name it is
# [n, 3 * n], and a Linear is [3 * n, n].
FUSED_QKV_OF_A_CONV1D = "c_attn.weight"
RUNNING_MEAN = "running_mean"
BATCH_COUNTER = "num_batches_tracked"  # only torch keeps one

# The children of an attention layer: query, key, value and output.
ATTENTIONS = (
    ("query", "key", "value", "out"),  # Flax
    ("query_dense", "key_dense", "value_dense", "output_dense"),  # Keras
    ("_query_dense", "_key_dense", "_value_dense", "_output_dense"),
)
# torch's MultiheadAttention has the first three in one tensor, and the last as a child.
TORCH_QKV = {"weight": "in_proj_weight", "bias": "in_proj_bias"}
TORCH_ATTENTION_OUTPUT = "out_proj"

TORCH_RECURRENT = re.compile(
    r"(?P<module>.*?)(?P<name>(weight|bias)_[ih]h)(_l(?P<layer>\d+))?(?P<direction>_reverse|)"
)
GATES_OF_A_GRU = 3  # an LSTM has 4, and a plain RNN has 1
