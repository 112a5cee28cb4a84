"""What to say of a comparison that went on under arguments that the user has not given."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base.phrases import counted, some
from tensordiff._model.comparison import Comparison
from tensordiff._options.options import SIDES
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

from .steps import Step


def not_accepted(steps: Sequence[Step], found: Comparison, request: Request) -> Notice:
    """`found` is the result under those steps."""
    args = [arg for step in steps for arg in step.args]
    if "--align" in args and "--trace" in args:
        args.remove("--trace")
    label = ", and ".join(filter(None, (_described(side, steps) for side in SIDES)))
    if found.verdict != "pass":
        text = "This comparison assumed some arguments. To give them yourself, add"
        return Notice(
            Code.NOT_ACCEPTED, text, label=label or "compared as activations", args=tuple(args)
        )
    label = label or "the runs differ by rounding noise"
    text = f"{_of_a_gguf(found, request) or label}. {_how_close(found)}. To accept that, add"
    return Notice(Code.NOT_ACCEPTED, text, label=label, args=tuple(args))


def _described(side: str, steps: Sequence[Step]) -> str:
    parts = (part for step in steps if step.side == side for part in step.what.split(" and "))
    if not (words := list(dict.fromkeys(filter(None, parts)))):
        return ""
    return f"{side} is {' and '.join(filter(None, [', '.join(words[:-1]), words[-1]]))}"


def _of_a_gguf(found: Comparison, request: Request) -> str:
    is_gguf = [dump.is_gguf for dump in request.dumps]
    if is_gguf[0] == is_gguf[1]:
        return ""
    side, source = SIDES if is_gguf[0] else SIDES[::-1]
    tensors = (getattr(entry, side) for entry in found.entries)
    types = sorted({each.encoding for each in tensors if each and each.encoding})
    return f"{side} is a GGUF{f' ({some(types, 4)})' if types else ''} of {source}"


def _how_close(found: Comparison) -> str:
    paired = [e for e in found.entries if e.expected and e.actual and e.expected.shape is not None]
    if found.structure_only:
        how = "of the right shape"
    elif all(entry.status == "equal" for entry in paired):
        how = "equal"
    elif found.trace:
        how = "within rounding noise"
    elif any(entry.quantization and entry.quantization.error for entry in paired):
        how = "within their quantization"
    else:
        how = "within their tolerance"
    if len(paired) == 1:
        return f"Its tensor is {how.replace('their', 'its')}"
    return f"All {counted(len(paired), 'tensor')} are {how}"
