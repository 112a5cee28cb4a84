"""What writers call their files, their ranks, and the parts of a quantized weight."""

from __future__ import annotations

from tensordiff._base.patterns import regex

# Files of these names hold the model itself, so they add nothing to their keys.
MODEL_FILES = ("model", "pytorch_model", "diffusion_pytorch_model")
MODEL_FILES_IN_ARCHIVES = ("model.weights", "model_weights")  # of Keras and NeMo
# The endings of the two files that transformers' model debugger writes.
WHOLE_DEBUG_TREE, DEBUG_TREE_SUMMARY = "_debug_tree_FULL_TENSORS.json", "_debug_tree_SUMMARY.json"

RANK_WORD = regex(r"rank|shard|(\b|_)(tp|mp|pp)(\b|_|\d)|consolidated")
ZERO_RANK = "zero_pp_rank_"
# The metadata in which HuggingFaceStorageWriter says where a rank's pieces belong.
SHARD_OFFSETS = "DCP_SHARDING_INFO"

PART_OF_A_QUANTIZED_WEIGHT = regex(
    r"(weight_packed|weight_scale|_scale_inv|qweight|\.absmax|SCB|qdata|\.scales|_scales|_quantized"
    r"|_packed_params/0/int_repr|_Bnb4)$"
)
SCALE_OF_ACTIVATIONS = regex(
    r"(^|[./])(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?$"
    r"|_activation_scale$"
)
# The usual names of linear layers.
LINEAR_LAYER = regex(r"(_proj|(^|\.)(lm_head|fc\d|dense))$")
MANIFEST = "tensordiff.jsonl"  # of our own recordings
