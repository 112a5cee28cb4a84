"""A GGUF and its source while they are being paired."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensordiff._conventions import llama_cpp
from tensordiff._conventions.gguf import fields
from tensordiff._conventions.gguf.architectures import ARCHITECTURES
from tensordiff._conventions.gguf.names import PROJECTOR_ARCHITECTURE
from tensordiff._model.dump import Item
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Match, Members
from tensordiff._pairing.pairs import RuleBook
from tensordiff._pairing.request import Request
from tensordiff._pairing.select import Selector

from .source_files import SourceFiles


class Conversion:
    """Pairing changes `gguf` and `source` in place, until partners have the same key."""

    def __init__(
        self,
        expected: Members,
        actual: Members,
        request: Request,
        values: Mapping[str, Item],
        gguf_is_actual: bool,
    ) -> None:
        self._expected, self._actual, self._request = expected, actual, request
        self._values = values
        self._selector, self._rules = Selector(request.options), RuleBook(request.rules)
        self.options = request.options
        self.gguf, self.source = (actual, expected) if gguf_is_actual else (expected, actual)
        self.files = SourceFiles(request.expected if gguf_is_actual else request.actual)
        self.notes: dict[str, Finding] = {}

        # In a folder, each file's keys start with its name.
        named = {
            key.removesuffix(llama_cpp.ARCHITECTURE): item
            for key, item in values.items()
            if item.inner == llama_cpp.ARCHITECTURE
        }
        self.projectors = [at for at, item in named.items() if item.leaf == PROJECTOR_ARCHITECTURE]
        self.models = [prefix for prefix in named if prefix not in self.projectors] or list(named)
        self.prefix = self.models[0] if len(self.models) == 1 else ""
        naming = named[self.prefix] if len(self.models) == 1 else None
        self.name = str(naming.leaf) if naming else ""
        self.gguf_file = naming.file if naming else None
        self.architecture = ARCHITECTURES.get(self.name)

    def value(self, name: str) -> Any:
        """Of the GGUF's field with this whole name. None if it is absent."""
        item = self._values.get(self.prefix + name)
        return item.leaf if item else None

    def field(self, name: str) -> Any:
        """The same, for a field that is named after the architecture."""
        return self.value(f"{self.name}.{name}")

    @property
    def is_runnable(self) -> bool:
        return bool(self.field(fields.WIDTH) or self.value(fields.TOKENIZER_KIND))

    def require(self, name: str, value: Any, origin: str, if_absent: Any = None) -> None:
        """Makes an entry of the GGUF's field or tensor, with `value` on the source's side."""
        key = self.prefix + name
        is_implied = key not in self.gguf and if_absent is not None and if_absent == value
        if is_implied or key in self.source:  # the latter, if the source has GGUF's own keys
            return
        self.source[key] = Item(origin, value, self.files.weights_file)
        if key not in self.gguf and if_absent is not None:
            self.gguf[key] = Item(f"{key} (absent)", if_absent, self.gguf_file)
            text = f"the GGUF lacks this field, so llama.cpp takes {if_absent}"
            self.notes[key] = Finding("default", text)

    def lone(self, keys: Iterable[str]) -> list[Match]:
        """Those of the keys that one side lacks, and that the user has not excused."""
        matches = (Match(key, self._expected.get(key), self._actual.get(key)) for key in keys)
        return [each for each in matches if len(each.members) == 1 and not self._is_excused(each)]

    def _is_excused(self, match: Match) -> bool:
        policy, is_ignored = self.options.policy, False
        for rule in self._rules.matching(match.names):
            policy = policy.overruled(rule.fields)
            is_ignored = rule.fields.get("ignore", is_ignored)
        is_allowed = policy.allow_missing if match.actual is None else policy.allow_unexpected
        return is_ignored or is_allowed or self._selector.why_not(match) is not None

    def take_out(self, code: Code, why: str, matches: list[Match], label: str = "") -> Notice:
        for match in matches:
            self._expected.pop(match.key, None)
            self._actual.pop(match.key, None)
        notice = self._request.left_out(code, why, matches)
        keys = tuple(match.key for match in matches)
        return replace(notice, label=label, keys=keys) if label else notice
