"""The config.json that lies beside a model's weights."""

from __future__ import annotations

from typing import Any

from tensordiff._base.errors import TensorDiffError
from tensordiff._formats.interface import parse_json, read_header
from tensordiff._model.dump import Dump

CONFIG = "config.json"


def json_beside(dump: Dump, name: str) -> dict[str, Any]:
    """A JSON file beside the weights. Empty if there is none that can be read."""
    try:
        file = dump.only_file
        source = file.sibling(name) if file else dump.side_files.get(name)
        document = parse_json(read_header(source, 0, source.size)) if source else None
    except (TensorDiffError, OSError, ValueError):
        return {}  # the comparison of the side files reports it
    return document if isinstance(document, dict) else {}


def language_config(dump: Dump) -> dict[str, Any]:
    """With the language model's fields at the top."""
    config = json_beside(dump, CONFIG)
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config
