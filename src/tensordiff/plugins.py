"""What a reader for another format needs. docs/plugins.md shows one."""

from ._base.errors import FormatError, require
from ._formats.interface import Contents, Folder, FolderReader, Reader
from ._model.dump import Fault
from ._tensor.source import Source
from ._tensor.tensor import StoredTensor, Tensor
from ._tensor.views import BoxedTensor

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
