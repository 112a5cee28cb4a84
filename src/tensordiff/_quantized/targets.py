"""Which layers a config says are quantized, and by which of its groups."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase, translate
from functools import cache

from tensordiff._base.errors import FormatError

from .declared import COMPRESSED_TENSORS, MODELOPT, Declared
from .layers import is_class, matches, tail_of
from .settings import Settings
from .skipped import Skipped

# The settings that list the layers to leave alone.
_EXEMPTIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
# Methods whose loaders take the same layers of every block, unless a setting says otherwise.
_OF_EVERY_BLOCK = ("fp8", "gptq", "awq", "bitsandbytes")


class Names:
    """A config's list of layers. It may have as many names as a model has experts."""

    def __init__(self, names: Iterable[str], declared: Declared) -> None:
        self._layers, self._has_globs = declared.layers, declared.method == MODELOPT
        self._patterns: list[str] = []
        self._by_tail: dict[str, list[str]] = {}
        for name in sorted(names):
            if name.startswith("re:") or (self._has_globs and "*" in name):
                self._patterns.append(name)
            else:
                self._by_tail.setdefault(tail_of(name), []).append(name)
        # ModelOpt lists hundreds of globs, and most layers fit none.
        globs = self._patterns if self._has_globs else ()
        self._any_glob = re.compile("|".join(map(translate, globs)))

    def naming(self, layer: str) -> str | None:
        """The name or pattern that surely stands for the layer. A whole name comes first."""
        if self._by_tail and layer in self._by_tail.get(tail_of(layer), ()):
            return layer
        if not self._any_glob.match(layer):
            return None
        fits = fnmatchcase if self._has_globs else matches
        return next((pattern for pattern in self._patterns if fits(layer, pattern)), None)

    def maybe_naming(self, layer: str) -> str | None:
        """The same, or else one that may be the layer's name in memory."""
        alike = self._by_tail.get(tail_of(layer), ())
        return self.naming(layer) or next((n for n in alike if self._layers.may_be(layer, n)), None)


class Targets:
    def __init__(self, declared: Declared) -> None:
        settings = declared.settings
        self._is_idle = cache(declared.layers.is_idle)
        self._exemptions = {key: Names(settings.names(key), declared) for key in _EXEMPTIONS}
        self._by_name: dict[str, Settings] = {}
        self._by_class: list[Settings] = []
        self.skipped = Skipped(declared)
        self.has_every_linear = False
        self.has_every_block = declared.method in _OF_EVERY_BLOCK
        if declared.method == COMPRESSED_TENSORS:
            for group in settings.tables("config_groups").values():
                self._add(group, group.names("targets"))
        elif declared.method == MODELOPT:
            self._by_name = settings.tables("quantized_layers")
            self._by_class = [] if self._by_name else [settings]
            # Its older releases do not list the layers that they leave alone.
            lists_the_rest = any(key in settings for key in _EXEMPTIONS)
            self.has_every_linear = lists_the_rest and not self._by_name
        else:
            extra = settings.tables("extra_config")  # auto-round's settings for single layers
            self._by_name = {_as_target(name): own for name, own in extra.items()}
        self._names = Names(self._by_name, declared)

    def _add(self, group: Settings, targets: list[str]) -> None:
        if not targets or any(map(is_class, targets)):
            self._by_class.append(group)
        self._by_name |= {name: group for name in targets if not is_class(name)}
        self.has_every_linear |= "Linear" in targets and bool(group.table("weights"))

    def refuse_if_exempt(self, layer: str) -> None:
        listed = ((key, names.naming(layer)) for key, names in self._exemptions.items())
        for key, name in (*listed, *self.skipped.naming(layer)):
            if name:
                raise FormatError(f"{layer} is quantized, but its config's `{key}` has {name!r}")

    def may_be_exempt(self, layer: str) -> bool:
        return any(names.maybe_naming(layer) for names in self._exemptions.values())

    def named_group(self, layer: str) -> Settings | None:
        name = self._names.naming(layer)
        return None if name is None else self._by_name[name]

    def groups_of(self, layer: str) -> list[Settings]:
        """Its own group; or those that go by class, which the tensors do not show."""
        if (group := self.named_group(layer)) is not None:
            return [group]
        name = self._names.maybe_naming(layer)
        return self._by_class if name is None else [self._by_name[name], *self._by_class]

    def idle_groups(self) -> list[Settings]:
        """Those with a target that fits no layer, as if it were spelled for other names."""
        idle = {id(group): group for name, group in self._by_name.items() if self._is_idle(name)}
        return list(idle.values())


def _as_target(key: str) -> str:
    """auto-round's keys are names or patterns, with nothing but their signs to tell which."""
    return f"re:.*(?:{key})" if any(sign in key for sign in "*\\$") else key
