"""The gradient that is handed to each result, the same in every run."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tensordiff._base.errors import TensorDiffError

_SEED = 0x5EED_C07A  # not one that users choose, or the cotangent would be their own input


class Cotangents:
    """They are drawn for the results of the first run, which is the reference's.

    The term that the backward pass of a norm or a softmax subtracts is the part of the cotangent
    that lies along the result, or along a row of ones. In pure noise of width N that is one part in
    the root of N, which bfloat16 hides. A `slanted` cotangent has as much of both as of noise.
    """

    def __init__(
        self, dtype: torch.dtype, padding: torch.Tensor | None = None, slanted: bool = False
    ) -> None:
        """Their values are exact in `dtype`. Tokens where `padding` is 0 get none."""
        self._dtype, self._padding, self._is_slanted = dtype, padding, slanted
        self._drawn: dict[str, torch.Tensor] = {}
        self._of_detached: dict[str, torch.Tensor] = {}  # the suspect may not have detached them

    def of(self, results: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        floats = {k: t for k, t in results.items() if t.is_floating_point() or t.is_complex()}
        if not self._drawn:
            generator = torch.Generator().manual_seed(_SEED)
            wanted = {key: result for key, result in floats.items() if result.requires_grad}
            self._drawn = {key: self._draw(result, generator) for key, result in wanted.items()}
            self._of_detached = {
                key: self._draw(floats[key], generator) for key in floats if key not in wanted
            }
        if not self._drawn:
            raise TensorDiffError(
                "gradients=True, but no result of expected depends on a float argument or a"
                " parameter that requires a gradient"
            )
        found = {}
        for key, cotangent in self._drawn.items():
            # A port may return a tuple where the reference returns a dict.
            others = (name for name in floats if name not in self._drawn and name not in found)
            fitting = (
                n for n in (key, *others) if n in floats and floats[n].shape == cotangent.shape
            )
            if (name := next(fitting, None)) is None:
                raise TensorDiffError(
                    f"gradients=True, but actual has no result with the shape of {key},"
                    f" {list(cotangent.shape)}"
                )
            found[name] = cotangent.to(floats[name], copy=True)
        for key, cotangent in self._of_detached.items():
            if key in floats and key not in found and floats[key].shape == cotangent.shape:
                found[key] = cotangent.to(floats[key], copy=True)
        return found

    def _draw(self, result: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if result.is_complex():
            return torch.randn(result.shape, generator=generator, dtype=torch.complex64)
        drawn = torch.randn(result.shape, generator=generator, dtype=torch.float32, device="cpu")
        if self._is_slanted:
            values = result.detach().cpu().float().nan_to_num(0.0, 0.0, 0.0)
            drawn += 1 + (values / values.square().mean().sqrt()).nan_to_num(0.0, 0.0, 0.0)
        padding = self._padding
        if padding is not None and drawn.ndim > padding.ndim:
            if drawn.shape[: padding.ndim] == padding.shape:
                drawn[padding.cpu() == 0] = 0
        return drawn.to(self._dtype)
