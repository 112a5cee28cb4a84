"""Finds the tensors that are printed in a log or a paste, and their labels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensordiff._base.errors import FormatError, LimitError, NoNumbersError
from tensordiff._formats.interface import Contents
from tensordiff._model.dump import Fault, Remarks
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.printed import PrintedTensor

from .layout import NO_NUMBERS
from .printouts import NUMBER, parse_printout

_FIRST = rf"(?:np\.\w+\(|(?i:{NUMBER})(?=[\s,\])]|$))"
_START = re.compile(
    rf"(?:\b(?:np|tf|torch)\.)?\b(?P<call>[Tt]ensor|[Aa]rray|matrix)\(\s*(?=\[|\.\.\.|{_FIRST})"
    rf"|(?<![\w\])\[\x1b])(?<!Size\()(?=(?:\[\s*){{1,32}}(?:\.\.\.[\s,]*)?{_FIRST})"
)
_BRACKET = re.compile(r"[\[\]]")
_SCALAR = re.compile(r"[^,)]{0,100}")
# The rest of a call: `, dtype=torch.float16, grad_fn=<MulBackward0>)`.
_ATTRIBUTES = re.compile(r"(?:[^()\[\]]|\([^()]{0,200}\)){0,400}+\)")
# Bare brackets that begin so are meant as a tensor, and not as `[3/10]` or `[12:00 INFO]`.
_SURELY_A_TENSOR = re.compile(r"\[\s*\[|\[\s*[-+]?[0-9]*\.[0-9]*(e[-+]?[0-9]+)?[\s,]+[-+]?[0-9]")
_ROW_OF_NUMBERS = re.compile(rf"^[ \t]*+{NUMBER}(?:[ \t,;]++{NUMBER})*+[ \t,;*]*+$", re.MULTILINE)
_RUN_OF_FLOATS = re.compile(r"(?<![\w.])(?:[0-9]++\.[0-9]++(?:e[-+]?[0-9]++)?[ \t,;]++-?){2}[0-9]")
_STATED_SHAPE = re.compile(
    r"(?:shape\s*[=:]\s*)?torch\.Size\(\[([0-9, ]*)\]\)|shape=\(([0-9, ]*)\)"
)
_NO_LABEL = re.compile(
    r"\x1b\[[0-9;]*m|Parameter containing:|\b\w*Dict\(|(?:dtype=)?torch\.\w+|^(?:>>>|Out\[\d+\]:)"
)
# What a logger puts first: times, levels, and anything in brackets. It differs from run to run.
_PREFIX = re.compile(
    r"(?:[\s|:-]++|\[[^\[\]]*+\]|\([^()]*pid=\d+\)|[0-9]++[-/:][0-9][-/:.,0-9TZ+]*+"
    r"|[IWE][0-9]{4} [0-9:.]++ ++[0-9]++|\w++\.(?:py|cc|cpp):[0-9]++\]?"  # of glog
    r"|(?:DEBUG|INFO|WARNING|ERROR)\b(?::[\w.]++:)?)*+"
)
_NO_NAME = re.compile(r" |[:=]-?(?:[0-9]*+\.[0-9]|nan|inf)")  # a sentence, or `loss=0.5`
_PUNCTUATION = " \t:=,;'\"(){}>-"
_MOST_TRIES = 10  # brackets within brackets are each tried, and deep ones would take long
_LONGEST_LABEL = 200
_NEARBY = 3 * _LONGEST_LABEL  # characters before a tensor that may say its label or its shape


class _Found(NamedTuple):
    before: str  # the text since the last tensor
    leaf: PrintedTensor | Fault


def may_hold_tensors(text: str) -> bool:
    return _START.search(text) is not None


def tensors_in(text: str) -> Contents:
    """Under their labels; or without labels, numbered as the items of a list are."""
    rest: list[str] = []
    found = list(_printouts(text, rest))
    if not found:
        raise NoNumbersError(NO_NUMBERS)
    notices = _on_what_is_left("\n".join([*(each.before for each in found), *rest]))
    root: dict[str, PrintedTensor | Fault] = {}
    counts, label, others = Counter[str](), "", []
    for before, leaf in found:
        own_label, other_text = _label_in(before)
        others.append(other_text)
        if isinstance(leaf, PrintedTensor) and (shape := _shape_in(before)) not in (
            None,
            list(leaf.shape),
        ):
            others.append(f"torch.Size({shape})")  # of something else
        label = own_label or ("" if "\n" in before else label)  # a tuple shares one
        counts[label] += 1
        key = label or str(counts[label] - 1)
        while key in root:
            key = f"{label}#{max(counts[label], 2)}"
            counts[label] += key in root
        root[key] = leaf
    only = root["0"] if list(root) == ["0"] else None
    if isinstance(only, Fault):
        raise FormatError(only.cause)
    remarks = Remarks("\n".join([*others, *rest]))
    return Contents(root if only is None else only, True, _notices=notices, _remarks=remarks)


def _on_what_is_left(text: str) -> list[Notice]:
    if _ROW_OF_NUMBERS.search(text) or _RUN_OF_FLOATS.search(text):
        why = "it has rows of numbers beside its printed tensors, and only the tensors were read"
        return [Notice(Code.PARTLY_READ, why, label="a file was only partly read")]
    return []


def _printouts(text: str, rest: list[str]) -> Iterator[_Found]:
    """`rest` gets what follows the last one."""
    closers, done, position = _closers(text), 0, 0
    line, counted_to = 1, 0
    tried = 0  # characters in brackets that turned out to be no tensor
    while start := _START.search(text, position):
        call, first = start["call"], start.end()
        end = closers.get(first) if text.startswith("[", first) else _scalar_end(text, first)
        attributes = _ATTRIBUTES.match(text, end) if call and end else None
        try:
            if end is None or (call and not attributes):
                raise FormatError("it is cut short")
            if not call and _is_no_tensor(text, first, end):
                position = end
                continue
            given = attributes[0] if attributes else ""
            shape = _shape_in(text[max(done, start.start() - _NEARBY) : start.start()])
            leaf: PrintedTensor | Fault = parse_printout(
                text[first:end], given, shape, is_of_torch=call == "tensor"
            )
        except FormatError as error:
            if not (call or _is_sure(text, first)):
                tried, position = tried + (end or first) - first, first + 1
                if tried > _MOST_TRIES * len(text):
                    raise LimitError("its brackets are nested past the limit") from None
                continue
            line, counted_to = line + text.count("\n", counted_to, first), first
            leaf = Fault(f"the tensor in line {line:,} cannot be read: {error}")
        yield _Found(text[done : start.start()], leaf)
        # Where a tensor is cut short, its rows cannot be told from what follows.
        done = position = attributes.end() if attributes else end or len(text)
    rest.append(text[done:])


def _closers(text: str) -> dict[int, int]:
    """For each `[` that is closed, the position after its `]`."""
    closers, opened = {}, []
    for bracket in _BRACKET.finditer(text):
        if bracket[0] == "[":
            opened.append(bracket.start())
        elif opened:
            closers[opened.pop()] = bracket.end()
    return closers


def _scalar_end(text: str, first: int) -> int:
    return first + len(found[0]) if (found := _SCALAR.match(text, first)) else first


def _is_sure(text: str, first: int) -> bool:
    return _SURELY_A_TENSOR.match(text, first) is not None


def _is_no_tensor(text: str, first: int, end: int) -> bool:
    """One number in brackets within a sentence is a time, a rank or a footnote."""
    is_one_number = re.fullmatch(r"\[\s*[^\s,\[]+\s*\]", text[first : min(end, first + 60)])
    if not is_one_number:
        return False
    follows_a_word = re.search(r"\w +$", text[max(first - 20, 0) : first])
    is_whole = "." not in is_one_number[0]
    return bool((follows_a_word and is_whole) or re.match(r"[ \t:]*[\w\[<]", text[end : end + 20]))


def _last_lines(before: str) -> list[str]:
    """The start of the tensor's own line, and the two lines above it, the nearest first."""
    lines = before[-_NEARBY:].split("\n")
    return [line[-_LONGEST_LABEL:] for line in lines[:-4:-1]]


def _shape_in(before: str) -> list[int] | None:
    if stated := next(filter(None, map(_STATED_SHAPE.search, _last_lines(before)[:2])), None):
        return [int(extent) for extent in re.findall("[0-9]+", stated[1] or stated[2] or "")]
    return None


def _label_in(before: str) -> tuple[str, str]:
    """What stands before it on its line; or else above it, if that is a name or ends in a colon.

    It also gives all that `before` says beside the label and the shape.
    """
    end, prefixes, label = len(before), list[str](), ""
    for above, line in enumerate(_last_lines(before)):
        if above and (not line.strip() or line.startswith((">>>", "In ["))):
            break
        plain = _NO_LABEL.sub("", _STATED_SHAPE.sub("", line))
        start = prefix.end() if (prefix := _PREFIX.match(plain)) else 0
        label = plain[start:].strip(_PUNCTUATION + "[").rstrip(_PUNCTUATION)
        label = label if "[" in label else label.strip(_PUNCTUATION + "]")
        if above and _NO_NAME.search(label) and not line.rstrip().endswith((":", "=")):
            label = ""
            break
        end = before.rfind(line, 0, end)
        prefixes.insert(0, plain[:start])
        if label:
            break
    return " ".join(label.split()), before[:end] + "\n".join(prefixes)
