"""Gives a GGUF's tensors their source's keys, and the source's tensors the GGUF's layout."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensordiff._conventions import llama_cpp
from tensordiff._conventions.gguf import fields, names
from tensordiff._conventions.gguf.architectures import Architecture
from tensordiff._conventions.gguf.names import EMBEDDING, HEAD, Target
from tensordiff._model.dump import Item, Transform
from tensordiff._model.results import Finding
from tensordiff._pairing.members import Members
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor

from .conversion import Conversion
from .settings import Settings
from .source_names import SourceName, source_names
from .steps import CannotApply, Steps

_GGUF_NAME = re.compile(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)")


class _Wanted(NamedTuple):
    """What the GGUF must hold under one name, or as one expert there."""

    key: str  # of its entry
    item: Item
    name: str
    expert: int | None = None


class TensorPairing:
    """After `run`, the lists say why keys of the source have stayed without a partner."""

    def __init__(
        self, conversion: Conversion, architecture: Architecture, settings: Settings, tokens: int
    ) -> None:
        self._conversion, self._architecture, self._settings = conversion, architecture, settings
        self._tokens = tokens  # how many the source's tokenizer has; 0 if there is none
        self._steps = Steps(conversion, settings)
        # By their names in the file, so that a rename does not excuse a transform.
        own = tensors_in(conversion.gguf).items()
        self._keys = {
            item.inner: key for key, item in own if item.key.startswith(conversion.prefix)
        }
        self._stored = {item.inner: item for key, item in own if self._keys.get(item.inner) == key}
        self.paired = 0
        self.unknown: list[str] = []
        self.drafts: list[str] = []
        self.unused_heads: list[str] = []
        self.unfit: dict[str, list[str]] = {}  # by the reason; with their partners in the GGUF

    def run(self) -> None:
        wanted = list(self._all_wanted())
        self._cut_merged(wanted)
        wanted += self._tie_head(wanted)
        gguf, prefix = self._conversion.gguf, self._conversion.prefix
        experts: dict[str, set[int]] = {}
        self._conversion.source.update((each.key, each.item) for each in wanted)
        found = [(each, partner) for each in wanted if (partner := self._partner(each))]
        for each, _ in found:
            gguf.pop(self._keys.get(each.name, ""), None)
        for each, partner in found:
            if each.expert is not None:
                experts.setdefault(each.name, set()).add(each.expert)
            gguf[each.key] = partner
            self._conversion.source[each.key] = self._in_shape_of(partner, each)
        self.paired = len(found)
        for name, taken in experts.items():
            stacked = self._stored[name]
            for number in sorted(set(range(_shape(stacked)[0])) - taken):
                gguf[f"{prefix}{name}[{number}]"] = _expert(stacked, number)

    def _all_wanted(self) -> Iterator[_Wanted]:
        conversion, settings = self._conversion, self._settings
        source = {
            key: item
            for key, item in tensors_in(conversion.source).items()
            if not llama_cpp.NOT_SAVED.search(key)
        }
        found = source_names(source, conversion.gguf, settings)
        drafts = {name.layer for name in found.values() if name.is_draft}
        settings.stored_draft_layers = len(drafts)
        classifies = any(name.module.startswith("classifier") for name in found.values())
        for key, name in found.items():
            if name.is_draft and not conversion.field(fields.DRAFT_LAYERS):
                self.drafts.append(key)
            elif targets := self._targets(name):
                yield from self._transformed(key, source[key], name, targets)
            elif not f"{name.module}.".startswith(self._architecture.unused_heads):
                self.unknown.append(key)
            elif classifies:
                text = "llama.cpp's converter drops the pooler, but the classifier reads it"
                conversion.notes[key] = Finding("dropped", text)
            else:
                self.unused_heads.append(key)

    def _targets(self, name: SourceName) -> tuple[Target, ...]:
        targets = self._architecture.names.get(name.module, ())
        if whole := self._architecture.unsplit.get(name.module):
            if name.in_gguf(whole) in self._stored:
                parts = (each for each in targets if name.in_gguf(each.name) in self._stored)
                return Target(whole), *parts
        return targets

    def _transformed(
        self, key: str, item: Item, name: SourceName, targets: tuple[Target, ...]
    ) -> list[_Wanted]:
        try:
            wanted = [
                _Wanted(
                    f"{key}[{target.part}]" if target.part else key,
                    self._after_steps(item, target),
                    name.in_gguf(target.name),
                    name.expert,
                )
                for target in targets
            ]
        except CannotApply as error:
            partners = (self._conversion.prefix + name.in_gguf(each.name) for each in targets)
            self.unfit.setdefault(str(error), []).extend([key, *partners])
            return []
        del self._conversion.source[key]
        return wanted

    def _after_steps(self, item: Item, target: Target) -> Item:
        tensor, taken = _tensor(item), []
        for step in target.steps:
            before, tensor = tensor, self._steps.apply(step, tensor)
            if tensor is not before:
                taken.append(step.value)
        if not taken:
            return item
        return item.after(Transform("required", f"{', '.join(taken)}, as llama.cpp needs"), tensor)

    def _cut_merged(self, wanted: list[_Wanted]) -> None:
        """Where the GGUF holds several tensors as one, it is cut by the sizes of the source's."""
        by_name = {each.name: each for each in wanted}
        gguf, prefix = self._conversion.gguf, self._conversion.prefix
        for name, merged in list(self._stored.items()):
            match = _GGUF_NAME.fullmatch(name)
            if not match or match[2] not in names.MERGED or name in by_name:
                continue
            parts = [f"{match[1]}{part}{match[3]}" for part in names.MERGED[match[2]]]
            if any(part in self._stored or part not in by_name for part in parts):
                continue
            axis = int(match[2].endswith("_exps"))
            rows = [_rows(by_name[part], axis) for part in parts]
            if _shape(merged)[axis : axis + 1] != (sum(rows),):
                continue
            del gguf[self._keys[name]]
            for part, count, stop in zip(parts, rows, itertools.accumulate(rows), strict=True):
                tensor = views.narrow(_tensor(merged), axis, stop - count, stop)
                piece = merged.after(Transform("part", part.split(".")[2]), tensor)
                self._stored[part] = gguf[prefix + part] = piece
                self._keys[part] = prefix + part

    def _tie_head(self, wanted: list[_Wanted]) -> list[_Wanted]:
        """A side without a head uses its embedding, so the other side's head must equal that."""
        by_name = {each.name: each for each in wanted}
        if HEAD in by_name and HEAD not in self._stored and EMBEDDING in self._stored:
            self._stored[HEAD] = self._stored[EMBEDDING]
            if self._settings.get("tie_word_embeddings") is False:
                text = f"the GGUF has no {HEAD}, so llama.cpp takes the embedding"
                self._conversion.notes[by_name[HEAD].key] = Finding("default", text)
        elif HEAD in self._stored and HEAD not in by_name and EMBEDDING in by_name:
            if self._settings.get("tie_word_embeddings") is not False:
                embedding = by_name[EMBEDDING]
                return [_Wanted(f"{embedding.key}[head]", embedding.item, HEAD)]
        return []

    def _partner(self, wanted: _Wanted) -> Item | None:
        stored = self._stored.get(wanted.name)
        if stored is None or wanted.expert is None:
            return stored
        has_it = wanted.expert < (_shape(stored) or (0,))[0]
        return _expert(stored, wanted.expert) if has_it else None

    def _in_shape_of(self, partner: Item, wanted: _Wanted) -> Item:
        item, shape, stored = wanted.item, _shape(wanted.item), _shape(partner)
        if shape == stored:
            return item
        if _without_leading_ones(shape) == _without_leading_ones(stored):  # the same to ggml
            reshaped = views.reshape(_tensor(item), stored)
            return item.after(Transform("required", f"as {list(stored)}"), reshaped)
        if self._architecture.cuts_vocabulary and wanted.name in (EMBEDDING, HEAD):
            if shape and stored and stored[0] < shape[0] and self._covers_all_tokens(stored[0]):
                text = f"without the last {shape[0] - stored[0]:,} rows, which belong to no token"
                kept = views.narrow(_tensor(item), 0, 0, stored[0])
                return item.after(Transform("required", text), kept)
        return item

    def _covers_all_tokens(self, rows: int) -> bool:
        if self._tokens:
            return rows >= self._tokens
        listed = self._conversion.value(fields.TOKENS)
        return isinstance(listed, list) and rows == len(listed)


def tensors_in(members: Members) -> dict[str, Item]:
    return {
        key: item
        for key, item in members.items()
        if isinstance(item, Item) and isinstance(item.leaf, Tensor) and item.owner is None
    }


def _tensor(item: Item) -> Tensor:
    assert isinstance(item.leaf, Tensor)
    return item.leaf


def _shape(item: Item) -> tuple[int, ...]:
    return _tensor(item).shape


def _rows(wanted: _Wanted, axis: int) -> int:
    """Along the axis of the GGUF's tensor, which has one more in front if it stacks experts."""
    shape = _shape(wanted.item) if wanted.expert is None else (1, *_shape(wanted.item))
    return shape[axis] if axis < len(shape) else 0


def _expert(stacked: Item, number: int) -> Item:
    return stacked.after(
        Transform("part", f"expert {number}"), views.select(_tensor(stacked), 0, number)
    )


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.dropwhile(lambda extent: extent == 1, shape))
