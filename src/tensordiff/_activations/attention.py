"""Where queries and keys are large, rounding their products moves the softmax a long way."""

from __future__ import annotations

from tensordiff._conventions.modules import FUSED_QKV, KEYS, QUERIES
from tensordiff._model.calls import Call

_FUSED = frozenset(name.lower() for name in FUSED_QKV)
# A relative error that is too small to matter. Only float32 has limits under it.
_MOST_THAT_PASSES = 2e-4


def _maker(call: Call) -> str:
    return call.name if call.role == "output" else call.parent


class AttentionScores:
    """Follows the sizes of what each module's children return, which it may multiply."""

    def __init__(self) -> None:
        self._largest: dict[str, float] = {}  # by the module whose child returned it
        self._attention: str | None = None
        self._query_size = self._key_size = 0.0

    def note(self, call: Call | None, size: float) -> None:
        """`size` is the root mean square of the reference's value."""
        if call is None or not (call.is_module_output and call.module):
            return
        self._largest[call.parent] = max(size, self._largest.get(call.parent, 0.0))
        is_fused = call.own_name.lower() in _FUSED
        is_query, is_key = is_fused or call.own_name in QUERIES, is_fused or call.own_name in KEYS
        if (is_query or is_key) and call.parent != self._attention:
            self._attention, self._query_size, self._key_size = call.parent, 0.0, 0.0
        if is_query:
            self._query_size = size
        if is_key:
            self._key_size = size

    def is_made_of_what_was_seen(self, call: Call | None) -> bool:
        """Whether a module's own code made it, from its children's results."""
        return call is not None and not call.is_operation and _maker(call) in self._largest

    def harmless_error(self, call: Call | None, unit: float) -> float:
        """What passes in a value that a module's own code has made from large ones."""
        size = self._largest.get(_maker(call), 0.0) if call else 0.0
        return min(size * size * unit, _MOST_THAT_PASSES)

    def amplification(self, call: Call | None) -> float:
        """The error to expect, in units of rounding, in what an attention's own code has made.

        Only names tell which values are queries and keys. So it can make a failure undecided, and
        never a pass.
        """
        if call is None or _maker(call) != self._attention:
            return 0.0
        return self._query_size * self._key_size
