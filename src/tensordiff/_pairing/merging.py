"""Makes expected's weights as peft's `merge_and_unload` would leave them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensordiff._base.phrases import counted, some
from tensordiff._conventions import peft
from tensordiff._model.dump import Dump, Item, Transform, origins_of
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor import views
from tensordiff._tensor.tensor import Tensor
from tensordiff._training.adapter import Adapter
from tensordiff._training.merged import Merged
from tensordiff._training.targets import SavedNames, Target, targets_of

from .members import Member, Sides, items_of
from .model_config import language_config
from .request import Request

_MERGED = Transform("part", "adapter merged")
_REPLACED = Transform("part", "from the adapter")


class Merging:
    def __init__(self, sides: Sides, request: Request) -> None:
        assert request.adapter
        self._sides, self._request, self._file = sides, request, request.adapter.name
        self._adapter, self._expected = Adapter(request.adapter), dict(sides.expected)
        self._in_actual = SavedNames(sides.actual)
        self._notes: list[str] = []

    def run(self) -> Staged[Sides]:
        tie = self._find_tie()
        names = SavedNames(self._expected)
        trained = {
            names.find(name) or self._in_actual.find(name) or name: tensor
            for name, tensor in self._adapter.replacements.items()
        }
        weights = {key: _float_in(member) for key, member in self._expected.items()} | trained
        targets: dict[str, list[Target]] = {}
        shapes = {key: tensor.shape for key, tensor in weights.items() if tensor is not None}
        for target in targets_of(self._adapter, shapes):
            targets.setdefault(target.key, []).append(target)
        if tie:
            self._share(*tie, trained, targets)
        for key in trained | targets:
            self._change(key, trained.get(key), targets.get(key, []))
        text = f"--adapter merged {counted(len(targets), 'weight')}"
        text += f" and replaced {len(trained):,}" if trained else ""
        notices = [Notice(Code.NOTE, note) for note in (text, *self._notes)]
        notices += self._of_other_weights()
        return Staged(replace(self._sides, expected=self._expected), notices)

    def _of_other_weights(self) -> Iterator[Notice]:
        if others := self._adapter.other_weights:
            text = (
                f"it has weights beside the adapter's, which were not merged: {some(others)}; if"
                " they are no part of the merge, give --adapter the adapter's own file"
            )
            label = "weights beside the adapter were not judged"
            yield Notice(Code.PARTLY_READ, text, (self._file,), label=label)

    def _find_tie(self) -> tuple[str, str] | None:
        """The keys of the embedding and the head, if they are still one weight after the merge.

        A checkpoint leaves a tied head out. Where the adapter needs one, it is put back.
        """
        adapter, config = self._adapter, language_config(self._request.expected)
        embeddings = [key for key in self._expected if peft.TOKEN_EMBEDDING.search(key)]
        if len(embeddings) != 1:
            return None
        embedding, head = embeddings[0], SavedNames(self._expected).find(peft.HEAD)
        changed = [*adapter.replacements, *(f"{module}.weight" for module in adapter.factors)]
        ends = [name for name in changed if peft.may_be_tied(name)]
        is_kept_tied = bool(adapter.config.get("ensure_weight_tying"))
        if not ends or not config.get("tie_word_embeddings", head is None or is_kept_tied):
            return None
        if head is None:
            head = self._in_actual.find(peft.HEAD)
            classes = map(str, config.get("architectures") or ())
            has_a_head = any(map(peft.CLASS_WITH_A_HEAD.search, classes))
            if not (head or has_a_head or any(map(peft.is_head, ends))):
                return None
            head = head or peft.HEAD
            self._expected[head] = self._expected[embedding]
        is_untied = language_config(self._request.actual).get("tie_word_embeddings") is False
        return (
            None if adapter.ends_the_tie or (is_untied and not is_kept_tied) else (embedding, head)
        )

    def _share(
        self,
        embedding: str,
        head: str,
        trained: dict[str, Tensor],
        targets: dict[str, list[Target]],
    ) -> None:
        """Gives both keys whatever the adapter does to either."""
        updates = targets.pop(embedding, []), targets.pop(head, [])
        if self._adapter.config.get("ensure_weight_tying"):
            if shared := updates[0] or updates[1]:  # the head's factors are the embedding's
                self._notes.append(
                    f"{head} and {embedding} share one update, which belongs in them once;"
                    " peft 0.22 merges it twice, and so changes the model"
                )
        elif shared := updates[0] + updates[1]:
            self._notes.append(
                f"{head} is tied to {embedding}, so peft's merge adds the update of either to both;"
                " the merged model then differs from the base with the adapter"
            )
        copies = [trained.pop(key) for key in (embedding, head) if key in trained]
        is_saved = head in self._sides.expected or head in self._sides.actual
        if not is_saved:
            del self._expected[head]
        for key in (embedding, head) if is_saved else (embedding,):
            if shared:
                targets[key] = shared
            if copies:
                trained[key] = copies[0]

    def _change(self, key: str, trained: Tensor | None, targets: list[Target]) -> None:
        member = self._expected.get(key)
        base = _float_in(member)
        if trained is not None and (base is None or base.shape != trained.shape):
            # The weight is new or was resized, so the adapter's is the only base there is.
            if base is not None and base.dtype != trained.dtype:
                trained = views.recast(trained, base.element_type)
            origins = origins_of(items_of(member)) if member else ()
            member = Item(key, trained, self._file, transforms=(_REPLACED,), made_from=origins)
            self._expected[key], base, trained = member, trained, None
            if not targets:
                return
        assert isinstance(member, Item) and base is not None
        element = (_float_in(self._sides.actual.get(key)) or base).element_type
        if element.bits < 16:  # no merge is computed in that, so it must not set the limits
            element = base.element_type
        merged: Tensor
        if targets and targets[0].is_stacked:
            # Each expert is a merge of its own, so that the others cannot hide one's fault.
            experts = [
                Merged(
                    f"expert {number}",
                    views.select(base, 0, number),
                    element,
                    [update],
                    None if trained is None else views.select(trained, 0, number),
                )
                for number, update in enumerate(targets[0].updates)
            ]
            merged = views.stack(experts, 0)
        else:
            merged = Merged(key, base, element, [target.updates[0] for target in targets], trained)
        self._expected[key] = member.after(_MERGED if targets else _REPLACED, merged)


def config_after_merge(config: Any, adapter: Dump) -> Any:
    """Expected's config.json as peft leaves it."""
    if not (isinstance(config, dict) and Adapter(adapter).ends_the_tie):
        return config
    return config | {"tie_word_embeddings": False}


def _float_in(member: Member | None) -> Tensor | None:
    leaf = member.leaf if isinstance(member, Item) else None
    return leaf if isinstance(leaf, Tensor) and leaf.element_type.kind == "float" else None
