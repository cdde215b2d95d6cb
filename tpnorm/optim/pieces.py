"""Where the logical matrices of a weight lie, in this rank's shard and in those of its peers.

A weight is cut over several process groups in turn: the tensor-parallel one, and then FSDP2's. Each
rank is left with a *piece* of each logical matrix, such as q, k or v. Its rows may alternate with
those of the other matrices in the stored order, so a few strided views reach them.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor

from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import as_slices
from tpnorm.torch_internals import unwrap

Shape = tuple[int, int, int]  # a count of matrices, and the rows and columns of each


class Weight(NamedTuple):
    """A parameter that Muon takes. Its layout has two dimensions, or three with experts first."""

    name: str
    layout: Layout
    group: Group  # the tensor-parallel one
    parts: tuple[int, ...]  # the rows of each logical matrix
    replicas: tuple[Group, ...] = ()  # further groups whose ranks have the same gradient


class Cut(NamedTuple):
    """How the ranks of one group divide a stack of matrices."""

    group: Group
    dim: int | None  # 1 for rows, 2 for columns, and None if each rank has all of it
    shapes: list[Shape]  # of each rank's share


class _Runs(NamedTuple):
    """`repeats` runs of `length` rows, which start at `first` and then every `stride` rows."""

    first: int
    repeats: int
    length: int
    stride: int


@dataclass(eq=False)
class Stack:
    """Matrices that one rank orthogonalises together: one logical matrix, or that of some experts.

    Attributes:
        shape: that of the whole matrices.
        cuts: what leaves this rank with its piece, in the order in which they cut.
        experts: which of this rank's experts they belong to. A dense weight counts as one.
    """

    parameter: Tensor
    shape: Shape
    cuts: list[Cut]
    experts: slice
    local_shape: Shape  # of the parameter's shard, with the dimensions of its rows as one
    runs: Sequence[_Runs]

    @property
    def piece_shape(self) -> Shape:
        return self.cuts[-1].shapes[self.cuts[-1].group.rank] if self.cuts else self.shape

    def matching_views(self, piece: Tensor, *shards: Tensor) -> Iterator[list[Tensor]]:
        """Yield views of the same elements in `piece`, and in `shards` shaped as the weight."""
        if not piece.numel():
            return
        matrices, done = [shard.view(self.local_shape)[self.experts] for shard in shards], 0
        for first, count, length, stride in self.runs:
            of_piece = piece.narrow(1, done, count * length).unflatten(1, (count, length))
            of_shards = [m[:, first:].unfold(1, length, stride)[:, :count].mT for m in matrices]
            yield [of_piece, *of_shards]
            done += count * length


def stacks_of(parameter: Tensor, weight: Weight, most_elements: int) -> Iterator[Stack]:
    """Yield the stacks of which this rank has a piece, even an empty one.

    Experts are stacked up to `most_elements`, but so that there is a stack for each rank.
    """
    layout = weight.layout
    has_experts = len(layout.shape) == 3
    box = [range(size) for size in layout.stored_shape]
    # Each group, its `Cut.dim`, and each of its ranks' boxes.
    divisions: list[tuple[Group, int | None, list[list[range]]]] = []
    for group, dim in _splits(parameter, weight):
        boxes = [_chunk(box, dim, group.size, rank) for rank in range(group.size)]
        box = boxes[group.rank]
        if dim is None:
            divisions.append((group, None, boxes))
        elif not (has_experts and dim == 0):  # ranks with different experts have nothing to share
            divisions.append((group, 2 if dim == len(box) - 1 else 1, boxes))
    _check_shard(parameter, weight, box)

    experts, columns = len(box[0]) if has_experts else 1, layout.shape[-1]
    row_dims = slice(has_experts, -1)
    local_shape = (experts, math.prod(map(len, box[row_dims])), len(box[-1]))
    stored = (
        weight.parts,
        layout.packing.blocks if layout.packing else 1,
        layout.stored_shape[row_dims],
    )
    ranks = math.prod(group.size for group, _, _ in divisions)
    for part, rows in enumerate(weight.parts):
        runs_in = functools.partial(_runs_of, part, *stored)
        step = max(1, min(experts // ranks, most_elements // (rows * columns)))
        for first in range(0, experts, step):
            count = min(step, experts - first)
            cuts = [
                Cut(group, dim, [(count, _rows(runs_in(*b[row_dims])), len(b[-1])) for b in boxes])
                for group, dim, boxes in divisions
            ]
            own = slice(first, first + count)
            shape = (count, rows, columns)
            yield Stack(parameter, shape, cuts, own, local_shape, runs_in(*box[row_dims]))


def _splits(parameter: Tensor, weight: Weight) -> list[tuple[Group, int | None]]:
    """Return each group of ranks that hold the weight, and the stored dimension that it cuts."""
    splits = []
    if weight.group.mesh is None or not isinstance(parameter, DTensor):
        splits.append((weight.group, weight.layout.dim))
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        for axis in reversed(range(mesh.ndim)):  # tensor parallelism is last, and cuts first
            dim = getattr(parameter.placements[axis], "dim", None)
            splits.append((Group(mesh.get_group(axis)), dim))
    splits += [(group, None) for group in weight.replicas]
    return [(group, dim) for group, dim in splits if group.size > 1]


def _chunk(box: list[range], dim: int | None, ranks: int, rank: int) -> list[range]:
    """Return the part of `box` that a cut along `dim` leaves to one of `ranks` ranks."""
    if dim is None:
        return box
    part = chunk_range(len(box[dim]), ranks, rank)
    return [*box[:dim], box[dim][part.start : part.stop], *box[dim + 1 :]]


def _check_shard(parameter: Tensor, weight: Weight, box: list[range]) -> None:
    local, expected = unwrap(parameter), tuple(map(len, box))
    # FSDP2 gives its part of a shard with no columns no rows either.
    if local.shape != expected and (local.numel() or math.prod(expected)):
        raise ValueError(
            f"{weight.name} has shape {tuple(local.shape)} on this rank, where Muon expects "
            f"{expected}: it is split in a way that tpnorm does not know, so name it in `adamw`"
        )


@functools.cache
def _runs_of(
    part: int, parts: tuple[int, ...], blocks: int, row_shape: tuple[int, ...], *box: range
) -> tuple[_Runs, ...]:
    """Return the rows of `box` that belong to matrix `part`, under `Packing(parts, blocks)`."""
    of_block = np.repeat(np.arange(len(parts)), [rows // blocks for rows in parts])
    labels = np.tile(of_block, blocks).reshape(row_shape)[as_slices(list(box))]
    runs: list[_Runs] = []
    row = 0
    for label, run in itertools.groupby(labels.ravel().tolist()):
        length = len(list(run))
        if label == part:
            last = runs[-1] if runs and runs[-1].length == length else None
            if last and (last.repeats == 1 or row == last.first + last.repeats * last.stride):
                stride = (row - last.first) // last.repeats
                runs[-1] = last._replace(repeats=last.repeats + 1, stride=stride)
            else:
                runs.append(_Runs(first=row, repeats=1, length=length, stride=length))
        row += length
    return tuple(runs)


def _rows(runs: Sequence[_Runs]) -> int:
    return sum(run.repeats * run.length for run in runs)
