"""Judges pairs: by their structure at once, and by their values on the workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from .._core.dump import Fault, Item
from .._core.options import Options
from .._core.results import Entry, Finding, Side, Status, Tolerance
from .._core.tensor import Tensor
from .._explain.places import rank_finding
from .._explain.values import below_atol
from .._metrics.exact import judge_plain
from .._metrics.regions import regions, tally_region
from .._metrics.tally import Bounds, Tally
from .._metrics.verdict import bounds_for, stats_of
from .._pairing.pair import Pair
from .workers import Job, Workers

Progress = Callable[[int, int], None]  # elements done, and in all
_tolerance = lru_cache(maxsize=256)(Tolerance)


@dataclass(slots=True)
class Case:
    """A pair and what is known of it so far."""

    pair: Pair
    entry: Entry
    tally: Tally | None = None

    def note(self, *findings: Finding) -> None:
        if findings:
            self.entry = replace(self.entry, findings=(*self.entry.findings, *findings))

    def fail_with(self, fault: Fault) -> None:
        self.entry = replace(self.entry, status="error", failed=True, error=fault.cause)
        self.tally = None

    def rejudge(self, values_pass: bool) -> None:
        """Let another test stand in for the element tolerance."""
        reasons = tuple(reason for reason in self.entry.reasons if reason != "values")
        reasons = reasons if values_pass else ("values", *reasons)
        status = _status(reasons, self.tally is not None and self.tally.equal)
        findings = tuple(f for f in self.entry.findings if f.kind != "below_atol")
        self.entry = replace(
            self.entry,
            status=status,
            failed=bool(reasons),
            reasons=reasons,
            tolerance=None,
            findings=findings,
        )


def side_of(item: Item) -> Side:
    leaf = item.leaf
    if isinstance(leaf, Tensor):
        return Side(
            item.key, item.file, leaf.dtype, leaf.shape, None, leaf.encoding, item.transforms
        )
    value = None if isinstance(leaf, Fault) else leaf
    return Side(item.key, item.file, value=value, transforms=item.transforms)


def cause_in(item: Item) -> str | None:
    if not isinstance(item.leaf, Fault):
        return None
    return f"{item.file or item.key}: {item.leaf.cause}"


def bounds_of(pair: Pair, tensors: tuple[Tensor, Tensor]) -> Bounds:
    return bounds_for(tensors[0]._element, tensors[1]._element, pair.policy)


def _status(reasons: tuple[str, ...], equal: bool) -> Status:
    return "different" if reasons else "equal" if equal else "close"


def _structure(pair: Pair, expected: Tensor, actual: Tensor) -> tuple[str, ...]:
    shape = () if expected.shape == actual.shape else ("shape",)
    return (
        shape if expected.dtype == actual.dtype or pair.policy.ignore_dtype else (*shape, "dtype")
    )


def _unread(pair: Pair) -> Entry:
    """What can be said without reading tensor data."""
    key, policy, notes = pair.key, pair.policy, pair.notes
    sides = pair.expected and side_of(pair.expected), pair.actual and side_of(pair.actual)
    if causes := list(filter(None, map(cause_in, pair.items))):
        return Entry(key, "error", True, *sides, error="; ".join(dict.fromkeys(causes)))
    if pair.actual is None:
        return Entry(key, "missing", not policy.allow_missing, *sides, findings=notes)
    if pair.expected is None:
        return Entry(key, "unexpected", not policy.allow_unexpected, *sides, findings=notes)
    if tensors := pair.tensors:
        reasons = _structure(pair, *tensors)
        status = _status(reasons, True)
    elif any(isinstance(item.leaf, Tensor) for item in pair.items):
        status, reasons = "different", ("type",)
    else:
        status, reasons = judge_plain(pair.expected.leaf, pair.actual.leaf, policy)
    return Entry(key, status, bool(reasons), *sides, reasons, findings=notes)


def _tallied(pair: Pair, tensors: tuple[Tensor, Tensor], tally: Tally) -> Entry:
    bounds = bounds_of(pair, tensors)
    reasons = ("values",) * bool(tally.mismatched) + _structure(pair, *tensors)
    hidden = None if tally.mismatched or tally.equal else below_atol(tally, bounds)
    expected, actual = map(side_of, pair.items)
    return Entry(
        pair.key,
        _status(reasons, tally.equal),
        bool(reasons),
        expected,
        actual,
        reasons,
        _tolerance(bounds.rtol, bounds.atol),
        stats_of(tally, tensors[0].shape, bounds),
        (*pair.notes, hidden) if hidden else pair.notes,
    )


def measure(
    pairs: list[Pair], options: Options, workers: Workers, progress: Progress
) -> Iterator[list[Case]]:
    """For each pair in order, its case; or one for each of its ranks."""
    copies = [[copy for _, copy in pair.by_rank] or [pair] for pair in pairs]
    cases = _measure([copy for group in copies for copy in group], options, workers, progress)
    for group in copies:
        yield [next(cases) for _ in group]


def _measure(
    pairs: list[Pair], options: Options, workers: Workers, progress: Progress
) -> Iterator[Case]:
    readable = [None if options.structure_only else pair.tensors for pair in pairs]
    readable = [both if both and both[0].shape == both[1].shape else None for both in readable]
    results = workers.map(
        Job(tally_region, (*tensors, region, bounds_of(pair, tensors)), tensors, region.size)
        for pair, tensors in zip(pairs, readable, strict=True)
        if tensors
        for region in regions(*tensors)
    )
    done, total = 0, sum(tensors[0].size for tensors in readable if tensors)
    for pair, tensors in zip(pairs, readable, strict=True):
        if not tensors:
            yield Case(pair, _unread(pair))
            continue
        tally, fault = Tally(), None
        for region in regions(*tensors):
            if isinstance(result := next(results), Fault):
                fault = fault or result
            else:
                tally = tally.merge(result)
            progress(done := done + region.size, total)
        case = Case(pair, _unread(pair) if fault else _tallied(pair, tensors, tally), tally)
        if fault:
            case.fail_with(fault)
        yield case


def _badness(case: Case) -> tuple[object, ...]:
    entry = case.entry
    distance = entry.stats.max_abs if entry.stats else None
    return entry.error is not None, entry.failed, entry.status == "close", distance or 0.0


def worst_rank(pair: Pair, cases: list[Case]) -> Case:
    """The case that stands for a pair, once every judge has seen all of its ranks."""
    if not pair.by_rank:
        return cases[0]
    worst = max(cases, key=_badness)
    if worst.entry.status == "different":
        failing = [rank for (rank, _), c in zip(pair.by_rank, cases, strict=True) if c.entry.failed]
        worst.note(*(note for note in pair.notes if note not in worst.entry.findings))
        worst.note(rank_finding(failing, len(cases)))
    return worst
