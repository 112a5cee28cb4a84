"""Why a module differs, from what only the live models can tell: their weights and settings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tensordiff._base.phrases import some
from tensordiff._capture.record.torch_modules import is_computed, own_weights
from tensordiff._commands.compare import run_comparison
from tensordiff._model.results import Finding

from .precision import HALVES

_MOST = 3


def causes(expected: Any, actual: Any) -> list[Finding]:
    """Of two modules, leaving their children out."""
    found = (each for of in (_of_code, _of_weights, _of_casting) for each in of(expected, actual))
    return list(dict.fromkeys(found))[:_MOST]


def _of_code(expected: Any, actual: Any) -> Iterator[Finding]:
    wanted, found = type(expected).__name__, type(actual).__name__
    if wanted != found:
        yield Finding("setting", f"its class is {wanted} in expected, and {found} in actual")
    for name, value in vars(expected).items():
        other = vars(actual).get(name, value)
        are_plain = isinstance(value, int | float | str) and isinstance(other, int | float | str)
        if are_plain and value != other and name != "training" and not name.startswith("_"):
            yield Finding("setting", f"{name} is {value!r} in expected, and {other!r} in actual")


def _own_weights(module: Any) -> dict[str, torch.Tensor]:
    return dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))


def _of_weights(expected: Any, actual: Any) -> Iterator[Finding]:
    of_actual = _own_weights(actual)
    for name, weight in _own_weights(expected).items():
        if name in of_actual:
            sides = (
                {name: each.detach()}
                for each in (weight.to(of_actual[name].dtype), of_actual[name])
            )
            for entry in run_comparison(next(sides), next(sides), {}).entries:
                if entry.failed and not entry.findings:
                    yield Finding("weights", f"its {name} differs")
                for found in entry.findings if entry.failed else ():
                    yield Finding(found.kind, f"its {name}: {found.text}")


def _of_casting(expected: Any, actual: Any) -> Iterator[Finding]:
    """`model.to(dtype)` also rounds what the module computed in float32 on purpose."""
    of_actual = own_weights(actual)
    for dtype in HALVES:
        names = [
            name
            for name, weight in own_weights(expected).items()
            if is_computed(expected, name, weight)
            and _is_rounding(of_actual.get(name), weight, dtype)
        ]
        if names:
            kind = str(dtype).removeprefix("torch.")
            yield Finding(
                "weights",
                f"its {some(names)} {'were' if names[1:] else 'was'} rounded to {kind}, as"
                f" .to({kind}) does; load the model with dtype=, or keep that in float32",
            )


def _is_rounding(found: torch.Tensor | None, exact: torch.Tensor, dtype: torch.dtype) -> bool:
    """Also if it was widened again afterwards."""
    if found is None or found.is_meta or exact.is_meta or not exact.is_floating_point():
        return False
    found, exact = found.cpu().double(), exact.cpu()
    return torch.equal(found, exact.to(dtype).double()) and not torch.equal(found, exact.double())
