"""Compares the metadata of the files, such as the `__metadata__` of a safetensors header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import some
from tensordiff._conventions import harmless
from tensordiff._formats.interface import parse_json
from tensordiff._loading.documents import METADATA
from tensordiff._model.change_text import change_text
from tensordiff._model.dump import UNKNOWN_FORMAT, Dump
from tensordiff._model.results import Change
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

from .changes import Documents, changes_in
from .choices import Choices


def compare_metadata(request: Request) -> Iterator[Notice]:
    expected, actual = request.dumps
    choices, failing, minor = Choices(request), [], []
    is_same_format = bool(expected.packaging.formats & actual.packaging.formats)
    for key in {**expected.metadata, **actual.metadata}:
        things = tuple(dump.inventory.things(Kind.METADATA, [key]) for dump in request.dumps)
        before, after = _value(expected, key, actual), _value(actual, key, expected)
        names, lacking = (key, f"{METADATA}/{key}"), "expected" if before is None else "actual"
        is_lone = before is None or after is None
        changes = [] if before == after else list(_changes(key, before, after, request.options))
        describes_codes = harmless.QUANTIZER_METADATA.fullmatch(
            f"{key.rpartition('/')[2]}={before or after}"
        )
        if describes_codes and request.options.dequantize:
            yield Notice(Code.LAYOUT, settles=things)
        elif not changes:
            yield Notice(Code.AGREES, settles=things)
        elif not choices.is_selected(*names) or (
            is_lone and choices.allows_absence(lacking, *names)
        ):
            yield Notice(Code.ALLOWED, settles=things)
        elif not any(change.failed for change in changes):
            minor.append(key.rpartition("/")[2])
            yield Notice(Code.LAYOUT, settles=things)
        elif is_lone and any(UNKNOWN_FORMAT in dump.packaging.formats for dump in request.dumps):
            text = (
                f"the fingerprint's source had no metadata to compare with {key}; if that does not"
                f" matter, --exclude {METADATA}/{key}"
            )
            label = "metadata is not in the fingerprint"
            yield Notice(
                Code.NOT_IN_THE_FINGERPRINT, text, keys=(key,), label=label, settles=things
            )
        elif is_lone and not is_same_format:
            why = "metadata that the other format does not keep"
            yield Notice(Code.NOT_IN_THIS_FORMAT, why, count=1, settles=things)
        else:
            failing += [change for change in changes if change.failed]
            yield Notice(Code.DIFFERS, settles=things)
    if minor := list(dict.fromkeys(minor)):
        text = f"the metadata differs in {some(minor)}"
        yield Notice(
            Code.HARMLESS_DIFFERENCE, text, keys=tuple(minor), label="harmless metadata differs"
        )
    for change in failing:
        yield Notice(
            Code.METADATA_DIFFERS, f"metadata {change_text(change)}", label="metadata differs"
        )


def _value(own: Dump, key: str, other: Dump) -> str | None:
    """Where files are cut or named otherwise, the same value of any file stands for it."""
    if key in own.metadata:
        return own.metadata[key]
    (prefix, _, name), wanted = key.rpartition("/"), other.metadata[key]
    if prefix and prefix in own.branches:
        return None  # it has that very file
    values = [
        value for its_key, value in own.metadata.items() if its_key.rpartition("/")[2] == name
    ]
    return wanted if wanted in values else next(iter(values), None)


def _changes(key: str, before: str | None, after: str | None, options: Options) -> Iterable[Change]:
    if key.rpartition("/")[2] == harmless.WRITER:
        return [Change(key, before, after, failed=not {before, after} <= harmless.FRAMEWORKS)]
    # diffusers keeps a LoRA's config in one value, as JSON.
    expected, actual = ({} if text is None else {key: _parsed(text)} for text in (before, after))
    return changes_in(Documents(METADATA, expected, actual), options)


def _parsed(text: str) -> Any:
    with suppress(FormatError):
        if str(text).startswith("{"):
            return parse_json(text)
    return text
