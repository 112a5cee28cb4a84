"""Reads a source's tokenizer as far as a GGUF repeats it: tokens, merges and special tokens."""

from __future__ import annotations

import json
import re
import struct
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tensordiff._base.errors import FormatError

from .source_files import SourceFiles, as_dict, as_list

# The numbers of the fields in SentencePiece's model: its pieces, and a piece's text and score.
_PIECES, _TEXT, _SCORE = 1, 1, 2
_MERGES_START = re.compile(rb'"merges"\s*:\s*\[')
_STRING = rb'\s*"(?:[^"\\]++|\\.)*+"\s*'
_SOME_MERGES = re.compile(rb"(?:\s*\[%s,%s\]\s*,?){1,4096}+" % (_STRING, _STRING))
_TIKTOKEN_START = b"IQ== 0"  # Meta gives the name `tokenizer.model` to a list of this other kind


@dataclass
class Tokenizer:
    file: str = ""  # empty if the source has no vocabulary
    tokens: dict[int, str] = field(default_factory=dict)
    added: dict[int, str] = field(default_factory=dict)  # they take the place of `tokens`
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    named: dict[str, list[str]] = field(default_factory=dict)  # special tokens, by their role
    special: set[int] = field(default_factory=set)  # added tokens that are no ordinary text
    # By role, the tokens that it puts around each text. None if it has no post-processor.
    around: dict[str, list[str]] | None = None
    has_own_splitting: bool = False  # it cuts a text into words by a regex of its own

    def token(self, number: int) -> str | None:
        return self.added.get(number, self.tokens.get(number))

    def ids_of(self, role: str) -> list[int]:
        return [
            number
            for text in self.named.get(role, [])
            for number in _ids(self.added, text) or _ids(self.tokens, text)
        ]


def _ids(tokens: dict[int, str], text: str) -> list[int]:
    return [number for number, token in tokens.items() if token == text]


def read_tokenizer(
    files: SourceFiles, prefers_sentencepiece: bool, known_merges: list[Any]
) -> Tokenizer:
    """A source may have two. The one that counts is the one that the GGUF's kind is made from."""
    tokenizer = (
        files.parsed("tokenizer.json", partial(_from_tokenizers, known_merges)) or Tokenizer()
    )
    is_wanted = prefers_sentencepiece or not tokenizer.file
    if is_wanted and (pieces := files.parsed("tokenizer.model", _from_sentencepiece)):
        tokenizer = replace(
            tokenizer, file=pieces.file, tokens=pieces.tokens, merges=[], scores=pieces.scores
        )
    if not tokenizer.file:
        tokenizer = _from_plain_files(files)
    settings = files.json("tokenizer_config.json")
    added = _by_id(files.json("added_tokens.json"))
    for number, token in as_dict(settings.get("added_tokens_decoder")).items():
        if number.isdecimal() and (text := _text_of(token)):
            added[int(number)] = text
            tokenizer.special |= {int(number)} if as_dict(token).get("special") else set()
    tokenizer.added = added | tokenizer.added
    for role in ("bos", "eos", "unk", "sep", "pad", "mask"):
        stand_in = {"bos": "cls", "eos": "sep"}.get(role)
        if text := _text_of(settings.get(f"{role}_token") or settings.get(f"{stand_in}_token")):
            tokenizer.named.setdefault(role, []).insert(0, text)
    return tokenizer


def _text_of(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _by_id(vocabulary: dict[str, Any]) -> dict[int, str]:
    return {number: text for text, number in vocabulary.items() if type(number) is int}


def _from_tokenizers(known_merges: list[Any], data: bytes) -> Tokenizer:
    try:
        merges, rest = _take_out_merges(data, known_merges)
        document = json.loads(rest)
        model = document["model"]
        vocabulary = model["vocab"]
        if isinstance(vocabulary, list):  # Unigram's, of pairs of a text and a score
            tokens = dict(enumerate(str(text) for text, _ in vocabulary))
        else:
            tokens = _by_id(vocabulary)
        listed = document.get("added_tokens", [])
        added = {int(each["id"]): str(each["content"]) for each in listed}
        special = {int(each["id"]) for each in listed if each.get("special")}
        merges += map(str, model.get("merges") or [])  # the older spelling, joined already
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(f"it is not a valid tokenizer: {error}") from None
    around = _around_a_text(document)
    return Tokenizer(
        "tokenizer.json",
        tokens,
        added,
        merges,
        named={role: list(texts) for role, texts in around.items()},
        special=special,
        around=around if document.get("post_processor") else None,
        has_own_splitting=_splits_by_a_regex(document),
    )


def _take_out_merges(data: bytes, known: list[Any]) -> tuple[list[str], bytes]:
    """There may be half a million. Parsed at once, their lists would double the memory in use."""
    if not (opening := _MERGES_START.search(data)):
        return [], data
    merges: list[str] = []
    position = opening.end()
    while batch := _SOME_MERGES.match(data, position):
        some = [_joined(*pair) for pair in json.loads(b"[%s]" % batch[0].rstrip(b","))]
        held = known[len(merges) : len(merges) + len(some)]
        merges += held if held == some else some  # the GGUF's strings are in memory already
        position = batch.end()
    return merges, data[: opening.end()] + data[position:]


def _joined(first: str, second: str) -> str:
    """A space parts the two in a GGUF, so one within them is written as GPT-2 writes it."""
    return f"{first.replace(' ', 'Ġ')} {second.replace(' ', 'Ġ')}"


def _around_a_text(document: dict[str, Any]) -> dict[str, list[str]]:
    """The tokens that the tokenizer puts before and after each text."""
    named = {}
    for processor in _steps(document, "post_processor", "processors"):
        template = as_list(processor.get("single"))
        for role, ends, of_bert in (("bos", template[:1], "cls"), ("eos", template[-1:], "sep")):
            texts = [as_dict(as_dict(end).get("SpecialToken")).get("id") for end in ends]
            texts += as_list(processor.get(of_bert))[:1]
            if found := [text for text in texts if isinstance(text, str)]:
                named[role] = found
    return named


def _splits_by_a_regex(document: dict[str, Any]) -> bool:
    steps = _steps(document, "pre_tokenizer", "pretokenizers")
    return any("Regex" in as_dict(step.get("pattern")) for step in steps)


def _steps(document: dict[str, Any], stage: str, sequence: str) -> list[dict[str, Any]]:
    """A stage of the tokenizer is one step, or a sequence of them."""
    outer = as_dict(document.get(stage))
    return [as_dict(step) for step in as_list(outer.get(sequence))] or [outer]


def _from_sentencepiece(data: bytes) -> Tokenizer | None:
    from google.protobuf import empty_pb2, message, unknown_fields  # type: ignore[import-untyped]

    def fields_of(encoded: bytes) -> Any:
        return unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(encoded))

    if data.startswith(_TIKTOKEN_START):
        return None
    tokenizer = Tokenizer("tokenizer.model")
    try:
        pieces = (each.data for each in fields_of(data) if each.field_number == _PIECES)
        for number, piece in enumerate(pieces):
            values = {each.field_number: each.data for each in fields_of(piece)}
            tokenizer.tokens[number] = values[_TEXT].decode(errors="surrogateescape")
            tokenizer.scores += struct.unpack("<f", struct.pack("<I", values.get(_SCORE, 0)))
    except (message.DecodeError, KeyError, TypeError, AttributeError, struct.error):
        raise FormatError("it is not a valid SentencePiece model") from None
    return tokenizer


def _from_plain_files(files: SourceFiles) -> Tokenizer:
    if vocabulary := files.json("vocab.json"):
        lines = files.parsed("merges.txt", _lines) or []
        merges = [line for line in lines if line and not line.startswith("#version")]
        return Tokenizer("vocab.json", _by_id(vocabulary), merges=merges)
    if words := files.parsed("vocab.txt", _lines):
        return Tokenizer("vocab.txt", dict(enumerate(words)))
    return Tokenizer()


def _lines(data: bytes) -> list[str]:
    return [line.decode(errors="surrogateescape") for line in data.splitlines()]
