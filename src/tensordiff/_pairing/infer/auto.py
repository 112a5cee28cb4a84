"""--auto-pair: gives the leftover keys of actual the names of their partners."""

from __future__ import annotations

from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.phrases import counted, shell_word, some
from tensordiff._model.dump import Item, Transform
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Member, Sides
from tensordiff._pairing.request import Request
from tensordiff._pairing.rules.rename import Renaming
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .content import pair_by_content
from .renames import infer_renames, leftovers


def auto_pair(sides: Sides, request: Request) -> Staged[Sides]:
    """Gives actual's leftover keys expected's names: by inferred renames, then by content."""
    if not request.options.auto_pair or sides.has_fixed_names:
        return Staged(sides)
    expected, may_read = sides.expected, not request.options.structure_only
    renames, gained = infer_renames(expected, sides.actual, may_read)
    actual, texts = dict(Renaming(renames).apply(sides.actual)), []
    if renames:
        listed = " ".join(f"--rename {shell_word(rename.text)}" for rename in renames)
        texts.append(f"--auto-pair paired {counted(gained, 'key')} by {listed}")
    if not may_read:
        texts.append("--auto-pair cannot pair by content under --structure-only")
        return Staged(replace(sides, actual=actual), _inferred(texts))
    axes_by_key: dict[str, Shape] = {}
    for key in (expected.keys() & actual.keys()) - sides.actual.keys():
        clear, _ = pair_by_content({"expected": expected[key]}, {"actual": actual[key]})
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
    return Staged(replace(sides, actual=actual, notes=notes), _inferred(texts))


def _adopted(member: Member, axes: Shape, how: str) -> Member:
    if not isinstance(member, Item):
        return member
    item = member.after(Transform("renamed", how), member.leaf)
    if isinstance(item.leaf, Tensor) and list(axes) != sorted(axes):
        text = "transpose" if len(axes) == 2 else f"permute {list(axes)}"
        return item.after(Transform("inferred axes", text), views.permute(item.leaf, axes))
    return item


def _inferred(texts: list[str]) -> list[Notice]:
    return [Notice(Code.INFERRED, text) for text in texts]
