"""Splits packed QKV into heads as `rotary` does, with an RMSNorm on each query and key head.

    x -> normed = x / sqrt(mean(x^2) + eps) -> normed * weight -> RoPE

Each lane of a block holds two features of a head, `a` and `b`. The first `half` lanes have the
pairs that RoPE turns, and any others have the features that it leaves alone. Forward also copies
the queries and keys to `unnormed`, from which backward recomputes their statistics.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tpnorm.kernels import tiles
from tpnorm.kernels.blocks import row_sum
from tpnorm.kernels.launch import Config, chip, head_strides, launch
from tpnorm.kernels.partials import sum_partials
from tpnorm.kernels.rotary import angles, tokens_from
from tpnorm.kernels.spec import QKNormGrads, QKNormInputs, QKNormOutputs, QKNormSpec


@triton.jit
def _columns(C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return where each lane's two features lie in a head."""
    lane = tl.arange(0, C.block)[None, :]
    if C.half == 0 or 2 * C.half == C.dim:
        first, second = lane, lane + C.dim // 2
    else:
        first = lane + tl.where(lane < C.half, 0, C.half)
        second = lane + tl.where(lane < C.half, C.half, C.dim // 2)
    return first, second


@triton.jit
def _load(head: tl.tensor, live: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first, second = _columns(C)
    mask = live & (tl.arange(0, C.block)[None, :] < C.dim // 2)
    a, b = tl.load(head + first, mask, 0.0), tl.load(head + second, mask, 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _store(head: tl.tensor, a: tl.tensor, b: tl.tensor, live: tl.tensor, C: tl.constexpr) -> None:
    first, second = _columns(C)
    mask = live & (tl.arange(0, C.block)[None, :] < C.dim // 2)
    tl.store(head + first, a, mask)
    tl.store(head + second, b, mask)


@triton.jit
def _load_weight(WEIGHT: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    a, b = _load(WEIGHT, True, C)
    if C.zero_centered:
        a, b = a + 1.0, b + 1.0
    return a, b


@triton.jit
def _cos_and_sin(
    FREQUENCIES: tl.tensor, POSITIONS: tl.tensor, sample: tl.tensor, s: tl.tensor,
    length: tl.int32, live: tl.tensor, factor: tl.float32, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    cos, sin = 1.0, 0.0
    if FREQUENCIES is not None:
        angle = angles(FREQUENCIES, POSITIONS, sample, s, length, live, C)
        is_turned = tl.arange(0, C.block)[None, :] < C.half
        cos, sin = tl.where(is_turned, tl.cos(angle) * factor, 1.0), tl.sin(angle) * factor
    return cos, sin


@triton.jit
def _rstd(
    a: tl.tensor, b: tl.tensor, live: tl.tensor, eps: tl.float32, C: tl.constexpr
) -> tl.tensor:
    """Rows past the end get 0, since with `eps=0` they would add NaN to the weight's gradient."""
    return tl.where(live, tl.rsqrt(row_sum(a * a + b * b) / C.dim + eps), 0.0)


@triton.jit
def _head_forward(
    packed: tl.tensor, out: tl.tensor, UNNORMED: tl.tensor, offset: tl.tensor, weight: tl.tuple,
    turn: tl.tuple, live: tl.tensor, eps: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    cos, sin = turn
    a, b = _load(packed, live, C)
    if UNNORMED is not None:
        _store(UNNORMED + offset, a, b, live, C)
    rstd = _rstd(a, b, live, eps, C)
    a, b = a * rstd * weight[0], b * rstd * weight[1]
    _store(out, a * cos - b * sin, b * cos + a * sin, live, C)


@triton.jit
def qk_norm_forward_kernel(
    PACKED: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, FREQUENCIES: tl.tensor,
    POSITIONS: tl.tensor, Q: tl.tensor, K: tl.tensor, V: tl.tensor, UNNORMED: tl.tensor,
    q_batch: tl.int64, q_head: tl.int64, q_seq: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_seq: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_seq: tl.int64,
    batch: tl.int32, length: tl.int32, factor: tl.float32, eps: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    group = tl.program_id(0) % C.groups
    row, sample, s, live = tokens_from(tl.program_id(0) // C.groups * C.rows, batch, length, C)
    turn = _cos_and_sin(FREQUENCIES, POSITIONS, sample, s, length, live, factor, C)
    packed = PACKED + (row * C.groups + group) * ((C.queries + 2) * C.dim)
    unnormed = (row * C.groups + group) * ((C.queries + 1) * C.dim)

    q, weight = Q + sample * q_batch + s * q_seq, _load_weight(Q_WEIGHT, C)
    for head in tl.range(C.queries, num_stages=C.stages):
        out, at = q + (group * C.queries + head) * q_head, head * C.dim
        _head_forward(packed + at, out, UNNORMED, unnormed + at, weight, turn, live, eps, C)
    k, weight = K + sample * k_batch + s * k_seq + group * k_head, _load_weight(K_WEIGHT, C)
    key: tl.constexpr = C.queries * C.dim
    _head_forward(packed + key, k, UNNORMED, unnormed + key, weight, turn, live, eps, C)
    a, b = _load(packed + key + C.dim, live, C)
    _store(V + sample * v_batch + s * v_seq + group * v_head, a, b, live, C)


@triton.jit
def _head_backward(
    dout: tl.tensor, unnormed: tl.tensor, dpacked: tl.tensor, weight: tl.tuple, dweight: tl.tuple,
    turn: tl.tuple, live: tl.tensor, eps: tl.float32, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Store one head's gradient, and return `dweight` with each row's term added."""
    cos, sin = turn
    da, db = _load(dout, live, C)
    da, db = da * cos + db * sin, db * cos - da * sin
    a, b = _load(unnormed, live, C)
    rstd = _rstd(a, b, live, eps, C)
    a, b = a * rstd, b * rstd
    dweight = dweight[0] + da * a, dweight[1] + db * b
    da, db = da * weight[0], db * weight[1]
    mean = row_sum(da * a + db * b) / C.dim
    _store(dpacked, (da - a * mean) * rstd, (db - b * mean) * rstd, live, C)
    return dweight


@triton.jit
def _store_partial(PARTIALS: tl.tensor, dweight: tl.tuple, C: tl.constexpr) -> None:
    if PARTIALS is not None:
        a, b = tl.sum(dweight[0], 0)[None, :], tl.sum(dweight[1], 0)[None, :]
        _store(PARTIALS + tl.program_id(0) * C.dim, a, b, True, C)


@triton.jit
def qk_norm_backward_kernel(
    UNNORMED: tl.tensor, Q_WEIGHT: tl.tensor, K_WEIGHT: tl.tensor, FREQUENCIES: tl.tensor,
    POSITIONS: tl.tensor, DQ: tl.tensor, DK: tl.tensor, DV: tl.tensor, DPACKED: tl.tensor,
    Q_PARTIALS: tl.tensor, K_PARTIALS: tl.tensor,
    q_batch: tl.int64, q_head: tl.int64, q_seq: tl.int64,
    k_batch: tl.int64, k_head: tl.int64, k_seq: tl.int64,
    v_batch: tl.int64, v_head: tl.int64, v_seq: tl.int64,
    batch: tl.int32, length: tl.int32, factor: tl.float32, eps: tl.float32, C: tl.constexpr,
) -> None:  # fmt: skip
    zeros = tl.zeros((C.rows, C.block), tl.float32)
    dq_weight, dk_weight = (zeros, zeros), (zeros, zeros)
    key: tl.constexpr = C.queries * C.dim
    pieces = tl.cdiv(batch * length, C.rows) * C.groups
    for first in range(0, pieces - tl.program_id(0), tl.num_programs(0)):
        piece = first + tl.program_id(0)
        group = piece % C.groups
        row, sample, s, live = tokens_from(piece // C.groups * C.rows, batch, length, C)
        turn = _cos_and_sin(FREQUENCIES, POSITIONS, sample, s, length, live, factor, C)
        dpacked = DPACKED + (row * C.groups + group) * ((C.queries + 2) * C.dim)
        unnormed = UNNORMED + (row * C.groups + group) * ((C.queries + 1) * C.dim)

        dq, weight = DQ + sample * q_batch + s * q_seq, _load_weight(Q_WEIGHT, C)
        for head in tl.range(C.queries, num_stages=C.stages):
            dout, at = dq + (group * C.queries + head) * q_head, head * C.dim
            dq_weight = _head_backward(
                dout, unnormed + at, dpacked + at, weight, dq_weight, turn, live, eps, C
            )
        dk, weight = DK + sample * k_batch + s * k_seq + group * k_head, _load_weight(K_WEIGHT, C)
        dk_weight = _head_backward(
            dk, unnormed + key, dpacked + key, weight, dk_weight, turn, live, eps, C
        )
        a, b = _load(DV + sample * v_batch + s * v_seq + group * v_head, live, C)
        _store(dpacked + key + C.dim, a, b, live, C)
    _store_partial(Q_PARTIALS, dq_weight, C)
    _store_partial(K_PARTIALS, dk_weight, C)


@functools.cache
def _configs(
    dim: int, half: int, groups: int, queries: int, seq_dim: int, zero_centered: bool
) -> tuple[Config, Config]:
    values = {"dim": dim, "half": half, "groups": groups, "queries": queries // groups}
    values |= {"batch_first": seq_dim == 1, "zero_centered": zero_centered}
    return (
        Config(qk_norm_forward_kernel, tiles.rotary(dim), **values),
        Config(qk_norm_backward_kernel, tiles.qk_norm_backward(dim), **values),
    )


def _forward_and_backward(spec: QKNormSpec, inputs: QKNormInputs) -> tuple[Config, Config]:
    """Return the two kernels' configs, in which `half` is the number of pairs that RoPE turns."""
    (queries, groups, _), dim = spec.counts, inputs.q_weight.shape[0]
    half = 0 if inputs.frequencies is None else inputs.frequencies.shape[0]
    return _configs(dim, half, groups, queries, spec.seq_dim, spec.zero_centered)


def forward(spec: QKNormSpec, packed: Tensor, inputs: QKNormInputs, outputs: QKNormOutputs) -> None:
    """Fill `outputs` from the contiguous `packed`."""
    config, _ = _forward_and_backward(spec, inputs)
    batch, _, length, _ = outputs.q.shape
    programs = tiles.ceil_div(batch * length, config.rows) * config.groups
    tensors, strides = (packed, *inputs, *outputs), head_strides([outputs.q, outputs.k, outputs.v])
    scalars = (batch, length, spec.factor, spec.eps)
    launch(config, programs, packed.get_device(), tensors, strides, scalars)


def backward(
    spec: QKNormSpec,
    dheads: Sequence[Tensor],
    unnormed: Tensor,
    inputs: QKNormInputs,
    grads: QKNormGrads,
) -> None:
    """Fill `grads` from the gradients of q, k and v."""
    _, config = _forward_and_backward(spec, inputs)
    device = unnormed.get_device()
    dheads = [dhead if dhead.stride(3) == 1 else dhead.contiguous() for dhead in dheads]
    batch, _, length, dim = dheads[0].shape
    pieces = tiles.ceil_div(batch * length, config.rows) * config.groups
    programs = min(pieces, chip(device).processors * config.tile.occupancy)
    dweights = grads.dq_weight, grads.dk_weight
    partials = [
        None if dweight is None else unnormed.new_empty((programs, dim), dtype=torch.float32)
        for dweight in dweights
    ]
    tensors = (unnormed, *inputs, *dheads, grads.dpacked, *partials)
    scalars = (batch, length, spec.factor, spec.eps)
    launch(config, programs, device, tensors, head_strides(dheads), scalars)
    for partial, dweight in zip(partials, dweights, strict=True):
        if partial is not None and dweight is not None:
            sum_partials(partial, dweight)
