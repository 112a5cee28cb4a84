"""What a reader for another format needs. docs/plugins.md shows one."""

from ._core.dump import Fault
from ._core.errors import FormatError, require
from ._core.source import Source
from ._core.tensor import StoredTensor, Tensor
from ._readers.base import Contents, Reader

__all__ = [
    "Contents",
    "Fault",
    "FormatError",
    "Reader",
    "Source",
    "StoredTensor",
    "Tensor",
    "require",
]
