"""The values in which two JSON documents differ, and whether each difference matters."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, Literal

from tensordiff._base import keys
from tensordiff._base.records import NamedTuple
from tensordiff._conventions import configs, harmless
from tensordiff._conventions.configs import Config
from tensordiff._model.results import Change
from tensordiff._options.options import Options

from .lone_values import Holder, LoneValue, Weight, are_equal, is_among, weight_of
from .spelling import spelled_like

_LONG = 32  # entries of a list or table, past which its rows are not each a setting
Absent = Literal["expected", "actual"]
Release = tuple[int, ...]  # empty without a stamp, as the earliest releases left none


class Documents(NamedTuple):
    """One file's contents on each side, and what is known of the releases that wrote them."""

    name: str  # without its folder
    expected: Any
    actual: Any
    releases: tuple[Release, Release] = ((), ())

    @property
    def is_config(self) -> bool:
        return self.name.endswith("config.json")

    def holder(self, lacking: Absent) -> Holder:
        own, other = self.releases if lacking == "actual" else self.releases[::-1]
        if own != other:
            return Holder.NEWER if own > other else Holder.OLDER
        return Holder.MAYBE_NEWER if not own and lacking == "expected" else Holder.SAME


class _Place(NamedTuple):
    key: str = ""
    name: str = ""  # the last part of the key, which may itself hold a slash
    table: str | None = None  # the long list or table around it
    holds_settings: bool = True  # it is the config itself, or that of a part such as `text_config`
    defaults: Config = MappingProxyType({})  # that the config around it has for it

    def below(self, name: str, is_long: bool) -> _Place:
        is_a_part = name.endswith("_config") and name not in harmless.OF_QUANTIZATION
        is_a_part |= name in ("encoder", "decoder")
        table = self.table or ((self.key or "the file") if is_long else None)
        return _Place(keys.join(self.key, name), name, table, self.holds_settings and is_a_part)


def changes_in(documents: Documents, options: Options) -> Iterator[Change]:
    """A change that is harmless has `failed` false."""
    return _Walk(documents, options).values(_Place(), documents.expected, documents.actual)


class _Walk:
    def __init__(self, documents: Documents, options: Options) -> None:
        self._documents = documents
        self._asked_for = {
            *(harmless.OF_QUANTIZATION if options.dequantize else ()),
            *(harmless.OF_DTYPE if options.dequantize or options.ignore_dtype else ()),
        }

    def values(self, place: _Place, expected: Any, actual: Any) -> Iterator[Change]:
        if isinstance(expected, dict) and isinstance(actual, dict):
            yield from self._tables(place, expected, actual)
        elif (
            isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual)
        ):
            for at, (before, after) in enumerate(zip(expected, actual, strict=True)):
                if type(before) is not str or before != after:
                    yield from self.values(
                        place.below(str(at), len(expected) > _LONG), before, after
                    )
        elif not are_equal(expected, actual):
            failed = not self._is_harmless(place, expected, actual)
            yield Change(place.key, expected, actual, failed=failed, _table=place.table)

    def _tables(self, place: _Place, expected: Config, actual: Config) -> Iterator[Change]:
        has_settings = self._documents.is_config and place.holds_settings
        if has_settings:
            expected, actual = spelled_like(expected, actual), spelled_like(actual, expected)
        is_long = not has_settings and max(len(expected), len(actual)) > _LONG
        defaults = self._defaults(place, expected, actual) if expected != actual else {}
        for name in {**expected, **actual}:
            before, after = expected.get(name), actual.get(name)
            if type(before) is type(after) is int and before == after:  # most of a vocabulary
                continue
            below = place.below(name, is_long)
            if isinstance(defaults.get(name), dict):
                below = below._replace(defaults=defaults[name])
            if (before is None) == (after is None):
                yield from self.values(below, before, after)
                continue
            lacking: Absent = "expected" if before is None else "actual"
            own, other = (actual, expected) if before is None else (expected, actual)
            lone = LoneValue(
                file=self._documents.name,
                name=name,
                config=own,
                defaults=defaults,
                holder=self._documents.holder(lacking),
                is_a_setting=has_settings
                or (self._documents.is_config and name in configs.OF_ROPE),
                is_null_in_other=name in other,
            )
            if (weight := self._weight(below, lone)) is not Weight.NONE:
                absent = None if name in other else lacking
                yield Change(
                    below.key, before, after, absent, weight is Weight.MATTERS, below.table
                )

    def _defaults(self, place: _Place, expected: Config, actual: Config) -> Config:
        if self._documents.name != configs.CONFIG:
            return {}
        model_type = (
            {**place.defaults, **expected, **actual}.get("model_type")
            if place.holds_settings
            else None
        )
        defaults = configs.defaults_of(model_type) or place.defaults
        return {**(defaults.get("rope_parameters") or {}), **defaults}

    def _is_harmless(self, place: _Place, *values: Any) -> bool:
        is_asked_for = not self._asked_for.isdisjoint(place.key.split("/"))
        return (is_asked_for and self._documents.is_config) or harmless.is_harmless_value(
            place.key, *values
        )

    def _weight(self, place: _Place, lone: LoneValue) -> Weight:
        if self._is_harmless(place, lone.value):
            return Weight.HARMLESS
        if self._documents.name == configs.TOKENIZER:
            known = configs.TOKENIZER_DEFAULTS.get(lone.name, ()) if place.table is None else ()
            return Weight.NONE if is_among(lone.value, known) else Weight.MATTERS
        return weight_of(lone) if self._documents.is_config else Weight.MATTERS
