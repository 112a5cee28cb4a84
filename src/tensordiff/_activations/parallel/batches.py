"""A batch that micro-batches or data-parallel ranks share: its rows, gradients and losses."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tensordiff._base.phrases import some
from tensordiff._model.calls import GRADIENT, split_key
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor, value_chunks

from .choice import Batch
from .evidence import Whole, distances, sample_of
from .origins import Origin
from .parts import Scattered, with_step
from .ways import Way, are_uniform, weighted

_VOTING_GRADIENTS = 16
_MOST_ROWS = 1 << 14  # of a batch whose order is sought
_IGNORED_LABEL = -100
_CLEAR_FIT = 0.1  # the relative error that a factor may leave
_LEAST_NOISE = 1e-3
_SAMPLED_FOR_A_CAUSE = 4096
_EVENLY, _BY_ROWS = "averaged", "averaged over their rows"
# With how many labels at the start of a sequence do not count.
_BY_TOKENS = {"averaged over their labels": 0, "averaged over their next tokens": 1}


def batch_of(inputs: Sequence[Scattered], whole_input: Tensor | None) -> Batch:
    """`inputs` has the model's first input in each step of the whole run."""
    sizes = {
        part: tensor.shape[0]
        for value in inputs
        for part, tensor in zip(value.items, value.tensors, strict=True)
    }
    joined = Way("axis", 0).applied(inputs[0].tensors)
    if not (joined and whole_input) or joined.shape != whole_input.shape:
        return Batch(sizes)
    return Batch(sizes, _order_of_rows(joined, whole_input))


def _order_of_rows(joined: Tensor, whole: Tensor) -> tuple[int, ...]:
    """A distributed sampler deals the rows out in turn. Empty if they are in order, or others."""
    if joined.shape[0] > _MOST_ROWS or np.array_equal(sample_of(joined), sample_of(whole)):
        return ()
    if joined.element_type.kind == "float" == whole.element_type.kind:
        whole = views.recast(whole, joined.element_type)
    places: dict[bytes, list[int]] = {}
    for at, digest in enumerate(_digests_of_rows(joined)):
        places.setdefault(digest, []).append(at)
    found = [places[each].pop(0) for each in _digests_of_rows(whole) if places.get(each)]
    return tuple(found) if len(found) == whole.shape[0] else ()


def _digests_of_rows(tensor: Tensor) -> Iterator[bytes]:
    for row in range(tensor.shape[0]):
        digest = hashlib.sha256()
        for chunk in value_chunks(views.select(tensor, 0, row)):
            digest.update(chunk.real.astype(np.float64).tobytes())
        yield digest.digest()


def share_of_a_rank(values: Sequence[Scattered], whole: Whole, ranks: int) -> float:
    """One factor for all gradients: the all-reduce, which no hook sees, averages or sums."""
    gradients = [v for v in values if v.is_of_a_parameter and are_uniform(v.tensors)]
    voters = gradients[:: max(len(gradients) // _VOTING_GRADIENTS, 1)]

    def misfit(factor: float) -> float:
        sums = ((v.key, weighted(v.tensors, [factor] * len(v.tensors))) for v in voters)
        return sum(min(whole.nearest(*each).distance, 1.0) for each in sums)

    return min((1 / ranks, 1.0), key=misfit) if ranks > 1 else 1.0


def is_a_scalar(value: Scattered, whole: Whole) -> bool:
    """One float for the whole batch, such as a loss."""
    pieces, namesake = value.tensors, whole.tensors.get(value.key)
    if not are_uniform(pieces) or pieces[0].element_type.kind != "float" or value.is_gradient:
        return False
    if value.call and value.call.role == "input" and not value.call.module:
        return False
    return pieces[0].size == 1 and (namesake.size == 1 if namesake else not pieces[0].shape)


def weights_by_gradient(
    loss: Scattered, gradient: Scattered, whole: Whole, factor: float
) -> list[float] | None:
    """A loss's own gradient is the weight that the backward pass gave it."""
    in_whole = whole.tensors.get(loss.key + GRADIENT)
    unit = float(sample_of(in_whole)[0]) if in_whole and in_whole.size == 1 else 1.0
    if not (unit and gradient.tensors and all(each.size == 1 for each in gradient.tensors)):
        return None
    weights = (float(tensor.values(0, 1)[0].real) for tensor in gradient.tensors)
    by_part = dict(zip(gradient.items, weights, strict=True))
    return [factor * by_part.get(part, 0.0) / unit for part in loss.items]


def usual_weights(
    loss: Scattered, values: Mapping[str, Scattered], batch: Batch
) -> dict[str, list[float]]:
    """The ways in which parts' losses make up that of their batch."""
    step = split_key(loss.key).step or 0
    counts = {_EVENLY: [1.0] * len(loss.items)}
    counts[_BY_ROWS] = [batch.sizes.get(part, 0) for part in loss.items]
    if labels := values.get(with_step(step, "input/labels")):
        if labels.items.keys() == loss.items.keys() and labels.tensors:
            for how, skipped in _BY_TOKENS.items():
                counts[how] = [_labels_in(tensor, skipped) for tensor in labels.tensors]
    means = {how: [n / sum(each) for n in each] for how, each in counts.items() if sum(each)}
    return means | {"summed": [1.0] * len(loss.items)}


def _labels_in(labels: Tensor, skipped: int) -> float:
    if labels.shape and labels.shape[-1] > skipped:
        labels = views.narrow(labels, len(labels.shape) - 1, skipped, labels.shape[-1])
    return sum(int((chunk != _IGNORED_LABEL).sum()) for chunk in value_chunks(labels))


def cause_in_a_gradient(gradient: Origin, whole: Tensor, forward_error: float) -> Notice | None:
    """Where each part's gradient is right but for a factor, which the value itself lacks."""
    tensors = gradient.joined, whole, gradient.numbers
    own, wanted, parts = (sample_of(tensor, _SAMPLED_FOR_A_CAUSE) for tensor in tensors)
    factors, noise = [], max(_LEAST_NOISE, 2 * forward_error)
    for number in np.unique(parts):
        ours, theirs = own[parts == number], wanted[parts == number]
        if not theirs.any():
            return None
        factors.append(float(ours @ theirs / (theirs @ theirs)))
        noise = max(noise, float(distances(ours, factors[-1] * theirs)))
    return _cause_in(factors, noise, gradient.noun) if noise <= _CLEAR_FIT else None


def cause_in_a_loss(
    errors: Callable[[Sequence[float]], float],
    weights: Sequence[float],
    usual: Mapping[str, Sequence[float]],
    noun: str,
) -> Notice | None:
    """Where parts weigh the same, and only their numbers of tokens give the whole batch's loss."""
    by_tokens = [usual[how] for how in _BY_TOKENS if how in usual and all(usual[how])]
    is_plain = any(np.allclose(weights, usual[how]) for how in (_EVENLY, _BY_ROWS) if how in usual)
    if not (is_plain and by_tokens):
        return None
    right = min(by_tokens, key=errors)
    if errors(right) >= _CLEAR_FIT * errors(weights):
        return None
    return _cause_in(np.divide(weights, right).tolist(), _LEAST_NOISE, noun)


def _cause_in(factors: Sequence[float], noise: float, noun: str) -> Notice | None:
    if all(abs(factor - 1) <= 2 * noise for factor in factors):
        return None
    if math.isclose(min(factors), max(factors), rel_tol=2 * noise):
        text = f"the gradients of all {noun} are {factors[0]:.3g} times those of the whole batch"
        counts = [n for n in range(2, len(factors) + 1) if len(factors) % n == 0]
        if any(math.isclose(factors[0], count, rel_tol=2 * noise) for count in counts):
            text += ": their losses are summed where they should be averaged"
        return Notice(Code.CAUSE, text)
    listed = some([f"{factor:.3g}" for factor in factors], 4)
    text = f"the {noun} weigh {listed} times as much as in the whole batch"
    if min(factors) < 1 < max(factors):
        text += (
            ". The loss is a mean of their means, although they have unequal numbers of tokens or"
            " rows"
        )
    return Notice(Code.CAUSE, text)
