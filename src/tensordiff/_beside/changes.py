"""The values in which two JSON documents differ, and whether each difference matters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from tensordiff._base import keys
from tensordiff._conventions import configs, harmless
from tensordiff._conventions.configs import Config
from tensordiff._model.results import Change
from tensordiff._options.options import Options

from .spelling import spelled_like

_LONG = 32  # entries of a list or table, past which its rows are not each a setting
Absent = Literal["expected", "actual"]


class Documents(NamedTuple):
    """One file's contents on each side, and what is known of the releases that wrote them."""

    name: str  # without its folder
    expected: Any
    actual: Any
    older: Absent | None = None  # the side that an older release wrote

    @property
    def is_config(self) -> bool:
        return self.name.endswith("config.json")


class _Place(NamedTuple):
    key: str = ""
    name: str = ""  # the last part of the key, which may itself hold a slash
    table: str | None = None  # the long list or table around it
    holds_settings: bool = True  # it is the config itself, or that of a part such as `text_config`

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
        elif not _are_equal(expected, actual):
            failed = not self._is_harmless(place, expected, actual)
            yield Change(place.key, expected, actual, failed=failed, _table=place.table)

    def _tables(self, place: _Place, expected: Config, actual: Config) -> Iterator[Change]:
        has_settings = self._documents.is_config and place.holds_settings
        if has_settings:
            expected, actual = spelled_like(expected, actual), spelled_like(actual, expected)
        is_long = not has_settings and max(len(expected), len(actual)) > _LONG
        for name in {**expected, **actual}:
            before, after = expected.get(name), actual.get(name)
            if type(before) is type(after) is int and before == after:  # most of a vocabulary
                continue
            below = place.below(name, is_long)
            if (before is None) == (after is None):
                yield from self.values(below, before, after)
                continue
            lacking: Absent = "expected" if before is None else "actual"
            holder, other = (actual, expected) if before is None else (expected, actual)
            matters = self._matters_alone(
                below, has_settings, holder, lacking, is_null=name in other
            )
            if matters is not None:
                absent = None if name in other else lacking
                yield Change(below.key, before, after, absent, matters, below.table)

    def _is_harmless(self, place: _Place, *values: Any) -> bool:
        is_asked_for = not self._asked_for.isdisjoint(place.key.split("/"))
        return (is_asked_for and self._documents.is_config) or harmless.is_harmless_value(
            place.key, *values
        )

    def _matters_alone(
        self, place: _Place, is_a_setting: bool, holder: Config, lacking: Absent, is_null: bool
    ) -> bool | None:
        """Whether a value that one side lacks matters; None where it is no difference at all."""
        name, older = place.name, self._documents.older
        value = holder[name]
        if self._is_harmless(place, value):
            return False
        if self._documents.name == configs.TOKENIZER:
            is_default = place.table is None and _is_among(
                value, configs.TOKENIZER_DEFAULTS.get(name, ())
            )
            return None if is_default else True
        if not self._documents.is_config:
            return True
        # A newer release writes out its defaults. Without stamps, actual is taken for the newer.
        may_be_written_out = older == lacking or (older is None and lacking == "expected")
        setting = configs.SETTINGS.get(name) if is_a_setting or "rope_" in place.key else None
        if setting is None:
            is_switched_off = may_be_written_out and not value
            is_of_another_release = older is not None and not is_null
            return not (is_a_setting and (is_of_another_release or is_switched_off))
        if _is_among(value, setting.neutral) or _is_derived(value, setting, holder):
            return None
        if may_be_written_out and _is_among(value, setting.usual):
            return None
        return not (setting.has_no_fixed_default and older == lacking and not is_null)


def _is_derived(value: Any, setting: configs.Setting, config: Config) -> bool:
    with suppress(LookupError, TypeError, ArithmeticError):
        return setting.derived is not None and _are_equal(value, setting.derived(config))
    return False


def _is_among(value: Any, known: Iterable[Any]) -> bool:
    return any(_are_equal(value, each) for each in known)


def _are_equal(expected: Any, actual: Any) -> bool:
    """JSON has one kind of number, so 1 equals 1.0; but it does not equal true."""
    if isinstance(expected, bool) != isinstance(actual, bool):
        return False
    return bool(expected == actual or (expected != expected and actual != actual))
