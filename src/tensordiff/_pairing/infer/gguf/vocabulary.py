"""Makes entries of a GGUF's tokens, merges, scores and special token ids."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

from tensordiff._base.phrases import counted
from tensordiff._conventions.gguf import fields
from tensordiff._model.dump import Item
from tensordiff._model.results import Finding
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice

from .conversion import Conversion
from .prompts import pair_prompt_settings
from .settings import Settings
from .source_files import as_list
from .tokenizer import Tokenizer

_WORD_START = "▁"
_FILLER = re.compile(r"▁?\[PAD\d+\]")  # the converter's name for an id that no token has


def pair_vocabulary(
    conversion: Conversion, settings: Settings, tokenizer: Tokenizer
) -> Iterator[Notice]:
    kind = str(conversion.value(fields.TOKENIZER_KIND))
    _pair_special_ids(conversion, settings, tokenizer, kind)
    pair_prompt_settings(conversion, tokenizer, kind)
    if not tokenizer.file:
        if conversion.value(fields.TOKENS):
            text = "the source has no tokenizer that tensordiff reads"
            yield Notice(Code.NOTE, f"{text}, so the GGUF's vocabulary was not checked")
        return
    tokens = _expected_tokens(conversion, settings, tokenizer, kind)
    _pair_lists(conversion, fields.TOKENS, "token", tokens, tokenizer.file)
    if kind in fields.KINDS_WITH_MERGES and tokenizer.merges:
        _pair_lists(conversion, fields.MERGES, "merge", tokenizer.merges, tokenizer.file)
    if kind == fields.SENTENCEPIECE_KIND and tokenizer.scores:
        # Added tokens are matched whole, so their scores mean nothing.
        scores = [
            tokenizer.scores[at] if at in tokenizer.tokens and at not in tokenizer.added else stored
            for at, stored in enumerate(as_list(conversion.value(fields.SCORES)))
        ]
        scores += tokenizer.scores[len(scores) : len(tokens)]
        _pair_lists(conversion, fields.SCORES, "score", scores, tokenizer.file)


def token_count(tokenizer: Tokenizer, settings: Settings) -> int:
    """Up to the last id that the model has a row for. 0 if the source has no vocabulary."""
    rows = settings.count("vocab_size")
    ids = chain(tokenizer.tokens, tokenizer.added) if tokenizer.file else ()
    return 1 + max((number for number in ids if not rows or number < rows), default=-1)


def _expected_tokens(
    conversion: Conversion, settings: Settings, tokenizer: Tokenizer, kind: str
) -> list[Any]:
    """The source's tokens. Where the converter has a choice of spellings, the GGUF's is taken."""
    stored = as_list(conversion.value(fields.TOKENS))
    types = as_list(conversion.value(fields.TOKEN_TYPES))
    expected = []
    for at, found in enumerate(stored):
        token = tokenizer.token(at)
        if token is None or (kind == fields.UNIGRAM_KIND and token == fields.MASK_TOKEN != found):
            expected.append(found if _is_filler(found, types[at : at + 1]) else token)
        elif at in tokenizer.added and found in (token, token.replace(_WORD_START, " ")):
            expected.append(found)
        elif kind == fields.WORDPIECE_KIND and not (found == token and _is_bracketed(token)):
            expected.append(token[2:] if token.startswith("##") else _WORD_START + token)
        else:
            expected.append(token)
    count = token_count(tokenizer, settings)
    lost = {at for at in chain(tokenizer.tokens, tokenizer.added) if len(stored) <= at < count}
    return expected + [tokenizer.token(at) for at in sorted(lost)]


def _is_filler(token: Any, its_type: list[Any]) -> bool:
    if its_type == [fields.CONTROL_TOKEN_TYPE] and token in fields.ADDED_ON_LOADING:
        return True
    return its_type == [fields.UNUSED_TOKEN_TYPE] or bool(_FILLER.fullmatch(str(token)))


def _is_bracketed(token: str) -> bool:
    """As BERT's special tokens are. llama.cpp marks the start of every other word."""
    return token.startswith("[") and token.endswith("]")


def _pair_lists(
    conversion: Conversion, name: str, noun: str, expected: Sequence[Any], file: str
) -> None:
    """Lists this long are compared here, and their entry shows only the first difference."""
    key, stored = conversion.prefix + name, conversion.value(name)
    member = conversion.gguf.get(key)
    in_source = in_gguf = counted(len(expected), noun)
    if isinstance(member, Item) and key not in conversion.source:
        if stored != expected:
            pairs = list(zip_longest(expected, as_list(stored)))
            wrong = [at for at, (wanted, found) in enumerate(pairs) if wanted != found] or [0]
            in_source, in_gguf = (_shown(noun, wrong[0], each) for each in pairs[wrong[0]])
            text = f"the GGUF and {file} differ in {len(wrong):,} of {counted(len(pairs), noun)}"
            conversion.notes[key] = Finding("vocabulary", text)
        conversion.gguf[key] = member._replace(leaf=in_gguf)
    conversion.require(name, in_source, f"{file}: {noun}s")


def _shown(noun: str, index: int, value: Any) -> str:
    return f"no {noun} {index}" if value is None else f"{noun} {index} is {value!r}"


def _pair_special_ids(
    conversion: Conversion, settings: Settings, tokenizer: Tokenizer, kind: str
) -> None:
    """The source's files often name several ids for one role. The GGUF must have one of them."""
    configs = {
        "config.json": settings.written,
        "generation_config.json": conversion.files.json("generation_config.json"),
    }
    for role, name in fields.SPECIAL_TOKENS.items():
        origins = dict.fromkeys(tokenizer.ids_of(role), f"the tokenizer: {role}_token")
        for file, config in configs.items():
            given = config.get(f"{role}_token_id")
            for number in as_list(given) or [given]:
                if type(number) is int and number >= 0:
                    origins.setdefault(number, f"{file}: {role}_token_id")
        default = fields.DEFAULT_TOKEN_IDS.get(kind, {}).get(role)
        stored = default if conversion.value(name) is None else conversion.value(name)
        if origins and stored is not None:
            number = next((each for each in origins if each == stored), next(iter(origins)))
            conversion.require(name, number, origins[number], default)
