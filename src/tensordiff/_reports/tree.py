"""`peek`: a dump's contents as a tree."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensordiff._base import keys
from tensordiff._base.phrases import counted
from tensordiff._model.listing import Listed, Listing, Profile

from . import first_nonfinite
from .folding import fold
from .summary import not_compared
from .text import Line, number, prose, size_text, type_text, value_text

_FOLD_ABOVE = 60
_BARS = "▁▂▃▄▅▆▇█"
_WIDEST_NAME = 46


@dataclass
class _Node:
    key: str = ""
    entry: Listed | None = None
    children: dict[str, _Node] = field(default_factory=dict)


def _grown(entries: Sequence[Listed]) -> _Node:
    root = _Node()
    for entry in entries:
        node, parts = root, entry.side.key.split("/", 50)
        for depth, part in enumerate(parts):
            if part not in node.children:
                node.children[part] = _Node("/".join(parts[: depth + 1]))
            node = node.children[part]
        node.entry = entry
    return root


def _description(entry: Listed) -> str:
    side = entry.side
    if entry.error:
        return f"ERROR {entry.error}"
    if side.shape is not None:
        return f"{type_text(side)}  {size_text(entry.nbytes or 0)}"
    kind = type(side.value).__name__
    kind = {"Plain": "list", "Symbol": "", "NoneType": ""}.get(kind, kind)
    return f"{kind} {value_text(side.value, 36)}".strip()


def _profile_text(stats: Profile) -> str:
    peak = max(stats.histogram, default=0)
    parts = ["".join(_BARS[math.ceil(8 * n / peak) - 1] if n else "_" for n in stats.histogram)]
    if stats.min is not None:
        parts.append(
            f"[{number(stats.min, 4)}, {number(stats.max, 4)}]"
            f" mean {number(stats.mean)} std {number(stats.std)}"
        )
    counts = {"NaN": stats.nan, "inf": stats.inf, "zeros": stats.zeros}
    parts += [f"{name} {count:,}" for name, count in counts.items() if count]
    parts += [f"crc32 {stats.crc32}"] if stats.crc32 else []
    return "  ".join(filter(None, parts))


class _Tree:
    def __init__(self, listing: Listing, folded: bool) -> None:
        self._listing, self._folded = listing, folded
        self.has_folded = False

    def _looks(self, node: _Node) -> object:
        own = node.entry and (
            _description(node.entry),
            node.entry.stats,
            repr(node.entry.side.value),
        )
        return own, tuple((name, self._looks(child)) for name, child in node.children.items())

    def _children(self, node: _Node) -> list[tuple[str, _Node]]:
        names = list(node.children)
        if all(
            child.entry and child.entry.side.file in self._listing.unordered_files
            for child in node.children.values()
        ):
            names.sort(key=keys.natural)  # the writer's order means nothing
        if not self._folded:
            return [(name, node.children[name]) for name in names]
        alike: dict[object, list[str]] = {}
        for name in names:
            alike.setdefault(self._looks(node.children[name]), []).append(name)
        firsts = {
            members[0]: pattern
            for group in alike.values()
            for pattern, members in fold(group).items()
        }
        self.has_folded |= len(firsts) < len(names)
        return [(firsts[name], node.children[name]) for name in names if name in firsts]

    def lines(self, node: _Node, indent: str = "") -> Iterator[Line]:
        children = self._children(node)
        column = max(
            (len(name) for name, _ in children if len(indent + name) < _WIDEST_NAME), default=0
        )
        for at, (name, child) in enumerate(children):
            stem, below = ("└ ", "  ") if at == len(children) - 1 else ("├ ", "│ ")
            if entry := child.entry:
                style = "red" if entry.error else ""
                yield Line(f"{indent}{stem}{name:<{column}}  {_description(entry)}", style)
                if entry.stats:
                    style = "yellow" if entry.stats.nan or entry.stats.inf else "dim"
                    yield Line(f"{indent}{below}  {_profile_text(entry.stats)}", style)
            else:
                yield Line(
                    f"{indent}{stem}{name}/  {self._listing.branches.get(child.key, '')}", "bold"
                )
            yield from self.lines(child, indent + below)


def render(listing: Listing, everything: bool, width: int) -> list[Line]:
    tree = _Tree(listing, len(listing.entries) > _FOLD_ABOVE and not everything)
    first = listing.first_nonfinite
    lines = [
        *(first_nonfinite.render(first, width) if first else ()),
        Line(f"{listing.name}  {listing.branches.get('', '')}", "bold"),
        *tree.lines(_grown(listing.entries)),
        Line(),
    ]
    notes = [f"metadata {key}: {value_text(text)}" for key, text in listing.metadata.items()]
    notes = notes if everything else notes[:5]
    notes += listing.warnings
    notes += not_compared(listing.left_out.items(), [skipped.file for skipped in listing.skipped])
    if tree.has_folded:
        notes.append("Similar entries are folded; --all lists each.")
    for note in notes:
        lines += prose(note, width, style="dim")
    # The head of a long listing has scrolled away by now.
    where = f"; the first NaN or infinity is in {first.key}" if first else ""
    return lines + prose(_totals(listing.entries) + where, width, style="bold")


def _totals(entries: Sequence[Listed]) -> str:
    tensors = [entry for entry in entries if entry.side.shape is not None]
    elements = sum(math.prod(entry.side.shape or ()) for entry in tensors)
    types = Counter(entry.side.encoding or entry.side.dtype for entry in tensors)
    kinds = (
        f" ({', '.join(f'{count:,} {name}' for name, count in types.most_common(6))})"
        if types
        else ""
    )
    size = size_text(sum(entry.nbytes or 0 for entry in tensors))
    parts = [counted(len(tensors), "tensor") + kinds, counted(elements, "element"), size]
    errors = sum(entry.error is not None for entry in entries)
    plain = sum(entry.side.shape is None and not entry.error for entry in entries)
    parts += [
        counted(count, name) for count, name in ((plain, "plain value"), (errors, "error")) if count
    ]
    return ", ".join(parts)
