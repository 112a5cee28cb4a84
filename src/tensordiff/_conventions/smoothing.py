"""Which matrices read which norm or rows, for the factors of AWQ and SmoothQuant."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from tensordiff._base.patterns import regex

from .modules import FUSED_GATE_AND_UP, FUSED_QKV, GATE_AND_UP, QKV, QUERIES

Block = Literal["attention", "mlp"]

_NORM = regex(r"norm|(^|_)ln(_|\d|$)", re.IGNORECASE)
_ATTENTION = regex(r"att(n|ention)|(^|\.)(to_|w)?[qkv]+(_proj)?(\.|$)", re.IGNORECASE)
_MLP = regex(
    r"mlp|ffn|intermediate|feed_forward|moe|expert|router" r"|(^|\.)(fc\d|gate|up|w[13])(_|\.|$)"
)
_EMBEDDING = regex(r"embed(?!_out)|^w[tp]e$|token_embd")

_BLOCK_OF_NORM: dict[str, Block] = {
    **dict.fromkeys(("input_layernorm", "attention_norm", "attn_norm", "ln_attn"), "attention"),
    **dict.fromkeys(("self_attn_layer_norm", "ln_1", "norm1", "layer_norm1"), "attention"),
    **dict.fromkeys(("post_attention_layernorm", "pre_feedforward_layernorm", "ffn_norm"), "mlp"),
    **dict.fromkeys(("final_layer_norm", "ln_mlp", "ln_2", "norm2", "layer_norm2"), "mlp"),
    **{"layernorm_before": "attention", "layernorm_after": "mlp", "pre_mlp_layernorm": "mlp"},
}
# Models give these names to norms before their blocks, and to norms after them.
_BEFORE_OR_AFTER = ("self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm")
_NORMS_COME_FIRST = regex(r"opt|whisper|mbart|m2m_100|pegasus.*|xglm|biogpt|blenderbot")
_CROSS_ATTENTION = regex(r"encoder_attn|cross_?att")
# What these give goes into the residual stream or the attention's scores, where no factor cancels.
_NORMS_WITHOUT_READERS = ("post_feedforward_layernorm", "q_norm", "k_norm", "LayerNorm")
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "wo", "o", "dense", "proj", "c_proj", "attn_output")
_MLP_OUTPUTS = ("down_proj", "w2", "down", "ffn_down", "c_proj")
_OUTPUTS = (*_ATTENTION_OUTPUTS, *_MLP_OUTPUTS, "fc2", "dense_4h_to_h", "output_linear")
# Rows whose outputs reach the next matrix linearly. A gate's pass through an activation.
_VALUES = tuple(value for _, _, value in QKV)
_UPS = ("up", *(up for _, up in GATE_AND_UP))
_ENDS_WITH_VALUES = tuple(name for name in FUSED_QKV if name != "query_key_value")  # by head

# Model types whose norms multiply by 1 + weight. Those of their vision towers do not.
ADDS_1_TO_NORMS = regex(
    r"gemma[23]?(_text)?|(recurrent_|vault|t5|pali)gemma.*|qwen3_(next|5).*|nemotron"
)
VISION_TOWER = regex(r"vision|visual")


def module_of(key: str) -> tuple[str, str]:
    """The path of the module's parent, and its own name."""
    parent, _, name = key.removesuffix(".weight").rpartition(".")
    return parent, name


def is_norm(key: str) -> bool:
    return key.endswith(".weight") and bool(_NORM.search(module_of(key)[1]))


def norms_come_first(config: Mapping[str, Any]) -> bool:
    """A norm after its block feeds the residual stream, where no factor cancels."""
    if "model_type" not in config:
        return True
    is_known = bool(_NORMS_COME_FIRST.fullmatch(str(config["model_type"])))
    return is_known and config.get("do_layer_norm_before") is not False


def readers_of_norm(
    norm: str, norms: Collection[str], matrices: Collection[str], comes_first: bool
) -> list[str]:
    """`norms` and `matrices` are those of its layer that have its width. A doubt means a reader."""
    name, names = module_of(norm)[1], {module_of(key)[1] for key in norms}
    follows_its_block = name == "post_attention_layernorm" and "post_feedforward_layernorm" in names
    if follows_its_block or name in _NORMS_WITHOUT_READERS:
        return []
    if name in _BEFORE_OR_AFTER and not comes_first:
        return []
    inputs = [key for key in matrices if _takes_a_norm(key)]
    if any(map(_CROSS_ATTENTION.search, names)):  # whose keys and values come from the encoder
        if _CROSS_ATTENTION.search(name):
            return [k for k in inputs if _CROSS_ATTENTION.search(k) and module_of(k)[1] in QUERIES]
        inputs = [key for key in inputs if not _CROSS_ATTENTION.search(key)]
    blocks = {_BLOCK_OF_NORM.get(each) for each in names}
    block = _BLOCK_OF_NORM.get(name)
    if block and blocks >= {"attention", "mlp"}:  # else both blocks read one norm, side by side
        return [key for key in inputs if _block_of(key) in (block, None)]
    # A norm inside a block, as in latent attention, is read only there.
    parent = module_of(norm)[0]
    return [key for key in inputs if not _block_of(parent) or key.startswith(f"{parent}.")]


def _takes_a_norm(key: str) -> bool:
    parent, name = module_of(key)
    if parent.endswith("intermediate"):  # its `dense` is the MLP's first layer
        return True
    return not (name in _OUTPUTS or _EMBEDDING.search(name) or name.endswith("bias"))


def _block_of(key: str) -> Block | None:
    return "attention" if _ATTENTION.search(key) else "mlp" if _MLP.search(key) else None


def readers_of_rows(key: str, matrices: Collection[str]) -> list[str]:
    """The matrix that reads the outputs of a value or up projection, fused or not."""
    parent, name = module_of(key)
    outputs: tuple[str, ...] = ()
    if holds_values(key):
        outputs = _ATTENTION_OUTPUTS
    elif name in (*_UPS, *FUSED_GATE_AND_UP):
        outputs = _MLP_OUTPUTS
    return [other for other in matrices if module_of(other) in {(parent, n) for n in outputs}]


def holds_values(key: str) -> bool:
    return module_of(key)[1] in (*_VALUES, *_ENDS_WITH_VALUES)


def is_fused(key: str) -> bool:
    """Then only its last rows, the values or the up projection, may have factors."""
    return module_of(key)[1] in (*_ENDS_WITH_VALUES, *FUSED_GATE_AND_UP)
