"""A reference's logits as the other side of a completion."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted
from tensordiff._tensor import views
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .candidates import Choice

_SAMPLED_POSITIONS = 8  # on which the rows are lined up
_OTHER_CONTEXT = 1.0  # nats; a row that is further off than this follows another text

Speller = Callable[[int], str]


class Reference(NamedTuple):
    """One sequence. `ids` are the tokens that it was fed, one for each row, if they are known.

    After them may come the token that it took from the last row.
    """

    logits: Tensor  # [rows, vocabulary]
    ids: Sequence[int] | None
    may_be_padded: bool  # as one of a batch
    first_generated: int | None  # where each call of the model gave a token, the row of the first

    def row(self, at: int) -> Array:
        values = views.select(self.logits, 0, at).values(0, self.logits.shape[1]).astype(np.float64)
        shifted = values - values.max()
        return shifted - np.log(np.exp(shifted).sum())


def start_of(served: Sequence[Choice], reference: Reference) -> int:
    """The row that gave the completion's first token."""
    starts = dict.fromkeys(_starts(served, reference))
    return min(starts, key=lambda at: _misfit(served, reference, at))


def doubt_of_start(
    served: Sequence[Choice], reference: Reference, start: int, prompt_tokens: object
) -> str | None:
    """Log-probabilities that are one position late fit the next rows, so a fit is no proof."""
    rows, count = reference.logits.shape[0], len(served)
    if start == reference.first_generated or (not start and (rows <= count or reference.ids)):
        return None
    if type(prompt_tokens) is int and not reference.may_be_padded:
        if prompt_tokens == start + 1:
            return None
        if reference.ids or rows - prompt_tokens in (count - 1, count):
            return (
                f"the server counts {counted(prompt_tokens, 'token')} in its prompt, and its"
                f" log-probabilities fit the rows after {start + 1}; look at the BOS token, and"
                " at whether they are shifted"
            )
    if reference.ids or all(each.has_a_list and each.took_the_best for each in served):
        return None
    return (
        "nothing shows which rows of the logits are the completion's, so log-probabilities that"
        " are one position late would fit too; save input_ids beside the logits"
    )


def tokens_beyond(reference: Reference, start: int, count: int) -> int:
    """How many the reference has after the `count` that the server gave."""
    if reference.ids:
        rest = reference.ids[start + 1 + count :]
        return 0 if reference.may_be_padded and len(set(rest)) == 1 else len(rest)
    if reference.may_be_padded:
        return 0
    # In one pass, the row of the last token gives a token that nobody asked for.
    return max(reference.logits.shape[0] - start - count - (reference.first_generated is None), 0)


def choices_like(
    served: Sequence[Choice], reference: Reference, start: int, spell: Speller
) -> list[Choice]:
    """The reference's side of each position for which it has a row."""
    count = min(len(served), reference.logits.shape[0] - start)
    choices = []
    for at, other in enumerate(served[:count]):
        row = reference.row(start + at)
        chosen = _next_token(served, reference, start, at, int(row.argmax()))
        listed = min(max(len(other.logprobs), 1), len(row))
        top = np.argpartition(row, -listed)[-listed:].tolist()
        ids = [*top, *_ids_among([chosen, *other.logprobs], len(row))]
        text = other.text if chosen == other.chosen or type(chosen) is not int else spell(chosen)
        logprobs: dict[Hashable, float] = {each: float(row[each]) for each in ids}
        choices.append(Choice(chosen, text, logprobs, float(row[top].min())))
        if chosen != other.chosen:
            break
    return choices


def _ids_among(names: Sequence[Hashable], width: int) -> list[int]:
    ids = [name for name in names if type(name) is int]
    for each in ids:
        if not 0 <= each < width:
            raise TensorDiffError(
                f"token {each} is outside the vocabulary of the logits, whose size is {width:,}"
            )
    return ids


def _starts(served: Sequence[Choice], reference: Reference) -> Iterator[int]:
    """The rows at which the completion may begin. A row gives the token after its own."""
    rows, count = reference.logits.shape[0], len(served)
    if reference.first_generated is not None:
        yield reference.first_generated
    # It was fed the prompt and all of the completion, or all but its last token.
    yield from (start for start in (rows - count - 1, rows - count) if start >= 0)
    # Or the prompt and a text of its own, of any length.
    for at, token in enumerate(reference.ids or ()):
        if at and token == served[0].chosen:
            yield at - 1
    if not reference.ids:
        yield 0
    yield rows - 1


def _misfit(served: Sequence[Choice], reference: Reference, start: int) -> tuple[int, float]:
    """Where its ids are known, the longest run of the same tokens wins; else the nearest rows."""
    following = (reference.ids or ())[start + 1 :]
    both = list(zip(following, served, strict=False))
    same = next((at for at, (fed, choice) in enumerate(both) if fed != choice.chosen), len(both))
    count = min(_SAMPLED_POSITIONS, reference.logits.shape[0] - start)
    count = min(count, same + 1) if reference.ids else count
    misfits = [_distance(each, reference.row(start + at)) for at, each in enumerate(served[:count])]
    return -min(same, len(served) - 1), float(np.mean(misfits))


def _distance(choice: Choice, row: Array) -> float:
    ids = _ids_among(list(choice.logprobs), len(row))
    gaps = [abs(row[each] - choice.logprobs[each]) for each in ids]
    return float(np.nan_to_num(np.mean(gaps), nan=math.inf)) if gaps else math.inf


def _next_token(
    served: Sequence[Choice], reference: Reference, start: int, at: int, best: int
) -> Hashable:
    """The token with which the reference went on."""
    rows, following = reference.logits.shape[0], start + at + 1
    is_the_last = at + 1 == len(served)
    if reference.ids and following < len(reference.ids):
        fed = reference.ids[following]
        may_be_padding = is_the_last and reference.may_be_padded and fed != best
        return served[at].chosen if may_be_padding else fed
    if following == rows or is_the_last:
        return served[at].chosen  # nothing depends on it
    # Rows for the completion alone are what `generate` returns, which goes its own way.
    may_be_generated = start == 0 and best != served[at].chosen
    if may_be_generated and _distance(served[at + 1], reference.row(following)) > _OTHER_CONTEXT:
        return best
    return served[at].chosen


def sequences_in(tensors: Sequence[Tensor], ids: Tensor | None, wanted: int) -> list[Reference]:
    """`tensors` are the logits of each call of the model, in order."""
    batches = [_as_batch(tensor, wanted if tensors[1:] else 1) for tensor in tensors]
    if {(each.shape[0], each.shape[2]) for each in batches} != {(wanted, batches[0].shape[2])}:
        raise TensorDiffError(
            f"the logits have the shape {list(tensors[0].shape)}, which does not fit"
            f" {counted(wanted, 'completion')}; give [completions, tokens, vocabulary]"
        )
    logits = views.concatenate(batches, 1) if batches[1:] else batches[0]
    fed: Sequence[list[int] | None] = [None] * wanted
    if ids and ids.size % wanted == 0:
        fed = ids.numpy().reshape(wanted, -1).tolist()
    first_generated = batches[0].shape[1] - 1 if batches[1:] else None
    references = (
        Reference(views.select(logits, 0, at), None, wanted > 1, first_generated)
        for at in range(wanted)
    )
    return [
        each._replace(ids=_ids_of_its_rows(each, tokens))
        for each, tokens in zip(references, fed, strict=True)
    ]


def _ids_of_its_rows(reference: Reference, ids: list[int] | None) -> list[int] | None:
    """More ids than rows are what `generate` returns, or only the prompt's. The rows tell which."""
    rows = reference.logits.shape[0]
    if ids is None or len(ids) <= rows:
        return ids if ids and len(ids) == rows else None
    last = ids[-rows - 1 :]
    sampled = range(reference.first_generated or 0, rows)[:_SAMPLED_POSITIONS]
    greedy = sum(int(reference.row(at).argmax()) == last[at + 1] for at in sampled)
    return last if 2 * greedy > len(sampled) else None


def _as_batch(tensor: Tensor, sequences: int) -> Tensor:
    if len(tensor.shape) == 3:
        return tensor
    width = tensor.shape[-1]
    sequences = sequences if tensor.size // width == sequences else 1
    return views.reshape(tensor, (sequences, tensor.size // width // sequences, width))
