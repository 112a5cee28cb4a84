"""Whether a value that only one of two configs has is a difference, or a default written out."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from tensordiff._base.records import NamedTuple
from tensordiff._conventions import configs
from tensordiff._conventions.configs import Config


class Weight(Enum):
    NONE = auto()  # it is known to be what its absence means
    HARMLESS = auto()  # it is taken for a newer release's default
    MATTERS = auto()


class Holder(Enum):
    """The release that wrote the value, against the one that wrote the other config."""

    NEWER = auto()
    OLDER = auto()
    SAME = auto()
    MAYBE_NEWER = auto()  # neither has a stamp, and actual has the value


class LoneValue(NamedTuple):
    file: str
    name: str
    config: Config  # the level of the config that holds it
    defaults: Config  # of that level, where its kind of model is known
    holder: Holder
    is_a_setting: bool  # it lies in the config itself, or in that of a part such as `text_config`
    is_null_in_other: bool

    @property
    def value(self) -> Any:
        return self.config[self.name]


def weight_of(lone: LoneValue) -> Weight:
    setting = configs.SETTINGS.get(lone.name) if lone.is_a_setting else None
    if lone.name in lone.defaults and not lone.is_null_in_other:
        return Weight.NONE if are_equal(lone.value, lone.defaults[lone.name]) else Weight.MATTERS
    if setting:
        return _of_a_known_setting(lone, setting)
    if not lone.is_a_setting:
        return Weight.MATTERS
    if are_equal(lone.value, configs.OF_EVERY_OLDER_CONFIG.get(lone.name)):
        return Weight.NONE
    return Weight.HARMLESS if _may_be_a_default(lone) else Weight.MATTERS


def _of_a_known_setting(lone: LoneValue, setting: configs.Setting) -> Weight:
    if is_among(lone.value, setting.neutral) or _is_derived(lone, setting):
        return Weight.NONE
    if lone.holder in (Holder.NEWER, Holder.MAYBE_NEWER) and is_among(lone.value, setting.usual):
        return Weight.NONE
    is_written_out = lone.holder is Holder.NEWER and not lone.is_null_in_other
    has_defaults = lone.file != configs.GENERATION_CONFIG
    return (
        Weight.HARMLESS
        if setting.has_no_fixed_default and is_written_out and has_defaults
        else Weight.MATTERS
    )


def _may_be_a_default(lone: LoneValue) -> bool:
    """Of a key that no table knows."""
    if lone.file == configs.GENERATION_CONFIG:  # no release writes its defaults there
        return lone.name.startswith("_")
    if lone.holder is Holder.OLDER:
        is_pruned = configs.PRUNED_BY_LATER_RELEASES.fullmatch(lone.file) is not None
        return is_pruned and not lone.is_null_in_other
    if lone.holder is Holder.NEWER and not lone.is_null_in_other:
        return True
    return lone.holder is not Holder.SAME and not lone.value


def _is_derived(lone: LoneValue, setting: configs.Setting) -> bool:
    with suppress(LookupError, TypeError, ArithmeticError):
        config = {**lone.defaults, **lone.config}
        return setting.derived is not None and are_equal(lone.value, setting.derived(config))
    return False


def is_among(value: Any, known: Iterable[Any]) -> bool:
    return any(are_equal(value, each) for each in known)


def are_equal(expected: Any, actual: Any) -> bool:
    """JSON has one kind of number, so 1 equals 1.0; but it does not equal true."""
    if isinstance(expected, bool) != isinstance(actual, bool):
        return False
    return bool(expected == actual or (expected != expected and actual != actual))
