"""One side's side files, and the documents among them with what has moved between files."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from typing import Any

from tensordiff._base import keys
from tensordiff._conventions import configs
from tensordiff._loading.documents import document_in
from tensordiff._model.dump import Dump
from tensordiff._tensor.source import Source

from .spelling import standardized, tokens_like
from .tokenizers import read_tokenizers


class SideFolder:
    def __init__(self, dump: Dump) -> None:
        self.dump, self.files = dump, dump.all_side_files
        self._documents: dict[str, Any] = {}

    def document(self, path: str) -> Any:
        if path not in self._documents:
            found = document_in(path, self.files.get(path))
            self._documents[path] = standardized(posixpath.basename(path), found)
        return self._documents[path]

    def forget(self, path: str) -> None:
        """A tokenizer is large, and no other file refers to it."""
        self._documents.pop(path, None)

    def table(self, path: str) -> dict[str, Any]:
        document = self.document(path)
        return document if isinstance(document, dict) else {}

    def release(self, path: str) -> tuple[int, ...]:
        """That of the library which wrote a config, by its own stamp or by the model's config."""
        for table in (self.table(path), self.table(beside(path, configs.CONFIG))):
            for stamp in filter(None, map(table.get, configs.RELEASE_STAMPS)):
                return tuple(int(part[:9]) for part in keys.DIGITS.findall(str(stamp))[:2])
        return ()

    def companions(self, path: str, other: SideFolder) -> list[str]:
        """The files that only this side has, and whose values the other keeps in this config."""
        if posixpath.basename(path) != configs.TOKENIZER_CONFIG:
            return []
        paths = (beside(path, name) for name in (configs.SPECIAL_TOKENS, configs.CHAT_TEMPLATE))
        return [
            each for each in paths if each not in other.files and self.document(each) is not None
        ]

    def documents_against(self, path: str, other: SideFolder, others_path: str) -> tuple[Any, Any]:
        """This side's document and the other's, ready to be compared."""
        sources = self.files.get(path), other.files.get(others_path)
        are_files = all(isinstance(source, Source) for source in sources)
        if are_files and posixpath.basename(path) == configs.TOKENIZER:
            with suppress(RecursionError):
                return read_tokenizers(*sources)
        own = self.with_moved_values(path, other, others_path)
        others = other.with_moved_values(others_path, self, path)
        if posixpath.basename(path) in (configs.TOKENIZER_CONFIG, configs.SPECIAL_TOKENS):
            return tokens_like(own, others), tokens_like(others, own)
        return own, others

    def with_moved_values(self, path: str, other: SideFolder, others_path: str) -> Any:
        """The document, with what the other side keeps in it and this side in another file."""
        document = self.document(path)
        if not isinstance(document, dict):
            return document
        moved: dict[str, Any] = {}
        for companion in self.companions(path, other):
            text = self.document(companion)
            if isinstance(text, str):
                moved["chat_template"] = text
            else:  # transformers reads this older file only for a config that lists no tokens
                is_read = configs.LISTED_TOKENS not in document
                tokens = self.table(companion).items()
                moved |= {key: token for key, token in tokens if is_read or key not in document}
        if posixpath.basename(path) == configs.CONFIG:
            # Settings for generation have left the model's config, if this side has a new home.
            generation = self.table(beside(path, configs.GENERATION_CONFIG))
            in_other = other.table(others_path)
            moved = {
                k: v
                for k, v in generation.items()
                if k not in document and k in in_other and k in configs.SETTINGS
            }
        if posixpath.basename(path) == configs.GENERATION_CONFIG:
            config, in_other = self.table(beside(path, configs.CONFIG)), other.table(others_path)
            # A value that the other side has in both files has not moved. This side has lost it.
            left = in_other.keys() - other.table(beside(others_path, configs.CONFIG)).keys()
            moved = {key: config[key] for key in config if key in left and key not in document}
        return document | moved


def beside(path: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(path), name)
