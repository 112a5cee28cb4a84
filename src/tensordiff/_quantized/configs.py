"""The `config.json`, or another file of settings, that goes with a file of weights."""

from __future__ import annotations

import posixpath
from typing import Any

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump
from tensordiff._tensor.source import Source


class Configs:
    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._by_path: dict[str, dict[str, Any] | None] = {}

    def beside(self, file: str | None, name: str = "config.json") -> dict[str, Any]:
        """The one in the file's folder, or the nearest above it in the dump. Empty if none is."""
        if file not in self._dump.files:
            return {}
        folder = posixpath.dirname(self._dump.files[file or ""].relative)
        while (config := self._read(keys.join(folder, name))) is None and folder:
            folder = posixpath.dirname(folder)
        return config or {}

    def _read(self, path: str) -> dict[str, Any] | None:
        if path not in self._by_path:
            source, config = self._source(path), None
            try:
                parse = _parse_yaml if path.endswith(".yaml") else parse_json
                config = source and parse(read_header(source, 0, source.size))
            except (FormatError, OSError) as error:
                raise TensorDiffError(
                    f"{source.name if source else path}: {cause_of(error)}"
                ) from None
            self._by_path[path] = config if isinstance(config, dict) else None
        return self._by_path[path]

    def _source(self, path: str) -> Source | None:
        if self._dump.only_file is None:
            return self._dump.side_files.get(path)
        try:
            return self._dump.only_file.sibling(path)
        except FormatError:
            return None


def _parse_yaml(text: bytes) -> Any:
    """Every scalar comes back as a string. Tags are passed over, so no object is ever built."""
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise FormatError("its YAML is nested too deeply") from None
    except yaml.YAMLError as error:
        raise FormatError(f"its YAML is not valid: {' '.join(str(error).split())}") from None
