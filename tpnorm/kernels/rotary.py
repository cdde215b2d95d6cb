"""Splits packed QKV into heads and applies RoPE on the way, or does the reverse for gradients.

    [a | b | rest] -> [a cos - b sin | b cos + a sin | rest],   angle = position * frequency

a and b are paired as by transformers' `rotate_half`. cos and sin are multiplied by `factor`.

A packed row is, for each KV group, its query heads, then its key head and its value head. The
split tensors are [batch, heads, sequence, head_dim] with any strides.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tpnorm.kernels import tiles
from tpnorm.kernels.launch import Config, head_strides, launch


@triton.jit
def tokens_from(
    top: tl.tensor, batch: tl.int32, length: tl.int32, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the packed rows from `top` on, their sequences and places, and which ones exist."""
    row = top + tl.arange(0, C.rows)[:, None]
    sample, s = (row // length, row % length) if C.batch_first else (row % batch, row // batch)
    return row.to(tl.int64), sample.to(tl.int64), s.to(tl.int64), row < batch * length


@triton.jit
def angles(
    FREQUENCIES: tl.tensor, POSITIONS: tl.tensor, sample: tl.tensor, s: tl.tensor,
    length: tl.int32, live: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return each token's angle for each pair of features, and 0 in the lanes past those."""
    lane = tl.arange(0, C.block)[None, :]
    position = s if POSITIONS is None else tl.load(POSITIONS + sample * length + s, live, 0)
    return position.to(tl.float32) * tl.load(FREQUENCIES + lane, lane < C.half, 0.0)


@triton.jit
def _copy_halves(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, half: tl.constexpr, C: tl.constexpr
) -> None:
    mask = live & (tl.arange(0, C.block)[None, :] < half)
    a, b = tl.load(source, mask), tl.load(source + half, mask)
    tl.store(target, a, mask)
    tl.store(target + half, b, mask)


@triton.jit
def _move_head(
    packed: tl.tensor, split: tl.tensor, cos: tl.tensor, sin: tl.tensor, live: tl.tensor,
    rotate: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    source, target = (split, packed) if C.reverse else (packed, split)
    if rotate:
        mask = live & (tl.arange(0, C.block)[None, :] < C.half)
        a, b = tl.load(source, mask).to(tl.float32), tl.load(source + C.half, mask).to(tl.float32)
        tl.store(target, a * cos - b * sin, mask)
        tl.store(target + C.half, b * cos + a * sin, mask)
    else:
        _copy_halves(source, target, live, C.half, C)
    if C.half_of_rest > 0:
        _copy_halves(source + 2 * C.half, target + 2 * C.half, live, C.half_of_rest, C)


@triton.jit
def rotary_kernel(
    PACKED: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, FREQUENCIES: tl.tensor,
    POSITIONS: tl.tensor,
    q_batch: tl.int64, q_head: tl.int64, q_seq: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_seq: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_seq: tl.int64,
    batch: tl.int32, length: tl.int32, factor: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) % C.groups
    row, b, s, live = tokens_from(tl.program_id(0) // C.groups * C.rows, batch, length, C)
    lane = tl.arange(0, C.block)[None, :]
    rotate: tl.constexpr = FREQUENCIES is not None
    cos, sin = 1.0, 0.0
    if rotate:
        angle = angles(FREQUENCIES, POSITIONS, b, s, length, live, C)
        cos, sin = tl.cos(angle) * factor, tl.sin(angle) * (-factor if C.reverse else factor)

    dim: tl.constexpr = 2 * (C.half + C.half_of_rest)
    packed = PACKED + (row * C.groups + group) * (C.slots * dim) + lane
    q = Q + b * q_batch + s * q_seq + group * C.queries * q_head + lane
    for head in tl.range(C.queries, num_stages=C.stages):
        _move_head(packed + head * dim, q + head * q_head, cos, sin, live, rotate, C)
    if K is not None:
        k = K + b * k_batch + s * k_seq + group * k_head + lane
        v = V + b * v_batch + s * v_seq + group * v_head + lane
        _move_head(packed + C.queries * dim, k, cos, sin, live, rotate, C)
        _move_head(packed + (C.queries + 1) * dim, v, cos, sin, live, False, C)


@functools.cache
def _config(
    dim: int, half: int, groups: int, queries: int, slots: int, seq_dim: int, reverse: bool
) -> Config:
    return Config(
        rotary_kernel,
        tiles.rotary(dim),
        half=half,
        half_of_rest=dim // 2 - half,
        groups=groups,
        queries=queries,
        slots=slots,
        batch_first=seq_dim == 1,
        reverse=reverse,
    )


def _move_heads(
    packed: Tensor,
    heads: list[Tensor],
    frequencies: Tensor | None,
    positions: Tensor | None,
    factor: float,
    seq_dim: int,
    reverse: bool,
) -> None:
    """Copy and rotate from `packed` to `heads`, or with `reverse` from `heads` to `packed`."""
    heads = [head if head.stride(3) == 1 else head.contiguous() for head in heads]
    batch, count, length, dim = heads[0].shape
    groups = heads[1].shape[1] if len(heads) > 1 else 1
    queries = count // groups
    half = dim // 2 if frequencies is None else frequencies.shape[0]
    config = _config(dim, half, groups, queries, queries + len(heads) - 1, seq_dim, reverse)
    strides = head_strides(heads)
    absent = 3 - len(heads)
    tensors = (packed, *heads, *[None] * absent, frequencies, positions)
    programs = tiles.ceil_div(batch * length, config.rows) * groups
    strides += [0] * (3 * absent)
    launch(config, programs, packed.get_device(), tensors, strides, (batch, length, factor))


def forward(
    packed: Tensor,
    frequencies: Tensor | None,
    positions: Tensor | None,
    factor: float,
    seq_dim: int,
    heads: list[Tensor],
) -> None:
    """Fill `heads` (q, k and v, or q alone) from the contiguous `packed`."""
    _move_heads(packed, heads, frequencies, positions, factor, seq_dim, reverse=False)


def backward(
    dheads: list[Tensor],
    frequencies: Tensor | None,
    positions: Tensor | None,
    factor: float,
    seq_dim: int,
    dpacked: Tensor,
) -> None:
    """Fill the contiguous `dpacked` from the gradients of the heads."""
    _move_heads(dpacked, dheads, frequencies, positions, factor, seq_dim, reverse=True)
