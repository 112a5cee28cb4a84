"""The weights of a graph that torch exported, under the names of the modules that use them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensordiff._base import keys
from tensordiff._base.phrases import counted
from tensordiff._conventions import kernels, onnx_export
from tensordiff._conventions.modules import is_derived_buffer
from tensordiff._conventions.tying import has_a_tied_role
from tensordiff._model.dump import Item
from tensordiff._outcome.notices import Notice
from tensordiff._pairing.members import Members
from tensordiff._tensor import views

from .kernels import Target, has_known_layouts, without_batch_counters
from .names import KeyFinder
from .onnx_uses import Export, Use
from .side import Side, laid_out, told


class _Claim(NamedTuple):
    """That a tensor of the graph is what the other side has under some key."""

    tensor: str
    is_transposed: bool = False


def recognises(side: Side) -> bool:
    return any(program.wiring for program in side.dump.programs.values())


def convert(own: Side, other: Side) -> Iterator[Notice]:
    if not has_known_layouts(other):
        return
    for prefix, program in own.dump.programs.items():
        start = keys.join(prefix, "x")[:-1]
        # What the user has renamed is paired as the user says.
        stored = {
            key.removeprefix(start): key
            for key in own.tensors()
            if key.startswith(start) and own.item(key).key == key
        }
        if program.wiring and (export := Export(program.wiring(), stored)).is_from_torch:
            yield from _Naming(export, stored, own, other).run()


class _Naming:
    def __init__(self, export: Export, stored: dict[str, str], own: Side, other: Side) -> None:
        self._export, self._stored, self._own, self._other = export, stored, own, other
        tensors = own.tensors()
        self._tensors = {name: tensors[key] for name, key in stored.items()}
        self._target, self._uses = Target(other), list(export.uses())
        names = [_name(use.module, use.role) for use in self._uses if use.module is not None]
        names += filter(None, map(export.parameter_name, stored))
        self._finder = KeyFinder(names, self._target.tensors)

    def run(self) -> Iterator[Notice]:
        own, other, claims = self._own, self._other, self._claims()
        changes: dict[str, Members] = {}
        for key, claimants in claims.items():
            for number, claim in enumerate(claimants, 1):
                # The graph may hold several copies of a weight. Each is judged.
                name = key if number == 1 else f"{key}#{number}"
                other.members.setdefault(name, other.members[key])
                item = self._converted(claim, key)
                changes.setdefault(self._stored[claim.tensor], {})[name] = item
        for use in self._uses:
            if use.is_transposed and (old := self._stored[use.tensor]) not in changes:
                changes[old] = self._without_a_partner(use)
        moved = sum(list(new) != [old] for old, new in changes.items())
        constants = self._constants(claims)
        own.rewrite(changes)
        if moved:
            count = counted(moved, "weight")
            yield told(f"{own.name} is an ONNX graph: {count} named by the nodes that use them")
        yield from own.leave_out(
            constants, "masks and tables that the export computed and stored as constants", other
        )
        yield from without_batch_counters(own, other)
        if self._has_folded_batch_norms():
            yield told(
                "the exporter has folded the batch norms into the convolutions, so those differ;"
                " export with optimize=False, or with do_constant_folding=False"
            )

    def _claims(self) -> dict[str, list[_Claim]]:
        """By the other side's keys. A node's module outranks the name of the tensor."""
        claims: dict[str, list[_Claim]] = {}
        for use in self._uses:
            if key := self._key_by_module(use):
                claim = _Claim(use.tensor, use.is_transposed)
                if claim not in claims.setdefault(key, []):
                    claims[key].append(claim)
        placed = {claim.tensor for claimants in claims.values() for claim in claimants}
        transposed = {use.tensor for use in self._uses if use.is_transposed}
        named = [(self._export.parameter_name(tensor), tensor) for tensor in self._stored]
        for name, tensor in (*named, *self._export.copies()):
            key = self._finder.find(name or "")
            if key and (key not in claims or tensor not in placed):
                claims.setdefault(key, []).append(_Claim(tensor, tensor in transposed))
                placed.add(tensor)
        for use in self._uses:
            if use.tensor not in placed and (key := self._table_tied_to(use, claims)):
                claims[key].append(_Claim(use.tensor, is_transposed=True))
                placed.add(use.tensor)
        return claims

    def _key_by_module(self, use: Use) -> str | None:
        name = self._export.parameter_name(use.tensor)
        if use.module is None or not (name is None or name.endswith(use.role)):
            return None
        shape = self._tensors[use.tensor].shape
        for key in self._keys_for(use.module, use.role):
            wanted = self._target.tensors[key].shape
            if use.role == "weight" and len(shape) > 1 and name is None:
                fits = len(shape) == len(wanted)  # a weight of another size is a fault to report
            else:
                fits = sorted(shape) == sorted(wanted)
            weight = self._target.tensors.get(key.removesuffix(use.role) + "weight")
            # A convolution may carry the scope of the batch norm that was folded into it.
            is_misplaced = use.operator in onnx_export.CONVOLUTIONS and (
                weight is None or len(weight.shape) == 1
            )
            if fits and not is_misplaced:
                return key
        return None

    def _keys_for(self, module: str, role: str) -> Iterator[str]:
        first_call = ".".join(onnx_export.LATER_CALL.sub("", word) for word in module.split("."))
        last_called_again = onnx_export.LATER_CALL.sub("", module)
        modules = dict.fromkeys([module, last_called_again, first_call])
        roles = filter(None, [role, onnx_export.OTHER_NAMES.get(role)])
        names = [_name(each, its_role) for its_role in roles for each in modules]
        yield from filter(None, map(self._finder.find, names))
        if module:  # a container that is never called, such as a ModuleDict, is in no scope
            yield from filter(None, map(self._finder.find_ending, names))

    def _table_tied_to(self, use: Use, claims: dict[str, list[_Claim]]) -> str | None:
        """A checkpoint holds a tied head only as the embedding, and the graph holds it again."""
        name = self._export.parameter_name(use.tensor) or _name(use.module or "", use.role)
        if not (use.is_transposed and has_a_tied_role(name)):
            return None
        looked_up = {each.tensor for each in self._uses if each.operator in onnx_export.LOOKUPS}
        shape = self._tensors[use.tensor].shape[::-1]
        unclaimed = (key for key in self._target.tensors if key not in claims)
        if any(self._target.tensors[key].shape == shape for key in unclaimed):
            return None  # the checkpoint has a head of its own, under another name
        tables = [
            key
            for key, (first, *_) in claims.items()
            if first.tensor in looked_up and self._target.tensors[key].shape == shape
        ]
        return tables[0] if len(tables) == 1 else None

    def _converted(self, claim: _Claim, key: str) -> Item:
        item, tensor = self._own.item(self._stored[claim.tensor]), self._tensors[claim.tensor]
        # Only a product with a parameter as it is, `x @ w`, has a matrix of the same oblong shape.
        is_as_stored = tensor.shape == self._target.tensors[key].shape != tensor.shape[::-1]
        if claim.is_transposed and len(tensor.shape) == 2 and not is_as_stored:
            return laid_out(item, kernels.Layout.DENSE.value, views.transpose(tensor))
        return laid_out(item, kernels.Layout.AS_IN_TORCH.value)

    def _without_a_partner(self, use: Use) -> Members:
        """It gets its layout and its module's name, and is paired later."""
        key, tensor = self._stored[use.tensor], self._tensors[use.tensor]
        item = self._own.item(key)
        if len(tensor.shape) != 2 or tensor.shape[::-1] not in self._target.shapes:
            return {key: item}
        name = self._export.parameter_name(use.tensor)
        name = name or (_name(use.module, use.role) if use.module else use.tensor)
        item = laid_out(item, kernels.Layout.DENSE.value, views.transpose(tensor))
        new = key.removesuffix(use.tensor) + name
        return {key if new in self._own.members or new in self._other.members else new: item}

    def _constants(self, claims: dict[str, list[_Claim]]) -> list[str]:
        """The keys of what the export has baked in, and that can be no weight of the model."""
        placed = {claim.tensor for claimants in claims.values() for claim in claimants}
        placed |= {use.tensor for use in self._uses if use.operator in onnx_export.WITH_A_KERNEL}
        lone = (tensor for key, tensor in self._target.tensors.items() if key not in claims)
        wanted = {tuple(sorted(tensor.shape)) for tensor in lone}
        return [
            self._stored[name]
            for name, tensor in self._tensors.items()
            if name not in placed and tuple(sorted(tensor.shape)) not in wanted
            # Scalars and shapes are left out later. A float vector may be a bias.
            if tensor.size > 1 and (len(tensor.shape) > 1 or is_derived_buffer(name, tensor.shape))
            if self._export.is_made_by_code(name)
        ]

    def _has_folded_batch_norms(self) -> bool:
        mean = re.compile(rf".*{kernels.RUNNING_MEAN}")
        is_lost = self._other.matching(mean) and not self._own.matching(mean)
        has_none = not self._export.has(["BatchNormalization"])
        return bool(is_lost) and has_none and self._export.has(onnx_export.CONVOLUTIONS)


def _name(module: str, role: str) -> str:
    return f"{module}.{role}" if module else role
