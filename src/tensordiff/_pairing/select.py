"""--attributes, --include, --exclude and --tensors-only."""

from __future__ import annotations

from .._core import keys
from .._core.dump import Dump, Fault
from .._core.errors import TensorDiffError
from .._core.options import Options
from .._core.tensor import Tensor
from .assemble import leaves_of
from .pair import Pair
from .rename import is_unreadable_file


class Selector:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._used: set[tuple[str, str]] = set()

    def why_not(self, pair: Pair) -> str | None:
        """Why the pair is left out, or None when it is selected."""
        options = self._options
        if options.attributes or options.include or options.exclude:
            names = pair.names
            excluded = self._any("--exclude", options.exclude, names)
            inner = names | {item.inner for item in pair.items}
            below = self._any("--attributes", options.attributes, inner) or not options.attributes
            included = self._any("--include", options.include, names) or not options.include
            # Nobody knows what an unreadable file holds, so only naming it leaves it out.
            if excluded or not ((below and included) or any(map(is_unreadable_file, pair.items))):
                return "not selected"
        if options.tensors_only:
            leaves = (leaf for item in pair.items for leaf in leaves_of(item))
            if not any(isinstance(leaf, Tensor | Fault) for leaf in leaves):
                return "not tensors"
        return None

    def _any(self, flag: str, selectors: tuple[str, ...], names: set[str]) -> bool:
        hit = False
        for selector in selectors:
            if flag == "--attributes":
                found = any(keys.is_below(name, selector.rstrip("/")) for name in names)
            else:
                found = any(keys.matches(selector, name) for name in names)
            if found:
                hit = True
                self._used.add((flag, selector))
        return hit

    def finish(self, dumps: list[Dump], warnings: list[str]) -> None:
        """Refuse a selector that matched nothing. An idle --exclude hides nothing, so it warns."""
        options = self._options
        for glob, _ in options.raw_rules:
            if not any(glob in dump.raw_globs for dump in dumps):
                raise TensorDiffError(f"--raw {glob} matches no file or untyped array")
        for flag, selectors in (
            ("--attributes", options.attributes),
            ("--include", options.include),
        ):
            for selector in selectors:
                if (flag, selector) not in self._used:
                    raise TensorDiffError(
                        f"{flag} {selector} matches no key{_hint(selector, dumps)}"
                    )
        idle = (glob for glob in options.exclude if ("--exclude", glob) not in self._used)
        warnings.extend(f"--exclude {glob} matches no key" for glob in idle)


def _hint(selector: str, dumps: list[Dump]) -> str:
    known = [key for dump in dumps for key in dump.items]
    part = selector.strip("*").replace("/", ".")
    like = next(
        (key for key in known if part in key.replace("/", ".")), known[0] if known else None
    )
    return f"; keys look like {like}, and a glob must match a whole one" if like else ""
