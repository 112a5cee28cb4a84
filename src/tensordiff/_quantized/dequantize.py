"""Replaces each quantized weight's codes, scales and zero points by one lazy float tensor."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from functools import partial

from tensordiff._base.errors import FormatError, TensorDiffError, cause_of
from tensordiff._base.phrases import some
from tensordiff._conventions.files import SCALE_OF_ACTIVATIONS
from tensordiff._model.dump import Addition, Dump, Fault, Item, Leaf, origins_of
from tensordiff._outcome.codes import Code
from tensordiff._outcome.notices import Notice, Staged
from tensordiff._tensor.tensor import Tensor

from . import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
    onnx_operators,
    onnx_runtime,
    torch_eager,
    torchao,
)
from .configs import Configs
from .declared import COMPRESSED_TENSORS, Declared
from .layers import Layers, layer_of, role_of
from .plain_layers import Targeted, is_targeted
from .scheme import Parts, Scheme
from .targets import Targets

# Where no config names the scheme, the first that takes a weight decodes it.
SCHEMES = (
    bitsandbytes.SCHEME,
    torchao.SCHEME,
    torch_eager.SCHEME,
    gptq.SCHEME,
    awq.SCHEME,
    gpt_oss.SCHEME,
    modelopt.SCHEME,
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
        self._dump, self._configs, self._layers = dump, Configs(dump), Layers(dump.items)
        self._weights: dict[str, Item] = {}  # by the key whose place each takes
        self._taken: set[str] = set()
        self._faulty: dict[str, str] = {}  # for a weight that is a Fault, its place
        self._added: dict[str, Addition] = {}
        self._untargeted: list[str] = []
        self._undeclared_weights: list[str] = []
        nothing = Declared(self._layers)
        self._undeclared = nothing, Targets(nothing)
        self._by_folder: dict[str, tuple[Declared, Targets]] = {}
        self.notices: list[Notice] = []

    def run(self) -> None:
        dump = self._dump
        for key, item in dump.items.items():
            if key.endswith(_MARKERS) and key not in self._taken and isinstance(item.leaf, Tensor):
                self._by_markers(item)
        if self._is_quantized_by_its_config() or self._weights:
            for key in filter(SCALE_OF_ACTIVATIONS.search, dump.items):
                if not self._is_self_describing(dump.items[key].file):
                    is_scale = not key.endswith("zero_point")
                    self._added[key] = Addition.SCALE if is_scale else Addition.ZERO_POINT
        self._check_targets()
        self._by_graphs()
        items = {}
        for key, item in dump.items.items():
            if key in self._weights:
                item = self._weights[key]
                if item.key in items or (item.key in dump.items and item.key not in self._taken):
                    raise TensorDiffError(
                        f"{dump.name}: it holds {item.key} both as it is and quantized"
                    )
            elif key in self._taken:
                continue
            items[item.key] = item
        dump.items = items
        dump.additions = {key: kind for key, kind in self._added.items() if key in items}

    def _is_self_describing(self, file: str | None) -> bool:
        return file in self._dump.files and self._dump.files[file or ""].format in _SELF_DESCRIBING

    def _declared_for(self, file: str | None) -> tuple[Declared, Targets]:
        if file is None or file not in self._dump.files or self._is_self_describing(file):
            return self._undeclared
        folder = posixpath.dirname(self._dump.files[file].relative)
        if folder not in self._by_folder:
            try:
                declared = Declared(self._layers, self._configs, file)
                self._by_folder[folder] = declared, Targets(declared)
            except FormatError as error:
                raise TensorDiffError(f"{file}: {error}") from None
            if declared.method and not any(declared.method in each.methods for each in SCHEMES):
                known = ", ".join(scheme.name for scheme in SCHEMES)
                raise TensorDiffError(
                    f"{file}: the quantization {declared.method!r} is not known; there are {known}"
                )
        return self._by_folder[folder]

    def _parts(self, stem: str, declaration: tuple[Declared, Targets]) -> Parts:
        return Parts(self._dump.items, stem, *declaration, self._dump.metadata)

    def _by_markers(self, item: Item) -> None:
        declaration = self._declared_for(item.file)
        method = declaration[0].method
        named = [scheme for scheme in SCHEMES if method in scheme.methods]
        for scheme in (*named, *(scheme for scheme in SCHEMES if scheme not in named)):
            marker = next((marker for marker in scheme.markers if item.key.endswith(marker)), None)
            if marker is None:
                continue
            stem = item.key.removesuffix(marker)
            parts = self._parts(stem, declaration if scheme in named else self._undeclared)
            leaf = _attempt(scheme.name, partial(_decode, scheme, parts))
            if leaf is None or (isinstance(leaf, Fault) and named and scheme not in named):
                continue
            if named and scheme not in named:
                leaf = Fault(f"its config says {method}, but its tensors are {scheme.name}")
            if not method and scheme.methods and declaration[0].model and not self._dump.only_file:
                self._undeclared_weights.append(parts.key or stem + scheme.ending)
            return self._adopt(parts.key or stem + scheme.ending, leaf, item, parts)

    def _by_graphs(self) -> None:
        for file, described in self._dump.files.items():
            if not described.nodes:
                continue
            own = {item.inner: item for item in self._dump.items.values() if item.file == file}
            for use in onnx_operators.uses(described.nodes, own):
                item = own[use.codes]
                parts = self._parts(item.key.removesuffix(item.inner), self._undeclared)
                leaf = _attempt("ONNX", partial(onnx_runtime.decode, use, parts))
                self._adopt(parts.key or item.key, leaf, item, parts)
            for name, kind in onnx_operators.additions(described.nodes, own).items():
                self._added[own[name].key] = kind

    def _adopt(self, key: str, leaf: Leaf, marked: Item, parts: Parts) -> None:
        items = self._dump.items
        taken = dict.fromkeys([marked.key, *parts.taken])
        made_from = origins_of(items[name] for name in taken if name not in parts.renamed)
        if isinstance(leaf, Fault) and (first := self._faulty.get(key)):
            # An earlier part of this weight failed before it took this one.
            known = self._weights[first]
            self._weights[first] = known._replace(made_from=(*known.made_from, *made_from))
        else:
            self._weights[marked.key] = _in_place_of(marked, key, leaf, made_from)
        for old, new in parts.renamed.items():
            self._weights[old] = _in_place_of(items[old], new, items[old].leaf, items[old].origins)
        self._taken.update(taken)
        self._added |= parts.added
        if isinstance(leaf, Fault):
            self._taken.add(key)
            self._faulty.setdefault(key, marked.key)
        elif parts.is_untargeted:
            self._untargeted.append(key)
        self.notices += [
            Notice(Code.INFERRED, guess, (self._dump.name,))
            for guess in dict.fromkeys(parts.guesses)
        ]

    def _is_quantized_by_its_config(self) -> bool:
        """A config that tells of quantized weights, where there are none, is trouble."""
        declarations = (self._declared_for(file)[0] for file in self._dump.files)
        declared = next((each for each in declarations if each.method), None)
        if declared and not (self._weights or self._dump.unreadable or declared.is_of_cache_only):
            raise TensorDiffError(
                f"{self._dump.name}: its config says {declared.method},"
                " but no tensor is so quantized"
            )
        return declared is not None

    def _check_targets(self) -> None:
        roles = {role_of(layer_of(item.key)) for item in self._weights.values()}
        plain = []
        for key, item in self._dump.items.items() if self._weights else ():
            is_matrix = isinstance(item.leaf, Tensor) and len(item.leaf.shape) == 2
            if not (is_matrix and key.endswith(".weight")) or key in self._taken:
                continue
            try:
                found = is_targeted(layer_of(key), self._declared_for(item.file)[1], roles)
            except FormatError as error:
                raise TensorDiffError(f"{item.file}: {error}") from None
            if found is Targeted.SURELY:
                cause = f"{layer_of(key)} is among its config's targets, but is not quantized"
                self._weights[key] = item._replace(leaf=Fault(cause))
                self._taken.add(key)
            elif found is Targeted.PERHAPS:
                plain.append(key)
        plain += self._tied_heads()
        self._doubt(self._undeclared_weights, "declares no quantization, so a loader would misread")
        self._doubt(plain, "seems to target these layers, which are neither quantized nor exempt")
        lost = self._lacking_scales()
        self._doubt(lost, "may need these scales, which the same layers of other blocks have")
        self._doubt(
            self._without_any_scale(), "has static activations, but no input_scale is saved for"
        )
        self._doubt(self._untargeted, "has targets that fit no layer, and none that fits these")

    def _lacking_scales(self) -> list[str]:
        """The layers without the scale of inputs that those of their role and scheme have."""
        alike: dict[tuple[str, str], list[str]] = {}
        for item in self._weights.values():
            if isinstance(item.leaf, Tensor) and item.leaf.grid and item.key.endswith(".weight"):
                kind = role_of(item.key), item.leaf.grid.name
                alike.setdefault(kind, []).append(item.key.removesuffix("weight") + "input_scale")
        held = self._dump.items.keys()
        scaled = (names for names in alike.values() if not held.isdisjoint(names))
        return [name for names in scaled for name in names if name not in held]

    def _without_any_scale(self) -> list[str]:
        """Only a doubt, since the file may be meant to quantize its weights alone."""
        if any(key.endswith("input_scale") for key in self._dump.items):
            return []
        return [
            item.key
            for item in self._weights.values()
            if isinstance(item.leaf, Tensor)
            and modelopt.has_static_activations(self._declared_for(item.file)[0])
        ]

    def _tied_heads(self) -> list[str]:
        """No tensor shows such a layer, and yet a loader looks for its codes."""
        is_saved = any("lm_head." in key for key in self._dump.items)
        return [
            "lm_head"
            for declared, targets in self._by_folder.values()
            if declared.method == COMPRESSED_TENSORS and targets.has_every_linear and not is_saved
            if declared.model.get("tie_word_embeddings") is True
            and "ForCausalLM" in str(declared.model["architectures"])
            and not targets.may_be_exempt("lm_head")
        ]

    def _doubt(self, keys: list[str], about_the_config: str) -> None:
        if keys:
            text = (
                f"its config {about_the_config}: {some(keys)}. Fix the config, or load the model"
                " to see whether it names them otherwise"
            )
            label = "the config may not fit the tensors"
            self.notices.append(
                Notice(Code.TARGETS_UNSURE, text, (self._dump.name,), tuple(keys), label)
            )


def _in_place_of(item: Item, key: str, leaf: Leaf, made_from: tuple[str, ...]) -> Item:
    inner = item.inner and key[len(item.key) - len(item.inner) :]
    return Item(key, leaf, item.file, inner, made_from=made_from)


def _decode(scheme: Scheme, parts: Parts) -> Tensor | None:
    if (weight := scheme.decode(parts)) is not None:
        parts.targets.refuse_if_exempt(parts.layer)
    return weight


def _attempt(scheme: str, decode: Callable[[], Tensor | None]) -> Tensor | Fault | None:
    try:
        return decode()
    except FormatError as error:
        return Fault(f"{scheme}: {error}")
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # A config or a shape that no writer makes fails in arbitrary ways.
        return Fault(f"{scheme}: its parts or its config are not valid ({cause_of(error)})")
