"""Compares the text around the tensors of two logs or tables, such as `loss: 0.53` or a header.

Nobody knows what such a line means, or which tolerance it deserves. So a difference is undecided.
"""

from __future__ import annotations

import math
import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._base.phrases import counted, some
from tensordiff._conventions.log_lines import without_circumstances
from tensordiff._model.dump import Dump, ReadFile, Remarks
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.request import Request

from .choices import Choices

_NUMBER = re.compile(
    r"(?<![\w.])([-+]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[-+]?[0-9]{1,3})?|nan|inf))(?!\w)",
    re.IGNORECASE | re.ASCII,
)
_PLACE = "\0"  # of a number, in a line's wording
_LABELS_A_VALUE = re.compile(r": *[^ ]|\b(True|False|None)\b|\w*(Error|Exception)\b")
_PUNCTUATION = " :;,|()[]{}>#*-'\""
_RTOL = 1e-5  # a float32 sum in another order stays within it
_COARSE = 0.01  # as for tensors, a number whose rounding is over this share of it says too little
_LONGEST_QUOTE = 60
_ByStem = dict[str, tuple[str, ReadFile]]  # each file with its name


class _Line(NamedTuple):
    text: str
    wording: str
    numbers: list[str]

    @property
    def has_a_value(self) -> bool:
        return bool(self.numbers or _LABELS_A_VALUE.search(self.wording))

    @property
    def quoted(self) -> str:
        return _quoted(self.text)


def compare_remarks(request: Request) -> Iterator[Notice]:
    choices, options = Choices(request), request.options
    if options.structure_only:
        return
    are_single = all(dump.only_file for dump in request.dumps)
    in_expected, in_actual = (_by_stem(dump, are_single) for dump in request.dumps)
    in_actual = _named_like(in_actual, in_expected)
    for stem in in_expected | in_actual:
        files = dict(side[stem] for side in (in_expected, in_actual) if stem in side)
        if not choices.is_selected(stem, *(file.relative for file in files.values())):
            continue
        if stem in in_expected and stem in in_actual:
            (_, expected), (name, actual) = in_expected[stem], in_actual[stem]
            assert expected.remarks and actual.remarks
            yield from _on_both(expected.remarks, actual.remarks, name, options.exact)
        else:
            yield from _on_one(files)


def _by_stem(dump: Dump, is_single: bool) -> _ByStem:
    return {
        "" if is_single else posixpath.splitext(file.relative)[0]: (name, file)
        for name, file in dump.files.items()
        if file.remarks
    }


def _named_like(own: _ByStem, other: _ByStem) -> _ByStem:
    """Files with other names, whose tensors a rename has paired, pair in their order."""
    lone, others = (
        sorted(a.keys() - b.keys(), key=keys.natural) for a, b in ((own, other), (other, own))
    )
    names = dict(zip(lone, others, strict=True)) if len(lone) == len(others) else {}
    return {names.get(stem, stem): file for stem, file in own.items()}


def not_in_a_fingerprint(request: Request) -> Iterator[Notice]:
    """It keeps no text, so it could not tell that a header or a logged value has changed."""
    choices = Choices(request)
    for file in request.expected.files.values():
        path, remarks = file.relative, file.remarks
        if not (remarks and choices.is_selected(posixpath.splitext(path)[0], path)):
            continue
        if remarks.header or any(line.has_a_value for line in _lines_of(remarks)):
            text = (
                f"the fingerprint lacks the header or the other lines of {path}; if they do not"
                " matter, make it with --tensors-only"
            )
            label = "text is not in the fingerprint"
            yield Notice(Code.NOT_IN_THE_FINGERPRINT, text, keys=(path,), label=label)


def _on_one(files: dict[str, ReadFile]) -> Iterator[Notice]:
    """A file of another format has nothing that they could differ from."""
    for name, file in files.items():
        if not file.remarks or file.remarks.is_of_a_table:
            continue
        lines = _lines_of(file.remarks)
        if figure := next((ln for ln in lines if not all(map(_is_whole, ln.numbers))), None):
            text = (
                "the other side has nothing to compare with this log's other lines, such as"
                f" {figure.quoted}"
            )
            yield Notice(Code.NOTE, text, (name,))


def _on_both(expected: Remarks, actual: Remarks, name: str, is_exact: bool) -> Iterator[Notice]:
    if expected.header and actual.header and sorted(expected.header) != sorted(actual.header):
        yield _doubt(name, _on_headers(expected.header, actual.header), "the headers differ")
    if expected.text == actual.text:
        return
    changed, missing, added = _differences(_lines_of(expected), _lines_of(actual), is_exact)
    found = [f"expected has {one.quoted}, and actual has {other.quoted}" for one, other in changed]
    if not (expected.is_of_a_table or actual.is_of_a_table):  # a table may have any title, or none
        found += _on_lone_lines(missing, added)
    if found:
        more = f" (and {counted(len(found) - 1, 'more line')})" if found[1:] else ""
        yield _doubt(name, f"outside the tensors, {found[0]}{more}", "the other text differs")
    elif missing or added:
        text = f"only one side has the line {[*missing, *added][0].quoted}"
        yield Notice(Code.HARMLESS_DIFFERENCE, text, keys=("titles or prose",))


def _doubt(name: str, why: str, label: str) -> Notice:
    text = f"{why}; if that does not matter, --tensors-only leaves it out"
    return Notice(Code.TEXT_DIFFERS, text, (name,), label=label)


def _on_headers(expected: tuple[str, ...], actual: tuple[str, ...]) -> str:
    missing, added = _only_in(expected, set(actual)), _only_in(actual, set(expected))
    return (
        f"the headers name different columns: {missing} only in expected, and {added} only in"
        " actual"
    )


def _only_in(own: tuple[str, ...], other: set[str]) -> str:
    return some([_quoted(name) for name in own if name not in other]) or "none"


def _on_lone_lines(missing: list[_Line], added: list[_Line]) -> list[str]:
    """Prose that one side adds says nothing against the other. Prose in place of other may."""
    if missing and added:
        first = f"expected has {missing[0].quoted}, and actual has {added[0].quoted}"
        return [first] * max(len(missing), len(added))
    side = "expected" if missing else "actual"
    return [f"only {side} has {line.quoted}" for line in missing or added if line.has_a_value]


def _differences(
    expected: Iterable[_Line], actual: Iterable[_Line], is_exact: bool
) -> tuple[list[tuple[_Line, _Line]], list[_Line], list[_Line]]:
    """Lines of one wording pair in order: those with other numbers, then each side's leftovers."""
    waiting = defaultdict[str, deque[_Line]](deque)
    for line in actual:
        waiting[line.wording].append(line)
    changed, missing = [], []
    for line in expected:
        if not (partners := waiting.get(line.wording)):
            missing.append(line)
            continue
        partner = partners.popleft()
        if not all(
            _agree(*two, is_exact) for two in zip(line.numbers, partner.numbers, strict=True)
        ):
            changed.append((line, partner))
    return changed, missing, [line for lines in waiting.values() for line in lines]


def _lines_of(remarks: Remarks) -> Iterator[_Line]:
    for text in remarks.text.split("\n"):
        parts = _NUMBER.split(without_circumstances(text.replace(_PLACE, "")))
        wording = " ".join(_PLACE.join(parts[::2]).replace("=", ":").replace(":", " : ").split())
        if wording.strip(_PUNCTUATION):
            yield _Line(text, wording.lstrip(_PUNCTUATION), parts[1::2])


def _is_whole(number: str) -> bool:
    return number.lstrip("+-").isdigit()


def _agree(expected: str, actual: str, is_exact: bool) -> bool:
    one, other = Decimal(expected), Decimal(actual)
    if one == other or (one.is_nan() and other.is_nan()):
        return True
    size = max(abs(float(one)), abs(float(other)))
    if is_exact or not (one.is_finite() and other.is_finite() and math.isfinite(size)):
        return False
    if one == one.to_integral_value() and other == other.to_integral_value():
        return False
    # Only the coarser one's rounding counts, so a last digit that differs is never excused by it.
    half = float(f"0.5e{max(int(number.as_tuple().exponent) for number in (one, other))}")
    return abs(float(one) - float(other)) <= _RTOL * size + (half if half <= _COARSE * size else 0)


def _quoted(text: str) -> str:
    text = " ".join(text.split())
    return repr(text if len(text) <= _LONGEST_QUOTE else f"...{text[-_LONGEST_QUOTE:]}")
