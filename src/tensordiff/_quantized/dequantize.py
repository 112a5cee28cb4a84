"""Replaces each quantized weight's codes, scales and zero points by one lazy float tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._conventions.files import SCALE_OF_ACTIVATIONS
from tensordiff._model.dump import Dump, Fault, Item, Leaf, origins_of
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor.tensor import Tensor

from . import awq, bitsandbytes, compressed_tensors, fp8, gpt_oss, gptq, mlx, onnx_runtime, torchao
from .configs import Configs
from .scheme import Parts

# Where no config names the scheme, the first that takes a weight decodes it.
SCHEMES = (
    bitsandbytes.SCHEME,
    torchao.SCHEME,
    gptq.SCHEME,
    awq.SCHEME,
    gpt_oss.SCHEME,
    compressed_tensors.SCHEME,
    fp8.SCHEME,
    mlx.SCHEME,
)
_MARKERS = tuple(marker for scheme in SCHEMES for marker in scheme.markers)
# These formats hold their schemes themselves, whatever config lies beside them.
_SELF_DESCRIBING = ("GGUF", "ONNX model")


def dequantize(dump: Dump) -> Staged[Dump]:
    work = _Dequantizing(dump)
    work.run()
    return Staged(dump, work.notices)


class _Dequantizing:
    def __init__(self, dump: Dump) -> None:
        self._dump, self._configs = dump, Configs(dump)
        self._weights: dict[str, Item] = {}  # by the key whose place each takes
        self._taken: set[str] = set()
        self._config_of = cache(self._read_config)
        self.notices: list[Notice] = []

    def run(self) -> None:
        dump = self._dump
        for key, item in dump.items.items():
            if key.endswith(_MARKERS) and key not in self._taken and isinstance(item.leaf, Tensor):
                self._by_markers(item)
        of_graphs = set(self._by_graphs())
        self._refuse_idle_configs()
        items, left_out = {}, []
        for key, item in dump.items.items():
            if key in self._weights:
                item = self._weights[key]
                if item.key in items or (item.key in dump.items and item.key not in self._taken):
                    raise TensorDiffError(
                        f"{dump.name}: it holds {item.key} both as it is and quantized"
                    )
            elif key in self._taken:
                continue
            elif key in of_graphs or (self._weights and SCALE_OF_ACTIVATIONS.search(key)):
                left_out.append(item)
                continue
            items[item.key] = item
        dump.items = items
        if left_out:
            self.notices.append(dump.left_out(Code.NOT_JUDGED, "scales of activations", left_out))

    def _read_config(self, file: str | None) -> Mapping[str, Any]:
        """With its scheme's name as `quant_method`; empty if the file has no such config."""
        if file not in self._dump.files or self._dump.files[file or ""].format in _SELF_DESCRIBING:
            return {}
        whole = self._configs.beside(file)
        config = whole.get("quantization_config") or whole.get("compression_config")
        config = config or self._configs.beside(file, "quantize_config.json")
        if isinstance(whole.get("quantization"), dict):
            config = {**whole["quantization"], "quant_method": mlx.METHOD}
        if not isinstance(config, dict) or not config:
            return {}
        is_mlx = "mode" in config or config.keys() == {"bits", "group_size"}
        method = str(config.get("quant_method") or (mlx.METHOD if is_mlx else "gptq"))
        if method.replace("_", "-") == "auto-round":
            method = config.get("packing_format", method)
        if not any(method in scheme.methods for scheme in SCHEMES):
            known = ", ".join(scheme.name for scheme in SCHEMES)
            raise TensorDiffError(
                f"{file}: the quantization {method!r} is not known; there are {known}"
            )
        return {**config, "quant_method": method}

    def _by_markers(self, item: Item) -> None:
        config = self._config_of(item.file)
        named = [scheme for scheme in SCHEMES if config.get("quant_method") in scheme.methods]
        for scheme in (*named, *(scheme for scheme in SCHEMES if scheme not in named)):
            marker = next((marker for marker in scheme.markers if item.key.endswith(marker)), None)
            if marker is None:
                continue
            stem = item.key.removesuffix(marker)
            parts = Parts(self._dump.items, stem, config if scheme in named else {})
            leaf = _attempt(scheme.name, partial(scheme.decode, parts))
            if leaf is None or (isinstance(leaf, Fault) and named and scheme not in named):
                continue
            if named and scheme not in named:
                leaf = Fault(
                    f"its config says {config['quant_method']}, but its tensors are {scheme.name}"
                )
            return self._adopt(stem + scheme.ending, leaf, item, parts)

    def _by_graphs(self) -> Iterator[str]:
        """Decodes the weights of graphs, and gives the keys of their other scales."""
        for file, described in self._dump.files.items():
            own = (
                {i.inner: i for i in self._dump.items.values() if i.file == file}
                if described.nodes
                else {}
            )
            for use in onnx_runtime.uses(described.nodes, list(own)):
                item = own[use.codes]
                parts = Parts(self._dump.items, item.key.removesuffix(item.inner), {})
                leaf = _attempt("ONNX", partial(onnx_runtime.decode, use, parts))
                self._adopt(parts.stem + use.name, leaf, item, parts)
            for name, item in own.items():
                is_single = isinstance(item.leaf, Tensor) and item.leaf.size == 1
                if is_single and name.endswith(("_scale", "_zero_point")):
                    yield item.key

    def _adopt(self, key: str, leaf: Leaf, marked: Item, parts: Parts) -> None:
        inner = marked.inner and key[len(marked.key) - len(marked.inner) :]
        taken = dict.fromkeys([marked.key, *parts.taken])
        made_from = origins_of(self._dump.items[name] for name in taken)
        self._weights[marked.key] = Item(key, leaf, marked.file, inner, made_from=made_from)
        self._taken.update(taken)
        if isinstance(leaf, Fault):
            self._taken.add(key)
        self.notices += [
            Notice(Code.INFERRED, guess, (self._dump.name,))
            for guess in dict.fromkeys(parts.guesses)
        ]

    def _refuse_idle_configs(self) -> None:
        configs = [config for file in self._dump.files if (config := self._config_of(file))]
        if configs and not (self._weights or self._dump.unreadable):
            method = configs[0]["quant_method"]
            raise TensorDiffError(
                f"{self._dump.name}: its config says {method}, but no tensor is so quantized"
            )


def _attempt(scheme: str, decode: Callable[[], Tensor | None]) -> Tensor | Fault | None:
    try:
        return decode()
    except FormatError as error:
        return Fault(f"{scheme}: {error}")
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # A config or a shape that no writer makes fails in arbitrary ways.
        return Fault(f"{scheme}: its parts or its config are not valid ({cause_of(error)})")
