"""Where queries and keys are large, rounding their products moves the softmax a long way."""

from __future__ import annotations

import re

from tensordiff._model.calls import Call
from tensordiff._tensor.boxes import Shape

_ATTENTION = re.compile(r"att(entio)?n(\.self)?(#\d+)?$", re.IGNORECASE)

_ROLES = {
    "query": re.compile(r"(w|to_)?q(_proj|_lin)?|query|q_norm"),
    "key": re.compile(r"(w|to_)?k(_proj|_lin)?|key|k_norm"),
    "both": re.compile(r"(w|to_)?qkv(_proj)?|query_key_value|c_attn", re.IGNORECASE),
}


def is_attention(call: Call | None) -> bool:
    """Whether the value was made by the own code of a module that is named like an attention."""
    return call is not None and _ATTENTION.search(_maker(call)) is not None


def _maker(call: Call) -> str:
    return call.name if call.role == "output" else call.name.rpartition(".")[0]


def are_weights(call: Call | None, shape: Shape) -> bool:
    """Attention weights, which a softmax has made noisier than all around them."""
    is_returned = call is not None and call.role == "output" and not call.is_gradient
    return is_returned and len(shape) == 4 and is_attention(call)


class Attention:
    def __init__(self) -> None:
        self._module: str | None = None
        self._sizes: dict[str, float] = {}

    def note(self, call: Call | None, size: float) -> None:
        """Of an entry that passed."""
        if call is None or call.role != "output" or call.is_gradient:
            return
        module, _, child = call.name.rpartition(".")
        for role, names in _ROLES.items():
            if names.fullmatch(child):
                if module != self._module:
                    self._module, self._sizes = module, {}
                self._sizes |= dict.fromkeys(("query", "key") if role == "both" else (role,), size)

    def amplification(self, call: Call | None) -> float:
        """In units of rounding, the error to expect in what the attention's own code has made."""
        if call is None or len(self._sizes) < 2:
            return 0.0
        return self._sizes["query"] * self._sizes["key"] if _maker(call) == self._module else 0.0
