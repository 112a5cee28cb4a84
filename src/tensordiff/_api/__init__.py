"""The names that `tensordiff` exports."""

from tensordiff._base.errors import TensorDiffError, TensorDiffWarning
from tensordiff._model.results import Entry
from tensordiff._tensor.tensor import Tensor

from .functions import compare, compare_models, dump, fingerprint, hist, load, record, replay
from .report import Report

__all__ = [
    "Entry",
    "Report",
    "Tensor",
    "TensorDiffError",
    "TensorDiffWarning",
    "compare",
    "compare_models",
    "dump",
    "fingerprint",
    "hist",
    "load",
    "record",
    "replay",
]
