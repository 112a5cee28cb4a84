"""The files and values that cannot change what a model computes. docs/comparing.md lists them.

Whatever else differs beside the weights fails.
"""

from __future__ import annotations

import re

from tensordiff._base.patterns import regex

FOLDERS = (".git", ".cache", "__pycache__")  # they are not entered
LOG = r".*\.log(\.\d+)?|logs?\.txt|nohup\.out|slurm-[\d_]+\.out"
_FILE = regex(
    r"(readme|licen[cs]e|notice|copying)([_-][\w-]+)?(\.(txt|rst|pdf))?"
    r"|(readme|licen[cs]e|notice|change|history|contribut|code_of|use_policy|.*card|doc).*\.md"
    rf"|{LOG}|.*\.log(\.\d+)?\.gz|events\.out\.tfevents\..*"
    r"|\.git|\.gitattributes|\.gitignore|\.ds_store|commit_success\.txt",
    re.IGNORECASE,
)

# These match the last part of a key.
_LIBRARIES = "transformers|diffusers|peft|torch|pytorch|pytorch-lightning|ds|keras|sklearn"
_STAMP = regex(rf"_?({_LIBRARIES})_version|_?commit_hash|date(_saved)?")
_TIME = regex(r"timestamp|created_at")
_SINCE_2001 = 1e9  # seconds; a smaller number under such a name may be a token's id
_VERSION = regex(r"(.*[_.-])?version_*")
_RELEASE = regex(r"v?\d+\.\d+.*")  # `4.57.0`, and not a choice such as `gemm` or `v2`
_PATH = regex(
    r"(.*_)?(dir|dirpath|folder)|_?name_or_path|best_model_checkpoint|resume_from_checkpoint"
)
# These may also name a choice, such as which module or which base model.
_MAY_BE_A_PATH = regex(r"(.*_)?(path|file)")
_LIKE_A_PATH = regex(r".*[/\\.].*|")
_HUB_NAME = regex(r"\w[\w.-]*/[\w.-]+")
_RUN_NAME = regex(r"(run|trial|exp|experiment)_(name|id)|hub_model_id")
_TIMING = regex(r"(train|eval|test|predict)_(\w+_)?(runtime|per_second)")
# Switches that change only the speed, or say where a tokenizer was loaded from.
_IDLE_SWITCHES = ("use_cache", "gradient_checkpointing", "is_local", "local_files_only")
# What transformers and torch note on a module or a tensor as they load, run or compile it.
_BOOKKEEPING = (
    *("_is_hf_initialized", "_kernels_mode", "_use_kernels", "_output_capturing_hooks_installed"),
    *("_torchdynamo_wrapper_id", "_is_buffer", "persistent"),
)
INPUT_GUARDS = "_guards_fn"  # the child of an exported module that only checks its inputs
# A live model's config repeats what its weights and its class show, in spellings that vary.
OF_A_LIVE_CONFIG = regex(r".*config/(dtype|torch_dtype|model_type|architectures)")
OBSERVING_HOOKS = "transformers.utils.output_capturing"  # its hooks change no value

# The safetensors metadata in which a framework signs its name.
WRITER = "format"
FRAMEWORKS = {"pt", "np", "tf", "flax", "mlx", "paddle", None}


def is_harmless_file(path: str) -> bool:
    return _FILE.fullmatch(path.rpartition("/")[2]) is not None


def is_bookkeeping(attribute: str) -> bool:
    return attribute.rpartition("/")[2].rpartition(".")[2] in _BOOKKEEPING


def is_harmless_value(key: str, *values: object) -> bool:
    """Whether it only says when, where or by what a file was written, or how fast a model runs."""
    branch, _, last = key.rpartition("/")
    name = last.rpartition(".")[2]  # a module's setting is `module.setting`
    given = [value for value in values if value is not None]
    if name in _IDLE_SWITCHES:
        return all(isinstance(value, bool) for value in given)
    if _TIMING.fullmatch(name):
        return True
    if _TIME.fullmatch(name):
        return all(
            isinstance(v, str) or (isinstance(v, int | float) and v > _SINCE_2001) for v in given
        )
    if not all(isinstance(value, str) for value in given):
        return False
    if _STAMP.fullmatch(name) or _PATH.fullmatch(name) or _RUN_NAME.fullmatch(name):
        return True
    if _MAY_BE_A_PATH.fullmatch(name):
        texts = list(map(str, given))
        are_two_models = (
            name.endswith("name_or_path")
            and len(texts) > 1
            and all(map(_HUB_NAME.fullmatch, texts))
        )
        return any(map(_LIKE_A_PATH.fullmatch, texts)) and not are_two_models
    is_a_version = bool(_VERSION.fullmatch(name)) or branch.endswith("__version__")
    return is_a_version and all(_RELEASE.fullmatch(str(value)) for value in given)


# What --dequantize accepts in a config and beside it, and what --ignore-dtype does.
OF_QUANTIZATION = ("quantization_config", "compression_config", "quantization")
QUANTIZER_FILES = (
    "quantize_config.json",
    "hf_quant_config.json",
    "quantization_config.json",
    "recipe.yaml",
    "quant_log.csv",
)
# In its metadata, torchao lists its tensors and says how each is encoded. ONNX Runtime's quantizer
# marks the steps that it has taken.
QUANTIZER_METADATA = regex(
    r'tensor_names=.*|[^=]*=\{"_type": "\w+".*|onnx\.[\w.]+=onnxruntime\.quant', re.DOTALL
)
OF_DTYPE = ("dtype", "torch_dtype")
