"""Allocation and autograd for splitting and rotating heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.ops.backend import kernel_module, refuse_double_backward, without_grads_after
from tpnorm.ops.operators import as_operator
from tpnorm.ops.rotary import reference


def allocate_heads(packed: Tensor, counts: Sequence[int], seq_dim: int, *_: Any) -> list[Tensor]:
    """Allocate `[b, heads, s, d]`s in the tokens' order, so attention's output needs no copy."""
    outer, inner, width = packed.shape
    dim = width // sum(counts)
    heads = []
    for count in counts:
        row = count * dim
        if seq_dim:
            size, stride = (outer, count, inner, dim), (inner * row, dim, row, 1)
        else:
            size, stride = (inner, count, outer, dim), (row, dim, inner * row, 1)
        heads.append(packed.new_empty_strided(size, stride))
    return heads


def allocate_packed(heads: Sequence[Tensor], seq_dim: int) -> Tensor:
    """Allocate the packed tensor that would split into `heads`."""
    batch, _, length, dim = heads[0].shape
    width = sum([head.shape[1] for head in heads]) * dim
    return heads[0].new_empty((batch, length, width) if seq_dim else (length, batch, width))


def forward(
    packed: Tensor,
    frequencies: Tensor | None,
    positions: Tensor | None,
    counts: Sequence[int],
    seq_dim: int,
    triton: bool,
    factor: float,
) -> list[Tensor]:
    heads = allocate_heads(packed, counts, seq_dim)
    if packed.numel():
        path = kernel_module("rotary") if triton else reference
        path.forward(packed.contiguous(), frequencies, positions, factor, seq_dim, heads)
    return heads


def backward(
    dheads: list[Tensor],
    frequencies: Tensor | None,
    positions: Tensor | None,
    seq_dim: int,
    triton: bool,
    factor: float,
) -> Tensor:
    dpacked = allocate_packed(dheads, seq_dim)
    if dpacked.numel():
        path = kernel_module("rotary") if triton else reference
        path.backward(dheads, frequencies, positions, factor, seq_dim, dpacked)
    return dpacked


class SplitHeads(torch.autograd.Function):
    """Splits `packed[s, b, width]` (`[b, s, width]` with seq_dim 1) into `[b, count, s, d]`s.

    `counts` are the numbers of query, key and value heads, or one number for a lone tensor. The
    first `2 * len(frequencies)` features of each query and key head are rotated for the contiguous
    `positions[b, s]`, and multiplied by `factor`. The other features, and the values, are copied.
    """

    @staticmethod
    def forward(
        ctx: Any,
        packed: Tensor,
        frequencies: Tensor | None,
        positions: Tensor | None,
        counts: Sequence[int],
        seq_dim: int,
        triton: bool,
        factor: float,
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(frequencies, positions)
        ctx.options = seq_dim, triton, factor
        return tuple(forward(packed, frequencies, positions, counts, seq_dim, triton, factor))

    @staticmethod
    def backward(ctx: Any, *dheads: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("tpnorm's attention")
        return without_grads_after([backward(list(dheads), *ctx.saved_tensors, *ctx.options)], ctx)


# Compiled code runs `forward` and `backward` as custom operators.


def _save_for_op(ctx: Any, *arguments: Any) -> None:
    _packed, frequencies, positions, _counts, *ctx.options, _heads = arguments
    ctx.save_for_backward(frequencies, positions)


_backward_op = as_operator(
    "join_heads",
    backward,
    lambda dheads, frequencies, positions, seq_dim, *_: allocate_packed(dheads, seq_dim),
)
apply_compiled = as_operator(
    "split_heads",
    forward,
    lambda packed, frequencies, positions, *others: allocate_heads(packed, *others),
    _save_for_op,
    lambda ctx, needs_grad, dheads: [_backward_op(dheads, *ctx.saved_tensors, *ctx.options)],
)
