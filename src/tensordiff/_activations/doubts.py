"""What a comparison of activations could not judge, and what would decide it."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum

from tensordiff._base.phrases import counted, some
from tensordiff._model.results import Logits
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

_LEAST_AGREEMENT = 0.5  # share of the positions with the same top token
_MOST_KL = 1.0  # nats, at any position
_TO_MEASURE = (
    "give --baseline with a sound run in the same precision, or call tensordiff.compare_models"
)


class Doubt(Enum):
    """Why an error that is over its limit may still be noise. `{key}` is the first such value."""

    LARGE_SCORES = f"large attention scores amplify the rounding at {{key}}; {_TO_MEASURE}"
    PAST_THE_CAP = f"the error at {{key}} is too large to be taken for noise; {_TO_MEASURE}"
    AFTER_TIES = (
        "the tokens that near ties rerouted may have spread their error to {key};"
        " tensordiff.compare_models judges each module without it"
    )
    NO_ORDER = (
        "{key} is off by more than one rounding. That may be error from earlier layers, but the"
        " order of execution is unknown; give --order FILE or --baseline"
    )
    QUANTIZED = (
        "the error at {key} is more than quantization usually gives; check the unquantized model,"
        " or give --baseline with a sound run of the same quantization"
    )
    ROUGH_BASELINE = "the baseline is itself far off at {key}; call tensordiff.compare_models"
    IN_A_REPLAY = (
        "large attention scores amplify the rounding at {key}; run actual in float32, as"
        " tensordiff.compare_models does, or give --trace-threshold"
    )


class Doubts:
    def __init__(self) -> None:
        self._noisy: dict[str, Doubt] = {}
        self._with_nan: list[str] = []
        self._predictions: dict[str, str] = {}

    def of_noise(self, key: str, why: Doubt) -> None:
        self._noisy[key] = why

    def of_nan(self, key: str, is_whole: bool) -> None:
        if not is_whole:  # one with no finite value is undecided in any comparison
            self._with_nan.append(key)

    def of_predictions(self, key: str, logits: Logits, is_rough: bool) -> None:
        """For logits within the noise. Near ties and quantization make single positions rough."""
        if logits.top1_agreement < _LEAST_AGREEMENT:
            share = f"{1 - logits.top1_agreement:.0%}"
            self._predictions[key] = f"the top token differs at {share} of the positions"
        elif logits.kl_max > _MOST_KL and not is_rough:
            self._predictions[key] = f"a position has a KL divergence of {logits.kl_max:.2g}"

    def notices(self) -> Iterator[Notice]:
        for key, why in list(self._noisy.items())[:1]:
            values = counted(len(self._noisy), "value")
            text = f"{values} may be noise or a fault: {why.value.format(key=key)}"
            yield Notice(Code.TOO_NOISY, text, keys=tuple(self._noisy), label="too noisy to decide")
        for key, how in list(self._predictions.items())[-1:]:
            text = (
                f"{key} is within the noise, but {how}; compare more tokens or both runs in"
                " float32, or set a limit with --max-kl"
            )
            keys, label = tuple(self._predictions), "the predictions differ"
            yield Notice(Code.OTHER_TOP_TOKENS, text, keys=keys, label=label)
        if self._with_nan:
            text = (
                f"both runs have NaN in {some(self._with_nan)}, which hides whatever else is wrong"
                " there; fix its cause, or name the padding with --mask"
            )
            yield Notice(
                Code.NAN_IN_A_RESULT, text, keys=tuple(self._with_nan), label="NaN in a result"
            )
