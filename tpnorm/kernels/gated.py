"""The gated activations SwiGLU and GeGLU (Shazeer, arXiv:2002.05202).

    g = min(gate + gate_bias, clamp),   u = clip(up + up_bias, -clamp, clamp)
    out = multiplier * act(g) * u

The backward kernel can write `out` as well, so that a following linear layer need not save it.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tpnorm.kernels import tiles
from tpnorm.kernels.blocks import load_rows, load_vector
from tpnorm.kernels.launch import Config, as_rows, chip, launch
from tpnorm.kernels.partials import sum_partials
from tpnorm.kernels.spec import GatedGrads, GatedInputs, GatedSpec


@triton.jit
def activation(g: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Return act(g) = g * cdf(g), and its derivative."""
    if C.activation == "silu":
        cdf = tl.sigmoid(g)
        density = cdf * (1.0 - cdf)
    elif C.activation == "gpt_oss":
        cdf = tl.sigmoid(1.702 * g)
        density = 1.702 * cdf * (1.0 - cdf)
    elif C.activation == "gelu_tanh":  # (1 + tanh(t)) / 2 = sigmoid(2t)
        cdf = tl.sigmoid(1.5957691216057308 * g * (1.0 + 0.044715 * g * g))
        density = cdf * (1.0 - cdf) * 1.5957691216057308 * (1.0 + 0.134145 * g * g)
    else:
        cdf = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)
        density = 0.3989422804014327 * tl.exp(-0.5 * g * g)
    return g * cdf, cdf + g * density


@triton.jit
def _load_operands(
    GATE: tl.tensor, UP: tl.tensor, BIAS: tl.tensor, gate_stride: tl.int64, up_stride: tl.int64,
    row: tl.tensor, start: tl.int32, live: tl.tensor, C: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    column = start + tl.arange(0, C.block)[None, :]
    mask = live & (column < C.width)
    if C.interleaved:
        both = 2 * start + tl.arange(0, 2 * C.block)[None, :]
        pairs = tl.load(GATE + row * gate_stride + both, live & (both < 2 * C.width), 0.0)
        g, u = tl.split(tl.reshape(pairs, (C.rows, C.block, 2)))
        g, u = g.to(tl.float32), u.to(tl.float32)
    else:
        g = load_rows(GATE, gate_stride, row, column, mask)
        if UP is None:
            u = load_rows(GATE + C.width, gate_stride, row, column, mask)
        else:
            u = load_rows(UP, up_stride, row, column, mask)
    if BIAS is not None:
        g += load_vector(BIAS, column, C.width)
        u += load_vector(BIAS + C.width, column, C.width)
    return g, u


@triton.jit
def clamp(g: tl.tensor, u: tl.tensor, limit: tl.float32) -> tl.tuple:
    """Return the clamped gate and up. Unlike `tl.minimum`, comparisons let NaN through."""
    return tl.where(g > limit, limit, g), tl.where(
        u > limit, limit, tl.where(u < -limit, -limit, u)
    )


@triton.jit
def gated_forward_kernel(
    GATE: tl.tensor, UP: tl.tensor, MULTIPLIER: tl.tensor, BIAS: tl.tensor, OUT: tl.tensor,
    gate_stride: tl.int64, up_stride: tl.int64, multiplier_stride: tl.int64,
    rows: tl.int64, limit: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0) % C.across * C.block
    row = (tl.program_id(0) // C.across).to(tl.int64) * C.rows + tl.arange(0, C.rows)[:, None]
    column = start + tl.arange(0, C.block)[None, :]
    mask = (row < rows) & (column < C.width)
    g, u = _load_operands(GATE, UP, BIAS, gate_stride, up_stride, row, start, row < rows, C)
    if C.clamp:
        g, u = clamp(g, u, limit)
    out = activation(g, C)[0] * u
    if MULTIPLIER is not None:
        out *= load_rows(MULTIPLIER, multiplier_stride, row, column, mask)
    tl.store(OUT + row * C.width + column, out, mask)


@triton.jit
def gated_backward_kernel(
    GATE: tl.tensor, UP: tl.tensor, MULTIPLIER: tl.tensor, BIAS: tl.tensor, DOUT: tl.tensor,
    DGATE: tl.tensor, DUP: tl.tensor, DMULTIPLIER: tl.tensor, OUT: tl.tensor, PARTIALS: tl.tensor,
    gate_stride: tl.int64, up_stride: tl.int64, multiplier_stride: tl.int64, dout_stride: tl.int64,
    rows: tl.int64, limit: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    start = tl.program_id(0) % C.across * C.block
    worker = (tl.program_id(0) // C.across).to(tl.int64)
    step = (tl.num_programs(0) // C.across).to(tl.int64) * C.rows
    column = start + tl.arange(0, C.block)[None, :]
    gate_sum = tl.zeros((C.rows, C.block), tl.float32)
    up_sum = tl.zeros((C.rows, C.block), tl.float32)
    for top in range(worker * C.rows, rows, step):
        row = top + tl.arange(0, C.rows)[:, None].to(tl.int64)
        live = row < rows
        mask = live & (column < C.width)
        raw_g, raw_u = _load_operands(GATE, UP, BIAS, gate_stride, up_stride, row, start, live, C)
        dout = load_rows(DOUT, dout_stride, row, column, mask)
        g, u = raw_g, raw_u
        if C.clamp:
            g, u = clamp(g, u, limit)
        act, slope = activation(g, C)
        out = act * u
        if MULTIPLIER is not None:
            multiplier = load_rows(MULTIPLIER, multiplier_stride, row, column, mask)
            tl.store(DMULTIPLIER + row * C.width + column, dout * out, mask)
            dout *= multiplier
            out *= multiplier
        dg, du = dout * u * slope, dout * act
        if C.clamp:
            dg = tl.where(raw_g > limit, 0.0, dg)
            du = tl.where(tl.abs(raw_u) > limit, 0.0, du)
        gate_sum += dg
        up_sum += du
        if OUT is not None:
            tl.store(OUT + row * C.width + column, out, mask)
        if C.interleaved:
            both = 2 * start + tl.arange(0, 2 * C.block)[None, :]
            pairs = tl.reshape(tl.join(dg, du), (C.rows, 2 * C.block))
            tl.store(DGATE + row * (2 * C.width) + both, pairs, live & (both < 2 * C.width))
        elif DUP is None:
            tl.store(DGATE + row * (2 * C.width) + column, dg, mask)
            tl.store(DGATE + row * (2 * C.width) + C.width + column, du, mask)
        else:
            tl.store(DGATE + row * C.width + column, dg, mask)
            tl.store(DUP + row * C.width + column, du, mask)
    if PARTIALS is not None:
        at = PARTIALS + worker * (2 * C.width) + column
        tl.store(at, tl.sum(gate_sum, 0)[None, :], column < C.width)
        tl.store(at + C.width, tl.sum(up_sum, 0)[None, :], column < C.width)


@functools.cache
def _config(backward: bool, width: int, activation: str, clamp: bool, interleaved: bool) -> Config:
    tile = tiles.elementwise(width)
    return Config(
        gated_backward_kernel if backward else gated_forward_kernel,
        tile,
        width=width,
        across=tile.across(width),
        activation=activation,
        clamp=clamp,
        interleaved=interleaved,
    )


def _operands(inputs: GatedInputs, width: int) -> tuple[tuple[Tensor | None, ...], tuple[int, ...]]:
    """Return the pointers and the strides that both kernels take first."""
    gate, gate_stride = as_rows(inputs.gate, inputs.gate.shape[-1])
    up, up_stride = as_rows(inputs.up, width)
    multiplier, multiplier_stride = as_rows(inputs.multiplier, width)
    return (gate, up, multiplier, inputs.bias), (gate_stride, up_stride, multiplier_stride)


def forward(spec: GatedSpec, inputs: GatedInputs, out: Tensor) -> None:
    """Fill the contiguous `out` with the activation of `inputs`."""
    width = out.shape[-1]
    rows = out.numel() // width
    config = _config(False, width, spec.activation, spec.clamp is not None, spec.interleaved)
    operands, strides = _operands(inputs, width)
    programs = tiles.ceil_div(rows, config.rows) * config.across
    scalars = (rows, spec.clamp or 0.0)
    launch(config, programs, out.get_device(), (*operands, out), strides, scalars)


def backward(spec: GatedSpec, dout: Tensor, inputs: GatedInputs, grads: GatedGrads) -> None:
    """Fill the tensors of `grads` that are not None, from `dout` and forward's `inputs`."""
    width, device = dout.shape[-1], dout.get_device()
    rows = dout.numel() // width
    config = _config(True, width, spec.activation, spec.clamp is not None, spec.interleaved)
    operands, strides = _operands(inputs, width)
    upstream, dout_stride = as_rows(dout, width)
    workers = tiles.ceil_div(rows, config.rows)
    partials = None
    if grads.dbias is not None:
        workers = config.tile.workers(rows, config.across, chip(device))
        partials = dout.new_empty((workers, 2 * width), dtype=torch.float32)
    pointers = (*operands, upstream, grads.dgate, grads.dup, grads.dmultiplier, grads.out, partials)
    scalars = (rows, spec.clamp or 0.0)
    launch(config, workers * config.across, device, pointers, (*strides, dout_stride), scalars)
    if partials is not None and grads.dbias is not None:
        sum_partials(partials, grads.dbias)
