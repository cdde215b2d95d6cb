"""Collectives without autograd. Under torch.compile they become functional collectives."""

import functools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, ReduceScatterOptions

from tpnorm.parallel.group import Group

T = TypeVar("T")
_functional = torch.ops._c10d_functional
# The two collectives of every layer call the group directly: torch.distributed's wrappers take more
# host time than the launch. torch 2.13 renamed the methods.
_RENAMED = hasattr(dist.ProcessGroup, "all_gather_single")
_GATHER = "all_gather_single" if _RENAMED else "_allgather_base"
_SCATTER = "reduce_scatter_single" if _RENAMED else "_reduce_scatter_base"


@functools.cache
def _options(method: str, background: bool) -> Any:
    options = AllgatherOptions() if method == _GATHER else ReduceScatterOptions()
    options.asyncOp = background
    return options


def _start(method: str, out: Tensor, x: Tensor, group: Group, background: bool) -> Any:
    if not x.numel():
        return None
    if x.is_complex():
        out, x = torch.view_as_real(out), torch.view_as_real(x)
    return getattr(group.process_group, method)(out, x, _options(method, background))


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
        first, *rest = x.shape
        out = x.new_empty([group.size * first, *rest])
        work = _start(_GATHER, out, x, group, background)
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
        first, *rest = x.shape
        out = x.new_empty([first // group.size, *rest])
        work = _start(_SCATTER, out, x, group, background)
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


def gather_objects(value: T, group: Group) -> list[T]:
    """Every rank's `value`, by pickling. Not for compiled code."""
    values = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(values, value, group.process_group)
    return values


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
