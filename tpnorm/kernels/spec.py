"""What a call asks for. The Triton kernels and the PyTorch path both work from these."""

from typing import NamedTuple

import torch
from torch import Tensor

DROPOUT_STEPS = 65536  # An element gets 16 random bits, and is kept if they reach the threshold.
PHILOX_ROUNDS = 7


def keep_scale(threshold: int) -> float:
    """The factor on kept elements: the inverse of the share that is really kept."""
    return DROPOUT_STEPS / (DROPOUT_STEPS - threshold) if threshold < DROPOUT_STEPS else 0.0


class NormSpec(NamedTuple):
    """The options of one norm call."""

    centered: bool  # LayerNorm if true, else RMSNorm
    eps: float
    zero_centered: bool
    round_dtype: torch.dtype | None  # round to this before the weight
    out_dtype: torch.dtype
    sum_dtype: torch.dtype | None  # of h; None where nothing is added and there is no h
    two_outputs: bool
    threshold: int  # dropout on x, in DROPOUT_STEPS
    threshold1: int  # dropout on x1
    seed: int  # used where the call has no seed tensor
    row_offset: int
    seq_dim: int
    triton: bool


class NormGrads(NamedTuple):
    """Buffers for the norm's backward to fill; None for a gradient that is not wanted."""

    x: Tensor
    x1: Tensor | None
    residual: Tensor | None
    vectors: Tensor | None  # [sum(wanted), width]
    wanted: tuple[bool, ...]  # which of x_bias, weight, bias, weight1, bias1 are in `vectors`


class GateSpec(NamedTuple):
    """The options of one gated activation."""

    activation: str  # "silu", "gelu" or "gelu_tanh"
    clamp: float | None
    interleaved: bool  # a packed input is g0 u0 g1 u1 ..., not [gate | up]
    triton: bool
