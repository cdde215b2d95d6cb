"""Batched matmuls whose result is known to be symmetric, such as a Gram matrix.

    out = alpha * a @ b.T + beta * added + diagonal * identity

A program computes one square tile, and stores both it and its mirror image. So only a little more
than half of the tiles are computed.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tpnorm.kernels import tiles
from tpnorm.kernels.launch import Config, chip, launch


@triton.jit
def _load(X: tl.tensor, rows: tl.tensor, inner: tl.tensor, C: tl.constexpr) -> tl.tensor:
    at = X + rows[:, None] * C.row_stride + inner[None, :] * C.inner_stride
    if C.whole_tiles:
        return tl.load(at)
    else:  # Triton would compile a line after the `if` as well
        return tl.load(at, (rows[:, None] < C.size) & (inner[None, :] < C.inner), 0.0)


@triton.jit
def symmetric_product_kernel(
    A: tl.tensor, B: tl.tensor, ADDED: tl.tensor, OUT: tl.tensor,
    alpha: tl.float32, beta: tl.float32, diagonal: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    matrix, tile = (tl.program_id(0) // C.tiles).to(tl.int64), tl.program_id(0) % C.tiles
    # The tiles run along diagonals that wrap around. The first half of those meets each pair once.
    down, across = tile % C.side, (tile % C.side + tile // C.side) % C.side
    rows = down * C.rows + tl.arange(0, C.rows)
    columns = across * C.rows + tl.arange(0, C.rows)
    own_a, own_b = A + matrix * C.size * C.inner, B + matrix * C.size * C.inner
    total = tl.zeros((C.rows, C.rows), tl.float32)
    for start in tl.range(0, C.inner, C.block, num_stages=C.stages):
        inner = start + tl.arange(0, C.block)
        a, b = _load(own_a, rows, inner, C), _load(own_b, columns, inner, C)
        total = tl.dot(a, tl.trans(b), total)

    first = matrix * C.size * C.size
    at = rows[:, None] * C.size + columns[None, :]
    inside = (rows[:, None] < C.size) & (columns[None, :] < C.size)
    total *= alpha
    if ADDED is not None:
        total += beta * tl.load(ADDED + first + at, inside, 0.0).to(tl.float32)
    total += tl.where(rows[:, None] == columns[None, :], diagonal, 0.0)
    out = total.to(OUT.dtype.element_ty)
    if down == across:
        out = tl.where(rows[:, None] >= columns[None, :], out, tl.trans(out))
    else:
        mirrored = columns[:, None] * C.size + rows[None, :]
        tl.store(OUT + first + mirrored, tl.trans(out), tl.trans(inside))
    tl.store(OUT + first + at, out, inside)


@functools.cache
def _config(device: int, size: int, inner: int, transposed: bool) -> Config:
    tile = tiles.symmetric_product(size, chip(device))
    side = tiles.ceil_div(size, tile.rows)
    return Config(
        symmetric_product_kernel,
        tile,
        size=size,
        inner=inner,
        row_stride=1 if transposed else inner,
        inner_stride=size if transposed else 1,
        whole_tiles=size % tile.rows == 0 and inner % tile.block == 0,
        side=side,
        tiles=side * (side + 1) // 2,
    )


def forward(
    a: Tensor, b: Tensor, added: Tensor | None, factors: tuple[float, float, float], out: Tensor
) -> None:
    """Fill `out`, given alpha, beta and the diagonal as `factors`.

    `a` and `b` must both be contiguous, or both be transposes of contiguous tensors.
    """
    count, size, inner = a.shape
    device = a.get_device()
    config = _config(device, size, inner, transposed=not a.is_contiguous())
    launch(config, count * config.tiles, device, (a, b, added, out), (), factors)
