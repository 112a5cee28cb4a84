"""The `rescaled` rule: undoes the factors of AWQ and SmoothQuant where they cancel."""

from __future__ import annotations

from tensordiff._base.phrases import counted, some
from tensordiff._model.dump import Transform
from tensordiff._model.pair import Pair
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.request import Request
from tensordiff._tensor.tensor import Tensor

_RESCALED = Transform("rescaled", "rescaled")


def forgotten(readers: list[str]) -> Finding:
    """For a norm that was rescaled together with only some of its readers."""
    text = (
        "each of its channels has a factor, and the inverse factors are missing from"
        f" {some(readers)}"
    )
    return Finding("block_scaled", text)


def undo_rescaling(pairs: list[Pair], request: Request) -> Staged[list[Pair]]:
    marked = {pair.key for pair in pairs if pair.may_be_rescaled and not pair.by_rank}
    if not marked or request.options.structure_only:
        return Staged(pairs)
    from .factors import architecture_of, rescalings

    tensors = {p.key: p.tensors for p in pairs if p.tensors and not p.has_fingerprint}
    # A quantized tensor stays as it is, so that it is still on its grid.
    is_quantized = [any(both[side].grid for both in tensors.values()) for side in (0, 1)]
    side = "actual" if is_quantized == [True, False] else "expected"
    if side == "actual":
        tensors = {key: (actual, expected) for key, (expected, actual) in tensors.items()}
    found: dict[str, Tensor] = {}
    lacking: dict[str, list[str]] = {}
    notices = []
    for layer in rescalings(tensors, architecture_of(request)):
        lacking |= layer.lacking
        if unmarked := sorted(layer.tensors.keys() - marked):
            if not marked.isdisjoint(layer.tensors):
                text = (
                    f"rescaled = true must also match {some(unmarked)}, for the factors to cancel"
                )
                notices.append(Notice(Code.NOTE, text))
        else:
            found |= layer.tensors
    result = []
    for pair in pairs:
        if pair.key in found:
            pair = pair._replace(**{side: getattr(pair, side).after(_RESCALED, found[pair.key])})
        elif pair.key in lacking and pair.key in marked:
            pair = pair._replace(notes=(*pair.notes, forgotten(lacking[pair.key])))
        result.append(pair)
    if found:
        how_many = counted(len(found), "tensor")
        text = f"the channels of {how_many} were rescaled by factors that cancel"
        notices.append(Notice(Code.INFERRED, text))
    return Staged(result, notices)
