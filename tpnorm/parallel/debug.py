"""Checks across ranks, on with TPNORM_DEBUG=1. Each costs collectives and waits for the device."""

import os

import torch
from torch import Tensor

from tpnorm.parallel import comm
from tpnorm.parallel.group import Group

_DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
_MAX_DIMS = 8


def enabled(group: Group) -> bool:
    if group.size == 1 or torch.compiler.is_compiling():
        return False
    return os.environ.get("TPNORM_DEBUG", "0") not in ("", "0")


def gather_integers(values: list[int], group: Group, device: torch.device) -> list[list[int]]:
    """Every rank's `values`."""
    return comm.all_gather(torch.tensor([values], device=device), group).wait().tolist()


def check_equal_shards(name: str, x: Tensor, group: Group) -> None:
    """Raise on every rank unless all have the same shape and dtype."""
    if not enabled(group):
        return
    padded = [*x.shape, *[-1] * _MAX_DIMS][:_MAX_DIMS]
    found = gather_integers([_DTYPES.index(x.dtype), *padded], group, x.device)
    if any(row != found[0] for row in found):
        ranks = ", ".join(
            f"rank {rank} has {tuple(size for size in row[1:] if size >= 0)} {_DTYPES[row[0]]}"
            for rank, row in enumerate(found)
        )
        raise ValueError(f"{name} needs equal shards on every rank, but {ranks}")


def check_replicated(name: str, x: Tensor, group: Group) -> None:
    """Raise on every rank unless all have the same bits."""
    if not enabled(group):
        return
    check_equal_shards(name, x, group)
    mine = x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    differs = not torch.equal(mine, comm.broadcast(mine.clone(), group))
    found = gather_integers([int(differs)], group, x.device)
    if ranks := [rank for rank, (flag,) in enumerate(found) if flag]:
        raise ValueError(
            f"{name} must be the same on every rank, but ranks {ranks} have drifted from rank 0"
        )
