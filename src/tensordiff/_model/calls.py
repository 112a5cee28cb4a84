"""A module's inputs and outputs, and the keys under which a recording holds them.

A key such as `rank1/3/block.attn#2.output/0` gives the rank, the step (which call of the model),
the module and its repeat, the role, and the place in a nest. Only this file parses that.
"""

from __future__ import annotations

import re
from typing import Literal

from tensordiff._base import keys
from tensordiff._base.patterns import regex
from tensordiff._base.records import NamedTuple

# An `inner` value is made somewhere within the module: the result of a node of a graph.
Role = Literal["input", "output", "inner", "parameter"]
GRADIENT = ".grad"
RANK_FOLDER = regex(r"rank[_-]?\d+")

_PREFIX = rf"(?P<scope>{RANK_FOLDER.pattern}/)?(?:(?P<step>\d{{1,18}})/)?"
_PARTS = regex(_PREFIX + "(?P<rest>.*)", re.DOTALL)
_CALL = regex(
    _PREFIX + r"(?:(?P<module>.*?)[./])??(?P<role>input|output)(?:\.grad)?(?:/.*)?", re.DOTALL
)


class KeyParts(NamedTuple):
    scope: str  # such as `rank1/`, or empty
    step: int | None
    rest: str


def split_key(key: str) -> KeyParts:
    found = _PARTS.fullmatch(key)
    assert found
    step = int(found["step"]) if found["step"] else None
    return KeyParts(found["scope"] or "", step, found["rest"])


def pattern_of(key: str) -> str:
    """The same in every layer and step: `layers.#.output`."""
    return keys.DIGITS.sub("#", split_key(key).rest, count=1)


def is_gradient_key(key: str) -> bool:
    return key.endswith(GRADIENT)


class Call(NamedTuple):
    module: str  # empty for the model itself; `name#2` at a module's second call in a step
    role: Role
    step: int | None = None  # None in the model's first call
    is_gradient: bool = False
    scope: str = ""  # what its keys begin with, such as `rank1/`
    is_native: bool = False  # the module is one operation of its framework, and so rounds once
    is_operation: bool = False  # it is one of torch's own layers, and chooses among nothing
    is_ragged: bool = False  # the value was a nested tensor, and is padded with zeros
    place: int = 0  # among the model's results, where they were not recorded in that order
    is_compiled: bool = False  # compiled code made the value, and showed none on the way to it

    @classmethod
    def of_key(cls, key: str) -> Call | None:
        """For dumps that do not hold their calls as data."""
        found = _CALL.fullmatch(key)
        if found is None:
            return None
        return cls(
            module=found["module"] or "",
            role="input" if found["role"] == "input" else "output",
            step=int(found["step"]) if found["step"] else None,
            is_gradient=is_gradient_key(key),
            scope=found["scope"] or "",
        )

    @property
    def name(self) -> str:
        """The module with its rank and step, as reports show them."""
        step = "" if self.step is None else f"{self.step}/"
        return f"{self.scope}{step}{self.module}".removesuffix("/")

    @property
    def parent(self) -> str:
        """The `name` of the module that holds this one."""
        return self._replace(module=self.module.rpartition(".")[0]).name

    @property
    def enclosing(self) -> list[str]:
        """The `name` of each module that holds this one, from the innermost to the model."""
        parts = self.module.split(".") if self.module else []
        paths = (".".join(parts[:length]) for length in reversed(range(len(parts))))
        return [self._replace(module=path).name for path in paths]

    @property
    def own_name(self) -> str:
        """The module's name within its parent, such as `q_proj`."""
        return self.module.rpartition(".")[2]

    @property
    def key(self) -> str:
        prefix = "" if self.step is None else f"{self.step}/"
        return f"{prefix}{self.module}.{self.role}" if self.module else prefix + self.role

    @property
    def is_result(self) -> bool:
        """Whether the model itself returned it."""
        return not self.module and self.role == "output" and not self.is_gradient

    @property
    def is_module_output(self) -> bool:
        """Whether a module, or the model, returned it in the forward pass."""
        return self.role == "output" and not self.is_gradient

    def is_further_argument(self, key: str) -> bool:
        """Whether the value under `key` is an argument other than the first, such as a mask."""
        return self.role == "input" and not key.removesuffix(GRADIENT).endswith("input")


def is_gradient_of_a_parameter(key: str, call: Call | None) -> bool:
    """In a plain dump, any gradient that is not of a module's input or output is."""
    return is_gradient_key(key) and (call is None or call.role == "parameter")


def without_step_and_repeat(name: str) -> str:
    """One name for a module, however often it is called: `3/block#2` becomes `block`."""
    scope, _, module = split_key(f"{name}/")
    return f"{scope}{module}".removesuffix("/").partition("#")[0]
