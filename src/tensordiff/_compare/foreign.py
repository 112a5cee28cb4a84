"""Weights that cannot be read pass only where both sides have the same bytes."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base import keys
from tensordiff._model.dump import Dump, ForeignWeights, Item, Symbol
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._scan.jobs import Job, Workers
from tensordiff._tensor.source import same_bytes


def settle_foreign_weights(dumps: Sequence[Dump], options: Options, workers: Workers) -> None:
    """Makes each an entry that is equal, or else an unreadable file."""
    expected, actual = dumps[:2]
    for dump in dumps:
        dump.unreadable |= {key: weights.as_unreadable for key, weights in dump.foreign.items()}
    for key in sorted(expected.foreign.keys() & actual.foreign.keys()):
        is_wanted = not any(keys.matches(glob, key) for glob in options.exclude)
        if is_wanted and _are_the_same(expected.foreign[key], actual.foreign[key], workers):
            for dump in (expected, actual):
                kind, file = dump.foreign[key].kind, dump.unreadable.pop(key).file
                dump.items.setdefault(key, Item(key, Symbol(f"<{kind}>"), file))
                text = f"{kind}, which cannot be read; both sides have the same bytes"
                dump.notices.append(Notice(Code.SAME_BYTES, text, (file,)))


def _are_the_same(expected: ForeignWeights, actual: ForeignWeights, workers: Workers) -> bool:
    if expected.sources.keys() != actual.sources.keys():
        return False
    jobs = (
        Job(same_bytes, (source, actual.sources[name]), source.size)
        for name, source in expected.sources.items()
    )
    return all(result is True for result in workers.map(jobs))
