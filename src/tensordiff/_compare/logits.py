"""Finds the pairs that are logits or log-probabilities, and spells their tokens for the report."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensordiff._base import keys, urls
from tensordiff._base.errors import TensorDiffError, cause_of, require
from tensordiff._conventions.tokens import LOGITS_ENDINGS
from tensordiff._model.pair import Pair
from tensordiff._model.results import Logits, Prediction, Token
from tensordiff._options.options import ReadingLogits
from tensordiff._scan.chunk import Maker, Measured
from tensordiff._scan.jobs import attempt
from tensordiff._scan.log_probs import LogProbSums, are_per_token, is_named_like_log_probs
from tensordiff._scan.logits import LARGEST_VOCABULARY, LogitSums
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.locate import local_input
from tensordiff._storage.text_files import read_text
from tensordiff._tensor.tensor import Tensor

from .criteria.criterion import Subject, Treatment


def load_tokenizer(location: str, inputs: Inputs) -> Any:
    tokenizers = require("tokenizers", "tokenizer")
    if os.path.isdir(path := local_input(location)):
        location = os.path.join(path, "tokenizer.json")
    text = read_text(location, inputs)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
        # From tokenizers 1.0 on, only a compiled one decodes.
        return tokenizer if hasattr(tokenizer, "decode") else tokenizer.compile()
    except Exception as error:  # the library raises nothing narrower
        name = urls.redacted(location)
        raise TensorDiffError(f"{name}: not a tokenizer.json: {cause_of(error)}") from None


def _decoder(location: str, inputs: Inputs) -> Callable[[int], str]:
    tokenizer = load_tokenizer(location, inputs)
    return lambda token: str(tokenizer.decode([token], skip_special_tokens=False))


def _could_be_logits(tensor: Tensor) -> bool:
    is_float = tensor.element_type.kind == "float"
    return is_float and bool(tensor.shape) and 2 <= tensor.shape[-1] <= LARGEST_VOCABULARY


_AS_VALUES = Treatment()


def _is_per_token(pair: Pair) -> bool:
    tensors = pair.tensors or ()
    are_floats = all(t.element_type.kind == "float" and t.size and t.shape for t in tensors)
    return bool(tensors) and are_floats and attempt(are_per_token, pair.key, *tensors) is True


class LogitsFinder:
    def __init__(self, options: ReadingLogits, pairs: Sequence[Pair], inputs: Inputs) -> None:
        self._options = options
        self._decode = _decoder(options.tokenizer, inputs) if options.tokenizer else None
        named = [pair for pair in pairs if pair.key.endswith(LOGITS_ENDINGS)]
        for glob in options.logits:
            found = [pair for pair in pairs if any(keys.matches(glob, name) for name in pair.names)]
            if not found:
                raise TensorDiffError(f"--logits {glob} matches no key")
            named += found
        log_probs = [p for p in pairs if "log" in p.key and is_named_like_log_probs(p.key)]
        # The gates fall to log-probabilities only where there are no logits.
        gated = log_probs if options.gated and not named else named
        self._named = {pair.key for pair in gated}
        self._candidates = self._named | {pair.key for pair in log_probs}
        if options.gated and all(
            pair.tensors and not self.treatment(pair).is_gated for pair in gated
        ):
            raise TensorDiffError(
                "--min-top1 and --max-kl found no logits; name them with --logits"
            )

    def without_gates(self) -> LogitsFinder:
        """It measures the same, and leaves the judging to other criteria."""
        finder = copy.copy(self)
        finder._options = replace(self._options, min_top1=None, max_kl=None)
        return finder

    def treatment(self, pair: Pair) -> Treatment:
        if pair.key not in self._candidates or not pair.tensors:
            return _AS_VALUES
        is_named = pair.key in self._named
        if not pair.key.endswith(LOGITS_ENDINGS) and _is_per_token(pair):
            return Treatment(
                as_log_probs=True, is_gated=is_named and self._options.max_kl is not None
            )
        if is_named and all(tensor.size and _could_be_logits(tensor) for tensor in pair.tensors):
            return Treatment(as_logits=True, is_gated=self._options.gated)
        return _AS_VALUES

    def needs(self, subject: Subject) -> tuple[Maker, ...]:
        """The measurements behind the figures that a report gives of logits."""
        if subject.treatment.as_logits:
            top_k = min(self._options.top_k, subject.expected.shape[-1])
            return (partial(LogitSums, top_k, subject.padding),)
        if subject.treatment.as_log_probs:
            return (partial(LogProbSums, subject.padding),)
        return ()

    def figures(self, measured: Measured) -> Logits:
        found = measured.needed(LogitSums).figures
        return replace(found, last=self._spelled(found.last), worst=self._spelled(found.worst))

    def _spelled(self, prediction: Prediction) -> Prediction:
        if (decode := self._decode) is None:
            return prediction
        columns = (
            tuple(Token(token.id, token.probability, decode(token.id)) for token in column)
            for column in prediction.columns
        )
        return Prediction(prediction.position, prediction.kl, *columns)
