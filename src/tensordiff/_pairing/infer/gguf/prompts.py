"""Makes entries of what turns a GGUF's prompt into tokens: its chat template, and its BOS."""

from __future__ import annotations

from tensordiff._conventions.gguf import fields

from .conversion import Conversion
from .source_files import SourceFiles, as_dict, as_list

_SETTINGS = "tokenizer_config.json"


def pair_prompt_settings(conversion: Conversion) -> None:
    if not conversion.value(fields.TOKENS):
        return  # it holds no tokenizer at all, which has an entry of its own
    if templates := _templates(conversion.files):
        # Releases of transformers differ in which of a source's templates they take.
        stored = conversion.value(fields.CHAT_TEMPLATE)
        template = next((each for each in templates if each == stored), next(iter(templates)))
        conversion.require(fields.CHAT_TEMPLATE, template, f"{templates[template]}: chat template")
    adds_bos = conversion.files.json(_SETTINGS).get("add_bos_token")
    if isinstance(adds_bos, bool) and conversion.value(fields.ADDS_BOS) is not None:
        conversion.require(fields.ADDS_BOS, adds_bos, f"{_SETTINGS}: add_bos_token")


def _templates(files: SourceFiles) -> dict[str, str]:
    """The source's default templates, each with its file."""
    found = {}
    if text := files.parsed("chat_template.jinja", _as_text):
        found[text] = "chat_template.jinja"
    for file in (_SETTINGS, "chat_template.json"):
        given = files.json(file).get("chat_template")
        defaults = [each for each in map(as_dict, as_list(given)) if each.get("name") == "default"]
        default = defaults[0].get("template") if defaults else given
        if isinstance(default, str) and default:
            found.setdefault(default, file)
    return found


def _as_text(data: bytes) -> str:
    """With line ends as Python reads them, for transformers and for the converter."""
    return data.decode(errors="surrogateescape").replace("\r\n", "\n")
