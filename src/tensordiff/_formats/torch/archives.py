"""The zip archives of `torch.save`, TorchScript and torch.package."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._formats.interface import Contents, read_header
from tensordiff._formats.pickles import machine
from tensordiff._formats.pickles.reading import contents_of, looks_like_a_pickle
from tensordiff._formats.pickles.torch_tensors import Storage, describe_storage
from tensordiff._formats.raw import RawTensor
from tensordiff._model.dump import Annotated, Program
from tensordiff._outcome.notices import Notice
from tensordiff._storage import archive
from tensordiff._tensor.source import Source, Window

from .code import lines_of_code

PICKLE = "data.pkl"
PACKAGE_MARKER = "/.data/extern_modules"
Members = Mapping[str, Source]


def below(members: Members, folder: str) -> dict[str, Source]:
    return {name.removeprefix(folder): m for name, m in members.items() if name.startswith(folder)}


def is_big_endian(members: Members) -> bool:
    order = members.get("byteorder")
    return order is not None and read_header(order, 0, order.size) == b"big"


def _unpickled(source: Source, members: Members, name: str, *storage_names: str) -> Contents:
    """`storage_names` are the forms that the name of a storage's member can have."""
    big_endian = is_big_endian(members)

    def resolve(identity: Any) -> Storage:
        key, dtype, size = describe_storage(identity)
        names = [form.format(key) for form in storage_names]
        member = next((members[name] for name in names if name in members), None)
        if member is None:
            raise FormatError(f"its member {names[0]} is missing")
        return Storage(
            member if member.size == size else Window(member, 0, size), dtype, big_endian
        )

    archive.check_fits_memory(members[name])
    return contents_of(source, machine.load(members[name])[0], resolve)


def read_saved(source: Source, members: Members) -> Contents:
    pickles = [name for name in members if name.rpartition("/")[2] == PICKLE]
    if len(pickles) != 1:
        raise FormatError(f"a zip archive with {len(pickles)} members named {PICKLE}, not one")
    inside = below(members, pickles[0].removesuffix(PICKLE))
    if len(inside) < len(members):
        raise FormatError(f"a zip archive with other files beside {pickles[0]} and its data")
    extras = {name: RawTensor(m) for name, m in inside.items() if name.startswith("extra/")}
    metadata = {name: f"{x.size:,} bytes, CRC32 {x.crc32():08x}" for name, x in extras.items()}
    contents = replace(_unpickled(source, inside, PICKLE, "data/{}"), metadata=metadata)
    if "constants.pkl" not in inside:
        return contents
    # Freezing and tracing move weights here. The code calls them CONSTANTS.c0 and so on.
    constants = _unpickled(source, inside, "constants.pkl", "constants/{}", "data/{}").root
    added = {f"CONSTANTS.c{number}": constant for number, constant in enumerate(constants)}
    module = (
        contents.root if isinstance(contents.root, Annotated) else Annotated(contents.root, {}, "")
    )
    data = module.data if isinstance(module.data, dict) else {"data": module.data}
    return replace(
        contents,
        root=Annotated(data | added, module.attributes, module.label),
        _program=Program("TorchScript code", partial(lines_of_code, inside)),
    )


def read_package(source: Source, members: Members) -> Contents:
    """Each pickle under its package and name. Other resources are bytes."""
    marker = next(name for name in members if name.endswith(PACKAGE_MARKER))
    inside = below(members, marker.removesuffix(PACKAGE_MARKER) + "/")
    root: dict[str, Any] = {}
    notices: list[Notice] = []
    for name, member in inside.items():
        is_scripted = name.startswith(".data/ts_code/") and name.endswith(".pkl")
        if (
            name.endswith(".py")
            or name == "byteorder"
            or (name.startswith(".data/") and not is_scripted)
        ):
            continue
        head = member.read(0, min(member.size, 256))
        if not (name.endswith(".pkl") or looks_like_a_pickle(member, head)):
            root[name] = RawTensor(member)
            continue
        contents = _unpickled(source, inside, name, ".data/{}.storage", ".data/{}")
        stem = name.removeprefix(".data/").removesuffix(".pkl")
        root[name if stem in inside or stem in root else stem] = contents.root
        notices += contents._notices
    program = Program("source code", partial(lines_of_code, inside))
    return Contents(root, _notices=list(dict.fromkeys(notices)), _program=program)
