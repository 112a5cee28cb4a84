"""--raw: the types of files and arrays that do not state their own."""

from __future__ import annotations

from collections.abc import Sequence

from tensordiff._base import keys
from tensordiff._base.errors import FormatError, TensorDiffError
from tensordiff._formats import raw
from tensordiff._model.dump import Dump, Fault
from tensordiff._options.options import Selecting
from tensordiff._outcome.notices import Staged
from tensordiff._tensor import dtypes
from tensordiff._tensor.tensor import Tensor


class RawRules:
    def __init__(self, texts: Sequence[str]) -> None:
        self._rules = [self._parse(text) for text in texts]
        self.globs = [glob for glob, _ in self._rules]
        self.used: set[str] = set()

    @staticmethod
    def _parse(text: str) -> tuple[str, str]:
        glob, _, dtype = text.rpartition("=") if "=" in text else (text, "", raw.BYTES)
        if dtype != raw.BYTES:
            try:
                dtypes.named(dtype)
            except TensorDiffError as error:
                raise TensorDiffError(f"--raw {text}: {error}") from None
        return glob, dtype

    def dtype_for(self, *names: str) -> str | None:
        """By the last rule that matches one of the names."""
        for glob, dtype in reversed(self._rules):
            if any(keys.matches(glob, name) for name in names):
                self.used.add(glob)
                return dtype
        return None


def type_untyped_arrays(dump: Dump, options: Selecting) -> Staged[Dump]:
    if not options.raw:
        return Staged(dump)
    rules = RawRules(options.raw)
    for key, item in dump.items.items():
        if not (item.file and isinstance(item.leaf, Tensor) and raw.is_untyped(item.leaf)):
            continue
        dtype = rules.dtype_for(key, dump.files[item.file].relative, item.file)
        if dtype is not None and dtype != raw.BYTES:
            try:
                dump.items[key] = item._replace(leaf=raw.with_type(item.leaf, dtype))
            except FormatError as error:
                dump.items[key] = item._replace(leaf=Fault(str(error)))
    dump.raw_globs |= rules.used
    return Staged(dump)
