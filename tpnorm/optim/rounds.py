"""Gives each stack of matrices to one of the ranks that hold it, and moves its pieces there.

The ranks that hold a weight form a grid, with one process group for each axis. The pieces travel to
their owner by one all-to-all along each axis, and the results return the same way. So no further
group is needed, and pipeline stages do not wait for each other. To bound the memory, the work is
divided into *rounds*, in each of which every rank has its share of whole matrices.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from tpnorm.optim.newton_schulz import cost
from tpnorm.optim.pieces import Shape, Stack
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group

ROUND_ELEMENTS = 2**27  # a rank's share of a round, unless a single matrix is larger


class Round:
    """Stacks on one grid of ranks. `owners` has the owner's rank in each group of the grid."""

    def __init__(self, groups: Sequence[Group], device: torch.device) -> None:
        self.groups, self.device = groups, device
        self.owners: dict[Stack, tuple[int, ...]] = {}

    def gather(
        self, piece_of: Callable[[Stack], Tensor], dtype: torch.dtype
    ) -> dict[Stack, Tensor]:
        """Return the whole stacks that this rank owns, given the way to this rank's pieces."""
        # Of several replicas, only those in line with the owner contribute.
        held = {
            stack: piece_of(stack)
            for stack, owner in self.owners.items()
            if all(c.dim or c.group.rank == o for c, o in zip(stack.cuts, owner, strict=True))
        }
        for axis, group in reversed(list(enumerate(self.groups))):
            if not (cut := [stack for stack in held if stack.cuts[axis].dim]):
                continue
            by_owner, ranks = self._by_owner(cut, axis), range(group.size)
            own = by_owner[group.rank]
            received = self._exchange(
                [[held.pop(stack) for stack in stacks] for stacks in by_owner],
                [[stack.cuts[axis].shapes[rank] for stack in own] for rank in ranks],
                group,
                dtype,
            )
            for stack, *pieces in zip(own, *received, strict=True):
                held[stack] = torch.cat(pieces, stack.cuts[axis].dim or 0)
            held = {stack: held[stack] for stack in self.owners if stack in held}
        return held

    def scatter(self, held: dict[Stack, Tensor], dtype: torch.dtype) -> dict[Stack, Tensor]:
        """Return this rank's piece of every stack, given the whole ones that it owns."""
        for axis, group in enumerate(self.groups):
            later = tuple(other.rank for other in self.groups[axis + 1 :])
            in_line = [stack for stack, owner in self.owners.items() if owner[axis + 1 :] == later]
            if not in_line:
                continue
            by_owner = self._by_owner(in_line, axis)
            shares = [_shares(held.pop(stack), stack, axis) for stack in by_owner[group.rank]]
            received = self._exchange(
                [[pieces[rank] for pieces in shares] for rank in range(group.size)],
                [[s.cuts[axis].shapes[group.rank] for s in stacks] for stacks in by_owner],
                group,
                dtype,
            )
            held = dict(zip(itertools.chain(*by_owner), itertools.chain(*received), strict=True))
        return held

    def _by_owner(self, stacks: Iterable[Stack], axis: int) -> list[list[Stack]]:
        """Return, for each rank along `axis`, those of `stacks` whose owner has that rank."""
        by_owner: list[list[Stack]] = [[] for _ in range(self.groups[axis].size)]
        for stack in stacks:
            by_owner[self.owners[stack][axis]].append(stack)
        return by_owner

    def _exchange(
        self, sent: list[list[Tensor]], shapes: list[list[Shape]], group: Group, dtype: torch.dtype
    ) -> list[list[Tensor]]:
        """Send a list of tensors to each rank, and return from each a list that has `shapes`."""
        sent_sizes = [sum(tensor.numel() for tensor in tensors) for tensors in sent]
        buffer = torch.empty(sum(sent_sizes), dtype=dtype, device=self.device)
        tensors = list(itertools.chain(*sent))
        for tensor, place in zip(tensors, buffer.split([t.numel() for t in tensors]), strict=False):
            place.view(tensor.shape).copy_(tensor)
        sizes = [[math.prod(shape) for shape in of_rank] for of_rank in shapes]
        buffer = comm.all_to_all(buffer, sent_sizes, [sum(of_rank) for of_rank in sizes], group)
        places = iter(buffer.split(list(itertools.chain(*sizes))))
        return [[next(places).view(shape) for shape in of_rank] for of_rank in shapes]


def _shares(tensor: Tensor, stack: Stack, axis: int) -> Sequence[Tensor]:
    """Return what each rank along `axis` gets of `tensor`."""
    _, dim, shapes = stack.cuts[axis]
    return tensor.split([shape[dim] for shape in shapes], dim) if dim else [tensor] * len(shapes)


def plan_rounds(stacks: Iterable[Stack]) -> list[Round]:
    """Return the rounds of one step. All ranks of a grid arrive at the same ones."""
    by_grid: dict[tuple[object, ...], list[Stack]] = {}
    for stack in stacks:
        grid = (stack.parameter.device, *(cut.group.name for cut in stack.cuts))
        by_grid.setdefault(grid, []).append(stack)
    return [one for on_grid in by_grid.values() for one in _rounds_of_grid(on_grid)]


def _rounds_of_grid(stacks: list[Stack]) -> list[Round]:
    """Give the stacks, the dearest first, each to the rank that has the least work so far."""
    groups = [cut.group for cut in stacks[0].cuts]
    # A rank gets the results of all its replicas, so each of those takes a smaller share.
    replicas = max(math.prod(c.group.size for c in stack.cuts if not c.dim) for stack in stacks)
    loads = [(0, owner) for owner in itertools.product(*(range(group.size) for group in groups))]
    filled = {owner: (0, 0) for _, owner in loads}  # its latest round, and its elements in that
    rounds: list[Round] = []
    for stack in sorted(stacks, key=lambda stack: (-cost(*stack.shape), stack.shape)):
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + cost(*stack.shape), owner))
        (index, elements), more = filled[owner], math.prod(stack.shape)
        if elements and (elements + more) * replicas > ROUND_ELEMENTS:
            index, elements = index + 1, 0
        filled[owner] = index, elements + more
        if index == len(rounds):
            rounds.append(Round(groups, stack.parameter.device))
        rounds[index].owners[stack] = owner
    return rounds
