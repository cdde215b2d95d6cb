"""Takes this rank's stripe of a row, and joins the ranks' stripes.

As in data parallelism, backward is that of the mean of the ranks' losses. So each collective here
has its true transpose as its backward. If all ranks compute one loss from a joined result, their
stripes get `cp` times their gradients, and the mean of the weights' gradients is one process's.
"""

from typing import Any

import torch
from torch import Tensor

from tpnorm.ops.checks import check_flags, check_integer
from tpnorm.parallel import comm, guard
from tpnorm.parallel.collectives import collective, pad_end
from tpnorm.parallel.group import Group, TPGroup, as_group, sequence_length


def own_stripe(whole: Tensor, cp: Group, dim: int) -> Tensor:
    """Return a copy of this rank's tokens along `dim`, whose size the ranks must divide."""
    by_rank = whole.unflatten(dim, (whole.shape[dim] // cp.size, cp.size))
    return by_rank.select(dim + 1, cp.rank).clone(memory_format=torch.contiguous_format)


def _in_row_order(stripes: Tensor, dim: int) -> Tensor:
    """Interleave `stripes[rank]`, each of which has its tokens along `dim`."""
    return stripes.movedim(0, dim + 1).flatten(dim, dim + 1)


def sum_over_stripes(x: Tensor, cp: Group) -> Tensor:
    """Return the sum of every rank's `x` on every rank, differentiably."""
    return collective(x, cp, 0, "sum", "sum")


def rows_in_mask(x: Tensor, seq_dim: int, offset: int, gap: int, cp: Group) -> tuple[int, int]:
    """Map the `offset` and `gap` of `x` in its stripe's dropout mask to those in the row's mask."""
    rows_of_a_position = x.numel() // max(x.shape[seq_dim] * x.shape[-1], 1) + gap
    position, sample = divmod(offset, max(rows_of_a_position, 1))
    offset = (position * cp.size + cp.rank) * rows_of_a_position + sample
    return offset, gap + (cp.size - 1) * rows_of_a_position


class _Scatter(torch.autograd.Function):
    """Takes a stripe. The whole gradient is the ranks' mean, as that of a weight is."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, cp: Group, dim: int) -> Tensor:
        ctx.cp, ctx.dim = cp, dim
        return own_stripe(whole, cp, dim)

    @staticmethod
    def backward(ctx: Any, dstripe: Any) -> tuple[Tensor | None, ...]:
        stripes = comm.all_gather(dstripe[None] / ctx.cp.size, ctx.cp).wait()
        return _in_row_order(stripes, ctx.dim), None, None


def scatter_context(x: Tensor, cp_group: TPGroup, *, pad: bool = False, seq_dim: int = 0) -> Tensor:
    """Whole `[s, ...]` -> this rank's `[s / cp, ...]`: every cp-th token, from the rank's number.

    `pad=True` appends zeros where the ranks do not divide s. `scatter_sequence` comes after this.
    """
    cp, length = as_group(cp_group, "cp_group"), sequence_length("x", x, seq_dim)
    check_flags(pad=pad)
    if cp.size == 1:
        return x
    if length % cp.size and not pad:
        raise ValueError(
            f"x has sequence length {length}, which is not divisible by the {cp.size} ranks of "
            "cp_group: pass pad=True"
        )
    guard.check_replicated("the whole x of scatter_context", x, cp)
    return _Scatter.apply(pad_end(x, seq_dim, cp.size), cp, seq_dim)


def gather_context(
    x: Tensor, cp_group: TPGroup, *, length: int | None = None, seq_dim: int = 0
) -> Tensor:
    """This rank's `[s / cp, ...]` -> whole `[s, ...]`, cut to `length` if given.

    If all ranks compute the same loss from the result, the weights get one process's gradients.
    """
    cp = as_group(cp_group, "cp_group")
    whole = sequence_length("x", x, seq_dim) * cp.size
    if length is not None:
        check_integer("length", length, 0)
        if length > whole:
            raise ValueError(f"length must be at most the gathered length {whole}, got {length}")
    if cp.size > 1:
        x = _in_row_order(collective(x[None], cp, 0, "gather", "reduce_scatter"), seq_dim)
    return x if length is None or length == whole else x.narrow(seq_dim, 0, length)
