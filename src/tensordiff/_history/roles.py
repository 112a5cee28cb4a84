"""What an entry of a checkpoint is for, which decides what may be asked of it."""

from __future__ import annotations

from enum import Enum, auto

from tensordiff._conventions import checkpoints
from tensordiff._conventions.training import is_optimizer_state
from tensordiff._model.dump import Item
from tensordiff._tensor.tensor import Tensor

from .names import parsed


class Role(Enum):
    WEIGHT = auto()  # any float tensor that is none of the others
    STATISTIC = auto()  # it follows the data, as batch norm's mean does
    CODES = auto()  # a matrix of integers, which may be a quantized weight
    COUNTER = auto()  # any other integer tensor of the model
    OPTIMIZER = auto()
    LOSS = auto()
    BOOKKEEPING = auto()  # a scheduler's or callback's state, a metric, any plain number
    SETTING = auto()  # where NaN or infinity may stand for "none"
    GRADIENT_NORM = auto()

    @property
    def is_weight(self) -> bool:
        """As reports use the word: a float tensor of the model."""
        return self in (Role.WEIGHT, Role.STATISTIC)

    @property
    def is_of_the_model(self) -> bool:
        return self.is_weight or self in (Role.CODES, Role.COUNTER)


def role_of_file(name: str) -> Role | None:
    """The role of all tensors in a file such as `optimizer_300.pt`."""
    stem = "_".join(word for word in parsed(name.partition(".")[0]).words if _is_a_subject(word))
    if checkpoints.OPTIMIZER_FILE.fullmatch(stem):
        return Role.OPTIMIZER
    return Role.BOOKKEEPING if checkpoints.BOOKKEEPING_FILE.fullmatch(stem) else None


def _is_a_subject(word: str) -> bool:
    of_numbers = (*checkpoints.STEP_WORDS, *checkpoints.EPOCH_WORDS, *checkpoints.PART_WORDS)
    return word not in (*of_numbers, *checkpoints.LAST_WORDS, checkpoints.BEST_WORD)


def role_of_number(key: str) -> Role:
    """Of a plain number, or of a tensor that only keeps one."""
    name = key.rpartition("/")[2]
    if checkpoints.SETTING.fullmatch(key) or checkpoints.BEST_SO_FAR.fullmatch(name):
        return Role.SETTING
    if checkpoints.GRADIENT_NORM.fullmatch(name):
        return Role.GRADIENT_NORM
    return Role.LOSS if checkpoints.LOSS.fullmatch(name) else Role.BOOKKEEPING


def role_of_tensor(item: Item, tensor: Tensor, of_file: Role | None) -> Role:
    key = item.key
    if item.owner is not None and tensor.size == 1:  # an attribute of an object
        return Role.SETTING
    if is_optimizer_state(key) or checkpoints.OPTIMIZER_STATE.fullmatch(key):
        return Role.OPTIMIZER
    if _is_bookkeeping(key, tensor):
        return role_of_number(key)
    if of_file:
        return of_file
    if not tensor.element_type.inexact:
        return Role.CODES if len(tensor.shape) > 1 else Role.COUNTER
    return Role.STATISTIC if checkpoints.STATISTIC.fullmatch(key) else Role.WEIGHT


def _is_bookkeeping(key: str, tensor: Tensor) -> bool:
    """But for an evaluation's results, a name never takes a float matrix out of the weights."""
    if checkpoints.EVALUATION.fullmatch(key):
        return True
    if tensor.element_type.inexact and len(tensor.shape) > 1:
        return False
    name = key.rpartition("/")[2]
    if tensor.size == 1 and (checkpoints.CALLBACK.match(key) or checkpoints.FIGURE.fullmatch(name)):
        return True
    patterns = checkpoints.BOOKKEEPING, checkpoints.SETTING, checkpoints.OBSERVED_RANGE
    return bool(checkpoints.LOSS.fullmatch(name)) or any(each.fullmatch(key) for each in patterns)
