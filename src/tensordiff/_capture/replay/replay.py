"""Records each value of a model, and beside it which value of the other run took its place."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tensordiff._base.errors import TensorDiffError
from tensordiff._base.phrases import counted, some
from tensordiff._capture.record.call_log import CallLog, Choice
from tensordiff._capture.record.writer import writing
from tensordiff._kernel.rows import FILL_IN_FLOAT16
from tensordiff._loading.load import load_dump
from tensordiff._model.calls import Call
from tensordiff._model.dump import Dump
from tensordiff._options.config import settings
from tensordiff._outcome.codes import Form
from tensordiff._outcome.notices import in_form
from tensordiff._storage.inputs import Inputs
from tensordiff._storage.output import refuse_inside
from tensordiff._tensor import dtypes
from tensordiff._tensor.digests import digest_of_tensors
from tensordiff._tensor.tensor import Tensor

from .backends import with_fast_paths
from .feeding import Feeding
from .partners import Partner, Partners
from .precision import Rounded, in_float32, roundings, without_rounding
from .untouched import check_model, copied, same_random_state, same_state


class _Replay(Feeding):
    def __init__(
        self,
        log: CallLog,
        cleanup: ExitStack,
        other: Dump,
        search: Partners,
        rounding: dict[int, Rounded],
    ) -> None:
        super().__init__(log, cleanup, search.found)
        self._other, self._search, self._rounding = other, search, rounding
        self._this_call = cleanup.enter_context(ExitStack())
        self._stored: dict[Tensor, str] = {}  # the files of this call's untouched values
        # For each running call, how many results have gone into it without being overwritten.
        self._unexposed = [0]
        self._is_paused = False
        self.has_fed = self.has_copies = False

    @property
    def is_idle(self) -> bool:
        return self._is_paused or super().is_idle

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> Any:
        if self.is_idle:
            return None
        if not name and len(self._unexposed) == 1:
            self._find_partners(module, args, kwargs)
        self._unexposed.append(0)
        return super().before(name, module, args, kwargs)

    def after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        if self.is_idle:
            return None
        result = super().after(name, module, args, output)
        self._unexposed.pop()
        return result

    def _find_partners(self, model: Any, args: Any, kwargs: Any) -> None:
        def run(folder: str, settled: Mapping[str, Partner] | None) -> None:
            its_args, its_kwargs = copied((args, kwargs))
            with same_state(model), writing(folder, fresh=True) as writer, ExitStack() as cleanup:
                Feeding(CallLog(writer), cleanup, settled or {}).attach(model, Choice())
                # A run in float32 on rounded weights can only meet the same.
                if settled is None and _precision_of(self._other) != "float32":
                    cleanup.enter_context(without_rounding(self._rounding))
                with same_random_state(), torch.no_grad():
                    model(*its_args, **its_kwargs)

        self._is_paused = True
        try:
            self._this_call.close()
            self._stored.clear()
            self._this_call.enter_context(self._search.learning(self.log.step, run))
        finally:
            self._is_paused = False

    def write(self, call: Call, key: str, value: Any, fed: torch.Tensor | None) -> None:
        is_tensor, partner = isinstance(value, torch.Tensor), self.partners.get(key)
        unexposed = self._unexposed[-2 if call.role == "input" else -1]
        if is_tensor and value.is_floating_point():
            self.has_fed |= fed is not None
            if fed is None and call.role == "input":
                self._unexposed[-1] = max(self._unexposed[-1], unexposed + 1)
            elif fed is None and key in (call.key, f"{call.key}/0"):
                self._unexposed[-2] = max(self._unexposed[-2], unexposed) + 1
        if key in self._search.left_out:
            return
        link: dict[str, Any] = {}
        is_given = is_tensor and not call.module and call.role == "input"
        is_main = call.role == "output" or (is_tensor and key == call.key)
        # Two implementations may take other options, or a mask of another shape.
        has_its_shape = (
            is_tensor and partner and getattr(partner.item.leaf, "shape", None) == value.shape
        )
        if partner and (fed is not None or is_main or has_its_shape):
            if (
                is_given
                and (fed is not None or is_main)
                and not _is_same_input(value, fed, partner)
            ):
                raise TensorDiffError(f"{self._other.name} is a run on other inputs: {key} differs")
            link = {"partner": partner.item.key, "unfed": unexposed}
            stored = self._other.items.get(partner.item.key)
            if fed is not None and (stored is None or stored.leaf is not partner.item.leaf):
                link["fed"] = self._stored_aside(key, fed, partner)
            if (untouched := self._search.untouched.get(key)) is not None:
                if untouched not in self._stored:
                    self._stored[untouched] = self.log.writer.store_aside(
                        f"untouched-{key}", untouched
                    )
                link["untouched"] = self._stored[untouched]
        with self.log.writer.noting(link):
            super().write(call, key, value, None)

    def _stored_aside(self, key: str, fed: torch.Tensor, partner: Partner) -> str:
        self.has_copies = True
        with torch._C.DisableTorchFunction():
            kind = getattr(torch, getattr(partner.item.leaf, "dtype", ""), fed.dtype)
            return self.log.writer.store_aside(f"fed-{key}", fed.to(kind))


def _is_same_input(value: torch.Tensor, fed: torch.Tensor | None, partner: Partner) -> bool:
    leaf = partner.item.leaf
    if fed is None or not isinstance(leaf, Tensor):
        return False
    if not leaf.element_type.inexact:
        return bool((fed == value).all())
    near = torch.isclose(fed, value, rtol=2 * leaf.element_type.eps, atol=1e-7, equal_nan=True)
    return bool((near | (fed.real < FILL_IN_FLOAT16) & (value.real < FILL_IN_FLOAT16)).all())


def _precision_of(other: Dump) -> str:
    types = (t.element_type for t in other.tensors if t.element_type.bits >= 16)
    return max([dtypes.named("float32"), *types], key=lambda kind: kind.eps).name


@contextmanager
def replaying(
    model: Any,
    recorded: Any,
    out: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    rounds_computed: bool = False,
) -> Iterator[None]:
    check_model(model, "the model")
    options, _ = settings({"trace": True, **keywords}, Inputs())
    if isinstance(recorded, str | os.PathLike):
        refuse_inside(os.fspath(out), [os.fspath(recorded)])
    other = load_dump(recorded, options)
    for file in other.unreadable.values():
        raise TensorDiffError(file.item.error)
    rounding = roundings(model, other.weight_types, _precision_of(other), rounds_computed)
    search = Partners(other, keywords, options.align or options.auto_pair)
    with writing(out, fresh=True) as writer, ExitStack() as cleanup:
        writer.append({"replay": other.name})
        if kinds := sorted({str(x.target).removeprefix("torch.") for x in rounding.values()}):
            writer.note(f"the reference's weights were rounded to {' and '.join(kinds)}")
        hooks = _Replay(CallLog(writer), cleanup, other, search, rounding)
        hooks.attach(model, Choice())
        if any(item.call and item.call.is_ragged for item in other.items.values()):
            cleanup.enter_context(with_fast_paths())
        with in_float32(rounding):
            yield
        _check_use(hooks, other, search.is_aligned)
        for notice in in_form(Form.WARNING, search.notices):
            writer.tell(notice)
        if hooks.has_copies:
            writer.append({"digest": digest_of_tensors(other.tensors)})


def _check_use(hooks: _Replay, other: Dump, is_aligned: bool) -> None:
    if not hooks.log.has_run:
        raise TensorDiffError("the model was not called within the block, so nothing was replayed")
    if not hooks.has_fed:
        advice = "" if is_aligned else "; where names differ, give align=True"
        keys = some(list(other.items), 2)
        raise TensorDiffError(f"nothing in {other.name} ({keys}) pairs with the model{advice}")
    calls = 1 + max((item.call.step or 0 for item in other.items.values() if item.call), default=0)
    replayed = 1 + (hooks.log.step or 0)
    if calls > replayed and not (is_aligned and replayed == 1):
        raise TensorDiffError(f"{other.name} holds {counted(calls, 'call')}; replay them all")
