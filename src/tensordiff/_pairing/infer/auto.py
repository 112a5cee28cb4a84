"""What to do about leftover keys: suggest arguments, or with --auto-pair, pair them."""

from __future__ import annotations

import re
from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.phrases import counted, shell_word, some
from tensordiff._model.dump import Item, Transform
from tensordiff._model.results import Finding
from tensordiff._outcome.notices import Caution, LooksQuantized, LooksSharded, Staged, Suggestion
from tensordiff._pairing.members import Member, Members, Sides
from tensordiff._pairing.request import Request
from tensordiff._pairing.rules.rename import Renaming
from tensordiff._pairing.shards.ranks import suggest_shards
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .content import pair_by_content, tensors_in
from .renames import infer_renames, is_obvious, leftovers
from .split import split_wholes

_PART_OF_A_QUANTIZED_WEIGHT = re.compile(
    r"(weight_packed|weight_scale|_scale_inv|qweight|\.absmax|SCB|qdata|\.scales|_scales|_quantized)$"
)


TO_CONSOLIDATE = LooksSharded(
    "to join the files of the ranks into whole tensors", ("--consolidate",)
)


def _quantization(sides: Sides, request: Request) -> LooksQuantized | None:
    options = request.options
    is_gguf = [any(file.format == "GGUF" for file in dump.files.values()) for dump in request[:2]]
    if is_gguf[0] != is_gguf[1] and not (options.auto_pair and options.dequantize):
        given = {"--auto-pair": options.auto_pair, "--dequantize": options.dequantize}
        args = tuple(flag for flag, is_given in given.items() if not is_given)
        return LooksQuantized("to check a GGUF against its source", args)
    lone = sides.expected.keys() ^ sides.actual.keys()
    if not options.dequantize and any(_PART_OF_A_QUANTIZED_WEIGHT.search(key) for key in lone):
        return LooksQuantized("one side looks quantized; to decode and judge it", ("--dequantize",))
    return None


def suggest(sides: Sides, request: Request) -> list[Suggestion]:
    expected, actual, options = sides.expected, sides.actual, request.options
    if request.expected.is_per_rank or request.actual.is_per_rank:
        return [TO_CONSOLIDATE]
    if quantized := _quantization(sides, request):
        return [quantized]
    if not options.shards:
        if found := suggest_shards(actual, expected) or suggest_shards(expected, actual):
            return [found]
    if options.auto_pair:
        return []
    suggestions = []
    renames, gained = infer_renames(expected, actual, may_read=not options.structure_only)
    if renames:
        args = tuple(arg for rename in renames for arg in ("--rename", rename.text))
        suggestions.append(Suggestion(f"to pair {counted(gained, 'more key')} by name", args))
        actual = Renaming(renames).apply(actual)
    if options.trace and request.expected.ordered and options.allows("align"):
        if leftovers(expected, actual) or leftovers(actual, expected):
            text = "to pair the two runs by content and order, and line their tokens up"
            return [Suggestion(text, ("--align",))]
    on_offer = set(_leftover_sizes(actual, expected))
    alike = sum(sizes in on_offer for sizes in _leftover_sizes(expected, actual))
    asked = request._replace(options=replace(options, auto_pair=True))
    if split_wholes(replace(sides, actual=actual), asked).notices:
        text = "to cut stacked or fused tensors into the other side's parts"
        suggestions.append(Suggestion(text, ("--auto-pair",)))
    elif alike and not options.structure_only:
        text = f"to look for {counted(alike, 'missing tensor')} under other names, by content"
        suggestions.append(Suggestion(text, ("--auto-pair",)))
    return suggestions


def _leftover_sizes(own: Members, other: Members) -> list[Shape]:
    return [tuple(sorted(tensor.shape)) for tensor in tensors_in(leftovers(own, other)).values()]


def auto_pair(sides: Sides, request: Request) -> Staged[Sides]:
    """Gives actual's leftover keys expected's names: by inferred renames, then by content."""
    if not request.options.auto_pair:
        return Staged(sides)
    expected, may_read = sides.expected, not request.options.structure_only
    renames, gained = infer_renames(expected, sides.actual, may_read)
    actual, texts = dict(Renaming(renames).apply(sides.actual)), []
    if renames:
        listed = " ".join(f"--rename {shell_word(rename.text)}" for rename in renames)
        texts.append(f"--auto-pair paired {counted(gained, 'key')} by {listed}")
    if not may_read:
        texts.append("--auto-pair cannot pair by content under --structure-only")
        return Staged(replace(sides, actual=actual), list(map(Caution, texts)))
    axes_by_key: dict[str, Shape] = {}
    for key in (expected.keys() & actual.keys()) - sides.actual.keys():
        clear, _ = pair_by_content({"expected": expected[key]}, {"actual": actual[key]})
        own_name = actual[key].key
        if request.options.trace and not (clear or is_obvious(own_name, key) or own_name in actual):
            if tensors_in({key: actual[key]}):  # the name says little, and the values say no
                actual[own_name] = actual.pop(key)
                continue
        axes_by_key[key] = clear[0].axes if clear else ()
        actual[key] = _adopted(actual[key], axes_by_key[key], "renamed by --auto-pair")
    clear, doubts = pair_by_content(leftovers(expected, actual), leftovers(actual, expected))
    for match in clear:
        axes_by_key[match.expected] = match.axes
        actual[match.expected] = _adopted(actual.pop(match.actual), match.axes, "paired by content")
    if clear:
        texts.append(f"--auto-pair paired {counted(len(clear), 'tensor')} by content")
    if turned := [key for key, axes in axes_by_key.items() if list(axes) != sorted(axes)]:
        names = some(sorted(turned, key=keys.natural), 2)
        texts.append(f"--auto-pair reordered the axes of {counted(len(turned), 'tensor')}: {names}")
    notes = {
        key: Finding("ambiguous", f"left unpaired as ambiguous: it resembles {some(rivals)}")
        for key, rivals in doubts.items()
    }
    return Staged(replace(sides, actual=actual, notes=notes), list(map(Caution, texts)))


def _adopted(member: Member, axes: Shape, how: str) -> Member:
    if not isinstance(member, Item):
        return member
    item = member.after(Transform("renamed", how), member.leaf)
    if isinstance(item.leaf, Tensor) and list(axes) != sorted(axes):
        text = "transpose" if len(axes) == 2 else f"permute {list(axes)}"
        return item.after(Transform("inferred axes", text), views.permute(item.leaf, axes))
    return item
