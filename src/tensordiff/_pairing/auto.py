"""What to do about leftover keys: suggest arguments, or with --auto-pair, pair them."""

from __future__ import annotations

from .._core import keys, views
from .._core.dump import Item
from .._core.options import Options
from .._core.phrases import counted, some
from .._core.results import Finding, Suggestion
from .._core.tensor import Shape, Tensor
from .content import pair_by_content
from .infer import infer_renames, leftovers
from .pair import Items
from .ranks import suggest_shards
from .rename import renamed


def suggest(expected: Items, actual: Items, options: Options) -> list[Suggestion]:
    if not options.shards:
        if found := suggest_shards(actual, expected) or suggest_shards(expected, actual):
            return [found]
    if options.auto_pair:
        return []
    suggestions = []
    rules, gained = infer_renames(expected, actual, not options.structure_only)
    if rules:
        args = tuple(arg for rule in rules for arg in ("--rename", rule.text))
        suggestions.append(Suggestion(f"to pair {counted(gained, 'more key')} by name", args))
        actual = renamed(actual, rules, set())
    missing, unexpected = (
        [
            tuple(sorted(leaf.shape))
            for leaf in leftovers(*sides).values()
            if isinstance(leaf, Tensor)
        ]
        for sides in ((expected, actual), (actual, expected))
    )
    shapes = set(unexpected)
    if (alike := sum(shape in shapes for shape in missing)) and not options.structure_only:
        text = f"to look for {counted(alike, 'missing tensor')} under other names, by content"
        suggestions.append(Suggestion(text, ("--auto-pair",)))
    return suggestions


def auto_pair(
    expected: Items, actual: Items, options: Options, warnings: list[str]
) -> tuple[Items, dict[str, Finding]]:
    """The actual side under its new names, and a note for each key that is left in doubt."""
    by_name = expected.keys() & actual.keys()
    rules, gained = infer_renames(expected, actual, not options.structure_only)
    actual = dict(renamed(actual, rules, set()))
    if rules:
        listed = " ".join(f"--rename '{rule.text}'" for rule in rules)
        warnings.append(f"--auto-pair paired {counted(gained, 'key')} by {listed}")
    if options.structure_only:
        warnings.append("--auto-pair cannot pair by content under --structure-only")
        return actual, {}
    turned = []

    def adopt(key: str, item: Item, axes: Shape, how: str) -> None:
        transforms, leaf = (*item.transforms, how), item.leaf
        if list(axes) != sorted(axes):
            transforms += ("transpose" if len(axes) == 2 else f"permute {list(axes)}",)
            leaf = views.permute(leaf, axes)
            turned.append(key)
        actual[key] = item._replace(leaf=leaf, transforms=transforms)

    for key in (expected.keys() & actual.keys()) - by_name:
        clear, _ = pair_by_content({"e": expected[key].leaf}, {"a": actual[key].leaf})
        adopt(key, actual[key], clear[0].axes if clear else (), "renamed by --auto-pair")
    clear, doubts = pair_by_content(leftovers(expected, actual), leftovers(actual, expected))
    for match in clear:
        adopt(match.expected, actual.pop(match.actual), match.axes, "paired by content")
    if clear:
        warnings.append(f"--auto-pair paired {counted(len(clear), 'tensor')} by content")
    if turned:
        names = some(sorted(turned, key=keys.natural), 2)
        warnings.append(
            f"--auto-pair reordered the axes of {counted(len(turned), 'tensor')}: {names}"
        )
    return actual, {
        key: Finding("ambiguous", f"left unpaired as ambiguous: it resembles {some(rivals)}")
        for key, rivals in doubts.items()
    }
