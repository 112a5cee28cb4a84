"""Two torch models, module by module: the second as it is, and again in float32."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from tensordiff._base import keys
from tensordiff._base.errors import TensorDiffError, cause_of
from tensordiff._capture.record.call_log import Choice
from tensordiff._capture.record.hooks import recording
from tensordiff._capture.record.torch_modules import named_modules, named_weights
from tensordiff._commands.compare import Examination, examine
from tensordiff._options.checks import checked_options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._storage import temporary

from .backends import without_tf32
from .causes import causes
from .precision import HALVES, dtype_of, in_float32, without_doubts_of_half_precision
from .replay import replaying
from .untouched import copied, same_random_state, same_state
from .writes import Buffers, Writes, buffers_in_both

_PAIRING = ("align", "auto_pair", "rename", "config", "include", "exclude", "attributes")


def by_module(
    expected: Any, actual: Any, given: Any, keywords: Mapping[str, Any]
) -> tuple[Examination, set[str]]:
    """Also the keys of the arguments and buffers that are written to, which no replay judges."""
    dtype, models = dtype_of(actual), _Models(expected, actual, given, keywords)
    found = models.examine(dtype, _as_it_is(dtype))
    if found.trace and found.trace.is_half_precision:
        found = models.with_run_in_float32(found)
    return _with_causes(found, expected, actual), models.written


def pairing_of(expected: Any, actual: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The options that pair and select. Models with few names in common are aligned."""
    pairing = {name: keywords[name] for name in _PAIRING if keywords.get(name)}
    is_told = pairing.keys() & {"rename", "config", "auto_pair"} or "align" in keywords
    names = named_modules(expected).keys() - {""}
    if not is_told and 2 * len(names & named_modules(actual).keys()) < len(names):
        pairing["align"] = True
    return pairing


def _as_it_is(dtype: torch.dtype) -> AbstractContextManager[None]:
    return nullcontext() if dtype in HALVES else without_tf32()


class _Models:
    def __init__(self, expected: Any, actual: Any, given: Any, keywords: Mapping[str, Any]) -> None:
        self._expected, self._actual, self._given = expected, actual, given
        self._pairing = pairing_of(expected, actual, keywords)
        self._judging = {
            name: value
            for name, value in keywords.items()
            if name not in _PAIRING or name == "config"
        }
        self._buffers = Buffers(watched=buffers_in_both(expected, actual))
        self.written: set[str] = set()

    def _call(self, model: Any, dtype: torch.dtype, rounded_to: torch.dtype) -> None:
        device = next((weight.device for _, weight in named_weights(model)), None)

        def change(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_floating_point():
                tensor = tensor.to(rounded_to).to(dtype)
            return tensor.to(device, copy=True)

        with torch._C.DisableTorchFunction():
            args, kwargs = copied(self._given, change)
        with same_random_state(), same_state(model), torch.no_grad():
            writes = Writes((args, kwargs), model, self._buffers)
            self.written.update(writes.beside(model(*args, **kwargs)))

    def examine(
        self, dtype: torch.dtype, arithmetic: AbstractContextManager[None], is_upcast: bool = False
    ) -> Examination:
        """Records actual with inputs of that dtype, and replays expected on its values."""
        wide = torch.promote_types(dtype_of(self._expected), torch.float32)
        # The arithmetic of a live model is known, and is not to be inferred from its errors.
        judging = {"precision": "float32", **self._judging, "trace": True}
        with temporary.folder() as folder:
            run, replayed = Path(folder, "actual"), Path(folder, "expected")
            with recording(self._actual, run, Choice(), gradients=False), arithmetic:
                self._call(self._actual, dtype, dtype)
            # Before an upcast run, the plain one has judged the rounding of computed buffers.
            with replaying(self._expected, run, replayed, self._pairing, rounds_computed=is_upcast):
                self._call(self._expected, wide, dtype)
            found = examine(replayed, run, judging, with_pictures=True)
        for notice in found.notices:
            if notice.code is Code.TROUBLE:
                raise TensorDiffError(notice.text)
        return replace(found, notices=[n for n in found.notices if not self._is_excluded(n)])

    def _is_excluded(self, notice: Notice) -> bool:
        """The replay took the selection, so the comparison knows nothing of it."""
        if notice.code is Code.IDLE_OPTION:  # the replay has told of a config's idle rules
            return "config" in self._pairing
        if notice.code is not Code.RESULT_NOT_RECORDED:
            return False
        globs = checked_options({"exclude": self._pairing.get("exclude", ())})["exclude"]
        return any(keys.matches(glob, key) for glob in globs for key in notice.keys)

    def with_run_in_float32(self, plain: Examination) -> Examination:
        sizes = {sum(p.numel() for p in m.parameters()) for m in (self._expected, self._actual)}
        is_folded = _reparametrized(self._expected) != _reparametrized(self._actual)
        if is_folded or (len(sizes) > 1 and self._pairing.get("align")):
            why_not = (
                "its weights are folded or padded, so the weights of expected cannot be rounded"
                " in the same way"
            )
        else:
            try:
                return _merged(plain, self.examine(torch.float32, in_float32({}), is_upcast=True))
            except TensorDiffError:
                raise
            except Exception as error:  # the model's own code may insist on its dtype
                why_not = cause_of(error)
        notice = Notice(Code.NOTE, f"actual was not run again in float32: {why_not}")
        return replace(plain, notices=[*plain.notices, notice])


def _reparametrized(model: Any) -> int:
    """How many modules compute their weight from other parameters, as under `weight_norm`."""
    return sum(
        parametrize.is_parametrized(module)
        or any(isinstance(h, WeightNorm | SpectralNorm) for h in module._forward_pre_hooks.values())
        for module in model.modules()
    )


def _merged(plain: Examination, upcast: Examination) -> Examination:
    """Each entry as it is, unless only the run in float32 shows its fault."""
    assert plain.trace
    assert upcast.trace
    if not (plain.is_a_replay and upcast.is_a_replay):
        # A failure of the whole runs is told only if no single module fails.
        best = min((plain, upcast), key=lambda each: (not each.has_failed, not each.is_a_replay))
        return best if best is plain else replace(upcast, trace=replace(upcast.trace, upcast=True))
    sharper = {entry.key: entry for entry in upcast.entries if entry.failed}
    entries = {e.key: e if e.failed else sharper.get(e.key, e) for e in plain.entries}
    entries |= {key: entry for key, entry in sharper.items() if key not in entries}
    places = {key: at for at, key in enumerate(entries)}
    by_module = {found.module: found for found in (*upcast.divergences, *plain.divergences)}
    failed_plainly = {entry.key for entry in plain.entries if entry.failed}
    pictures = {k: p for k, p in plain.pictures.items() if k not in sharper or k in failed_plainly}
    # What was too noisy in half precision has now been decided. Both runs leave the same out.
    notices = without_doubts_of_half_precision(plain.notices)
    notices += [replace(notice, count=0) for notice in upcast.notices]
    return replace(
        plain,
        inventories=plain.inventories + upcast.inventories,
        notices=notices,
        entries=tuple(entries.values()),
        divergences=tuple(sorted(by_module.values(), key=lambda found: places[found.key])),
        trace=replace(plain.trace, upcast=True),
        pictures={**upcast.pictures, **pictures},
    )


def _with_causes(found: Examination, expected: Any, actual: Any) -> Examination:
    """Where both models have a faulty module, its settings and weights may say why."""
    in_expected, in_actual = named_modules(expected), named_modules(actual)
    divergences = []
    for each in found.divergences:
        if each.module in in_expected and each.module in in_actual and each.actual_key == each.key:
            live = causes(in_expected[each.module], in_actual[each.module])
            each = replace(each, findings=(*live, *each.findings))
        divergences.append(each)
    findings = {each.key: each.findings for each in divergences}
    entries = (replace(e, findings=findings.get(e.key, e.findings)) for e in found.entries)
    return replace(found, entries=tuple(entries), divergences=tuple(divergences))
