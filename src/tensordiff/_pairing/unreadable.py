"""Puts the blame for absent keys on the unreadable file that would have held them."""

from __future__ import annotations

from tensordiff._model.dump import Fault, UnreadableFile
from tensordiff._model.pair import Pair

from .members import Match, Member
from .request import Request


def blame_unreadable_files(matches: list[Match]) -> list[Match]:
    in_expected = _by_prefix([match.expected for match in matches])
    in_actual = _by_prefix([match.actual for match in matches])
    if not (in_expected or in_actual):
        return matches
    result = []
    for match in matches:
        if match.expected is None and not isinstance(match.actual, UnreadableFile):
            match = match._replace(expected=_covering(match.key, in_expected))
        elif match.actual is None and not isinstance(match.expected, UnreadableFile):
            match = match._replace(actual=_covering(match.key, in_actual))
        result.append(match)
    return result


def _by_prefix(members: list[Member | None]) -> dict[str, UnreadableFile]:
    return {member.covers: member for member in members if isinstance(member, UnreadableFile)}


def _covering(key: str, files: dict[str, UnreadableFile]) -> UnreadableFile | None:
    parts = key.split("/")
    prefixes = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
    return next((files[prefix] for prefix in prefixes if prefix in files), None)


def without_repeated_causes(pairs: list[Pair], request: Request) -> list[Pair]:
    """An unreadable file keeps its own entry unless a key that is judged reports it."""
    files = {file.item for dump in request.dumps for file in dump.unreadable.values()}
    if not files:
        return pairs
    two_sided = (item for pair in pairs if len(pair.items) == 2 for item in pair.items)
    reported = files & {item for item in two_sided if isinstance(item.leaf, Fault)}

    def is_repeated(pair: Pair) -> bool:
        first, *others = pair.items
        return not others and isinstance(first.leaf, Fault) and first in reported

    return [pair for pair in pairs if not is_repeated(pair)]
