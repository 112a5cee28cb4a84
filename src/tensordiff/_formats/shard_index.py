"""`*.index.json`: a checkpoint spread over several files."""

from __future__ import annotations

from typing import Any

from tensordiff._base.errors import FormatError, cause_of
from tensordiff._base.phrases import some
from tensordiff._model.dump import Fault
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source

from .built_in import SAFETENSORS, TORCH, is_safetensors
from .damage import explained
from .interface import Contents, parse_json, read_header


def read(source: Source) -> Contents:
    index = parse_json(read_header(source, 0, source.size))
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise FormatError("it has no weight_map from names to files")
    files = list(dict.fromkeys(weight_map.values()))
    shards = {file: _read_shard(source, file) for file in files}
    root: dict[Any, Any] = {}
    for name, file in weight_map.items():
        shard = shards[file]
        if isinstance(shard, Fault):
            root[name] = shard
        else:
            root[name] = shard.root.get(name, Fault(f"its shard {file} does not hold {name}"))
    notices, metadata = list[Notice](), dict[str, str]()
    for file, shard in shards.items():
        if isinstance(shard, Contents):
            for name, value in shard.metadata.items():
                if metadata.setdefault(name, value) != value:
                    metadata[f"{file}/{name}"] = value
            notices += shard._notices
            unlisted = [name for name in shard.root if weight_map.get(name) != file]
            root.update({f"{n}#{file}" if n in root else n: shard.root[n] for n in unlisted})
            if unlisted:
                text = (
                    f"it does not list {some(list(map(str, unlisted)))} for {file}, so a"
                    " loader will not find that; write the index again, or --exclude those keys"
                )
                label = "an index omits keys"
                notices.append(
                    Notice(Code.NOT_IN_THE_INDEX, text, keys=tuple(map(str, unlisted)), label=label)
                )
    return Contents(root, claims=files, metadata=metadata, _notices=notices)


def _read_shard(index: Source, file: str) -> Contents | Fault:
    try:
        source = index.sibling(file)
    except (FormatError, OSError) as error:
        return Fault(cause_of(error))
    try:
        head = source.read(0, min(source.size, 64))
        is_torch = head.startswith((b"PK", b"\x80")) and not is_safetensors(source, head)
        shard = explained(TORCH if is_torch else SAFETENSORS, source)
        if not isinstance(shard.root, dict):
            raise FormatError("it is not a dict of tensors")
    except (FormatError, OSError) as error:
        return Fault(f"its shard {file}: {cause_of(error)}")
    return shard
