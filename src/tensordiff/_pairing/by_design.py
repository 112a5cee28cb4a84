"""Leaves out what one format holds and the other, by its design, does not.

Each function names such keys of one side. `leaving_out` makes a stage of it, which takes them out
and accounts for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tensordiff._base.records import NamedTuple
from tensordiff._conventions import llama_cpp
from tensordiff._conventions.modules import SCRIPTED_CLASS
from tensordiff._conventions.training import WORKING_COPIES
from tensordiff._model.calls import Call, is_gradient_key
from tensordiff._model.dump import Dump, Item
from tensordiff._options.options import Options
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Staged
from tensordiff._tensor.tensor import Tensor

from .infer.gguf import gguf_fields
from .members import Match, Members, Sides, first_item
from .request import Request

_LONGEST_SHAPE = 8  # integers; a longer constant of a graph is a table


class Holder(NamedTuple):
    """One side, with its members under the names that they have so far."""

    members: Members
    dump: Dump


# From a side and the other one: the keys to leave out, each with the reason.
Finder = Callable[[Holder, Holder, Options], Iterable[tuple[str, str]]]


def leaving_out(find: Finder) -> Callable[[Sides, Request], Staged[Sides]]:
    def stage(sides: Sides, request: Request) -> Staged[Sides]:
        expected = Holder(sides.expected, request.expected)
        actual = Holder(sides.actual, request.actual)
        from_expected = dict(find(expected, actual, request.options))
        from_actual = dict(find(actual, expected, request.options))
        if not (from_expected or from_actual):
            return Staged(sides)
        by_reason: dict[str, list[Match]] = {}
        for key, why in from_expected.items():
            by_reason.setdefault(why, []).append(Match(key, sides.expected[key], None))
        for key, why in from_actual.items():
            by_reason.setdefault(why, []).append(Match(key, None, sides.actual[key]))
        rest = replace(
            sides,
            expected={key: m for key, m in sides.expected.items() if key not in from_expected},
            actual={key: m for key, m in sides.actual.items() if key not in from_actual},
        )
        code = Code.NOT_IN_THIS_FORMAT
        return Staged(rest, [request.left_out(code, *each) for each in by_reason.items()])

    return stage


def training_state(own: Holder, other: Holder, options: Options) -> Iterator[tuple[str, str]]:
    """What --consolidate found beside the weights, against an export that has none of its kind."""
    shared = {kind for key, kind in own.dump.extras.items() if key in other.members}
    for key, kind in own.dump.extras.items():
        may_be_absent = not other.dump.extras or kind == WORKING_COPIES
        if may_be_absent and kind not in shared and key in own.members:
            yield key, f"{kind} on one side only"


def gguf_extras(own: Holder, other: Holder, options: Options) -> Iterator[tuple[str, str]]:
    """A GGUF's fields that its source has no word for, and the buffers that it does not keep."""
    if options.dequantize:
        is_against_source = not gguf_fields(*other)
        for key in gguf_fields(*own):
            is_lone = is_against_source and key not in other.members
            if is_lone or llama_cpp.ABOUT_THE_QUANTIZATION.search(key):
                yield key, "GGUF's own fields"
    if options.uses_known_layouts and other.dump.is_gguf and not own.dump.is_gguf:
        for key, member in own.members.items():
            if key == member.key and key not in other.members and llama_cpp.NOT_SAVED.search(key):
                yield key, "buffers that GGUF does not keep"


def onnx_constants(own: Holder, other: Holder, options: Options) -> Iterator[tuple[str, str]]:
    """The scalars and shapes of a graph are code, not weights, when it meets another format."""
    graphs = own.dump.files_of("ONNX model")
    is_a_conversion = options.uses_known_layouts or options.dequantize
    if not (graphs and is_a_conversion) or other.dump.files_of("ONNX model"):
        return
    for key, member in own.members.items():
        if key not in other.members and isinstance(member, Item) and member.file in graphs:
            is_constant = isinstance(member.leaf, Tensor) and _is_scalar_or_shape(member.leaf)
            if is_constant and member.key not in own.dump.additions:
                yield key, "scalar and shape constants of the ONNX graph"


def _is_scalar_or_shape(tensor: Tensor) -> bool:
    is_shape = tensor.element_type.kind == "int" and len(tensor.shape) == 1
    return tensor.size <= (_LONGEST_SHAPE if is_shape else 1)


def input_gradients(own: Holder, other: Holder, options: Options) -> Iterator[tuple[str, str]]:
    """Recordings of version 1 hold no gradients of inputs, and still equal later ones."""
    if not (own.dump.ordered and other.dump.ordered):
        return
    lacks_them = _gradients(other.members, "output") and not _gradients(other.members, "input")
    if lacks_them and not other.dump.is_a_recording:
        for key in _gradients(own.members, "input"):
            yield key, "gradients of inputs, which the older recording lacks"


def _gradients(members: Members, role: str) -> list[str]:
    calls = ((key, Call.of_key(key)) for key in members if is_gradient_key(key))
    return [key for key, call in calls if call and call.role == role]


def attributes(own: Holder, other: Holder, options: Options) -> Iterator[tuple[str, str]]:
    """A module against its state_dict: the other side has no object for them to describe."""
    if all(item.owner is None for item in own.dump.items.values()):
        return
    owners = {key: first_item(member).owner for key, member in own.members.items()}
    described = {item.owner for item in other.dump.items.values()}
    # A rename may have given the object another key.
    described |= {owner for key, owner in owners.items() if key in other.members}
    is_converted = _script_of(own.dump) != _script_of(other.dump)
    for key, owner in owners.items():
        if owner is not None and owner not in described:
            yield key, "attributes of objects that only one side has"
        elif owner is not None and is_converted:
            if not (key in other.members and isinstance(first_item(own.members[key]).leaf, Tensor)):
                yield key, "settings, which TorchScript turns into code"


def _script_of(dump: Dump) -> tuple[bool, bool]:
    """Whether it holds TorchScript at all, and whether in a file, where the code is apart."""
    classes = (item.leaf for key, item in dump.items.items() if key.endswith("__class__"))
    is_scripted = any(str(name).startswith(SCRIPTED_CLASS) for name in classes)
    return is_scripted, is_scripted and bool(dump.programs)
