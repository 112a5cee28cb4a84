"""--trace: puts the pairs in execution order and judges them against rounding noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .._core import dtypes
from .._core.dtypes import Array, DType
from .._core.dump import Dump, Fault
from .._core.errors import TensorDiffError
from .._core.options import Options
from .._core.phrases import counted, some
from .._core.results import Trace
from .._core.tensor import Tensor
from .._core.text_files import read_text
from .._explain.noise import NoiseLevel, within_noise
from .._metrics.rows import RowErrors, row_errors
from .._pairing.pair import Pair
from .._pairing.plan import Plan
from .measure import Case
from .workers import Job, Workers

_LARGEST_MASK = 1 << 26
_SQUARES_VANISH = 1e-140  # such a tensor keeps its element tolerance


def apply_order(plan: Plan, path: str) -> None:
    lines = [line.strip() for line in read_text(path).split("\n")]
    places = {key: at for at, key in enumerate(dict.fromkeys(filter(None, lines)))}

    def place(pair: Pair) -> int:
        return min(places.get(name, len(places)) for name in pair.names)

    unlisted = [pair.key for pair in plan.pairs if place(pair) == len(places)]
    if len(unlisted) == len(plan.pairs):
        raise TensorDiffError(
            f"--order {path} lists none of the keys, such as {some(unlisted[:1])}"
        )
    if unlisted:
        plan.warnings.append(f"not listed in {path}, and so placed last: {some(unlisted)}")
    plan.pairs.sort(key=place)
    plan.ordered = True


def read_mask(key: str, dumps: Sequence[Dump]) -> Array:
    leaf = next((dump.items[key].leaf for dump in dumps if key in dump.items), None)
    if not isinstance(leaf, Tensor):
        alike = [name for name in dumps[0].items if "mask" in name]
        hint = f"; there is {some(alike)}" if alike else ""
        raise TensorDiffError(f"--mask {key} is not the key of a tensor{hint}")
    usable = leaf._element.numeric and leaf.shape and leaf.size <= _LARGEST_MASK
    values = leaf._values(0, leaf.size).reshape(leaf.shape) if usable else None
    if values is None or not ((values == 0) | (values == 1)).all() or not values.any():
        raise TensorDiffError(
            f"--mask {key} must hold 1 for each position to keep, and 0 for padding"
        )
    return values.astype(bool)


def _floats(pair: Pair) -> tuple[Tensor, Tensor] | None:
    """The tensors, if the noise rule is the one to judge them. A rule's tolerance outranks it."""
    tensors = pair.tensors
    if not tensors or tensors[0].shape != tensors[1].shape or not tensors[0].size:
        return None
    inexact = all(tensor._element.inexact for tensor in tensors)
    return tensors if inexact and not pair.has_own_tolerance else None


def _coarser(tensors: tuple[Tensor, Tensor]) -> DType:
    return dtypes.coarser(tensors[0]._element, tensors[1]._element)


def _job(pair: Pair, tensors: tuple[Tensor, Tensor], mask: Array | None) -> Job:
    return Job(row_errors, (*tensors, mask, pair.policy.equal_nan), tensors, tensors[0].size)


def judge_trace(
    cases: Sequence[Case],
    plan: Plan,
    baseline: Plan | None,
    mask: Array | None,
    options: Options,
    workers: Workers,
) -> Trace:
    judged = [
        (case, tensors, case.tally.equal)
        for case in cases
        if case.tally and not 0 < case.tally.peak < _SQUARES_VANISH
        if not (options.gated and case.entry.logits) and (tensors := _floats(case.pair))
    ]
    # Noise made in one dtype is carried on by tensors of any other. 8-bit floats only store.
    types = [t for _, tensors, _ in judged if (t := _coarser(tensors)).bits >= 16]
    precision = max(types, key=lambda t: t.eps, default=dtypes.named("float32"))
    unequal = [(case.pair, tensors) for case, tensors, equal in judged if not equal]
    errors = list(workers.map(_job(*both, mask) for both in unequal))
    keys = [pair.key for pair, _ in unequal]
    known = _baseline_errors(baseline, keys, mask, plan, workers) if baseline else {}
    level, remaining = NoiseLevel(options.trace_threshold, plan.ordered), iter(errors)
    diverged = False
    for case, tensors, equal in judged:
        found = RowErrors() if equal else next(remaining)
        if isinstance(found, Fault):
            case.fail_with(found)
            continue
        eps = _coarser(tensors).eps
        drift = level.drift(found, max(precision.eps, eps), known.get(case.entry.key))
        passes = within_noise(drift) and not found.nonfinite
        case.entry = replace(case.entry, trace=drift)
        case.rejudge(passes)
        diverged |= not passes
        if not diverged and eps <= precision.eps:
            level.accept(drift)
    _warn_of_left_out([found for found in errors if isinstance(found, RowErrors)], options, plan)
    return Trace(precision.name, plan.ordered)


def _baseline_errors(
    baseline: Plan, keys: list[str], mask: Array | None, plan: Plan, workers: Workers
) -> dict[str, RowErrors]:
    wanted, known = set(keys), {}
    jobs = {
        pair.key: _job(pair, tensors, mask)
        for pair in baseline.pairs
        if pair.key in wanted and (tensors := _floats(pair))
    }
    for key, found in zip(jobs, workers.map(jobs.values()), strict=True):
        if isinstance(found, Fault):
            raise TensorDiffError(f"--baseline: {found.cause}")
        if found.worst < float("inf"):
            known[key] = found
    if wanted and not known:
        raise TensorDiffError("--baseline has none of the tensors that differ")
    if lacking := [key for key in keys if key not in known]:
        plan.warnings.append(f"judged without the baseline, which lacks them: {some(lacking)}")
    if rough := [key for key, found in known.items() if found.median > 0.25]:
        plan.warnings.append(f"the baseline is over 25% off, so little can fail: {some(rough)}")
    return known


def _warn_of_left_out(errors: list[RowErrors], options: Options, plan: Plan) -> None:
    if options.mask is not None and errors:
        masked = sum(found.masked for found in errors)
        plan.warnings.append(
            f"--mask left padding out of {masked:,} of {counted(len(errors), 'unequal tensor')}"
        )
    if filled := sum(bool(found.fills) for found in errors):
        plan.warnings.append(
            f"in {counted(filled, 'tensor')}, the huge negative values that fill an attention mask"
            " are taken as equal"
        )
