"""The doubts of loading and pairing: those that are settled, and those that are left."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from tensordiff._base.phrases import some
from tensordiff._model.dump import Dump
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request
from tensordiff._tensor.source import same_bytes

from .choices import Choices

_OF_KEYS = (Code.NOT_IN_THE_INDEX, Code.RANK_LACKS_KEYS, Code.RESULT_NOT_RECORDED)


def without_settled_doubts(notices: Sequence[Notice], request: Request) -> list[Notice]:
    choices, kept = Choices(request), []
    compared = cache(lambda: _ends_of_compared_keys(notices))

    def is_excused(key: str) -> bool:
        # The selection may have chosen it under the name that a rename gave it.
        is_left_out = not choices.is_selected_key(key) and key not in compared()
        return is_left_out or choices.allows_absence("actual", key)

    for notice in notices:
        if notice.code in _OF_KEYS and all(is_excused(key) for key in notice.keys):
            continue
        if notice.code is Code.PARTLY_READ and _have_same_bytes(notice.files, request):
            notice = replace(notice, code=Code.SAME_BYTES, label="")
        kept.append(notice)
    return kept


def _ends_of_compared_keys(notices: Iterable[Notice]) -> set[str]:
    """With and without their folders, since a doubt names a key without its rank."""
    judged = (things for each in notices if each.code is Code.AGREES for things in each.settles)
    paths = (name.split("/") for things in judged for name in things.names)
    return {"/".join(parts[at:]) for parts in paths for at in range(len(parts))}


def _have_same_bytes(names: Sequence[str], request: Request) -> bool:
    """Whether each of these files has a twin on the other side, so that nothing unread differs."""

    def has_a_twin(name: str, own: Dump, other: Dump) -> bool:
        file = own.files.get(name)
        if file is None or file.source is None:
            return False
        twins = (
            f.source for f in other.files.values() if f.relative == file.relative or other.only_file
        )
        return any(twin and same_bytes(file.source, twin) for twin in twins)

    expected, actual = request.dumps
    return bool(names) and all(
        has_a_twin(n, expected, actual) or has_a_twin(n, actual, expected) for n in names
    )


def unknown_to_an_old_fingerprint(notices: Iterable[Notice], request: Request) -> list[Notice]:
    """Version 1 kept the keys alone, so what the other side has beside them is not judged."""
    if all(dump.packaging.is_known for dump in request.dumps):
        return []
    attributes = {
        item.key for dump in request.dumps for item in dump.items.values() if item.owner is not None
    }
    names = [
        name or things.kind.value
        for notice in notices
        if notice.code in (Code.NOT_IN_THIS_FORMAT, Code.PROGRAM_CONVERTED)
        for things in notice.settles
        for name in things.names
        if things.kind is not Kind.KEY or name in attributes
    ]
    text = (
        "a fingerprint of version 1 holds no side files, metadata or settings, so there is"
        f" nothing to compare with {some(names)}; make the fingerprint again"
    )
    label = "the fingerprint is too old"
    return (
        [Notice(Code.NOT_IN_THE_FINGERPRINT, text, keys=tuple(names), label=label)] if names else []
    )
