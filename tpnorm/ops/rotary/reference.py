"""Splitting and rotating heads in plain PyTorch, with the signatures and results of the kernel."""

from collections.abc import Sequence

import torch
from einops import rearrange
from torch import Tensor

from tpnorm.ops.backend import compute_dtype


def rotated(
    x: Tensor, frequencies: Tensor | None, positions: Tensor | None, factor: float, sign: int
) -> Tensor:
    """Apply RoPE to `x[batch, heads, sequence, head_dim]`, or its transpose if `sign` is -1."""
    if frequencies is None:
        return x
    if positions is None:
        positions = torch.arange(x.shape[2], device=x.device)[None]
    dtype = compute_dtype(x.dtype)
    angle = rearrange(positions, "b s -> b 1 s 1").to(dtype) * frequencies.to(dtype)
    cos, sin = angle.cos() * factor, angle.sin() * (sign * factor)
    half = len(frequencies)
    a, b, rest = x.to(dtype).split([half, half, x.shape[3] - 2 * half], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def views_by_group(packed: Tensor, heads: Sequence[Tensor], seq_dim: int) -> Sequence[Tensor]:
    """Return a view of `packed` for each of `heads`, as `[b, KV group, head in group, s, d]`."""
    groups = heads[1].shape[1] if len(heads) > 1 else 1
    pattern = f"{'b s' if seq_dim else 's b'} (g slot d) -> b g slot s d"
    slots = rearrange(packed, pattern, g=groups, d=heads[0].shape[3])
    return slots.split([head.shape[1] // groups for head in heads], 2)


def forward(
    packed: Tensor,
    frequencies: Tensor | None,
    positions: Tensor | None,
    factor: float,
    seq_dim: int,
    heads: list[Tensor],
) -> None:
    for name, view, head in zip("qkv", views_by_group(packed, heads, seq_dim), heads, strict=False):
        unrotated = rearrange(view, "b g slot s d -> b (g slot) s d")
        head.copy_(
            unrotated if name == "v" else rotated(unrotated, frequencies, positions, factor, 1)
        )


def backward(
    dheads: list[Tensor],
    frequencies: Tensor | None,
    positions: Tensor | None,
    factor: float,
    seq_dim: int,
    dpacked: Tensor,
) -> None:
    for name, view, dhead in zip(
        "qkv", views_by_group(dpacked, dheads, seq_dim), dheads, strict=False
    ):
        unrotated = dhead if name == "v" else rotated(dhead, frequencies, positions, factor, -1)
        view.copy_(unrotated.reshape(view.shape))
