"""A module's inputs and outputs, and the keys under which a recording holds them."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

# An `inner` value is made somewhere within the module: the result of a node of a graph.
Role = Literal["input", "output", "inner", "parameter"]
# `rank1/3/block.attn#2.output/0`: rank, step, module and repeat, role, then the place in a nest.
_KEY = re.compile(
    r"(?P<scope>rank[_-]?\d+/)?(?:(?P<step>0|[1-9]\d{0,17})/)?"
    r"(?:(?P<module>.*?)[./])??(?P<role>input|output)(?:\.grad)?(?:/.*)?",
    re.DOTALL,
)


class Call(NamedTuple):
    module: str  # empty for the model itself; `name#2` at a module's second call in a step
    role: Role
    step: int | None = None  # None in the model's first call
    is_gradient: bool = False
    scope: str = ""  # what its keys begin with, such as `rank1/`
    is_native: bool = False  # the module is one operation of its framework, and so rounds once

    @classmethod
    def of_key(cls, key: str) -> Call | None:
        """For dumps that do not hold their calls as data."""
        found = _KEY.fullmatch(key)
        if found is None:
            return None
        return cls(
            module=found["module"] or "",
            role="input" if found["role"] == "input" else "output",
            step=int(found["step"]) if found["step"] else None,
            is_gradient=key.endswith(".grad"),
            scope=found["scope"] or "",
        )

    @property
    def name(self) -> str:
        """The module with its rank and step, as reports show them."""
        step = "" if self.step is None else f"{self.step}/"
        return f"{self.scope}{step}{self.module}".removesuffix("/")

    @property
    def key(self) -> str:
        prefix = "" if self.step is None else f"{self.step}/"
        return f"{prefix}{self.module}.{self.role}" if self.module else prefix + self.role

    @property
    def is_result(self) -> bool:
        """Whether the model itself returned it."""
        return not self.module and self.role == "output" and not self.is_gradient
