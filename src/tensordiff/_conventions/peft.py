"""How peft describes an adapter, and how transformers names the weights that it changes."""

from __future__ import annotations

import re

# Settings under which a merge is more than base + scale * B @ A.
NOT_PLAIN_LORA = (
    *("use_dora", "lora_bias", "trainable_token_indices", "use_qalora", "use_bdlora"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config"),
)
# Values of `init_lora_weights`. `pissa_niter_4` counts as `pissa`.
STARTS_THAT_KEEP_THE_BASE = (
    "true",
    "false",
    "none",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
STARTS_THAT_PEFT_CONVERTS = ("pissa", "olora", "corda", "astra", "lora_ga")
STARTS_THAT_CHANGE_THE_BASE = (*STARTS_THAT_PEFT_CONVERTS, "loftq")

# peft names a module as it is in memory, and transformers 5 saves many under their older names.
# These give the two one spelling, in this order.
RESPELLINGS = tuple(
    (re.compile(saved), in_memory)
    for saved, in_memory in (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
        (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
        (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
        (r"\.mlp\.(input_linear|experts\.fc1)\.weight$", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.(output_linear|experts\.fc2)\.weight$", ".mlp.experts.down_proj"),
        (r"\.mlp\.router(\.layer|\.gate)?\.weight$", ".mlp.gate.weight"),
        (r"^embed_out\.", "lm_head."),
        (r"^backbone\.", "model."),
        (r"\bencoder\.layer\.", "layers."),
        (r"\.attention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)\.", r".attention.\1_proj."),
        (r"\.attention\.output\.dense\.", ".attention.o_proj."),
        (r"\.out_proj\.", ".o_proj."),
        (r"(\d)\.(intermediate\.dense|fc1)\.", r"\1.mlp.fc1."),
        (r"(\d)\.(output\.dense|fc2)\.", r"\1.mlp.fc2."),
    )
)
# Modules that only wrap others, which saving adds, drops or moves. Each set is tried in turn.
WRAPPERS = (
    frozenset({"model"}),
    frozenset({"model", "vision_model"}),
    frozenset({"model", "language_model", "thinker"}),
    frozenset({"model", "language_model", "thinker", "vision_model", "text_model"}),
)

# The parameters that hold all experts, in the order in which their module makes them and peft
# wraps them. Each has the modules of one expert under which transformers saves its rows.
EXPERT_PARAMETERS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
MARK_OF_TRANSPOSED_EXPERTS = "gate_up_proj_bias"  # experts that have it are [expert, in, out]

HEAD = "lm_head.weight"
TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embeddings)\.weight$"
)
CLASS_WITH_A_HEAD = re.compile(r"(ForCausalLM|LMHeadModel)$")


def is_head(name: str) -> bool:
    return f".{name}".endswith(f".{HEAD}")


def may_be_tied(name: str) -> bool:
    return is_head(name) or bool(TOKEN_EMBEDDING.search(name))
