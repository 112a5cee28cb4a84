"""A module's inputs and outputs, and the keys under which a recording holds them."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

Role = Literal["input", "output"]
# `3/block.attn#2.output/0`: step, module and repeat, role, then the place in a nest.
_KEY = re.compile(
    r"(?:(?P<step>0|[1-9]\d{0,17})/)?(?:(?P<module>.*?)[./])??(?P<role>input|output)(?:\.grad)?(?:/.*)?",
    re.DOTALL,
)


class Call(NamedTuple):
    module: str  # empty for the model itself; `name#2` at a module's second call in a step
    role: Role
    step: int | None = None  # None in the model's first call

    @classmethod
    def of_key(cls, key: str) -> Call | None:
        found = None if key.endswith(".grad") else _KEY.fullmatch(key)
        if found is None:
            return None
        role: Role = "input" if found["role"] == "input" else "output"
        return cls(found["module"] or "", role, int(found["step"]) if found["step"] else None)

    @property
    def name(self) -> str:
        """The module and its step, as reports show them."""
        if self.step is None:
            return self.module
        return f"{self.step}/{self.module}" if self.module else str(self.step)

    @property
    def key(self) -> str:
        prefix = "" if self.step is None else f"{self.step}/"
        return f"{prefix}{self.module}.{self.role}" if self.module else prefix + self.role
