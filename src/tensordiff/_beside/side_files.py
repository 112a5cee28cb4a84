"""Compares the files that lie beside the weights: JSON by meaning, and others by their bytes."""

from __future__ import annotations

import math
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tensordiff._base import keys
from tensordiff._base.errors import FormatError
from tensordiff._base.phrases import some
from tensordiff._conventions import configs, harmless
from tensordiff._loading.documents import why_not_json
from tensordiff._model.abridged import abridged
from tensordiff._model.dump import Fault, FilePrint, SideSource
from tensordiff._model.results import Change, SideFile
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Kind
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._pairing.request import Request
from tensordiff._scan.jobs import Job, Workers
from tensordiff._tensor.digests import digest_of_file
from tensordiff._tensor.source import SLOW_SEEK, Source, same_bytes

from .changes import Documents, changes_in
from .choices import Choices
from .folder import SideFolder
from .lone_files import is_held_elsewhere, is_only_of_the_quantization

_MOST_CHANGES = 200  # that a report lists for one file
_MOST_OF_A_TABLE = 12


def compare_side_files(request: Request, workers: Workers) -> Staged[tuple[SideFile, ...]]:
    """Those that fail come first."""

    comparison = _SideFiles(request)
    files = sorted(
        comparison.run(workers), key=lambda file: (not file.failed, file.status == "equal")
    )
    return Staged(tuple(files), comparison.notices + _summary(files))


class _SideFiles:
    def __init__(self, request: Request) -> None:
        self._choices, self._options = Choices(request), request.options
        self._expected, self._actual = SideFolder(request.expected), SideFolder(request.actual)
        self._adapter = request.adapter
        self._is_a_copy = request.expected.packaging.is_like(request.actual.packaging)
        self.notices: list[Notice] = []

    def run(self, workers: Workers) -> Iterator[SideFile]:
        pairs, lone = self._paired()
        wanted = []
        for paths in pairs:
            if self._may_be_selected(*paths):
                wanted.append(paths)
            else:
                self._settle(Code.ALLOWED, *paths)
        jobs = (self._job(*paths) for paths in wanted)
        for paths, is_same in zip(wanted, workers.map(jobs), strict=True):
            yield self._of_both(*paths, is_same)
        for side, path in lone:
            yield from self._of_one(side, path)

    def _paired(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """The paths that are on both sides; and the others, each after its side."""
        expected, actual = self._expected.files, self._actual.files
        pairs = {(path, path) for path in expected if path in actual}
        for path in expected.keys() - actual.keys():
            pairs |= (
                {(path, self._without_ranks(path))}
                if self._without_ranks(path) in actual
                else set()
            )
        for path in actual.keys() - expected.keys():
            pairs |= (
                {(self._without_ranks(path), path)}
                if self._without_ranks(path) in expected
                else set()
            )
        lone = [("expected", path) for path in expected.keys() - {path for path, _ in pairs}]
        lone += [("actual", path) for path in actual.keys() - {path for _, path in pairs}]
        return sorted(pairs, key=_config_first), sorted(lone, key=_config_first)

    def _without_ranks(self, path: str) -> str:
        *folders, name = path.split("/")
        globs = self._options.shards
        return "/".join([*(f for f in folders if not any(keys.matches(g, f) for g in globs)), name])

    def _may_be_selected(self, *paths: str) -> bool:
        """Of a JSON file, single keys may be."""
        if self._options.tensors_only or self._choices.is_excluded(*paths):
            return False
        selectors = (*self._options.include, *self._options.attributes)
        names_a_key = paths[0].endswith(".json") and any(
            each.startswith(("*", *(f"{path}/" for path in paths))) for each in selectors
        )
        return names_a_key or self._choices.is_selected(*paths)

    def _settle(
        self, code: Code, in_expected: str | None, in_actual: str | None, **told: Any
    ) -> None:
        things = tuple(
            side.dump.inventory.things(Kind.FILE, [path])
            for side, path in ((self._expected, in_expected), (self._actual, in_actual))
            if path is not None
        )
        self.notices.append(Notice(code, settles=things, **told))

    def _job(self, in_expected: str, in_actual: str) -> Job[bool]:
        sides = self._expected.files[in_expected], self._actual.files[in_actual]
        sources = [side for side in sides if isinstance(side, Source)]
        is_light = all(s.size < SLOW_SEEK and s.seek_cost < SLOW_SEEK for s in sources)
        by_size = self._options.structure_only and not in_expected.endswith(".json")
        return Job(
            _have_same_bytes, (*sides, by_size), max((s.size for s in sources), default=0), is_light
        )

    def _of_both(self, in_expected: str, in_actual: str, is_same: bool | Fault) -> SideFile:
        paths, name = (in_expected, in_actual), max(in_expected, in_actual, key=len)
        if isinstance(is_same, Fault):
            if harmless.is_harmless_file(name):
                self._settle(
                    Code.HARMLESS_DIFFERENCE, *paths, text=f"{name} cannot be read", keys=(name,)
                )
            else:
                text = f"{name} cannot be read ({is_same.cause}); fix it, or --exclude it"
                self._settle(
                    Code.SIDE_FILE_UNREAD,
                    *paths,
                    text=text,
                    keys=(name,),
                    label="a side file is unread",
                )
            return SideFile(name, "unread")
        expected, actual = self._expected, self._actual
        has_companions = expected.companions(in_expected, actual) or actual.companions(
            in_actual, expected
        )
        changes = [] if is_same and not has_companions else self._changes(in_expected, in_actual)
        if changes == []:
            self._settle(Code.AGREES, *paths)
            return SideFile(name, "equal")
        if changes is not None:
            return self._with_changes(name, paths, changes)
        if self._is_harmless(name) or not self._choices.is_selected(*paths):
            self._settle(Code.HARMLESS_DIFFERENCE, *paths, text=f"{name} differs", keys=(name,))
            return SideFile(name, "different")
        self._settle(Code.DIFFERS, *paths)
        for source in (expected.files[in_expected], actual.files[in_actual]):
            if name.lower().endswith(".json") and isinstance(source, Source):
                if why := why_not_json(source):
                    text = f"its bytes were compared, since {why}"
                    self.notices.append(Notice(Code.NOTE, text, (source.name,)))
        return SideFile(name, "different", failed=True)

    def _is_harmless(self, path: str) -> bool:
        is_of_the_quantizer = posixpath.basename(path) in harmless.QUANTIZER_FILES
        return harmless.is_harmless_file(path) or (self._options.dequantize and is_of_the_quantizer)

    def _changes(self, in_expected: str, in_actual: str) -> list[Change] | None:
        """Those that the user has not accepted. None unless both files can be read for meaning."""
        expected, actual, name = self._expected, self._actual, posixpath.basename(in_expected)
        before, after = expected.documents_against(in_expected, actual, in_actual)
        if before is None or after is None or self._is_harmless(name):
            return None
        if in_expected in expected.dump.file_prints or in_actual in actual.dump.file_prints:
            before, after = abridged(before), abridged(after)
        if self._adapter and in_expected == "config.json":
            from tensordiff._pairing.merging import config_after_merge

            before = config_after_merge(before, self._adapter)
        documents = Documents(name, before, after)
        if documents.is_config:
            releases = expected.release(in_expected), actual.release(in_actual)
            documents = documents._replace(releases=releases)
        else:
            expected.forget(in_expected)
            actual.forget(in_actual)
        try:
            found = changes_in(documents, self._options)
            return [each for each in found if not self._is_accepted(each, in_expected, in_actual)]
        except RecursionError:
            return None

    def _is_accepted(self, change: Change, *paths: str) -> bool:
        parts = change.key.split("/")
        above = ["/".join(parts[:length]) for length in range(len(parts) + 1)]
        if parts[0] == "rope_parameters":  # it may have moved there
            above += [parts[-1], "rope_scaling"] if parts[-1] != "rope_theta" else [parts[-1]]
        names = [keys.join(path, key) for path in set(paths) for key in above]
        if not self._choices.is_selected(*names):
            return True
        if change.absent:
            return self._choices.allows_absence(change.absent, *names)
        policy = self._choices.policy_by_rules(*names)
        are_numbers = all(type(value) in (int, float) for value in (change.expected, change.actual))
        if not (are_numbers and (policy.rtol or policy.atol)):
            return False
        limit = (policy.atol or 0.0) + (policy.rtol or 0.0) * abs(change.expected)
        return bool(abs(change.actual - change.expected) <= limit < math.inf)

    def _with_changes(self, name: str, paths: tuple[str, str], changes: list[Change]) -> SideFile:
        if minor := [_short_name(change.key) for change in changes if not change.failed]:
            minor = list(dict.fromkeys(minor))
            self._settle(
                Code.HARMLESS_DIFFERENCE,
                *paths,
                text=f"{name}: {some(minor, 8)}",
                keys=tuple(minor),
            )
        if failed := any(change.failed for change in changes):
            self._settle(Code.DIFFERS, *paths)
        # The rows of a long table must not crowd a setting out of the list.
        rows, listed = Counter[str | None](), []
        for change in sorted(changes, key=lambda change: not change.failed):
            rows[change._table] += 1
            if change._table is None or rows[change._table] <= _MOST_OF_A_TABLE:
                listed.append(change)
        listed = listed[:_MOST_CHANGES]
        return SideFile(name, "different", tuple(listed), len(changes) - len(listed), failed)

    def _of_one(self, side: str, path: str) -> Iterator[SideFile]:
        own, other = (
            (self._expected, self._actual) if side == "expected" else (self._actual, self._expected)
        )
        paths = (path, None) if side == "expected" else (None, path)
        lacking, file = (
            ("actual", SideFile(path, "missing"))
            if side == "expected"
            else ("expected", SideFile(path, "unexpected"))
        )
        if not self._choices.is_selected(path):
            self._settle(Code.ALLOWED, *paths)
            return
        is_asked_for = self._options.dequantize and is_only_of_the_quantization(path, own)
        if self._is_harmless(path) or is_asked_for or is_held_elsewhere(path, own, other):
            self._settle(
                Code.HARMLESS_DIFFERENCE, *paths, text=f"only {side} has {path}", keys=(path,)
            )
        elif not other.dump.packaging.is_known:
            self._settle(Code.NOT_IN_THIS_FORMAT, *paths, text="side files", count=1)
        elif not self._is_a_copy and configs.FOR_LOADING.fullmatch(posixpath.basename(path)):
            why = "configs and tokenizer files that the other format does not use"
            self._settle(Code.NOT_IN_THIS_FORMAT, *paths, text=why, count=1)
        elif self._choices.allows_absence(lacking, path):
            self._settle(Code.ALLOWED, *paths)
        else:
            self._settle(Code.DIFFERS, *paths)
            file = replace(file, failed=True)
        yield file


def _short_name(key: str) -> str:
    parts = key.split("/")
    return next((part for part in parts if part in harmless.OF_QUANTIZATION), parts[-1])


def _config_first(paths: tuple[str, str]) -> tuple[bool, str]:
    return not paths[1].endswith("config.json"), keys.natural(paths[1])


def _have_same_bytes(expected: SideSource, actual: SideSource, by_size: bool) -> bool:
    if expected is None or actual is None:
        raise FormatError("it cannot be opened")
    if by_size or expected.size != actual.size:
        return expected.size == actual.size
    if isinstance(expected, Source) and isinstance(actual, Source):
        return same_bytes(expected, actual)
    first, second = (
        side.digest if isinstance(side, FilePrint) else digest_of_file(side)
        for side in (expected, actual)
    )
    return first == second


def _summary(files: Sequence[SideFile]) -> list[Notice]:
    """The words for the verdict line."""
    failing = [file for file in files if file.failed]
    if not failing:
        return []
    how = {"missing": "is missing", "unexpected": "is only in actual"}.get(
        failing[0].status, "differs"
    )
    label = f"{len(failing):,} side files differ" if failing[1:] else f"{failing[0].file} {how}"
    return [Notice(Code.DIFFERS, label=label)]
