"""Where queries and keys are large, rounding their products moves the softmax a long way."""

from __future__ import annotations

from tensordiff._conventions.modules import ATTENTION, FUSED_QKV, KEYS, QUERIES
from tensordiff._model.calls import Call
from tensordiff._tensor.boxes import Shape

_FUSED = frozenset(name.lower() for name in FUSED_QKV)


def is_attention(call: Call | None) -> bool:
    """Whether the value was made by the own code of a module that is named like an attention."""
    return call is not None and ATTENTION.search(_maker(call)) is not None


def _maker(call: Call) -> str:
    return call.name if call.role == "output" else call.parent


def are_weights(call: Call | None, shape: Shape) -> bool:
    """Attention weights, which a softmax has made noisier than all around them."""
    return call is not None and call.is_module_output and len(shape) == 4 and is_attention(call)


class AttentionScores:
    """Follows the sizes of the queries and keys of the attention that is running."""

    def __init__(self) -> None:
        self._module: str | None = None
        self._query_size = self._key_size = 0.0

    def note(self, call: Call | None, size: float) -> None:
        """`size` is the root mean square of a value that passed."""
        if call is None or not call.is_module_output:
            return
        is_fused = call.own_name.lower() in _FUSED
        is_query, is_key = is_fused or call.own_name in QUERIES, is_fused or call.own_name in KEYS
        if (is_query or is_key) and call.parent != self._module:
            self._module, self._query_size, self._key_size = call.parent, 0.0, 0.0
        if is_query:
            self._query_size = size
        if is_key:
            self._key_size = size

    def amplification(self, call: Call | None) -> float:
        """The error to expect, in units of rounding, in what the attention's own code has made."""
        if call is None or _maker(call) != self._module:
            return 0.0
        return self._query_size * self._key_size
