"""Reads two tokenizers without holding both of their vocabularies and merges as objects.

Those take ten times the memory of their text. So they are kept as text, in parts, and only the
parts that differ become objects again.
"""

from __future__ import annotations

import json
from typing import Any

from tensordiff._base.records import NamedTuple
from tensordiff._conventions import configs
from tensordiff._loading.documents import document_in
from tensordiff._model.dump import SideSource

from .spelling import as_pairs, standardized

_TABLES = ("vocab", "merges")
_ROWS_IN_A_PART = 4096
_SAME = "the same on both sides"  # stands for what need not be looked at


class _Packed(NamedTuple):
    parts: list[str]
    rows: int | None  # None for a table by name, which is one part

    def unpacked(self, other: Any) -> Any:
        """With `_SAME` for whatever the other side has in the same place."""
        if not (isinstance(other, _Packed) and other.rows == self.rows):
            other = _Packed([""] * len(self.parts), self.rows)
        if self.rows is None:
            return _SAME if self == other else json.loads(self.parts[0])
        rows: list[Any] = []
        for part, of_other in zip(self.parts, other.parts, strict=True):
            count = min(_ROWS_IN_A_PART, self.rows - len(rows))
            rows += [_SAME] * count if part == of_other else json.loads(part)
        return rows


def read_tokenizers(expected: SideSource, actual: SideSource) -> tuple[Any, Any]:
    """Both documents, which differ just where the files do."""
    documents = _read(expected), _read(actual)
    of_expected, of_actual = map(_model_in, documents)
    for name in _TABLES:
        tables = of_expected.get(name), of_actual.get(name)
        for model, own, other in ((of_expected, *tables), (of_actual, *tables[::-1])):
            if isinstance(own, _Packed):
                model[name] = own.unpacked(other)
    return documents


def _read(source: SideSource) -> Any:
    document = document_in(configs.TOKENIZER, source)
    model = _model_in(document)
    for name in _TABLES:
        table = model.get(name)
        if isinstance(table, dict):
            model[name] = _Packed([json.dumps(table)], None)
        elif isinstance(table, list):
            starts = range(0, len(table), _ROWS_IN_A_PART)
            parts = (table[start : start + _ROWS_IN_A_PART] for start in starts)
            texts = [json.dumps(as_pairs(part) if name == "merges" else part) for part in parts]
            model[name] = _Packed(texts, len(table))
    return standardized(configs.TOKENIZER, document)


def _model_in(document: Any) -> dict[str, Any]:
    model = document.get("model") if isinstance(document, dict) else None
    return model if isinstance(model, dict) else {}
