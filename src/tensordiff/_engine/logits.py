"""Adds the logits figures to a case, and applies --min-top1 and --max-kl."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from .._core import keys
from .._core.dtypes import Array
from .._core.dump import Fault
from .._core.errors import TensorDiffError, cause_of, require
from .._core.options import Options
from .._core.results import Logits, Prediction, Token
from .._core.tensor import CHUNK, Tensor
from .._core.text_files import read_text
from .._metrics import logits
from .._metrics.masks import kept_rows
from .._pairing.pair import Pair
from .measure import Case
from .workers import Job, Workers

_ENDINGS = ("logits", "lm_head.output")
_JOB_ELEMENTS = 16 * CHUNK


def _decoder(path: str) -> Callable[[int], str]:
    tokenizers = require("tokenizers", "tokenizer")
    text = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise TensorDiffError(f"{path}: not a tokenizer.json: {cause_of(error)}") from None
    return lambda token: str(tokenizer.decode([token], skip_special_tokens=False))


class LogitsJudge:
    def __init__(self, options: Options, pairs: list[Pair], mask: Array | None) -> None:
        self._options, self._mask = options, mask
        self._decode = _decoder(options.tokenizer) if options.tokenizer else None
        for glob in options.logits:
            if not any(keys.matches(glob, name) for pair in pairs for name in pair.names):
                raise TensorDiffError(f"--logits {glob} matches no key")
        self._keys = {pair.key for pair in pairs if self._is_named(pair)}
        usable = (_are_logits(p.tensors) or not p.tensors for p in pairs if p.key in self._keys)
        if options.gated and not any(usable):
            raise TensorDiffError(
                "--min-top1 and --max-kl found no logits; name them with --logits"
            )

    def _is_named(self, pair: Pair) -> bool:
        if pair.key.endswith(_ENDINGS):
            return True
        return any(keys.matches(glob, name) for glob in self._options.logits for name in pair.names)

    def judge(self, case: Case, workers: Workers) -> None:
        tensors = case.pair.tensors if case.pair.key in self._keys else None
        if not (tensors and case.tally and _are_logits(tensors)):
            return
        found = self._figures(tensors, case.tally.equal, workers)
        if isinstance(found, Fault):
            case.fail_with(found)
        elif found:
            case.entry = replace(case.entry, logits=found)
            options = self._options
            if options.gated:
                agrees = found.top1_agreement >= (options.min_top1 or 0)
                near = options.max_kl is None or found.kl_max <= options.max_kl
                finite = self._mask is not None or not case.tally.nonfinite.mismatched
                case.rejudge(agrees and near and finite and found.kl_max == found.kl_max)

    def _figures(
        self, tensors: tuple[Tensor, Tensor], equal: bool, workers: Workers
    ) -> Logits | Fault | None:
        shape = tensors[0].shape
        width, kept = shape[-1], kept_rows(self._mask, shape)
        count, k = tensors[0].size // width, min(self._options.top_k, width)
        positions = count if kept is None else int(kept.sum())
        if not positions:
            return None
        last = count - 1 if kept is None else int(kept.nonzero()[0][-1])
        total = logits.Agreement(positions, positions, positions * k, worst=last)
        if not equal:
            total, step = logits.Agreement(), max(1, _JOB_ELEMENTS // width)
            ranges = ((start, min(start + step, count)) for start in range(0, count, step))
            jobs = (
                Job(
                    logits.agreement,
                    (*tensors, a, b, k, kept if kept is None else kept[a:b]),
                    tensors,
                    (b - a) * width,
                )
                for a, b in ranges
            )
            for part in workers.map(jobs):
                if isinstance(part, Fault):
                    return part
                total = total.merge(part)
        shown = list(
            workers.map(
                Job(logits.prediction, (*tensors, at, k), tensors, width)
                for at in (last, total.worst)
            )
        )
        if faults := [result for result in shown if isinstance(result, Fault)]:
            return faults[0]
        shares = total.same_top1 / positions, total.shared_top_k / positions / k
        return Logits(
            positions,
            k,
            *shares,
            total.kl_sum / positions,
            total.kl_max,
            *map(self._spelled, shown),
        )

    def _spelled(self, prediction: Prediction) -> Prediction:
        if (decode := self._decode) is None:
            return prediction
        lists = (
            tuple(Token(token.id, token.probability, decode(token.id)) for token in column)
            for column in prediction.columns
        )
        return Prediction(prediction.position, prediction.kl, *lists)


def _are_logits(tensors: tuple[Tensor, Tensor] | None) -> bool:
    return tensors is not None and all(
        tensor._element.kind == "float"
        and tensor.shape
        and 2 <= tensor.shape[-1] <= logits.LARGEST_VOCABULARY
        for tensor in tensors
    )
