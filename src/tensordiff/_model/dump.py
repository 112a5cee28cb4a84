"""What a file or folder holds, once its readers have run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, TypeAlias

from tensordiff._base.records import NamedTuple, record
from tensordiff._outcome.codes import Code
from tensordiff._outcome.inventory import Inventory, Kind, Things
from tensordiff._outcome.notices import Notice
from tensordiff._tensor.source import Source
from tensordiff._tensor.tensor import Tensor

from .calls import Call


class Symbol(str):
    """An object known only by its description, such as `torch.float32` or an enum member."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Fault(NamedTuple):
    """Stands where something could not be read, so that it is reported and never dropped."""

    cause: str


class Annotated(NamedTuple):
    """An object's data, and the attributes that describe it: its class, a module's settings."""

    data: Any
    attributes: dict[Any, Any]
    label: str


# A list holds plain values only, and a dict is empty.
PlainValue: TypeAlias = (
    bool | int | float | complex | str | bytes | list[Any] | dict[Any, Any] | None
)
Leaf: TypeAlias = Tensor | Fault | PlainValue


class Transform(NamedTuple):
    """One thing that was done to an item on its way to the comparison."""

    kind: Literal[
        "rule",
        "ranks",
        "concat",
        "renamed",
        "inferred axes",
        "permuted",
        "known layout",
        "part",
        "required",
        "tied",
        "mask",
        "rescaled",
    ]
    text: str

    @property
    def changes_layout(self) -> bool:
        """A rule of the user's would replace this step, not follow it."""
        return self.kind not in ("ranks", "concat", "renamed", "tied", "mask")


class Item(NamedTuple):
    """One leaf, and where it came from."""

    key: str  # as the dump has it, before any renaming
    leaf: Leaf
    file: str | None
    inner: str = ""  # the key counted from the start of its file's contents
    owner: str | None = None  # for an attribute, the key of the object that it describes
    transforms: tuple[Transform, ...] = ()
    call: Call | None = None  # where a recording says which module it belongs to
    made_from: tuple[str, ...] = ()  # the keys as they were loaded, if it joins or decodes several

    @property
    def origins(self) -> tuple[str, ...]:
        """The keys of the inventory that are judged when this item is."""
        return self.made_from or (self.key,)

    @property
    def error(self) -> str | None:
        if isinstance(self.leaf, Fault):
            return f"{self.file or self.key}: {self.leaf.cause}"
        return None

    def after(self, transform: Transform, leaf: Leaf) -> Item:
        return self._replace(leaf=leaf, transforms=(*self.transforms, transform))


@record
class UnreadableFile:
    """A file of a folder that should hold tensors. Nobody knows their keys."""

    key: str  # its path from the dump's folder
    file: str
    cause: str
    covers: str  # the prefix that its keys would have had

    @property
    def item(self) -> Item:
        return Item(self.key, Fault(self.cause), self.file)


class Addition(Enum):
    """A tensor that a quantizer adds beside the weights, and that their source does not have."""

    SCALE = auto()  # of activations, or of the key-value cache
    ZERO_POINT = auto()  # of the same
    ZERO_BIAS = auto()
    SHAPE = auto()  # a constant for a node that it has added to a graph


class Holds(Enum):
    """What an input is, as far as that decides how it is paired."""

    TENSORS = auto()
    CURVES = auto()
    COMPLETIONS = auto()
    NODES = auto()  # as llama-eval-callback logs them


class Node(NamedTuple):
    """An operator of a graph that says how some of a file's tensors belong together."""

    operator: str
    inputs: Sequence[str]
    numbers: Mapping[str, int]  # its whole-number attributes


class Remarks(NamedTuple):
    """What a log or a table says beside its tensors."""

    text: str  # a log's other lines, or a table's titles and comments
    is_of_a_table: bool = False
    header: tuple[str, ...] = ()


class ReadFile(NamedTuple):
    """A file that has given items."""

    relative: str  # its path from the dump's folder
    format: str
    nodes: Sequence[Node] = ()
    source: Source | None = None  # where it is one file that names no other
    remarks: Remarks | None = None


class FilePrint(NamedTuple):
    """What a fingerprint keeps of a side file."""

    size: int
    digest: str
    document: Any = None  # of a JSON file or a chat template, with its long parts abridged


SideSource: TypeAlias = Source | FilePrint | None  # None for a file that cannot be opened


class Operation(NamedTuple):
    """A node of a graph, with what its exporter noted about where it came from."""

    operator: str
    name: str
    inputs: Sequence[str]
    output: str  # its first
    numbers: Mapping[str, int]  # its whole-number attributes
    notes: Mapping[str, str]


class Wiring(NamedTuple):
    """Which nodes of a graph use which of its tensors."""

    operations: Sequence[Operation]
    notes: Mapping[str, Mapping[str, str]]  # on values, by their names


class Program(NamedTuple):
    """The graph or code that a file holds beside its weights."""

    kind: str  # such as `ONNX graph`
    steps: Callable[[], Sequence[str]] | None  # its operators or lines; read only when asked for
    digest: str | None = None  # of the steps, where a fingerprint stands in for them
    wiring: Callable[[], Wiring] | None = None  # of an ONNX graph; read only when asked for


UNKNOWN_FORMAT = "unknown"  # of the source of a fingerprint that holds no metadata


class Packaging(NamedTuple):
    """How a dump was saved. What lies beside the weights is required only of like packaging."""

    weight_files: frozenset[str] = frozenset()  # by their paths; empty unless it is a folder
    formats: frozenset[str] = frozenset()
    is_known: bool = True  # a fingerprint of version 1 does not say what lay beside the weights

    def is_like(self, other: Packaging) -> bool:
        """Whether one is a copy of the other, and not an export in another layout."""
        return bool(self.weight_files & other.weight_files)


class ForeignWeights(NamedTuple):
    """A file or folder in a format that is recognised and not read. Only its bytes can pass."""

    kind: str
    sources: Mapping[str, Source]  # by their paths from it
    as_unreadable: UnreadableFile  # what it is unless the other side has the same bytes


class Link(NamedTuple):
    """What a value of a replay was overwritten with."""

    partner: str  # its key in the other run
    unexposed: int  # how many results went into it that the other run does not have
    fed: Tensor | Fault | None = None  # the partner in this value's layout, where that is another
    untouched: Tensor | Fault | None = None  # the value in a run in which nothing was overwritten


class Replay(NamedTuple):
    links: Mapping[str, Link]
    digest: str | None  # of the other run, where `fed` stands in for it


@dataclass(eq=False, repr=False)
class Dump:
    """One input: its items by key, and all that lies beside them."""

    name: str
    items: dict[str, Item] = field(default_factory=dict)
    unreadable: dict[str, UnreadableFile] = field(default_factory=dict)
    foreign: dict[str, ForeignWeights] = field(default_factory=dict)
    # The files that hold no tensors, by relative path; None for one that cannot be opened.
    side_files: dict[str, Source | None] = field(default_factory=dict)
    file_prints: dict[str, FilePrint] = field(default_factory=dict)
    programs: dict[str, Program] = field(default_factory=dict)  # by the prefix of their files' keys
    packaging: Packaging = field(default_factory=Packaging)
    notices: list[Notice] = field(default_factory=list)
    files: dict[str, ReadFile] = field(default_factory=dict)  # by the name that items give
    only_file: Source | None = None  # where a file was given, not a folder
    raw_globs: set[str] = field(default_factory=set)  # those of --raw that matched something
    ordered: bool = False  # the items are in the order in which they were made
    unordered_files: set[str] = field(default_factory=set)  # their writer chose the keys' order
    metadata: dict[str, str] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)  # what kind of container a key is
    roots: dict[str, Any] = field(default_factory=dict)  # each file's nested contents
    is_per_rank: bool = False  # --consolidate would join some of its files
    # After --consolidate: by key, each rank's copy; and what an export of the model would lack.
    replicas: dict[str, dict[str, Leaf]] = field(default_factory=dict)
    extras: dict[str, str] = field(default_factory=dict)
    additions: dict[str, Addition] = field(default_factory=dict)  # by key, after --dequantize
    replay: Replay | None = None
    # Of a torch recording: its model's commonest dtype under "", and the weights of any other.
    weight_types: Mapping[str, str] = field(default_factory=dict)
    # Of an engine's recording: by key, arithmetic that is coarser than the value's dtype shows.
    precisions: dict[str, str] = field(default_factory=dict)
    keeps_cache: bool = False  # the engine has a key-value cache, and does not return it
    holds: Holds = Holds.TENSORS
    # Raises if a remote file has changed. Local files are checked at every read.
    recheck: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self.inventory = Inventory(self.name)

    def copy(self) -> Dump:
        """For a stage to change, while this one stays as it is."""
        containers: dict[str, Any] = {
            name: value.copy()
            for name, value in vars(self).items()
            if isinstance(value, dict | list | set)
        }
        twin = replace(self, **containers)
        for kind, names in self.inventory.listed.items():
            twin.inventory.add(kind, names)
        twin.notices = [
            replace(each, settles=tuple(t._replace(inventory=twin.inventory) for t in each.settles))
            for each in self.notices
        ]
        return twin

    def things_in(self, items: Iterable[Item]) -> tuple[Things, Things]:
        """What these items of the dump stand for in its inventory, as keys and as results."""
        names = [key for item in items for key in item.origins]
        return Things(self.inventory, Kind.KEY, names), Things(self.inventory, Kind.RESULT, names)

    def left_out(self, code: Code, why: str, items: Sequence[Item]) -> Notice:
        """The notice that a stage owes for taking these items out."""
        return Notice(code, why, count=len(items), settles=self.things_in(items))

    @property
    def all_side_files(self) -> dict[str, SideSource]:
        return {**self.side_files, **self.file_prints}

    def files_of(self, format_name: str) -> set[str]:
        return {name for name, file in self.files.items() if file.format == format_name}

    @property
    def is_gguf(self) -> bool:
        return bool(self.files_of("GGUF"))

    @property
    def is_a_recording(self) -> bool:
        """Of version 2 or later, which says where each value was made."""
        return any(item.call for item in self.items.values())

    @property
    def is_empty(self) -> bool:
        return not (self.items or self.unreadable)

    @property
    def tensors(self) -> Iterator[Tensor]:
        return (item.leaf for item in self.items.values() if isinstance(item.leaf, Tensor))

    @property
    def tensor_elements(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


def origins_of(items: Iterable[Item]) -> tuple[str, ...]:
    return tuple(key for item in items for key in item.origins)
