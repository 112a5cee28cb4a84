"""A source's config.json as transformers reads it, and what follows from it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tensordiff._base.errors import TensorDiffError
from tensordiff._conventions import configs
from tensordiff._conventions.gguf import fields

from .conversion import Conversion
from .source_files import as_dict, as_list

_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


class Settings:
    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        whole = conversion.files.json(configs.CONFIG)
        text = next(filter(None, (as_dict(whole.get(name)) for name in _TEXT_CONFIGS)), whole)
        self.written = whole | text
        defaults = configs.defaults_of(text.get("model_type"))
        self._config = {**whole, **defaults, **text}
        self.rope, self._sliding_rope = _rope_settings(self.written, defaults)
        self.rope_type = self.rope.get("rope_type") or self.rope.get("type") or "default"
        self.stored_draft_layers = 0  # as the source's keys show them

    def get(self, name: str) -> Any:
        """A key of the config, or a derived setting. None if the source does not give it."""
        if name.endswith(" of YaRN"):
            return self.rope.get(name.split()[0]) if self.rope_type == "yarn" else None
        if name not in _DERIVED:
            return self._config.get(name)
        try:
            return _DERIVED[name](self)
        except (TypeError, ValueError, ArithmeticError):
            raise TensorDiffError(
                f"config.json of the source has no valid numbers for the {name}"
            ) from None

    def count(self, *names: str) -> int | None:
        """The first of these settings that is a positive whole number."""
        values: Any = (self._config.get(name) for name in names)
        return next((int(value) for value in values if _is_a_count(value)), None)

    @property
    def layers(self) -> int | None:
        return self.count("num_hidden_layers", "n_layer")

    @property
    def heads(self) -> int | None:
        return self.count("num_attention_heads", "n_head")

    @property
    def draft_layers(self) -> int:
        declared = self.count("num_nextn_predict_layers", "mtp_num_hidden_layers")
        return declared or self.stored_draft_layers

    @property
    def padding_positions(self) -> int:
        if self.get("model_type") not in fields.POSITIONS_AFTER_PADDING:
            return 0
        return 1 + (self.count("pad_token_id") or 0)

    def head_size(self) -> int | None:
        width, heads = self.count("hidden_size", "n_embd"), self.heads
        return self.count("head_dim") or (width // heads if width and heads else None)

    def rotary_size(self) -> int | None:
        size = self.head_size()
        return size and int(size * self.rope.get("partial_rotary_factor", 1))

    def _of_full_layers(self, name: str, own_name: str) -> Any:
        """Gemma 4's full layers have sizes of their own, under either of two spellings."""
        by_layer = as_dict(self.get("per_layer_config")).values()
        found = [as_dict(layer)[name] for layer in by_layer if name in as_dict(layer)]
        return found[0] if found else self.get(own_name)

    def _key_value_heads(self) -> Any:
        if self._conversion.field("attention.key_length_mla") is not None:
            return 1  # llama.cpp runs latent attention as one shared head
        heads = self.get("num_key_value_heads") or self.heads
        full = self._of_full_layers("num_key_value_heads", "num_global_key_value_heads")
        by_kind = {"conv": 0, "full_attention": full or heads}
        by_layer = [by_kind.get(kind, heads) for kind in as_list(self.get("layer_types"))]
        return by_layer if len(set(by_layer)) > 1 else heads

    def _block_count(self) -> int | None:
        has_drafts = self._conversion.field(fields.DRAFT_LAYERS)
        return self.layers and self.layers + (self.draft_layers if has_drafts else 0)

    def _layers_of_kind(self, kind: str, field: str) -> list[bool] | None:
        stored = self._conversion.field(field)
        kinds = as_list(self.get("layer_types"))
        if not kinds or type(stored) is int:  # a period, whose meaning is the architecture's own
            return None
        drafts = (self._block_count() or 0) - len(kinds)
        return [each == kind for each in kinds] + [False] * drafts

    def _layers_with_rope(self) -> list[bool] | None:
        flags = as_list(self.get("no_rope_layers"))  # despite its name, 1 means that there is rope
        return [bool(flag) for flag in flags] if len(flags) == self.layers else None

    def _is_causal(self) -> bool:
        looks_ahead = self.get("use_bidirectional_attention") is True
        return self.get("is_causal") is not False and not looks_ahead

    def _window(self) -> Any:
        is_off = self.get("use_sliding_window") is False or self.get("sliding_window_pattern") == 1
        return 0 if is_off else self.get("sliding_window") or 0

    def _rope_base(self) -> Any:
        # With `alpha`, the converter folds the scaling into the base.
        return None if "alpha" in self.rope else self.rope.get("rope_theta")

    def _scaling_factor(self) -> Any:
        if self.rope_type in ("linear", "yarn"):
            return self.rope.get("factor") or 1.0
        return None if self._conversion.field("rope.scaling.type") == "none" else 1.0

    def _scaling(self) -> str | None:
        return self.rope_type if self._scaling_factor() not in (None, 1) else None

    def _context_before_scaling(self) -> Any:
        is_used = self.rope_type == "yarn" or "long_factor" in self.rope
        return self.rope.get("original_max_position_embeddings") if is_used else None

    def _long_rope_attention_factor(self) -> Any:
        if "long_factor" not in self.rope:
            return 1.0
        before: Any = self.rope.get("original_max_position_embeddings")
        stretch = self.get("max_position_embeddings") / before
        usual = math.sqrt(1 + math.log(stretch) / math.log(before)) if stretch > 1 else 1.0
        return self.rope.get("attention_factor") or usual

    def _sections(self) -> list[Any] | None:
        sections = as_list(self.rope.get("mrope_section"))
        return [*sections, 0, 0, 0][:4] if sections else None

    def _positions(self) -> int | None:
        positions = self.count("max_position_embeddings")
        return positions and positions - self.padding_positions

    def _pooling(self) -> int | None:
        files = self._conversion.files
        pooling = files.json("1_Pooling/config.json") if files.parsed("modules.json", len) else {}
        modes = [name.removeprefix("pooling_mode_") for name, on in pooling.items() if on is True]
        modes.append(str(pooling.get("pooling_mode")))
        return next(filter(None, map(fields.POOLING_MODES.get, modes)), None)


def _is_a_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf and value == int(value)


def _rope_settings(
    written: dict[str, Any], defaults: configs.Config
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Of the full layers and of the sliding ones, from the spellings of transformers 4 and 5."""
    usual = as_dict(defaults.get("rope_parameters"))
    given = as_dict(written.get("rope_parameters") or written.get("rope_scaling"))
    full = as_dict(usual.get("full_attention", usual))
    sliding = dict(as_dict(usual.get("sliding_attention")))
    if given or "rope_scaling" in written:  # the default's scaling does not mix with another
        full = {
            name: full[name] for name in ("rope_theta", "partial_rotary_factor") if name in full
        }
    outside = {new: written[old] for old, new in _OUTSIDE.items() if written.get(old) is not None}
    full = full | outside | as_dict(given.get("full_attention", given))
    if "rope_local_base_freq" in written:
        sliding["rope_theta"] = written["rope_local_base_freq"]
    elif sliding and sliding == as_dict(usual.get("full_attention")):
        sliding["rope_theta"] = full.get("rope_theta")  # one base holds for both kinds
    return full, sliding | as_dict(given.get("sliding_attention"))


# Keys of the config itself that transformers 5 moved into `rope_parameters`, and their names there.
_OUTSIDE = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
}
_DERIVED: dict[str, Callable[[Settings], Any]] = {
    "number of layers": Settings._block_count,
    "number of draft layers": lambda settings: settings.draft_layers,
    "number of positions": Settings._positions,
    "key-value heads": Settings._key_value_heads,
    "head size of the full layers": lambda settings: settings._of_full_layers(
        "head_dim", "global_head_dim"
    ),
    "rotary size": Settings.rotary_size,
    "rope base": Settings._rope_base,
    "rope base of the sliding layers": lambda settings: settings._sliding_rope.get("rope_theta"),
    "rope scaling": Settings._scaling,
    "rope scaling factor": Settings._scaling_factor,
    "context before scaling": Settings._context_before_scaling,
    "attention_factor of LongRoPE": Settings._long_rope_attention_factor,
    "sections of M-RoPE": Settings._sections,
    "sliding window": Settings._window,
    "layers that slide": lambda settings: settings._layers_of_kind(
        "sliding_attention", "attention.sliding_window_pattern"
    ),
    "layers of linear attention": lambda settings: settings._layers_of_kind(
        "linear_attention", "attention.recurrent_layers"
    ),
    "layers with rope": Settings._layers_with_rope,
    "soft cap": lambda settings: settings.get("final_logit_softcapping") or 0.0,
    "scoring function": lambda settings: fields.SCORING_FUNCTIONS.get(settings.get("scoring_func")),
    "causal attention": Settings._is_causal,
    "norms of dt, B and C": lambda settings: settings.get("model_type") in fields.NORMS_DT_B_AND_C,
    "pooling mode": Settings._pooling,
}
