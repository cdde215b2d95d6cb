"""Collectives without autograd. Under torch.compile they become functional collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tpnorm.parallel.group import Group

# torch 2.13 renamed these two.
_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_SCATTER = "reduce_scatter_single" if _GATHER == "all_gather_single" else "reduce_scatter_tensor"
_functional = torch.ops._c10d_functional


class Pending:
    """A collective that may still be running."""

    def __init__(self, result: Tensor, work: Any = None, ranks: int = 1, dim: int = 0) -> None:
        self.result, self.work, self.ranks, self.dim = result, work, ranks, dim

    def wait(self) -> Tensor:
        result = self.result
        if self.ranks > 1 and torch.compiler.is_compiling():
            result = _functional.wait_tensor(result)
        elif self.work is not None:
            self.work.wait()
        return torch.cat(result.chunk(self.ranks), self.dim) if self.dim else result


def all_gather(x: Tensor, group: Group, dim: int = 0, background: bool = False) -> Pending:
    """Every rank's `x`, joined along `dim`."""
    if group.size == 1:
        return Pending(x)
    x, work = x.contiguous(), None
    if torch.compiler.is_compiling():
        out = _functional.all_gather_into_tensor(x, group.size, group.name)
    else:
        out = x.new_empty((group.size * x.shape[0], *x.shape[1:]))
        if x.numel():
            work = getattr(dist, _GATHER)(out, x, group=group.process_group, async_op=background)
    if dim and not x.shape[0]:
        return Pending(torch.cat([x] * group.size, dim))
    return Pending(out, work, group.size, dim)


def reduce_scatter(x: Tensor, group: Group, dim: int = 0, background: bool = False) -> Pending:
    """This rank's slice along `dim` of the sum of every rank's `x`."""
    if group.size == 1:
        return Pending(x)
    x = torch.cat(x.tensor_split(group.size, dim)) if dim else x.contiguous()
    work = None
    if torch.compiler.is_compiling():
        out = _functional.reduce_scatter_tensor(x, "sum", group.size, group.name)
    else:
        out = x.new_empty((x.shape[0] // group.size, *x.shape[1:]))
        if x.numel():
            work = getattr(dist, _SCATTER)(out, x, group=group.process_group, async_op=background)
    return Pending(out, work, group.size)


def all_reduce(x: Tensor, group: Group, background: bool = False) -> Pending:
    """The sum of every rank's `x`, which it may overwrite."""
    if group.size == 1:
        return Pending(x)
    x = x.contiguous()
    if torch.compiler.is_compiling():
        return Pending(_functional.all_reduce(x, "sum", group.name), None, group.size)
    return Pending(x, dist.all_reduce(x, group=group.process_group, async_op=background))


def broadcast(x: Tensor, group: Group) -> Tensor:
    """The first rank's `x`. It may overwrite the others'."""
    if group.size == 1:
        return x
    x = x.contiguous()
    if torch.compiler.is_compiling():
        return _functional.wait_tensor(_functional.broadcast(x, 0, group.name))
    dist.broadcast(x, group=group.process_group, group_src=0)
    return x


def exchange(pieces: Tensor, group: Group) -> Tensor:
    """All-to-all within runs of `len(pieces)` consecutive ranks, with no subgroup to create."""
    span = pieces.shape[0]
    splits = [int(rank // span == group.rank // span) for rank in range(group.size)]
    pieces = pieces.contiguous()
    if torch.compiler.is_compiling():
        out = _functional.all_to_all_single(pieces, splits, splits, group.name)
        return _functional.wait_tensor(out)
    out = torch.empty_like(pieces)
    dist.all_to_all_single(out, pieces, splits, splits, group=group.process_group)
    return out
