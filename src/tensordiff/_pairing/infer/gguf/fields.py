"""Makes an entry of each field of a GGUF that its source's config gives a value for."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._conventions.gguf import fields
from tensordiff._conventions.gguf.architectures import Architecture
from tensordiff._conventions.gguf.fields import Absence, Field, Like
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import ArrayTensor

from .conversion import Conversion
from .settings import Settings

_FLOAT32_ROUNDING = 2.0**-23  # a GGUF holds its real numbers in float32
_NOT_ROTATED = 1e30  # the divisor by which llama.cpp turns a rotary frequency off
_MOST_FREQUENCIES = 1 << 16  # far past any head size; it bounds what a config can make us allocate


def pair_fields(conversion: Conversion, settings: Settings) -> Iterator[Notice]:
    if not settings.written:
        yield Notice(
            Code.NOTE, "the source has no config.json, so rope, norm eps and heads were not checked"
        )
        return
    table = fields.OF_ANY_ARCHITECTURE
    if conversion.architecture:
        table = {**fields.OF_KNOWN_ARCHITECTURES, **conversion.architecture.own_fields}
    for name, field in table.items():
        _pair_field(conversion, settings, name, field)
    try:
        for name, factors in _rope_tensors(settings):
            tensor = ArrayTensor(factors.astype(np.float32))
            conversion.require(name, tensor, "config.json: rope scaling")
    except (TypeError, ValueError, KeyError, ArithmeticError):
        raise TensorDiffError(
            "config.json of the source has no valid numbers for its rope scaling"
        ) from None
    if conversion.architecture:
        yield from _beyond_the_format(conversion, conversion.architecture, settings)


def _pair_field(conversion: Conversion, settings: Settings, name: str, field: Field) -> None:
    given = ((each, settings.get(each)) for each in field.settings)
    otherwise = "the model's own value", field.otherwise
    setting, value = next(((each, value) for each, value in given if value is not None), otherwise)
    if value is None:
        return
    if field.times != 1 and type(value) in (int, float):
        value *= field.times
    stored, default = conversion.field(name), _default(conversion, name, field)
    if stored is None:
        is_bare = default is Absence.FAILS_IF_RUNNABLE and not conversion.is_runnable
        if default is Absence.IS_NORMAL or is_bare:
            return
    default = None if isinstance(default, Absence) else default
    value = _spelled_like(value, default if stored is None else stored)
    conversion.require(f"{conversion.name}.{name}", value, f"config.json: {setting}", default)


def _default(conversion: Conversion, name: str, field: Field) -> Any:
    """What llama.cpp takes if the field is absent."""
    if isinstance(field.if_absent, Like):
        other = field.if_absent.field
        return conversion.field(other) or fields.OF_KNOWN_ARCHITECTURES[other].if_absent
    if name == "rope.scaling.factor":  # the first GGUFs had another name for it
        return conversion.field("rope.scale_linear") or field.if_absent
    if name == "attention.scale" and conversion.is_runnable:
        return Absence.FAILS  # llama.cpp would take the root of the head size
    return field.if_absent


def _spelled_like(value: Any, stored: Any) -> Any:
    """JSON has one kind of number, and a GGUF may repeat a value for each layer."""
    if type(value) not in (int, float):
        return value
    if type(stored) is float and abs(value) < 1e300:
        is_same = math.isclose(value, stored, rel_tol=_FLOAT32_ROUNDING)
        return stored if is_same else float(value)
    if type(stored) is list and stored and all(each == value for each in stored):
        return stored
    return stored if type(stored) is int and stored == value else value


def _rope_tensors(settings: Settings) -> Iterator[tuple[str, Array]]:
    """The kinds of rope scaling that a GGUF holds as a divisor for each frequency."""
    rope = settings.rope
    if settings.rope_type == "llama3":
        exponents = _frequency_numbers(settings.head_size())
        wavelengths = 2 * math.pi * rope.get("rope_theta", 1e4) ** (exponents / len(exponents))
        low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
        turns = rope.get("original_max_position_embeddings", 8192) / wavelengths
        # Llama 4 has low == high, and so no frequencies in between.
        kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else 1.0 * (turns > high)
        yield "rope_freqs.weight", 1 / ((1 - kept) / rope.get("factor", 8.0) + kept)
    elif settings.rope_type == "proportional":
        numbers = _frequency_numbers(settings.get("head size of the full layers"))
        rotated = int(len(numbers) * rope.get("partial_rotary_factor", 1))
        yield "rope_freqs.weight", np.where(numbers < rotated, 1, _NOT_ROTATED)
    elif "long_factor" in rope:
        yield "rope_factors_long.weight", np.array(rope["long_factor"], float)
        yield "rope_factors_short.weight", np.array(rope["short_factor"], float)


def _frequency_numbers(head_size: Any) -> Array:
    if not 0 < head_size // 2 <= _MOST_FREQUENCIES:
        raise ValueError(head_size)
    return np.arange(head_size // 2)


def _beyond_the_format(
    conversion: Conversion, architecture: Architecture, settings: Settings
) -> Iterator[Notice]:
    """Settings that no GGUF of this architecture can hold, and that matter only in long texts."""
    window, kinds = settings.get("sliding window"), settings.get("layers that slide")
    context = settings.count("max_position_embeddings") or math.inf
    slides = type(window) is int and 0 < window < context and (kinds is None or any(kinds))
    if slides and fields.WINDOW not in architecture.own_fields:
        yield Notice(
            Code.NOTE,
            f"llama.cpp has no sliding window for {conversion.name}, so past {window:,} tokens"
            " it does not compute what the source does",
        )
    if settings.rope_type == "dynamic":
        yield Notice(
            Code.NOTE,
            "llama.cpp has no dynamic rope scaling, so past the context length"
            " it does not compute what the source does",
        )
