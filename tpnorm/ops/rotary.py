"""From packed QKV to rotated heads, differentiably, on Triton or in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from tpnorm.ops.backend import compute_dtype, kernel_module, quick_apply, refuse_double_backward


def _rotated(x: Tensor, frequencies: Tensor | None, positions: Tensor | None, sign: int) -> Tensor:
    """RoPE on `[batch, heads, sequence, head_dim]`."""
    if frequencies is None:
        return x
    if positions is None:
        positions = torch.arange(x.shape[2], device=x.device)[None]
    dtype = compute_dtype(x.dtype)
    angle = positions[:, None, :, None].to(dtype) * frequencies.to(dtype)
    cos, sin = angle.cos(), angle.sin() * sign
    a, b = x.to(dtype).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _move_heads_torch(
    packed: Tensor,
    heads: list[Tensor],
    frequencies: Tensor | None,
    positions: Tensor | None,
    seq_dim: int,
    reverse: bool,
) -> None:
    groups = heads[1].shape[1] if len(heads) > 1 else 1
    pattern = f"{'b s' if seq_dim else 's b'} (g slot d) -> b g slot s d"
    slots = rearrange(packed, pattern, g=groups, d=heads[0].shape[3])
    views = slots.split([head.shape[1] // groups for head in heads], 2)
    for index, (view, head) in enumerate(zip(views, heads, strict=True)):
        turn = frequencies if index < 2 else None
        if reverse:
            view.copy_(_rotated(head, turn, positions, -1).reshape(view.shape))
        else:
            head.copy_(_rotated(view.flatten(1, 2), turn, positions, 1))


def _allocate_heads(packed: Tensor, counts: Sequence[int], seq_dim: int) -> list[Tensor]:
    """`[b, heads, s, d]`, laid out like the tokens so that attention's output needs no copy."""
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


def _allocate_packed(heads: Sequence[Tensor], seq_dim: int) -> Tensor:
    batch, _, length, dim = heads[0].shape
    width = sum([head.shape[1] for head in heads]) * dim
    return heads[0].new_empty((batch, length, width) if seq_dim else (length, batch, width))


def _move_heads(triton: bool, packed: Tensor, *args: Any) -> None:
    if packed.numel():
        (kernel_module("rotary").move_heads if triton else _move_heads_torch)(packed, *args)


def _split(
    packed: Tensor,
    frequencies: Tensor | None,
    positions: Tensor | None,
    counts: Sequence[int],
    seq_dim: int,
    triton: bool,
) -> list[Tensor]:
    heads = _allocate_heads(packed, counts, seq_dim)
    _move_heads(triton, packed.contiguous(), heads, frequencies, positions, seq_dim, False)
    return heads


def _join(
    heads: list[Tensor],
    frequencies: Tensor | None,
    positions: Tensor | None,
    seq_dim: int,
    triton: bool,
) -> Tensor:
    packed = _allocate_packed(heads, seq_dim)
    _move_heads(triton, packed, heads, frequencies, positions, seq_dim, True)
    return packed


_split_op = torch.library.custom_op("tpnorm::split_heads", _split, mutates_args=())
_split_op.register_fake(lambda packed, f, p, counts, dim, t: _allocate_heads(packed, counts, dim))
_join_op = torch.library.custom_op("tpnorm::join_heads", _join, mutates_args=())
_join_op.register_fake(lambda heads, f, p, dim, t: _allocate_packed(heads, dim))


class SplitHeads(torch.autograd.Function):
    """Packed `[s, b, width]` (`[b, s, width]` with seq_dim 1) -> `[b, count, s, d]` for each count.

    `counts` are the numbers of query, key and value heads, or one number for a lone tensor. All
    but the values are rotated by `frequencies[d / 2]` at the contiguous `positions[b, s]`.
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
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(frequencies, positions)
        ctx.options = seq_dim, triton
        split = torch.ops.tpnorm.split_heads if torch.compiler.is_compiling() else _split
        return tuple(split(packed, frequencies, positions, counts, seq_dim, triton))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("tpnorm's attention")
        frequencies, positions = ctx.saved_tensors
        join = torch.ops.tpnorm.join_heads if torch.compiler.is_compiling() else _join
        grad = join(list(upstream), frequencies, positions, *ctx.options)
        return grad, None, None, None, None, None


split_heads = quick_apply(SplitHeads)
