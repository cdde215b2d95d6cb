"""The experts' matmuls, each for all experts in one launch. `Dispatch` explains the rows.

An operand that has a row for each token is gathered as it is loaded, so no copy of it is made for
the experts. All others come by TMA where the chip has that and their rows are aligned to 16 bytes,
and else by plain loads.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tpnorm.kernels import tiles
from tpnorm.kernels.expert_rows import gate
from tpnorm.kernels.launch import Config, chip, launch
from tpnorm.kernels.spec import EXPERT_ROWS, Dispatch, ExpertsSpec


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.interpreted:  # the interpreter has no bf16 arithmetic
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=C.precision)


@triton.jit
def _load(
    MATRIX: tl.tensor, row: tl.tensor, start: tl.int32, width: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """Return `block` columns of the given rows, with zeros beyond `width`."""
    column = start + tl.arange(0, block)[None, :]
    at = MATRIX + row.to(tl.int64)[:, None] * width + column
    return tl.load(at) if width % block == 0 else tl.load(at, column < width, 0.0)


@triton.jit
def _store(
    MATRIX: tl.tensor, top: tl.int32, start: tl.int32, values: tl.tensor, width: tl.constexpr,
    by_tma: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    if by_tma:
        MATRIX.store([top, start], values)
    else:
        row = (top + tl.arange(0, C.rows)[:, None]).to(tl.int64)
        column = start + tl.arange(0, values.shape[1])[None, :]
        tl.store(MATRIX + row * width + column, values, column < width)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    """Return the left and the right half of the columns."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _weight_rows(start: tl.int32, C: tl.constexpr) -> tl.tuple:
    """Return which of an expert's output features a tile has, and which of those exist.

    With `C.paired`, those are a run of gate's features, and then the same run of up's.
    """
    lane = tl.arange(0, C.block)
    if C.paired:
        feature = start // 2 + lane % (C.block // 2)
        exists = feature < C.columns // 2
        feature += lane // (C.block // 2) * (C.columns // 2)
    else:
        feature = start + lane
        exists = feature < C.columns
    return feature, exists


@triton.jit
def _load_weight(
    WEIGHT: tl.tensor, expert: tl.int32, start: tl.int32, at: tl.int32, C: tl.constexpr
) -> tl.tensor:
    """Return `[depth, block]` of an expert's matrix, for the inputs from `at` on."""
    if not C.tma:
        feature, exists = _weight_rows(start, C)
        feature, step = feature.to(tl.int64)[None, :], at + tl.arange(0, C.depth)[:, None]
        if C.transposed:
            offset = step.to(tl.int64) * C.columns + feature
        else:
            offset = feature * C.inputs + step
        offset += expert.to(tl.int64) * (C.columns * C.inputs)
        tile = tl.load(WEIGHT + offset, exists[None, :] & (step < C.inputs), 0.0)
    elif C.transposed:
        tile = WEIGHT.load([expert, at, start]).reshape(C.depth, C.block)
    elif C.paired:
        tile = WEIGHT.load([2 * expert, start // 2, at]).reshape(C.block, C.depth).T
    else:
        tile = WEIGHT.load([expert, start, at]).reshape(C.block, C.depth).T
    return tile


@triton.jit
def _place(work: tl.int32, height: tl.int32, across: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Return a tile's row and column. Programs go down bands of rows, so that they share loads."""
    band = work // (C.band * across) * C.band
    size, within = tl.minimum(band + C.band, height) - band, work - band * across
    return band + within % size, within // size


@triton.jit
def _multiply(
    X: tl.tensor, WEIGHT: tl.tensor, ROW_TOKEN: tl.tensor, expert: tl.int32, top: tl.int32,
    start: tl.int32, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the tile of `x @ weight.T` at row `top` and column `start`."""
    row = top + tl.arange(0, C.rows)
    if ROW_TOKEN is not None:
        row = tl.load(ROW_TOKEN + row)
    total = tl.zeros((C.rows, C.block), tl.float32)
    for step in range((C.inputs + C.depth - 1) // C.depth):
        at = step * C.depth
        if C.tma and ROW_TOKEN is None:
            x = X.load([top, at])
        else:
            x = _load(X, row, at, C.inputs, C.depth)
        total = _dot(x, _load_weight(WEIGHT, expert, start, at, C), total, C)
    return total


@triton.jit
def expert_matmul_kernel(
    X: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor,
    STARTS: tl.tensor, TILE_EXPERT: tl.tensor, ROW_TOKEN: tl.tensor,
    experts: tl.int32, C: tl.constexpr,
) -> None:  # fmt: skip
    height = tl.load(STARTS + experts) // C.rows
    first, workers = tl.program_id(0), tl.num_programs(0)
    done = first - workers
    for work in tl.range(first, height * C.across, workers, flatten=C.flatten):
        down, across = _place(work, height, C.across, C)
        expert = tl.load(TILE_EXPERT + down * C.rows // C.tile_rows)
        total = _multiply(X, WEIGHT, ROW_TOKEN, expert, down * C.rows, across * C.block, C)
        if C.flatten:
            # A counter of its own keeps this step from waiting for the next tile's first loads.
            done += workers
            down, across = _place(done, height, C.across, C)
        top, start = down * C.rows, across * C.block
        left, right = _halves(total.to(OUT.dtype if C.tma else OUT.dtype.element_ty))
        _store(OUT, top, start, left, C.columns, C.tma, C)
        _store(OUT, top, start + C.block // 2, right, C.columns, C.tma, C)


@triton.jit
def _store_gate_up(
    GATE_UP: tl.tensor, top: tl.int32, start: tl.int32, values: tl.tensor, half: tl.constexpr,
    saved_rows: tl.int32, C: tl.constexpr,
) -> None:  # fmt: skip
    """Store one half of the tile at column `start`, unless there is no room for its rows."""
    width: tl.constexpr = C.columns // 2 if C.paired else C.columns
    part: tl.constexpr = half if C.paired else 0
    start = start // 2 if C.paired else start + half * (C.block // 2)
    row = (top + tl.arange(0, C.rows)[:, None]).to(tl.int64)
    column = start + tl.arange(0, C.block // 2)[None, :]
    at = GATE_UP + row * C.columns + part * width + column
    tl.store(at, values, (row < saved_rows) & (column < width))


@triton.jit
def expert_gate_up_kernel(
    X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, WEIGHTS: tl.tensor,
    GATE_UP: tl.tensor, INNER: tl.tensor,
    STARTS: tl.tensor, TILE_EXPERT: tl.tensor, ROW_TOKEN: tl.tensor, experts: tl.int32,
    first_row: tl.int32, saved_rows: tl.int32, limit: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    height = (tl.load(STARTS + experts) - first_row) // C.rows
    for work in range(tl.program_id(0), height * C.across, tl.num_programs(0)):
        down, across = _place(work, height, C.across, C)
        top, start = first_row + down * C.rows, across * C.block
        expert = tl.load(TILE_EXPERT + top // C.tile_rows)
        if INNER is not None:
            weight = tl.load(WEIGHTS + top + tl.arange(0, C.rows))
        total = _multiply(X, WEIGHT, ROW_TOKEN, expert, top, start, C)
        if BIAS is not None:
            feature, exists = _weight_rows(start, C)
            bias = tl.load(BIAS + expert.to(tl.int64) * C.columns + feature, exists, 0.0)
            total += bias.to(tl.float32)[None, :]
        total = total.to(X.dtype.element_ty)  # as backward will see them
        left, right = _halves(total)
        # Plain stores are quicker here than those by TMA.
        if GATE_UP is not None:
            _store_gate_up(GATE_UP, top, start, left, 0, saved_rows, C)
            _store_gate_up(GATE_UP, top, start, right, 1, saved_rows, C)
        if INNER is not None:
            g, u = left, right
            if not C.paired:
                g, u = tl.split(tl.reshape(total, (C.rows, C.block // 2, 2)))
            act, _, factor = gate(g.to(tl.float32), u.to(tl.float32), limit, C)
            inner = (act * factor * weight[:, None]).to(X.dtype.element_ty)
            _store(INNER, top, start // 2, inner, C.columns // 2, False, C)


@triton.jit
def _store_wgrad(
    OUT: tl.tensor, expert: tl.int32, top: tl.int32, start: tl.int32, values: tl.tensor,
    C: tl.constexpr,
) -> None:  # fmt: skip
    if C.tma_store:
        values = values.to(OUT.dtype)
        if C.transposed:
            OUT.store([expert, start, top], values.T.reshape(1, values.shape[1], values.shape[0]))
        else:
            OUT.store([expert, top, start], values.reshape(1, values.shape[0], values.shape[1]))
    else:
        row = (top + tl.arange(0, values.shape[0])[:, None]).to(tl.int64)
        column = (start + tl.arange(0, values.shape[1])[None, :]).to(tl.int64)
        offset = column * C.height + row if C.transposed else row * C.columns + column
        at = OUT + expert.to(tl.int64) * (C.height * C.columns) + offset
        exists = (row < C.height) & (column < C.columns)
        if C.accumulate:
            values += tl.load(at, exists, 0.0).to(tl.float32)
        tl.store(at, values, exists)


@triton.jit
def expert_wgrad_kernel(
    TOKENS: tl.tensor, ROWS: tl.tensor, OUT: tl.tensor,
    STARTS: tl.tensor, COUNTS: tl.tensor, ROW_TOKEN: tl.tensor, experts: tl.int32, C: tl.constexpr,
) -> None:  # fmt: skip
    """Compute tiles of each expert's `tokens.T @ rows`, summed in the order of its rows."""
    each: tl.constexpr = C.down * C.across
    for work in range(tl.program_id(0), experts * each, tl.num_programs(0)):
        expert = work // each
        down, across = _place(work - expert * each, C.down, C.across, C)
        top, start = down * C.rows, across * C.block
        count = tl.load(COUNTS + expert)
        first = tl.load(STARTS + expert) // C.tile_rows * C.tile_rows  # shows that it is aligned
        total = tl.zeros((C.rows, C.block), tl.float32)
        for step in range(tl.cdiv(count, C.depth)):
            at = first + step * C.depth
            row = at + tl.arange(0, C.depth)
            a = _load(TOKENS, tl.load(ROW_TOKEN + row), top, C.height, C.rows)
            b = ROWS.load([at, start]) if C.tma else _load(ROWS, row, start, C.columns, C.block)
            total = _dot(a.T, b, total, C)
        left, right = _halves(total)
        _store_wgrad(OUT, expert, top, start, left, C)
        _store_wgrad(OUT, expert, top, start + C.block // 2, right, C)


_KERNELS = {
    "gate_up": expert_gate_up_kernel,
    "gathering": expert_matmul_kernel,
    "contiguous": expert_matmul_kernel,
    "wgrad": expert_wgrad_kernel,
}


@functools.cache
def _config(name: str, device: int, dtype: torch.dtype, columns: int, **values: Any) -> Config:
    tile = tiles.expert_matmul(name, columns, dtype.itemsize, chip(device))
    # Three TF32 matmuls give float32's precision on tensor cores.
    three_passes = dtype is torch.float32 and device >= 0 and not torch.version.hip
    if name == "wgrad":
        values["down"] = tiles.ceil_div(values["height"], tile.rows)
    return Config(
        _KERNELS[name],
        tile,
        columns=columns,
        across=tile.across(columns),
        tile_rows=EXPERT_ROWS,
        precision="tf32x3" if three_passes else "ieee",
        band=16 if name == "wgrad" else 8,
        # One loop over tiles and steps lets the next tile's loads run beside this one's store.
        flatten=name == "contiguous" and values["tma"] and chip(device).generation == 9,
        **values,
    )


def _suits_tma(*tensors: Tensor) -> bool:
    """Tell whether TMA can take all these tensors, which are contiguous."""
    return chip(tensors[0].get_device()).generation >= 9 and all(
        t.data_ptr() % 16 == 0 and t.shape[-1] * t.itemsize % 16 == 0 for t in tensors
    )


def _tiled(tensor: Tensor, by_tma: bool, *block: int) -> Any:
    """Return what a kernel takes for `tensor`: a descriptor of its tiles, or else itself."""
    return TensorDescriptor.from_tensor(tensor, list(block)) if by_tma else tensor


def _as_stored(weight: Tensor) -> tuple[Tensor, bool]:
    """Return a contiguous tensor for `[experts, out, in]`, and whether that is its transpose."""
    if not weight.is_contiguous() and weight.mT.is_contiguous():
        return weight.mT, True
    return weight.contiguous(), False


def _weight_tiles(stored: Tensor, config: Config) -> Any:
    if config.transposed:
        return _tiled(stored, config.tma, 1, config.depth, config.block)
    if config.paired:
        halves = stored.view(2 * len(stored), -1, stored.shape[2])
        return _tiled(halves, config.tma, 2, config.block // 2, config.depth)
    return _tiled(stored, config.tma, 1, config.block, config.depth)


def _workers(config: Config, rows: int, device: int) -> int:
    return min(chip(device).processors * config.tile.occupancy, rows // config.rows * config.across)


def matmul(rows: Dispatch, x: Tensor, weight: Tensor, out: Tensor, gather: bool) -> None:
    """Fill each expert's rows of `out` with `x @ weight[expert].T`.

    With `gather`, x has a row for each token. Otherwise it has the rows of `out`.
    """
    (experts, columns, inputs), device = weight.shape, x.get_device()
    stored, transposed = _as_stored(weight)
    config = _config(
        "gathering" if gather else "contiguous",
        device,
        x.dtype,
        columns,
        inputs=inputs,
        transposed=transposed,
        paired=False,
        tma=_suits_tma(x, stored, out),
    )
    operands = (
        _tiled(x, config.tma and not gather, config.rows, config.depth),
        _weight_tiles(stored, config),
        _tiled(out, config.tma, config.rows, config.block // 2),
    )
    indices = (rows.starts, rows.tile_expert, rows.row_token if gather else None)
    launch(
        config, _workers(config, len(out), device), device, (*operands, *indices), (), (experts,)
    )


def gate_up(
    spec: ExpertsSpec,
    rows: Dispatch,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    inner: Tensor | None,
    first_row: int = 0,
) -> None:
    """Compute gate and up from `first_row` on, and fill as many rows as `out` has with them.

    `inner` gets their gated activation, times each row's weight.
    """
    (experts, columns, inputs), device = weight.shape, x.get_device()
    stored, transposed = _as_stored(weight)
    paired = not spec.interleaved
    config = _config(
        "gate_up",
        device,
        x.dtype,
        columns,
        inputs=inputs,
        transposed=transposed,
        paired=paired,
        tma=_suits_tma(stored) and not (paired and transposed),
        activation=spec.activation,
        clamp=spec.clamp is not None,
    )
    operands = (x, _weight_tiles(stored, config), bias, rows.row_weight, out, inner)
    indices = (rows.starts, rows.tile_expert, rows.row_token)
    scalars = (experts, first_row, 0 if out is None else len(out), spec.clamp or 0.0)
    workers = _workers(config, len(rows.row_token) - first_row, device)
    launch(config, workers, device, (*operands, *indices), (), scalars)


def wgrad(rows: Dispatch, tokens: Tensor, values: Tensor, out: Tensor, accumulate: bool) -> None:
    """Fill `out[expert]` with `tokens.T @ values` over that expert's rows, or add that to it.

    `tokens` has a row for each token, and `values` has zeros in the padding. `out` is contiguous,
    or its transpose is.
    """
    (experts, height, columns), device = out.shape, tokens.get_device()
    stored, transposed = _as_stored(out)
    tma = _suits_tma(values, stored)
    config = _config(
        "wgrad",
        device,
        tokens.dtype,
        columns,
        height=height,
        transposed=transposed,
        accumulate=accumulate,
        tma=tma,
        # A float32 tile would not fit in the shared memory that the loads leave.
        tma_store=tma and out.itemsize == 2 and not accumulate,
    )
    piece = (config.rows, config.block // 2)
    operands = (
        tokens,
        _tiled(values, config.tma, config.depth, config.block),
        _tiled(stored, config.tma_store, 1, *(piece[::-1] if transposed else piece)),
    )
    indices = (rows.starts, rows.counts, rows.row_token)
    workers = _workers(config, experts * config.down * config.rows, device)
    launch(config, workers, device, (*operands, *indices), (), (experts,))
