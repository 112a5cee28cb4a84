"""The weights and constants of `torch.export.save`'s `.pt2` archives."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._base.patterns import regex
from tensordiff._formats.interface import Contents, parse_json, read_header
from tensordiff._formats.pickles.torch_tensors import Storage
from tensordiff._formats.raw import RawTensor
from tensordiff._model.dump import Fault, Program
from tensordiff._storage import archive
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import HollowTensor, checked_shape
from tensordiff._tensor.views import View

from .archives import Members, below, is_big_endian

MARKERS = ("/archive_format", "serialized_exported_program.json")
# torch's ScalarType, as its export schema numbers it.
_TYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_STRIDED = 7
_CONFIG = regex(r"data/(?:weights|constants)/(.*)_(?:weights|constants)_config\.json")
# Earlier versions of torch save each of these as one file of `torch.save`.
_SAVED_WHOLE = regex(
    r"data/(?:weights|constants)/(.*)\.pt|serialized_(?:state_dict|constants)\.\w+"
)
_HOLDS_NO_WEIGHTS = regex(
    r"archive_format|archive_version|byteorder|version|\.data/.*|models/.*\.json"
    r"|data/sample_inputs/.*|serialized_exported_program\.json|serialized_example_inputs\.pt"
)
_GRAPH = regex(r"models/.*\.json|serialized_exported_program\.json")
_NOTES = ("metadata", "torch_version", "schema_version")

ReadSaved = Callable[[Source], Contents]


def read(members: Members, read_saved: ReadSaved) -> Contents:
    marker = next(name for name in members if name.endswith(MARKERS))
    inside = below(members, marker.removesuffix(posixpath.basename(marker)))
    root: dict[str, Any] = {}
    accounted = {name for name in inside if _HOLDS_NO_WEIGHTS.fullmatch(name)}

    def add(model: str | None, key: str, value: Any) -> None:
        key = key if model in (None, "model") else f"{model}/{key}"
        while key in root:
            key += "#"
        root[key] = value

    for name, member in inside.items():
        if found := _CONFIG.fullmatch(name):
            archive.check_fits_memory(member)
            for key, fields in parse_json(read_header(member, 0, member.size))["config"].items():
                path = posixpath.join(posixpath.dirname(name), fields["path_name"])
                add(found[1], key, _payload(inside, path, fields, read_saved))
                accounted.add(path)
        elif found := _SAVED_WHOLE.fullmatch(name):
            for key, value in (read_saved(member).root if member.size else {}).items():
                add(found[1], key, value)
        if found:
            accounted.add(name)
    # Compiled code holds its weights in its own way, so what is left is compared as bytes.
    for name in sorted(inside.keys() - accounted):
        add(None, name, RawTensor(inside[name]))
    graphs = [member for name, member in sorted(inside.items()) if _GRAPH.fullmatch(name)]
    return Contents(root, _program=Program("exported graph", partial(_steps_of, graphs)))


def _steps_of(graphs: Sequence[Source]) -> list[str]:
    """Each node, and then all else, less the stack traces and release stamps."""

    def without_notes(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in _NOTES}

    steps = []
    for member in graphs:
        archive.check_fits_memory(member)
        program = json.loads(read_header(member, 0, member.size), object_hook=without_notes)
        for node in program["graph_module"]["graph"].pop("nodes"):
            steps.append(f"{node.pop('target')} {json.dumps(node)}")
        steps.append(json.dumps(program))
    return steps


def _payload(members: Members, path: str, fields: dict[str, Any], read_saved: ReadSaved) -> Any:
    if path not in members:
        return Fault(f"its member {path} is missing")
    try:
        if fields["use_pickle"]:
            return read_saved(members[path]).root
        meta = fields["tensor_meta"]
        if meta["dtype"] not in _TYPES or meta["layout"] != _STRIDED:
            return Fault(f"its member {path} has an unknown dtype or layout")
        shape, strides = (
            [number["as_int"] for number in meta[part]] for part in ("sizes", "strides")
        )
        if not members[path].size and 0 not in shape:
            return HollowTensor(shape, _TYPES[meta["dtype"]], "it was exported without its data")
        storage = Storage(members[path], _TYPES[meta["dtype"]], is_big_endian(members))
        return View(
            storage.elements(), checked_shape(shape), strides, meta["storage_offset"]["as_int"]
        )
    except FormatError as error:
        return Fault(f"its member {path}: {error}")
