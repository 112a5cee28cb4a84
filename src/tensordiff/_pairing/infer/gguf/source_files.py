"""The files beside a source's weights: its configs and its tokenizer."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from typing import Any, TypeVar

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump
from tensordiff._tensor.source import Source

Parsed = TypeVar("Parsed")


class SourceFiles:
    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        # Subfolders hold other things, such as a sentence transformer's last layer.
        self.weights_file = min(
            dump.files, key=lambda name: dump.files[name].relative.count("/"), default=None
        )

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return as_dict(self.parsed(name, parse_json))

    def parsed(self, name: str, parse: Callable[[bytes], Parsed]) -> Parsed | None:
        source = self._find(name)
        try:
            return parse(read_header(source, 0, source.size)) if source else None
        except (FormatError, OSError) as error:
            raise TensorDiffError(f"{source.name if source else name}: {cause_of(error)}") from None

    def _find(self, name: str) -> Source | None:
        """In the folder of the weights, or the nearest above it in the dump."""
        if self.weights_file is None:
            return None
        if self._dump.only_file is not None:
            try:
                return self._dump.only_file.sibling(name)
            except FormatError:
                return None
        folder = posixpath.dirname(self._dump.files[self.weights_file].relative)
        while (path := keys.join(folder, name)) not in self._dump.side_files and folder:
            folder = posixpath.dirname(folder)
        if path in self._dump.side_files and self._dump.side_files[path] is None:
            raise TensorDiffError(f"{self._dump.name}: {path} cannot be opened")
        return self._dump.side_files.get(path)


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
