"""The folder of SGLang's dumper: one torch file for each value, with its tags in its name.

`step=1___rank=0___dump_index=7___name=q___layer_id=2.pt` becomes `1/q/layer_id=2`. The index gives
the order and is no part of the key, since one more dump would shift all that follow.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Fault
from tensordiff._outcome.notices import Notice

from .built_in import TORCH
from .damage import explained
from .interface import Contents, Folder, FolderReader

MARK = "___dump_index="
_NAME = (
    r"(?:step|forward_pass_id)=(?P<step>[0-9]{1,18})___rank=(?P<rank>[0-9]{1,18})"
    r"___(?P<before>[^/]*___)?dump_index=(?P<index>[0-9]{1,18})(?P<after>___[^/]*)?\.pt"
)
_SAYS_NOTHING = ("", "recompute_status=disabled")


def is_its_file(name: str) -> bool:
    return MARK in name and re.fullmatch(_NAME, name) is not None


def _read(folder: Folder) -> Contents:
    files = list(filter(None, (re.fullmatch(_NAME, name) for name in folder.files)))
    files.sort(key=lambda file: (int(file["index"]), int(file["rank"]), file[0]))
    has_ranks = len({file["rank"] for file in files}) > 1
    root, counts, notices = {}, Counter[str](), list[Notice]()
    for file in files:
        tags = f"{file['before'] or ''}___{file['after'] or ''}".split("___")
        parts = [f"rank{file['rank']}"] * has_ranks + [file["step"]] * (file["step"] != "0")
        parts += [tag.removeprefix("name=") for tag in tags if tag not in _SAYS_NOTHING]
        key = name = "/".join(parts)
        while key in root:
            counts[name] += 1
            key = f"{name}#{counts[name] + 1}"
        root[key] = _value_in(folder, file[0], notices)
    return Contents(root, ordered=True, claims=[file[0] for file in files], _notices=notices)


def _value_in(folder: Folder, name: str, notices: list[Notice]) -> Any:
    """Its `meta` repeats the tags, and says how the job was laid out."""
    try:
        contents = explained(TORCH, folder.files[name])
    except FormatError as error:
        return Fault(f"{name}: {error}")
    notices += contents._all_notices
    is_wrapped = isinstance(contents.root, dict) and contents.root.keys() == {"value", "meta"}
    return contents.root["value"] if is_wrapped else contents.root


READER = FolderReader("SGLang dumper", _read, ())
