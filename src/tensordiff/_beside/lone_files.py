"""Whether a side file that only one folder has holds anything that the other lacks."""

from __future__ import annotations

import posixpath

from tensordiff._conventions import configs, harmless

from .folder import SideFolder, beside
from .lone_values import are_equal, is_among


def is_held_elsewhere(path: str, own: SideFolder, other: SideFolder) -> bool:
    """Whether the side that lacks the file has its values in another, which is compared."""

    def is_on_both(name: str) -> bool:
        return beside(path, name) in own.files and beside(path, name) in other.files

    name = posixpath.basename(path)
    if name == configs.ADDED_TOKENS:
        return is_on_both(configs.TOKENIZER) and _are_in_the_tokenizer(path, own)
    if name in configs.OLDER_TOKENIZER_FILES:
        return is_on_both(configs.TOKENIZER)
    if name == configs.GENERATION_CONFIG and is_on_both(configs.CONFIG):
        # transformers writes one from the model's config, where there was none.
        settings, config = own.table(path), other.table(beside(path, configs.CONFIG))
        return bool(settings) and all(
            key.startswith("_")
            or is_among(value, (None, *configs.SETTINGS.get(key, configs.Setting()).neutral))
            or are_equal(value, configs.OF_EVERY_OLDER_CONFIG.get(key))
            or value == {**configs.defaults_of(config.get("model_type")), **config}.get(key)
            or harmless.is_harmless_value(key, value)
            for key, value in settings.items()
        )
    tokenizer_config = beside(path, configs.TOKENIZER_CONFIG)
    are_tables = own.table(tokenizer_config) and other.table(tokenizer_config)
    return bool(are_tables) and path in own.companions(tokenizer_config, other)


def is_only_of_the_quantization(path: str, own: SideFolder) -> bool:
    """Whether it is a config that says nothing but how the weights are quantized."""
    settings = own.table(path) if posixpath.basename(path) == configs.CONFIG else {}
    return bool(settings) and settings.keys() <= set(harmless.OF_QUANTIZATION)


def _are_in_the_tokenizer(path: str, own: SideFolder) -> bool:
    listed = own.table(beside(path, configs.TOKENIZER)).get("added_tokens")
    tokens = (each for each in listed if isinstance(each, dict)) if isinstance(listed, list) else ()
    known = {str(each.get("content")): each.get("id") for each in tokens}
    return all(known.get(token) == number for token, number in own.table(path).items())
