"""The experts' kernels that multiply no matrices: they lay out, differentiate and sum the rows.

`Dispatch` explains the rows. Only the device knows how many there are, so each kernel reads that
number there.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from tpnorm.kernels import tiles
from tpnorm.kernels.blocks import row_sum
from tpnorm.kernels.gated import activation, clamp
from tpnorm.kernels.launch import Config, chip, launch
from tpnorm.kernels.spec import EXPERT_ROWS, Dispatch, ExpertsSpec
from tpnorm.kernels.tiles import Tile


@triton.jit
def dispatch_kernel(
    ORDER: tl.tensor, BOUNDS: tl.tensor, WEIGHTS: tl.tensor, STARTS: tl.tensor, COUNTS: tl.tensor,
    TILE_EXPERT: tl.tensor, ROW_TOKEN: tl.tensor, ROW_PAIR: tl.tensor, ROW_WEIGHT: tl.tensor,
    PAIR_ROW: tl.tensor, C: tl.constexpr,
) -> None:  # fmt: skip
    """Lay out one tile. `ORDER` has the pairs by expert, and `BOUNDS` where each expert's begin."""
    top = tl.program_id(0) * C.rows
    index = tl.arange(0, C.block)
    exists = index < C.experts
    bounds = tl.load(BOUNDS + index, exists, 0)
    counts = tl.load(BOUNDS + index + 1, exists, 0) - bounds
    padded = (counts + (C.rows - 1)) // C.rows * C.rows
    ends = tl.cumsum(padded, 0)
    if top == 0:
        tl.store(STARTS + index, ends - padded, index <= C.experts)
        tl.store(COUNTS + index, counts, exists)
    expert = tl.sum((ends <= top).to(tl.int32), 0)
    if expert < C.experts:
        is_own = index == expert
        row = top + tl.arange(0, C.rows)
        place = row - tl.sum(tl.where(is_own, ends - padded, 0), 0)
        count = tl.sum(tl.where(is_own, counts, 0), 0)
        first = tl.sum(tl.where(is_own, bounds, 0), 0)
        pair = tl.load(ORDER + first + tl.minimum(place, count - 1)).to(tl.int32)
        tl.store(TILE_EXPERT + tl.program_id(0), expert)
        tl.store(ROW_TOKEN + row, pair // C.top_k)
        tl.store(ROW_PAIR + row, tl.where(place < count, pair, -1))
        tl.store(ROW_WEIGHT + row, tl.load(WEIGHTS + pair, place < count, 0.0).to(tl.float32))
        tl.store(PAIR_ROW + pair, row, place < count)


@triton.jit
def gate(g: tl.tensor, u: tl.tensor, limit: tl.float32, C: tl.constexpr) -> tl.tuple:
    """Return act(g), its derivative, and the factor that it is multiplied by."""
    if C.clamp:
        g, u = clamp(g, u, limit)
    if C.activation == "gpt_oss":
        u += 1.0
    act, slope = activation(g, C)
    return act, slope, u


@triton.jit
def expert_gate_backward_kernel(
    SAVED: tl.tensor, DINNER: tl.tensor, STARTS: tl.tensor, ROW_PAIR: tl.tensor,
    ROW_WEIGHT: tl.tensor, DGATE_UP: tl.tensor, INNER: tl.tensor, DWEIGHTS: tl.tensor,
    saved_rows: tl.int32, limit: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    """Gate and up come from `SAVED`, and beyond its rows from `DGATE_UP`, which is overwritten."""
    step = tl.num_programs(0) * C.rows
    for top in range(tl.program_id(0) * C.rows, tl.load(STARTS + C.experts), step):
        row = (top + tl.arange(0, C.rows)[:, None]).to(tl.int64)
        pair = tl.load(ROW_PAIR + row)
        live = pair >= 0
        weight = tl.load(ROW_WEIGHT + row)
        source = SAVED if top < saved_rows else DGATE_UP
        dweight = tl.zeros((C.rows, C.block), tl.float32)
        for start in range(0, C.width, C.block):
            column = start + tl.arange(0, C.block)[None, :]
            exists = column < C.width
            if C.interleaved:
                both = 2 * start + tl.arange(0, 2 * C.block)[None, :]
                at = row * (2 * C.width) + both
                pairs = tl.load(source + at, live & (both < 2 * C.width), 0.0)
                g, u = tl.split(tl.reshape(pairs, (C.rows, C.block, 2)))
            else:
                at = row * (2 * C.width) + column
                g = tl.load(source + at, live & exists, 0.0)
                u = tl.load(source + at + C.width, live & exists, 0.0)
            g, u = g.to(tl.float32), u.to(tl.float32)
            dinner = tl.load(DINNER + row * C.width + column, live & exists, 0.0).to(tl.float32)
            act, slope, factor = gate(g, u, limit, C)
            dweight += dinner * (act * factor)
            dg, du = dinner * weight * factor * slope, dinner * weight * act
            if C.clamp:
                dg, du = tl.where(g > limit, 0.0, dg), tl.where(tl.abs(u) > limit, 0.0, du)
            if INNER is not None:
                tl.store(INNER + row * C.width + column, act * factor * weight, exists)
            if C.interleaved:
                dpairs = tl.reshape(tl.join(dg, du), (C.rows, 2 * C.block))
                tl.store(DGATE_UP + at, dpairs, both < 2 * C.width)
            else:
                tl.store(DGATE_UP + at, dg, exists)
                tl.store(DGATE_UP + at + C.width, du, exists)
        tl.store(DWEIGHTS + pair, row_sum(dweight), live)


@triton.jit
def sum_rows_kernel(
    ROWS: tl.tensor, PAIR_ROW: tl.tensor, OUT: tl.tensor, tokens: tl.int64, C: tl.constexpr
) -> None:
    token = (tl.program_id(0) // C.across).to(tl.int64) * C.rows + tl.arange(0, C.rows)[:, None]
    column = tl.program_id(0) % C.across * C.block + tl.arange(0, C.block)[None, :]
    live, exists = token < tokens, column < C.width
    total = tl.zeros((C.rows, C.block), tl.float32)
    for k in tl.static_range(C.top_k):
        row = tl.load(PAIR_ROW + token * C.top_k + k, live, -1).to(tl.int64)
        total += tl.load(ROWS + row * C.width + column, (row >= 0) & exists, 0.0).to(tl.float32)
    tl.store(OUT + token * C.width + column, total, live & exists)


@functools.cache
def _dispatch_config(experts: int, top_k: int) -> Config:
    tile = Tile(rows=EXPERT_ROWS, block=tiles.power_of_two(experts + 1), chunks=1, warps=4)
    return Config(dispatch_kernel, tile, experts=experts, top_k=top_k)


def dispatch(order: Tensor, bounds: Tensor, weights: Tensor, out: Dispatch) -> None:
    """Fill `out`, whose `pair_row` is all -1, from the sorted pairs and each expert's bounds."""
    config = _dispatch_config(len(out.counts), out.pair_row.shape[1])
    launch(config, len(out.tile_expert), order.get_device(), (order, bounds, weights, *out), (), ())


@functools.cache
def _gate_config(spec: ExpertsSpec, experts: int, width: int) -> Config:
    return Config(
        expert_gate_backward_kernel,
        tiles.expert_rows(width),
        experts=experts,
        width=width,
        activation=spec.activation,
        clamp=spec.clamp is not None,
        interleaved=spec.interleaved,
    )


def gate_backward(
    spec: ExpertsSpec,
    rows: Dispatch,
    saved: Tensor,
    dinner: Tensor,
    dgate_up: Tensor,
    inner: Tensor | None,
    dweights: Tensor,
) -> None:
    """Fill the last three. `dgate_up` comes with gate and up in the rows that `saved` lacks."""
    device = dinner.get_device()
    config = _gate_config(spec, len(rows.counts), dinner.shape[1])
    workers = config.tile.workers(len(dinner), 1, chip(device))
    pointers = (
        saved,
        dinner,
        rows.starts,
        rows.row_pair,
        rows.row_weight,
        dgate_up,
        inner,
        dweights,
    )
    launch(config, workers, device, pointers, (), (len(saved), spec.clamp or 0.0))


@functools.cache
def _sum_config(width: int, top_k: int) -> Config:
    tile = tiles.elementwise(width)
    return Config(sum_rows_kernel, tile, width=width, top_k=top_k, across=tile.across(width))


def sum_rows(rows: Dispatch, values: Tensor, out: Tensor) -> None:
    """Fill `out` with the sum of each token's rows of `values`, in the order of its choices."""
    config = _sum_config(out.shape[1], rows.pair_row.shape[1])
    programs = tiles.ceil_div(len(out), config.rows) * config.across
    launch(config, programs, out.get_device(), (values, rows.pair_row, out), (), (len(out),))
