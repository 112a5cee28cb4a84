"""A Megatron-Core checkpoint under transformers' names, with its fused weights cut."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from tensordiff._base.phrases import counted
from tensordiff._conventions import megatron
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Match, Member, Members, items_of
from tensordiff._pairing.select import Selector
from tensordiff._tensor import views

from . import megatron_ranks as ranks
from .megatron_ranks import Share, shares_of
from .megatron_settings import Settings
from .side import Side, told


def recognises(side: Side) -> bool:
    return bool(side.prefixes(megatron.MARK))


def convert(own: Side, other: Side) -> Iterator[Notice]:
    prefixes, wrappers = own.prefixes(megatron.MARK), other.prefixes(megatron.MARK_OF_TRANSFORMERS)
    if len(prefixes) == len(wrappers) == 1:
        yield from _Conversion(own, other, prefixes[0], wrappers[0]).run()


class _Conversion:
    def __init__(self, own: Side, other: Side, prefix: str, wrapper: str) -> None:
        self._own, self._other, self._prefix, self._wrapper = own, other, prefix, wrapper
        self._settings = Settings(own, other)
        self._uncut: dict[str, list[str]] = {}  # fused weights, with their parts on the other side
        self._padding = 0

    def run(self) -> Iterator[Notice]:
        own, other = self._own, self._other
        extra_state = own.matching(megatron.EXTRA_STATE)
        yield from own.leave_out(extra_state, "Megatron's _extra_state", other)
        own.rewrite(dict(self._numbered_layers()))
        changes = {
            key: new
            for key, member in own.members.items()
            if key.startswith(self._prefix) and (new := self._converted(key, member))
        }
        count = counted(own.rewrite(changes), "tensor")
        padding = f", less {self._padding:,} rows that pad the vocabulary" if self._padding else ""
        yield told(
            f"{own.name} is Megatron-Core's: {count} paired by its names and layouts{padding}"
        )
        yield from self._undecided()
        self._settings.pair_with_the_config()
        state = [
            key
            for key in own.matching(megatron.TRAINING_STATE)
            if not (self._prefix and key.startswith(f"{self._prefix}decoder."))
        ]
        yield from own.leave_out(state, "Megatron's args and training state", other)

    def _numbered_layers(self) -> Iterator[tuple[str, Members]]:
        """A key for each layer of the whole model, from a stack or from pipeline stages."""
        start, layers = f"{self._prefix}decoder.layers.", self._layers()
        counts: dict[int, int] = {}  # of each stage's layers
        for _, found, shares in layers:
            for stage in map(_stage_of, shares) if found["number"] else ():
                counts[stage] = max(counts.get(stage, 0), int(found["number"]) + 1)
        for key, found, shares in layers:
            by_layer: dict[int, list[Share]] = {}
            for share in shares:
                if found["number"]:
                    before = sum(n for stage, n in counts.items() if stage < _stage_of(share))
                    by_layer.setdefault(before + int(found["number"]), []).append(share)
                elif len(share.tensor.shape) > 1:
                    for number in range(share.tensor.shape[0]):
                        layer = views.select(share.tensor, 0, number)
                        by_layer.setdefault(number, []).append(
                            share.as_known(f"layer {number}", layer)
                        )
            if by_layer:
                shown = self._own.members[key].key
                yield (
                    key,
                    {
                        f"{start}{number}.{found['rest']}": ranks.member_of(shown, held)
                        for number, held in by_layer.items()
                    },
                )

    def _layers(self) -> list[tuple[str, re.Match[str], list[Share]]]:
        return [
            (key, found, shares_of(member))
            for key, member in self._own.members.items()
            if key.startswith(self._prefix)
            and (found := megatron.LAYER.fullmatch(key, len(self._prefix)))
        ]

    def _converted(self, key: str, member: Member) -> Members | None:
        name = megatron.FUSED_NORM.sub(".layer_norm.", key.removeprefix(self._prefix))
        path, _, parameter = name.rpartition(".")
        if not (shares := shares_of(member)):
            return None
        if layer := megatron.LAYER.fullmatch(path):
            start, path = f"{self._wrapper}layers.{layer['number']}.", layer["rest"]
            if parts := self._parts(path, start, parameter):
                return self._cut(key, shares, path, parts)
            module = megatron.IN_A_LAYER.get(path)
        else:
            start, module = self._wrapper, megatron.AROUND_THE_LAYERS.get(path)
        if module is None:
            return None
        names = [f"{start}{each}.{parameter}" for each in module.names]
        partner = self._head() if name == f"{megatron.HEAD}.weight" else self._first_of(names)
        if partner is None:
            return None
        if path in (megatron.EMBEDDING, megatron.HEAD):
            shares = self._without_padding(shares, partner)
        shares = [share.as_known("named as in transformers") for share in shares]
        # The bias of a layer whose inputs are shared is whole on each rank.
        axis = module.axis if parameter == "weight" or module.axis == 0 else None
        return {partner: self._joined(member.key, shares, axis, partner)}

    def _first_of(self, names: list[str]) -> str | None:
        return next((name for name in names if name in self._other.members), None)

    def _head(self) -> str | None:
        """It lies beside the model that holds the layers."""
        members, ending = (
            self._other.members,
            f"{megatron.AROUND_THE_LAYERS[megatron.HEAD].names[0]}.weight",
        )
        heads = [key for key in members if key.endswith(ending)]
        table = f"{self._wrapper}{megatron.AROUND_THE_LAYERS[megatron.EMBEDDING].names[0]}.weight"
        if not heads and self._settings.ties_the_head and table in members:
            members[ending] = members[table]  # a last pipeline stage has its own copy
            return ending
        return heads[0] if len(heads) == 1 else None

    def _parts(self, path: str, start: str, parameter: str) -> list[str]:
        """The keys of a fused tensor's parts. Empty if the other side has no use for them."""
        if path not in megatron.PARTS:
            return []
        parts = [f"{start}{part}.{parameter}" for part in megatron.PARTS[path]]
        fused = f"{start}{megatron.FUSED_IN_TRANSFORMERS[path]}.{parameter}"
        return parts if self._first_of([parts[0], fused]) else []

    def _cut(self, key: str, shares: list[Share], path: str, parts: list[str]) -> Members | None:
        if path == megatron.GATE_AND_UP:
            cut = ranks.cut_in_halves(shares)
        elif group := self._settings.query_group:
            cut = ranks.cut_by_group(shares, group)
        else:
            layer, _, parameter = parts[0].rpartition(megatron.PARTS[path][0])
            self._uncut[key] = [*parts, layer + megatron.FUSED_IN_TRANSFORMERS[path] + parameter]
            return None
        shown = self._own.members[key].key
        if cut is None:  # it stands against the first part, so that the report shows its shape
            whole = [share.as_known("its rows do not divide into its parts") for share in shares]
            return {parts[0]: ranks.member_of(shown, whole)}
        names = "q, k and v" if path == megatron.QKV else "gate and up"
        cut = ranks.with_usual_mistakes(cut, shares, names)
        return {
            part: self._joined(shown, held, 0, part) for part, held in zip(parts, cut, strict=True)
        }

    def _joined(self, shown: str, shares: list[Share], axis: int | None, partner: str) -> Member:
        whole = shares_of(self._other.members.get(partner))
        if len(whole) != 1:
            return ranks.member_of(shown, shares)
        return ranks.joined_as_required(shown, shares, axis, whole[0].tensor.shape)

    def _without_padding(self, shares: list[Share], partner: str) -> list[Share]:
        tokens = sum(share.tensor.shape[0] for share in shares_of(self._other.members[partner]))
        rows = sum(share.tensor.shape[0] for share in shares)
        if not (tokens and self._settings.is_padding(rows, tokens, len(shares))):
            return shares
        self._padding = rows - tokens
        return ranks.without_padding(shares, tokens)

    def _undecided(self) -> Iterator[Notice]:
        """Takes out the fused weights that nothing tells how to cut, so that nobody guesses."""
        own, other, selector = self._own, self._other, Selector(self._own.options)
        fused = [k for k in self._uncut if not selector.why_not(Match(k, own.members[k], None))]
        if not fused:
            return
        parts = [part for key in fused for part in self._uncut[key] if part in other.members]
        of_own = [item for key in fused for item in items_of(own.members.pop(key))]
        of_other = [item for key in parts for item in items_of(other.members.pop(key))]
        count = counted(len(fused), "linear_qkv tensor")
        notice = Notice(
            Code.QUERY_GROUPS_UNKNOWN,
            f"{count} cannot be cut, since neither the checkpoint's args nor a config.json gives"
            " the number of query groups; put the model's config.json beside its weights",
            keys=tuple(fused),
            label=f"{count} not judged",
        )
        yield replace(
            notice, settles=(*own.dump.things_in(of_own), *other.dump.things_in(of_other))
        )


def _stage_of(share: Share) -> int:
    found = megatron.RANK_OF_A_PIPELINE.search(share.rank)
    return int(found["stage"]) if found else 0
