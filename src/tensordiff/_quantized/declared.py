"""What the files beside the weights declare about their quantization."""

from __future__ import annotations

from functools import cached_property

from tensordiff._base.errors import FormatError

from .configs import Configs
from .layers import Layers, is_class, matches
from .settings import Settings

COMPRESSED_TENSORS, MLX, MODELOPT = "compressed-tensors", "mlx", "modelopt"
# The steps of llmcompressor that leave a weight elsewhere than at its nearest code.
_CALIBRATING_MODIFIERS = ("GPTQModifier", "AutoRoundModifier", "AWQModifier")


class Declared:
    """Of one file of weights. Without a config, it has no method and no settings."""

    def __init__(self, layers: Layers, configs: Configs | None = None, file: str = "") -> None:
        self.layers, self._configs, self._file = layers, configs, file
        self.method, self.settings = _read(configs, file) if configs else (None, Settings())

    @cached_property
    def model(self) -> Settings:
        """The whole config.json, if it is one by which transformers loads a model."""
        config = self._configs.beside(self._file) if self._configs else {}
        return Settings(config if "architectures" in config else {})

    @cached_property
    def _modifiers(self) -> list[Settings]:
        recipe = self._configs.beside(self._file, "recipe.yaml") if self._configs else {}
        stages = (stage for stage in recipe.values() if isinstance(stage, dict))
        groups = (each for stage in stages for each in stage.values() if isinstance(each, dict))
        return [
            Settings({key: value for key, value in group[name].items() if value != "null"})
            for group in groups
            for name in _CALIBRATING_MODIFIERS
            if isinstance(group.get(name), dict)
        ]

    def recipe_calibrates(self, layer: str) -> bool:
        """Whether llmcompressor's recipe has GPTQ, AutoRound or AWQ for this layer."""
        for modifier in self._modifiers:
            groups = modifier.tables("config_groups").values()
            targets = [name for group in groups for name in group.names("targets")]
            targets = targets or modifier.names("targets") or ["Linear"]
            is_target = any(is_class(each) or self.layers.may_be(layer, each) for each in targets)
            if is_target and not any(matches(layer, each) for each in modifier.names("ignore")):
                return True
        return False

    @property
    def is_of_cache_only(self) -> bool:
        """The key-value cache is quantized, and no weight is."""
        settings = self.settings
        has_cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
        return bool(has_cache) and not (settings.get("config_groups") or settings.get("quant_algo"))

    @property
    def method_calibrates(self) -> bool:
        """GPTQ and AWQ do, unless their writer says that it only rounded."""
        settings = self.settings
        meta = settings.table("meta")
        names = (each.get(key) for each in (settings, meta) for key in ("method", "algorithm"))
        if "weight_only" in meta or any(str(name).lower() == "rtn" for name in names):
            return False  # `weight_only` is GPTQModel's word for it
        if (iterations := settings.whole("iters")) is not None:
            return iterations > 0
        if "autoround_version" in settings or settings.get("provider") == "auto-round":
            # It omits `iters` both at its default and at 0. Only rounding turns this default off.
            return settings.flag("enable_quanted_input") is not False
        return self.method in ("gptq", "awq") or _is_auto_round(settings.text("quant_method"))


def _is_auto_round(method: str | None) -> bool:
    return method in ("auto-round", "auto_round", "intel/auto-round")


def _read(configs: Configs, file: str) -> tuple[str | None, Settings]:
    whole = Settings(configs.beside(file))
    if isinstance(whole.get("quantization"), dict) and "quant_algo" not in whole["quantization"]:
        return MLX, whole.table("quantization")
    settings = _in_the_models_config(whole) or _in_the_models_config(whole.table("text_config"))
    of_modelopt = Settings(configs.beside(file, "hf_quant_config.json")).table("quantization")
    if not settings and not of_modelopt:
        settings = Settings(configs.beside(file, "quantize_config.json"))
        if settings and "quant_method" not in settings:
            return "gptq", settings  # AutoGPTQ's own file
    method = _method_of(settings) if settings else None
    if of_modelopt and method in (None, MODELOPT):
        stated, other = settings.get("quant_algo"), of_modelopt.get("quant_algo")
        if stated and stated != other:
            raise FormatError(
                f"config.json says quant_algo = {stated}, but hf_quant_config.json says {other}"
            )
        return MODELOPT, Settings({**settings, **of_modelopt})
    return method, settings if method else Settings()


def _in_the_models_config(config: Settings) -> Settings:
    older = config.table("compression_config")
    return config.table("quantization_config") or older.table("quantization_config") or older


def _method_of(settings: Settings) -> str | None:
    """Where the config names none, the settings that only one writer has tell it."""
    if method := settings.text("quant_method"):
        if _is_auto_round(method):
            return settings.text("packing_format") or method
        return MODELOPT if method.startswith(MODELOPT) else method
    if "quant_algo" in settings:
        return MODELOPT
    if "config_groups" in settings:
        return COMPRESSED_TENSORS
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    if "desc_act" in settings or "damp_percent" in settings:
        return "gptq"
    if "mode" in settings or settings.keys() == {"bits", "group_size"}:
        return MLX
    if settings.table("sparsity_config").get("format") == "dense":
        return None  # the weights are pruned, and stored as they are
    raise FormatError("its config tells of a quantization or compression, but has no quant_method")
