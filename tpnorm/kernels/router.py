"""A router: each token's best experts and their weights, from its logits.

Both kinds of score go through their logarithm, which is the logit itself or its log-sigmoid. A
softmax of those over all experts gives each one's *share*, for the balancing loss, and a softmax
over the chosen ones gives the normalised weights.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from tpnorm.kernels import tiles
from tpnorm.kernels.blocks import load_rows, row_sum
from tpnorm.kernels.launch import Config, chip, launch
from tpnorm.kernels.spec import Routed, RouterSpec


@triton.jit
def _log_scores(logits: tl.tensor, exists: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.sigmoid:
        logits = tl.where(logits > 0.0, 0.0, logits) - tl.log(1.0 + tl.exp(-tl.abs(logits)))
    return tl.where(exists, logits, -float("inf"))


@triton.jit
def _softmax(x: tl.tensor) -> tl.tensor:
    powers = tl.exp(x - tl.max(x, 1)[:, None])
    return powers / row_sum(powers)


@triton.jit
def _is_real(REAL: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    if REAL is not None:
        live = live & (tl.load(REAL + row, live, 0) != 0)
    return live


@triton.jit
def router_forward_kernel(
    LOGITS: tl.tensor, GIVEN: tl.tensor, REAL: tl.tensor,
    CHOSEN: tl.tensor, WEIGHTS: tl.tensor, PARTIALS: tl.tensor,
    batch: tl.int64, length: tl.int64, C: tl.constexpr,
) -> None:  # fmt: skip
    program, workers = tl.program_id(0).to(tl.int64), tl.num_programs(0) // batch
    sequence = program // workers
    expert, slot = tl.arange(0, C.block)[None, :], tl.arange(0, C.slots)[None, :]
    exists = expert < C.experts
    share_sum = tl.zeros((C.rows, C.block), tl.float32)
    count = tl.zeros((C.rows, C.block), tl.float32)
    for top in range(program % workers * C.rows, length, workers * C.rows):
        position = top + tl.arange(0, C.rows)[:, None].to(tl.int64)
        live = position < length
        row = sequence * length + position if C.seq_dim else position * batch + sequence
        real = _is_real(REAL, row, live)
        logits = load_rows(LOGITS, C.experts, row, expert, live & exists)
        log_scores = _log_scores(logits, exists, C)
        shares = _softmax(log_scores)
        share_sum += tl.where(real, shares, 0.0)

        # NaN ranks first, so that it reaches the output, and every token still gets top_k experts.
        ranks = tl.where(logits == logits, logits, float("inf"))
        is_free = tl.broadcast_to(exists, (C.rows, C.block))
        chosen = tl.zeros((C.rows, C.slots), tl.int32)
        picked = tl.full((C.rows, C.slots), -float("inf"), tl.float32)
        values = log_scores if C.normalize or C.sigmoid else shares
        for k in range(C.top_k):
            if GIVEN is None:
                best = tl.max(tl.where(is_free, ranks, -float("inf")), 1)[:, None]
                choice = tl.min(tl.where(is_free & (ranks == best), expert, C.block), 1)[:, None]
            else:
                choice = tl.load(GIVEN + row * C.top_k + k, live, 0).to(tl.int32)
            is_choice = expert == choice
            is_free = is_free & ~is_choice
            count += tl.where(real & is_choice, 1.0, 0.0)
            chosen = tl.where(slot == k, choice, chosen)
            picked = tl.where(slot == k, row_sum(tl.where(is_choice, values, 0.0)), picked)
        if C.normalize:
            picked = _softmax(picked)
        elif C.sigmoid:
            picked = tl.exp(picked)
        tl.store(CHOSEN + row * C.top_k + slot, chosen, live & (slot < C.top_k))
        tl.store(WEIGHTS + row * C.top_k + slot, picked, live & (slot < C.top_k))
    at = PARTIALS + program * (2 * C.experts) + expert
    tl.store(at, tl.sum(share_sum, 0)[None, :], exists)
    tl.store(at + C.experts, tl.sum(count, 0)[None, :], exists)


@triton.jit
def router_backward_kernel(
    LOGITS: tl.tensor, REAL: tl.tensor, CHOSEN: tl.tensor, WEIGHTS: tl.tensor,
    DWEIGHTS: tl.tensor, DSHARES: tl.tensor, DLOGITS: tl.tensor,
    batch: tl.int64, length: tl.int64, C: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * C.rows + tl.arange(0, C.rows)[:, None]
    expert = tl.arange(0, C.block)[None, :]
    live, exists = row < batch * length, expert < C.experts
    logits = load_rows(LOGITS, C.experts, row, expert, live & exists)
    shares = _softmax(_log_scores(logits, exists, C))
    dlog = tl.zeros((C.rows, C.block), tl.float32)  # the gradient of the scores' logarithms
    spread = tl.zeros((C.rows, C.block), tl.float32)  # the weights, at their experts
    for k in tl.static_range(C.top_k):
        is_choice = expert == tl.load(CHOSEN + row * C.top_k + k, live, 0)
        weight = tl.load(WEIGHTS + row * C.top_k + k, live, 0.0)
        dlog += tl.where(is_choice, weight * tl.load(DWEIGHTS + row * C.top_k + k, live, 0.0), 0.0)
        spread += tl.where(is_choice, weight, 0.0)
    if C.normalize:
        dlog -= spread * row_sum(dlog)
    elif not C.sigmoid:
        dlog -= shares * row_sum(dlog)
    if DSHARES is not None:
        sequence = row // length if C.seq_dim else row % batch
        dshares = load_rows(DSHARES, C.experts, sequence, expert, live & exists)
        balancing = shares * (dshares - row_sum(shares * dshares))
        dlog += tl.where(_is_real(REAL, row, live), balancing, 0.0)
    if C.sigmoid:
        dlog *= tl.sigmoid(-logits)
    tl.store(DLOGITS + row * C.experts + expert, dlog, live & exists)


@functools.cache
def _config(backward: bool, experts: int, spec: RouterSpec) -> Config:
    return Config(
        router_backward_kernel if backward else router_forward_kernel,
        tiles.router(experts),
        experts=experts,
        top_k=spec.top_k,
        slots=tiles.power_of_two(spec.top_k),
        sigmoid=spec.sigmoid,
        normalize=spec.normalize,
        seq_dim=spec.seq_dim,
    )


def forward(
    spec: RouterSpec, logits: Tensor, given: Tensor | None, real: Tensor | None, out: Routed
) -> None:
    """Fill `out` from contiguous tensors. `given` takes the place of the router's own choice."""
    (rows, experts), device = logits.shape, logits.get_device()
    config, batch = _config(False, experts, spec), len(out.totals)
    workers = config.tile.workers(rows // batch, 1, chip(device), samples=batch)
    partials = logits.new_empty((batch, workers, 2, experts))
    pointers = (logits, given, real, out.chosen, out.weights, partials)
    launch(config, batch * workers, device, pointers, (), (batch, rows // batch))
    torch.sum(partials, 1, out=out.totals)


def backward(
    spec: RouterSpec,
    logits: Tensor,
    real: Tensor | None,
    chosen: Tensor,
    weights: Tensor,
    dweights: Tensor,
    dshares: Tensor | None,
    dlogits: Tensor,
) -> None:
    """Fill `dlogits` from the gradients of the weights and of each sequence's summed shares."""
    rows, experts = logits.shape
    config, batch = _config(True, experts, spec), 1 if dshares is None else len(dshares)
    pointers = (logits, real, chosen, weights, dweights, dshares, dlogits)
    programs = tiles.ceil_div(rows, config.rows)
    launch(config, programs, logits.get_device(), pointers, (), (batch, rows // batch))
