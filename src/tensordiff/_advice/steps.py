"""The steps by which two sides come to pair. Each is a difference that arguments would accept."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError
from tensordiff._base.records import NamedTuple
from tensordiff._conventions.checkpoints import AVERAGE_WORDS, STATE_OF_A_RUN, TRAINER_STATE
from tensordiff._conventions.files import PART_OF_A_QUANTIZED_WEIGHT
from tensordiff._model.dump import Dump, Item
from tensordiff._model.results import Entry
from tensordiff._options.config import with_arguments
from tensordiff._options.options import SIDES, Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, has_code
from tensordiff._pairing.plan import Plan, pair_by_name
from tensordiff._pairing.request import Request
from tensordiff._tensor.tensor import Tensor

from .pairing import ways_to_pair

_MOST_RENAMES = 2  # more are better said by --auto-pair


class Step(NamedTuple):
    args: tuple[str, ...]
    side: str = "actual"
    what: str = ""  # that side is, such as "renamed"


Adviser = Callable[[Plan, Request], Step | None]
RequestFor = Callable[[Options], Request]
JOIN_THE_RANKS = Step(("--consolidate",))
_TRACE = Step(("--trace",))
_ALIGN = Step(("--align",), what="named or laid out otherwise")


def pairs_with_nothing_until_joined(plan: Plan, request: Request) -> bool:
    """Files that record their own place among the ranks, against whole tensors."""
    is_per_rank = any(dump.is_per_rank for dump in request.dumps)
    return is_per_rank and not any(pair.tensors for pair in plan.pairs)


def step_for_leftovers(plan: Plan, request: Request, request_for: RequestFor) -> Step | None:
    """The next one, while keys are left over that would fail."""
    if plan.unpaired is None or any(item.error for pair in plan.pairs for item in pair.items):
        return None
    options = request.options
    if _are_recordings(plan) and not options.trace and options.allows("trace"):
        return _TRACE
    suggested = ways_to_pair(plan, request)
    if suggested and suggested[0].args == _ALIGN.args:
        sides = {pair.expected is None for pair in plan.pairs if len(pair.items) < 2}
        return _ALIGN if len(sides) == 2 else None  # a value that is only lost has no other name
    if has_code(Code.LOOKS_SHARDED, suggested) or has_code(Code.LOOKS_QUANTIZED, suggested):
        return _decoding_step(suggested[0], request)
    if options.trace:  # its mode sets some leftovers aside, so they cannot be counted here
        return next((Step(each.args, what="renamed") for each in suggested), None)
    best, fewest = None, _leftovers(plan)
    for step in _naming_steps(suggested, options):
        if fewest:
            with suppress(TensorDiffError):
                tried, _ = pair_by_name(request_for(with_arguments(options, step.args)))
                if _leftovers(tried) < fewest:
                    best, fewest = step, _leftovers(tried)
    return best or _without_the_state_of_a_run(plan, request)


def _leftovers(plan: Plan) -> int:
    """A pair whose shapes do not meet is not much of one."""
    lone = sum(2 for pair in plan.pairs if len(pair.items) < 2)
    misfits = (pair.tensors for pair in plan.pairs if pair.tensors)
    return lone + sum(expected.shape != actual.shape for expected, actual in misfits)


def _are_recordings(plan: Plan) -> bool:
    return plan.ordered and any(pair.key.endswith((".output", ".output/0")) for pair in plan.pairs)


def _naming_steps(suggested: Sequence[Notice], options: Options) -> Iterator[Step]:
    for notice in suggested:
        if notice.args[0] == "--rename" and len(notice.args) <= 2 * _MOST_RENAMES:
            yield Step(notice.args, what="renamed")
    if not options.auto_pair:
        yield Step(("--auto-pair",), what="renamed")


def _decoding_step(notice: Notice, request: Request) -> Step:
    if notice.code is Code.LOOKS_SHARDED:
        side = max(SIDES, key=lambda side: len(getattr(request, side).files))
        return Step(notice.args, side, "sharded")
    for side, dump in zip(SIDES, request.dumps, strict=True):
        if dump.is_gguf and "--auto-pair" in notice.args:
            is_quantized = any(tensor.grid for tensor in dump.tensors)
            return Step(notice.args, side, "quantized and renamed" if is_quantized else "renamed")
    return Step(notice.args, _quantized_side(request), "quantized")


def _quantized_side(request: Request) -> str:
    def count(dump: Dump) -> int:
        by_name = sum(bool(PART_OF_A_QUANTIZED_WEIGHT.search(key)) for key in dump.items)
        return by_name + sum(bool(tensor.encoding) for tensor in dump.tensors)

    return "expected" if count(request.expected) > count(request.actual) else "actual"


def _without_the_state_of_a_run(plan: Plan, request: Request) -> Step | None:
    """A checkpoint's optimizer and counters, against an export that has only weights."""
    if not any(pair.tensors for pair in plan.pairs):
        return None
    for side, other in SIDES, SIDES[::-1]:
        checkpoint, export = getattr(request, side), getattr(request, other)
        has_only_weights = all(
            isinstance(item.leaf, Tensor) and not STATE_OF_A_RUN.match(key)
            for key, item in export.items.items()
        )
        lone = [pair.items[0] for pair in plan.pairs if getattr(pair, other) is None]
        if has_only_weights and any(STATE_OF_A_RUN.match(item.key) for item in lone):
            paired = [name for pair in plan.pairs if getattr(pair, other) for name in pair.names]
            globs = sorted(_globs_for_the_state(lone, paired))
            globs += (checkpoint.side_files.keys() - export.side_files.keys()) & {TRAINER_STATE}
            args = tuple(arg for glob in globs for arg in ("--exclude", glob))
            return Step(args, side, "a training checkpoint") if args else None
    return None


def _globs_for_the_state(lone: Sequence[Item], others: Sequence[str]) -> set[str]:
    """Whole branches at the top, if they are known for state or hold no tensor."""
    branches: dict[str, list[Item]] = {}
    for item in lone:
        top, slash, _ = item.key.partition("/")
        branches.setdefault(top + "/*" * bool(slash), []).append(item)
    return {
        glob
        for glob, items in branches.items()
        if STATE_OF_A_RUN.match(glob)
        or not any(isinstance(item.leaf, Tensor) for item in items)
        or _is_the_other_set_of_weights(glob, items, others)
        if not any(keys.matches(glob, name) for name in others)
    }


def _is_the_other_set_of_weights(glob: str, items: list[Item], paired: Sequence[str]) -> bool:
    """The weights' average beside them; or the weights, where the export holds their average."""
    branches: dict[str, set[str]] = {}
    for name in paired:
        top, _, rest = name.partition("/")
        branches.setdefault(top, set()).add(rest)
    own = {item.key.partition("/")[2] for item in items}
    twins = [top for top, rests in branches.items() if own <= rests]
    return any(_is_averaged(glob) != _is_averaged(top) for top in twins)


def _is_averaged(name: str) -> bool:
    return not set(re.split(r"[^a-z]+", name.partition("/")[0].lower())).isdisjoint(AVERAGE_WORDS)


def what_pairing_showed(entries: Sequence[Entry], has_turned_axes: bool) -> Iterator[Step]:
    """Differences that the steps accept, and that their words do not yet name."""
    if has_turned_axes:
        yield Step((), what="transposed")
    paired = [entry for entry in entries if entry.expected and entry.actual]
    for side, other in SIDES, SIDES[::-1]:
        keys_there = (getattr(entry, side).key for entry in paired)
        if paired and all("/" in key and _is_averaged(key) for key in keys_there):
            yield Step((), other, "made of the averaged weights")


def step_for_dtypes(plan: Plan, request: Request) -> Step | None:
    """For sides that have been brought to pair, so that they need not be read twice."""
    options = request.options
    if options.ignore_dtype or options.dequantize or options.exact:
        return None
    tensors = (pair.tensors for pair in plan.pairs if pair.tensors)
    floats = [both for both in tensors if all(t.element_type.kind == "float" for t in both)]
    casts = Counter(actual.dtype for expected, actual in floats if expected.dtype != actual.dtype)
    if 2 * casts.total() <= len(floats):  # a few tensors of another type are rather a mistake
        return None
    return Step(("--ignore-dtype",), what=f"cast to {casts.most_common(1)[0][0]}")


def step_after_reading(
    suggestions: Sequence[Notice], entries: Sequence[Entry], request: Request, has_gone_on: bool
) -> Step | None:
    """What only the values could show."""
    for suggestion in suggestions:
        if suggestion.args == _TRACE.args:
            return _TRACE
        if suggestion.args == ("--dequantize",):
            return Step(suggestion.args, _quantized_side(request), "quantized")
        if has_gone_on and suggestion.code is Code.LOOKS_SURPLUS:
            return _step_for_surplus(suggestion.args, entries)
    return None


def _step_for_surplus(allowances: tuple[str, ...], entries: Sequence[Entry]) -> Step:
    lone = [entry for entry in entries if entry.failed and not (entry.expected and entry.actual)]
    side = "actual" if any(entry.expected for entry in lone) else "expected"
    if allowances[0] == "--allow-tied":  # any buffers get a step of their own after it
        return Step(allowances[:1], side, "saved without its tied copies")
    return Step(allowances, side, "saved without computed buffers")
