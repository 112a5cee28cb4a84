"""What torch and transformers call their wrappers, layers, caches and distributions."""

from __future__ import annotations

# Where torch.compile, checkpointing or offloading, and FSDP keep the module that they wrap.
WRAPPED = frozenset(
    {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"}
)
# The child that holds the modules which compute a parametrized module's weights.
PARAMETRIZATIONS = "parametrizations"
# The files of torch.nn whose layers are each one operation, and the one layer there that is not.
FILES_OF_OPERATIONS = frozenset(
    f"torch.nn.modules.{name}"
    for name in (
        *("activation", "batchnorm", "channelshuffle", "conv", "distance", "dropout", "flatten"),
        *("fold", "instancenorm", "linear", "normalization", "padding", "pixelshuffle"),
        *("pooling", "sparse", "upsampling"),
    )
)
NOT_AN_OPERATION = "MultiheadAttention"

CACHE_CLASS = "Cache"  # how the name of the class, or of a base, ends
# Each in the order of the tuple that transformers once returned for a layer.
CACHE_HALVES = ("self_attention_cache", "cross_attention_cache")
CACHE_LISTS = ("key_cache", "value_cache")
CACHE_LAYER_FIELDS = ("keys", "values")
CACHE_LAYERS = "layers"
# Late releases of transformers return the same cache under a new name.
CACHE_LIBRARY, NEW_CACHE_FIELD, CACHE_FIELD = "transformers.", "cache", "past_key_values"

# Of distributions and transforms: what follows from the rest, or only says how to compute.
DISTRIBUTION_BOOKKEEPING = frozenset(
    {
        *("_batch_shape", "_event_shape", "_validate_args", "_param", "_is_scalar", "_num_events"),
        *("_cache_size", "_cached_x_y", "_capacitance_tril", "_binomial"),
    }
)
SET_LAST_BY_A_DISTRIBUTION = "_batch_shape"  # what follows it among the attributes was cached
CHOLESKY_FACTOR = "_unbroadcasted_scale_tril"  # there whichever matrix was given
UNBROADCAST = "_unbroadcasted"
# A transform caches its inverse there, and an inverse holds the transform.
INVERSE, INVERSE_TRANSFORM = "_inv", "_InverseTransform"
