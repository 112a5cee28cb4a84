"""Adds the logits figures to a case, and applies --min-top1 and --max-kl."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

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
    text = read_text(os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
        if not hasattr(tokenizer, "decode"):  # from tokenizers 1.0 on, only a compiled one decodes
            tokenizer = tokenizer.compile()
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
        shape = tensors[0].shape
        kept, k = kept_rows(self._mask, shape), min(self._options.top_k, shape[-1])
        count = tensors[0].size // shape[-1]
        positions = count if kept is None else int(kept.sum())
        if not positions:
            return
        last = count - 1 if kept is None else int(kept.nonzero()[0][-1])
        parts: list[Any] = [logits.Agreement(positions, positions, positions * k, worst=last)]
        if not case.tally.equal:
            parts = list(workers.map(self._jobs(tensors, k, kept, case.pair.policy.equal_nan)))
        if faults := [part for part in parts if isinstance(part, Fault)]:
            return case.fail_with(faults[0])
        total = reduce(logits.Agreement.merge, parts)
        jobs = (
            Job(logits.prediction, (*tensors, at, k), tensors, shape[-1])
            for at in dict.fromkeys((last, total.worst))
        )
        shown = list(workers.map(jobs))
        if faults := [result for result in shown if isinstance(result, Fault)]:
            return case.fail_with(faults[0])
        shares = total.same_top1 / positions, total.shared_top_k / positions / k
        divergences = total.kl_sum / positions, total.kl_max
        spelled = list(map(self._spelled, shown))
        found = Logits(positions, k, *shares, *divergences, last=spelled[0], worst=spelled[-1])
        case.entry = replace(case.entry, logits=found)
        if self._options.gated and not case.pair.has_own_tolerance:
            case.rejudge(self._passes_gates(found) and not total.nonfinite)

    def _passes_gates(self, found: Logits) -> bool:
        min_top1, max_kl = self._options.min_top1, self._options.max_kl
        near = found.kl_max <= (math.inf if max_kl is None else max_kl)  # false for NaN
        return near and found.top1_agreement >= (min_top1 or 0)

    def _jobs(
        self, tensors: tuple[Tensor, Tensor], k: int, kept: Array | None, equal_nan: bool
    ) -> Iterator[Job]:
        width = tensors[0].shape[-1]
        count, step = tensors[0].size // width, max(1, _JOB_ELEMENTS // width)
        for start in range(0, count, step):
            stop = min(start + step, count)
            args = *tensors, start, stop, k, None if kept is None else kept[start:stop], equal_nan
            yield Job(logits.agreement, args, tensors, (stop - start) * width)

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
