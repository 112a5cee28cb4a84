"""--auto-pair: gives the leftover keys of actual the names and the axes of their partners."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensordiff._base import keys
from tensordiff._base.phrases import counted, shell_word, some
from tensordiff._model.dump import Item, Transform
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.members import Inferred, Member, Members, Sides, items_of
from tensordiff._pairing.pairs import RuleBook
from tensordiff._pairing.request import Request
from tensordiff._pairing.rules.layout import TRANSFORMS
from tensordiff._pairing.rules.rename import Renaming, renamed
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .axes import Oriented, infer_axes
from .content import as_wholes, tensors_in
from .fusions import Fusion, as_parts_of, fusions_in
from .matching import Matching
from .renames import infer_renames, leftovers

_MOST_LISTED = 3  # renames


def auto_pair(sides: Sides, request: Request) -> Staged[Sides]:
    """By inferred renames, then by content."""
    expected, may_read = sides.expected, not request.options.structure_only
    renames, gained = infer_renames(expected, sides.actual, may_read)
    renaming, texts = Renaming(renames), []
    by_name = {
        key: new
        for key in leftovers(sides.actual, expected)
        if (new := renaming.renamed(key)[0]) != key
    }
    if renames:
        listed = " ".join(f"--rename {shell_word(rename.text)}" for rename in renames)
        how = listed if len(renames) <= _MOST_LISTED else "their names"
        texts.append(f"--auto-pair paired {counted(gained, 'key')} by {how}")
    if not may_read:
        limit = Notice(Code.NOTE, "--auto-pair cannot pair by content under --structure-only")
        actual, inferred = renamed(sides.actual, by_name), _inferred(sides, by_name, {})
        return Staged(replace(sides, actual=actual, inferred=inferred), [*_notices(texts), limit])

    by_content, doubts = _by_content(sides, by_name)
    if by_content:
        texts.append(f"--auto-pair paired {counted(len(by_content), 'tensor')} by content")
    names = by_name | by_content
    axes = infer_axes(dict(_oriented(sides, names, request)))
    if axes:
        listed = some(sorted(axes, key=keys.natural), 2)
        texts.append(f"--auto-pair reordered the axes of {counted(len(axes), 'tensor')}: {listed}")
    actual = renamed(sides.actual, names)
    for key, name in names.items():
        if name in expected:
            how = "paired by content" if key in by_content else "renamed by --auto-pair"
            actual[name] = _adopted(actual[name], axes.get(name), how)
    notes = {
        names.get(key, key): Finding(
            "ambiguous", f"not paired, since it resembles several tensors: {some(rivals)}"
        )
        for key, rivals in doubts.items()
    }
    paired = replace(
        sides, actual=actual, notes={**sides.notes, **notes}, inferred=_inferred(sides, names, axes)
    )
    return Staged(paired, _notices(texts))


def _by_content(
    sides: Sides, by_name: dict[str, str]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """New names for keys of actual; and for keys that are left in doubt, those they resemble."""
    known = {key: by_name.get(key, key) for key in sides.actual}
    known = {key: name for key, name in known.items() if name in sides.expected}
    taken = set(known.values())
    expected = {k: m for k, m in leftovers(sides.expected, {}).items() if k not in taken}
    actual = {k: m for k, m in leftovers(sides.actual, {}).items() if k not in known}
    if not (expected and actual):
        return {}, {}
    expected, actual = as_wholes(expected, actual), as_wholes(actual, expected)
    first = Matching(expected, actual, known)
    first.run()

    # What is left may be fused on one side. And with fewer rivals, a doubt may have cleared.
    known, taken = known | first.partners, set(first.partners.values())
    expected = {key: member for key, member in expected.items() if key not in taken}
    actual = {key: member for key, member in actual.items() if key not in known}
    of_expected, of_actual = fusions_in(expected, actual), fusions_in(actual, expected)
    second = Matching(_fused(expected, of_expected), _fused(actual, of_actual), known)
    second.run()
    # Two models that have little in common have no last tensors.
    if 2 * (len(known) + len(second.partners)) >= min(len(sides.expected), len(sides.actual)):
        second.pair_the_last()

    names = dict(first.partners)
    for key, name in second.partners.items():
        names |= as_parts_of(name, of_actual[key]) if key in of_actual else {key: name}
    paired = {*second.partners, *second.partners.values()}
    return names, {key: rivals for key, rivals in second.doubts.items() if key not in paired}


def _fused(members: Members, fusions: dict[str, Fusion]) -> Members:
    parts = {key for fusion in fusions.values() for key in fusion.parts}
    rest = {key: member for key, member in members.items() if key not in parts}
    return rest | {key: fusion.item for key, fusion in fusions.items()}


def _oriented(
    sides: Sides, names: dict[str, str], request: Request
) -> Iterator[tuple[str, Oriented]]:
    """The pairs of tensors whose layout neither a framework nor a rule has fixed."""
    in_expected, book = tensors_in(sides.expected), RuleBook(request.rules)
    for key, tensor in tensors_in(sides.actual).items() if names else ():
        if (name := names.get(key, key)) not in in_expected or len(tensor.shape) < 2:
            continue
        items = [*items_of(sides.actual[key]), *items_of(sides.expected[name])]
        is_known = any(step.kind == "known layout" for item in items for step in item.transforms)
        rules = book.matching({name, *(item.key for item in items)})
        if not (is_known or any(rule.fields.keys() & TRANSFORMS for rule in rules)):
            yield name, Oriented(key, in_expected[name], tensor, is_free=key in names)


def _adopted(member: Member, axes: Shape | None, how: str) -> Member:
    if not isinstance(member, Item):
        return member
    item = member.after(Transform("renamed", how), member.leaf)
    if axes and isinstance(item.leaf, Tensor):
        text = "transpose" if len(axes) == 2 else f"permute {list(axes)}"
        return item.after(Transform("inferred axes", text), views.permute(item.leaf, axes))
    return item


def _inferred(sides: Sides, names: dict[str, str], axes: dict[str, Shape]) -> Inferred:
    unpaired = [key for key in sides.actual if key not in names and key not in sides.expected]
    return Inferred(names, axes, unpaired)


def _notices(texts: list[str]) -> list[Notice]:
    return [Notice(Code.PAIRED, text) for text in texts]
