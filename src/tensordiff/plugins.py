"""What a reader for another format needs. docs/plugins.md shows one."""

from ._core.dump import Fault
from ._core.errors import FormatError, require
from ._core.source import Source
from ._core.tensor import StoredTensor, Tensor
from ._core.views import BoxedTensor
from ._formats.interface import Contents, Folder, FolderReader, Reader

__all__ = [
    "BoxedTensor",
    "Contents",
    "Fault",
    "Folder",
    "FolderReader",
    "FormatError",
    "Reader",
    "Source",
    "StoredTensor",
    "Tensor",
    "require",
]
