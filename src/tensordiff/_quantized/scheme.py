"""What a scheme is given, and what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensordiff._base.errors import FormatError
from tensordiff._model.dump import Addition, Item
from tensordiff._tensor.dtypes import Array
from tensordiff._tensor.tensor import Tensor

from .declared import Declared
from .layers import layer_of
from .settings import Settings
from .targets import Targets

_LARGEST_READ_AT_ONCE = 1 << 20


class Parts:
    """The tensors whose keys start alike. Those that a scheme takes leave the dump."""

    def __init__(
        self,
        items: Mapping[str, Item],
        stem: str,
        declared: Declared,
        targets: Targets,
        metadata: Mapping[str, str],
    ) -> None:
        self._items, self.stem, self.metadata = items, stem, metadata
        self.declared, self.targets, self.config = declared, targets, declared.settings
        self.layer = layer_of(stem)
        self.taken: list[str] = []
        self.guesses: list[str] = []  # what had to be assumed, for the report to say
        self.is_untargeted = False  # no group of the config is known to be this layer's
        # By whole keys: the weight's own, where the scheme's ending does not give it; the keys
        # that other tensors have in the source; and what the quantizer has added.
        self.key: str | None = None
        self.renamed: dict[str, str] = {}
        self.added: dict[str, Addition] = {}

    def value(self, ending: str) -> Any:
        """A number or a name that a pickle holds beside the tensors, or None."""
        item = self._items.get(self.stem + ending)
        if item is None:
            return None
        self.taken.append(item.key)
        return item.leaf

    def groups(self) -> list[Settings]:
        """The groups of the config that may be this layer's."""
        if groups := self.targets.groups_of(self.layer):
            return groups
        if not (groups := self.targets.idle_groups()):
            raise FormatError(f"{self.layer} is quantized, but is not among its config's targets")
        self.is_untargeted = True
        return groups

    def look_at(self, ending: str) -> Tensor | None:
        """As `get`, without taking it."""
        item = self._items.get(self.stem + ending)
        return item.leaf if item and isinstance(item.leaf, Tensor) else None

    def get(self, ending: str) -> Tensor | None:
        if (tensor := self.look_at(ending)) is not None:
            self.taken.append(self.stem + ending)
        return tensor

    def __getitem__(self, ending: str) -> Tensor:
        if (tensor := self.get(ending)) is None:
            raise FormatError(f"it lacks the tensor {self.stem}{ending}")
        return tensor

    def has(self, ending: str) -> bool:
        return self.stem + ending in self._items

    def has_beside(self, name: str) -> bool:
        """Whether the same module has that tensor."""
        return f"{self.stem.rpartition('.')[0]}.{name}" in self._items

    def take_all(self, start: str) -> None:
        self.taken += [key for key in self._items if key.startswith(self.stem + start)]

    def take_settings(self, start: str) -> None:
        below = (item for key, item in self._items.items() if key.startswith(self.stem + start))
        self.taken += [item.key for item in below if not isinstance(item.leaf, Tensor)]

    def expect(self, name: str, stated: Any, found: Any) -> None:
        """`stated` is None where the config does not say."""
        if stated is not None and stated != found:
            raise FormatError(f"its config says {name} = {stated}, but its tensors have {found}")


def small_values(tensor: Tensor) -> Array:
    """All of a tensor that only describes another."""
    if tensor.size > _LARGEST_READ_AT_ONCE:
        raise FormatError(
            f"a tensor that describes it has {tensor.size:,} elements, past the limit"
        )
    return tensor.values(0, tensor.size)


class Scheme(NamedTuple):
    name: str
    methods: tuple[str, ...]  # the values of `quant_method` that stand for it
    # A key with one of these endings marks a quantized weight. The rest of the key is its stem.
    markers: tuple[str, ...]
    # The weight; or None if these parts are not of this scheme after all.
    decode: Callable[[Parts], Tensor | None]
    ending: str = "weight"  # of the key that the weight gets, after its stem
