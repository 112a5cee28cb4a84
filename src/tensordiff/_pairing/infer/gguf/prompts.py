"""Makes entries of what turns a GGUF's prompt into tokens, beside the vocabulary itself."""

from __future__ import annotations

import io
import re
from typing import Any

from tensordiff._base.phrases import some
from tensordiff._conventions.gguf import fields
from tensordiff._model.dump import Item
from tensordiff._model.results import Finding

from .conversion import Conversion
from .source_files import SourceFiles, as_dict, as_list
from .tokenizer import Tokenizer

_SETTINGS = "tokenizer_config.json"
_DEFAULT = "default"


def pair_prompt_settings(conversion: Conversion, tokenizer: Tokenizer, kind: str) -> None:
    if not conversion.value(fields.TOKENS):
        return  # it holds no tokenizer at all, which has an entry of its own
    names = [str(name) for name in as_list(conversion.value(fields.TEMPLATE_NAMES))]
    for name, (file, template) in _templates(conversion.files, names).items():
        suffix = "" if name == _DEFAULT else "." + re.sub("[^a-zA-Z0-9]", "_", name)
        conversion.require(fields.CHAT_TEMPLATE + suffix, template, f"{file}: chat template")
    for role in ("eos",) if kind in fields.KINDS_THAT_ALWAYS_ADD_BOS else ("bos", "eos"):
        _pair_whether_it_adds(conversion, tokenizer, role, kind)
    _pair_special_tokens(conversion, tokenizer)
    if kind == fields.BYTE_PAIR_KIND and tokenizer.has_own_splitting:
        _require_a_pre_tokenizer(conversion)


def _templates(files: SourceFiles, names: list[str]) -> dict[str, tuple[str, str]]:
    """By name, the source's templates with their files, from the place that transformers prefers.

    llama.cpp's converter prefers another, and so can take a stale one.
    """
    paths = {
        name: f"additional_chat_templates/{name}.jinja" for name in names if name.isidentifier()
    }
    paths[_DEFAULT] = "chat_template.jinja"
    texts = {name: (path, files.parsed(path, _as_text)) for name, path in paths.items()}
    if found := {name: (path, text) for name, (path, text) in texts.items() if text}:
        return found
    for file in (_SETTINGS, "chat_template.json"):
        by_name = _by_name(files.json(file).get("chat_template"))
        if found := {name: (file, x) for name, x in by_name.items() if x and isinstance(x, str)}:
            return found
    return {}


def _by_name(given: Any) -> dict[str, Any]:
    listed = {str(each.get("name")): each.get("template") for each in map(as_dict, as_list(given))}
    return as_dict(given) or listed or {_DEFAULT: given}


def _as_text(data: bytes) -> str:
    """With line ends as Python reads them, for transformers and for the converter."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape").read()


def _pair_whether_it_adds(
    conversion: Conversion, tokenizer: Tokenizer, role: str, kind: str
) -> None:
    """The source may say it twice, and which counts depends on the release of transformers."""
    name, origins = f"tokenizer.ggml.add_{role}_token", dict[bool, str]()
    if tokenizer.around is not None:
        number = conversion.value(fields.SPECIAL_TOKENS[role])
        if number is None:
            number = fields.DEFAULT_TOKEN_IDS.get(kind, {}).get(role)
        if type(number) is int:
            adds_it = tokenizer.token(number) in tokenizer.around.get(role, [])
            origins[adds_it] = "tokenizer.json: post_processor"
    if isinstance(stated := conversion.files.json(_SETTINGS).get(f"add_{role}_token"), bool):
        origins.setdefault(stated, f"{_SETTINGS}: add_{role}_token")
    if origins and isinstance(stored := conversion.value(name), bool):
        adds_it = stored if stored in origins else not stored
        conversion.require(name, adds_it, origins[adds_it])


def _pair_special_tokens(conversion: Conversion, tokenizer: Tokenizer) -> None:
    """llama.cpp splits a special token into pieces if its type is that of ordinary text."""
    types = as_list(conversion.value(fields.TOKEN_TYPES))
    is_ordinary = (
        at for at in tokenizer.special if types[at : at + 1] == [fields.NORMAL_TOKEN_TYPE]
    )
    key, wrong = conversion.prefix + fields.TOKEN_TYPES, sorted(is_ordinary)
    member = conversion.gguf.get(key)
    if not wrong or key in conversion.source or not isinstance(member, Item):
        return
    conversion.gguf[key] = member._replace(leaf=f"token {wrong[0]} is ordinary text")
    conversion.require(fields.TOKEN_TYPES, f"token {wrong[0]} is special", "the tokenizer: special")
    texts = some([repr(tokenizer.token(at)) for at in wrong])
    conversion.notes[key] = Finding("vocabulary", f"llama.cpp will split {texts} into pieces")


def _require_a_pre_tokenizer(conversion: Conversion) -> None:
    """llama.cpp knows regexes by name alone, so only the lack of a name can be told."""
    generic = fields.GENERIC_PRE_TOKENIZER
    if conversion.value(fields.PRE_TOKENIZER) in (None, generic):
        origin = "tokenizer.json: pre_tokenizer"
        conversion.require(fields.PRE_TOKENIZER, "a regex of its own", origin, if_absent=generic)
