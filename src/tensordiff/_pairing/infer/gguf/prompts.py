"""Makes entries of what turns a GGUF's prompt into tokens: its chat template, and its BOS."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator

from tensordiff._conventions.gguf import fields

from .conversion import Conversion
from .source_files import SourceFiles, as_dict, as_list

_SETTINGS = "tokenizer_config.json"


def pair_prompt_settings(conversion: Conversion) -> None:
    if not conversion.value(fields.TOKENS):
        return  # it holds no tokenizer at all, which has an entry of its own
    for file, template in itertools.islice(_templates(conversion.files), 1):
        conversion.require(fields.CHAT_TEMPLATE, template, f"{file}: chat template")
    adds_bos = conversion.files.json(_SETTINGS).get("add_bos_token")
    if isinstance(adds_bos, bool) and conversion.value(fields.ADDS_BOS) is not None:
        conversion.require(fields.ADDS_BOS, adds_bos, f"{_SETTINGS}: add_bos_token")


def _templates(files: SourceFiles) -> Iterator[tuple[str, str]]:
    """The source's default templates with their files, in the order that transformers prefers.

    llama.cpp's converter prefers another, and so can take a stale one.
    """
    if text := files.parsed("chat_template.jinja", _as_text):
        yield "chat_template.jinja", text
    for file in (_SETTINGS, "chat_template.json"):
        given = files.json(file).get("chat_template")
        by_name = as_dict(given) or {
            str(each.get("name")): each.get("template") for each in map(as_dict, as_list(given))
        }
        if isinstance(default := by_name.get("default", given), str) and default:
            yield file, default


def _as_text(data: bytes) -> str:
    """With line ends as Python reads them, for transformers and for the converter."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape").read()
