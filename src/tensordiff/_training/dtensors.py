"""Where each rank's piece of a DTensor lies in the whole."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tensordiff._base.errors import FormatError
from tensordiff._formats.torch.distributed import check_tiling
from tensordiff._tensor import views
from tensordiff._tensor.boxes import Shape
from tensordiff._tensor.tensor import Tensor

from .rebuild import Fields, below, check_ranks

_MOST_EMPTY_BLOCKS = 1 << 10  # more ranks than rows is usual for a small tensor
Piece = tuple[Shape, Tensor]  # with its first index
Runs = list[range]  # the indices along one axis that a rank holds, in its order


class _Cut(NamedTuple):
    """One axis of the mesh cuts one axis of the tensor."""

    mesh_axis: int
    axis: int
    blocks: int = 1  # `split_factor`: the axis is so many blocks, and each is cut by itself


def whole_dtensors(name: str, by_rank: dict[int, Fields]) -> dict[int, Tensor]:
    """The whole tensor from each set of replicas, under the first rank of the set."""
    first = next(iter(by_rank.values()))
    shape, mesh = tuple(first["size"]), _mesh_shape(below(first, "_spec/mesh"))
    cuts = _in_order(list(_cuts(name, first, len(mesh))), mesh)
    cutting = {cut.mesh_axis for cut in cuts}
    sets: dict[Shape, tuple[int, list[Piece]]] = {}
    seen = Counter[int]()  # a mesh of some of the ranks has a twin among the others
    for rank, fields in by_rank.items():
        place, local = fields["_spec/mesh/_coordinate_on_dim"], fields["_local_tensor"]
        number = sum(i * math.prod(mesh[axis + 1 :]) for axis, i in enumerate(place))
        seen[number] += 1
        held = [[range(extent)] for extent in shape]
        for cut in cuts:
            held[cut.axis] = _share(
                held[cut.axis], cut.blocks, mesh[cut.mesh_axis], place[cut.mesh_axis]
            )
        extents = tuple(sum(map(len, runs)) for runs in held)
        if local.shape != extents and (local.size or math.prod(extents)):
            raise FormatError(
                f"rank {rank}'s piece of {name} is not the size that its placement gives"
            )
        replica = tuple(i for mesh_axis, i in enumerate(place) if mesh_axis not in cutting)
        sets.setdefault((seen[number], *replica), (rank, []))[1].extend(_pieces(local, held))
    for twin in range(max(seen.values())):
        places = [number for number, count in seen.items() if count > twin]
        check_ranks(places, math.prod(mesh), f"the files of {name}")
    return {rank: mosaic(name, shape, pieces) for rank, pieces in sets.values()}


def mosaic(name: str, shape: Shape, pieces: list[Piece]) -> Tensor:
    filled = [(corner, piece) for corner, piece in pieces if piece.size]
    check_tiling(name, shape, filled)
    return views.Mosaic(shape, filled) if len(filled) > 1 else (filled or pieces)[0][1]


def _mesh_shape(mesh: Fields) -> list[int]:
    if isinstance(mesh.get("mesh"), Tensor):
        return list(mesh["mesh"].shape)
    extents = [leaf for key, leaf in mesh.items() if re.fullmatch(r"_layout/axes/\d+/shape", key)]
    return [math.prod(extent) for extent in extents] or list(mesh["_layout/shape"])


def _cuts(name: str, fields: Fields, mesh_axes: int) -> Iterator[_Cut]:
    listed = fields.get("_spec/placements")
    for number in range(mesh_axes):
        at = f"_spec/placements/{number}"
        kind = str(listed[number] if listed else fields.get(f"{at}/__class__") or fields[at])
        if kind.endswith("._StridedShard"):
            blocks = fields[f"{at}/split_factor"]
            if not 1 <= blocks <= max(fields["size"][fields[f"{at}/dim"]], _MOST_EMPTY_BLOCKS):
                raise FormatError(f"{name} has a split_factor of {blocks}")
            yield _Cut(number, fields[f"{at}/dim"], blocks)
        elif kind.endswith(".Shard"):
            yield _Cut(number, fields[f"{at}/dim"])
        elif "Replicate" not in kind:
            raise FormatError(
                f"{name} has the placement {kind.rpartition('.')[2]}, which cannot be joined"
            )


def _in_order(cuts: list[_Cut], mesh: list[int]) -> list[_Cut]:
    """FSDP cuts what tensor parallelism has left, and writes that as blocks of an earlier cut."""
    first, last = [], []
    for place, cut in enumerate(cuts):
        later = math.prod(mesh[c.mesh_axis] for c in cuts[place + 1 :] if c.axis == cut.axis)
        if cut.blocks == later > 1:
            last.append(cut._replace(blocks=1))
        else:
            first.append(cut)
    return first + last[::-1]


def _share(runs: Runs, blocks: int, ranks: int, rank: int) -> Runs:
    everything = range(sum(map(len, runs)))
    mine = [_chunk(_chunk(everything, blocks, block), ranks, rank) for block in range(blocks)]
    starts = list(itertools.accumulate(map(len, runs), initial=0))
    parts = (
        run[max(span.start - start, 0) : max(span.stop - start, 0)]
        for span in mine
        for run, start in zip(runs, starts, strict=False)
    )
    return [part for part in parts if part]


def _chunk(indices: range, count: int, number: int) -> range:
    """As `torch.chunk` cuts: the last ones may be short or empty."""
    length = -(-len(indices) // count)
    return indices[length * number : length * (number + 1)]


def _pieces(local: Tensor, held: list[Runs]) -> list[Piece]:
    if not local.size:
        return [((0,) * len(held), local)]
    pieces: list[Piece] = [((), local)]
    for axis, runs in enumerate(held):
        starts = list(itertools.accumulate(map(len, runs), initial=0))
        pieces = [
            (
                (*corner, run.start),
                views.narrow(piece, axis, at, at + len(run)) if runs[1:] else piece,
            )
            for corner, piece in pieces
            for run, at in zip(runs, starts, strict=False)
        ]
    return pieces
