"""The named tuples that hold an op's options, inputs and results.

Each op has a `forward` and a `backward` as Triton kernels in this package, and again in plain
PyTorch in `tpnorm/ops/<op>/reference.py`. Both versions take these tuples.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

import torch
from torch import Tensor

DROPOUT_STEPS = 65536  # An element gets 16 random bits, and is kept if they reach the threshold.
PHILOX_ROUNDS = 7
FP8_MULTIPLE = 16  # An FP8 matmul's sizes must be multiples of this.
EXPERT_ROWS = 128  # Each expert's rows are padded to a multiple of this, so no tile has two.


class NormSpec(NamedTuple):
    """The checked options of one norm call."""

    centered: bool  # LayerNorm if true, else RMSNorm
    eps: float
    out_dtype: torch.dtype
    triton: bool
    sum_dtype: torch.dtype | None = None  # of h; None where nothing is added and there is no h
    two_outputs: bool = False
    zero_centered: bool = False
    round_dtype: torch.dtype | None = None  # round to this before the weight
    drops: bool = False  # whether there is dropout, which the fields below describe
    threshold: int = 0  # dropout on x, in DROPOUT_STEPS
    keep_scale: float = 1.0  # the factor on the kept elements of x
    threshold1: int = 0  # the threshold and the factor for x1
    keep_scale1: float = 1.0
    row_offset: int = 0
    seq_dim: int = 0
    row_gap: int = 0  # rows of the mask to skip after each position, for a part of a batch


class NormInputs(NamedTuple):
    """A norm's input tensors. The weights, the biases and `row_scale` must be contiguous."""

    x: Tensor
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    x_bias: Tensor | None = None
    row_scale: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    x1: Tensor | None = None
    weight1: Tensor | None = None
    bias1: Tensor | None = None


class Modulation(NamedTuple):
    """A norm's gate, scale and shift, each with one vector for each sample.

    Once checked they share a shape that broadcasts to x, with at most one leading size above 1.
    """

    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None


def any_modulation(tensors: "Modulation | NormInputs | NormSaved") -> Tensor | None:
    """Return any one of gate, scale and shift, or None if the norm is not modulated."""
    if tensors.gate is not None:
        return tensors.gate
    return tensors.shift if tensors.scale is None else tensors.scale


def sample_dim(vector: Tensor, ndim: int) -> int | None:
    """Return the dimension of an x of `ndim` along which `vector` varies, or None."""
    for dim, size in enumerate(vector.shape[:-1]):
        if size != 1:
            return dim + ndim - vector.dim()
    return None


class Seed(NamedTuple):
    """A dropout seed. It is on the device where the host must not know it, as in a CUDA graph."""

    on_host: int = 0
    on_device: Tensor | None = None  # takes the place of `on_host` if it is set


class NormOutputs(NamedTuple):
    """Contiguous buffers for a norm's results, with None for those that are not wanted."""

    y: Tensor
    y1: Tensor | None = None
    h: Tensor | None = None
    stats: Tensor | None = None  # each row's rstd, then in LayerNorm each row's mean


class NormUpstream(NamedTuple):
    """The gradients of a norm's outputs, with None for an output that was not used."""

    dy: Tensor
    dy1: Tensor | None = None
    dh: Tensor | None = None


class NormSaved(NamedTuple):
    """The tensors that a norm's forward saves for backward."""

    h: Tensor  # x itself where nothing is added
    stats: Tensor
    weight: Tensor | None = None
    weight1: Tensor | None = None
    row_scale: Tensor | None = None
    seed: Tensor | None = None
    x: Tensor | None = None  # these three only if row_scale or gate needs a gradient
    x1: Tensor | None = None
    x_bias: Tensor | None = None
    gate: Tensor | None = None  # the rest only in a modulated norm
    scale: Tensor | None = None
    shift: Tensor | None = None
    bias: Tensor | None = None
    bias1: Tensor | None = None


class NormGrads(NamedTuple):
    """Contiguous buffers for a norm's gradients, with None for those that are not wanted."""

    dx: Tensor
    dx1: Tensor | None = None
    dresidual: Tensor | None = None
    dvectors: Tensor | None = None  # one row for each vector that is wanted; 1-D if that is one
    dmodulation: Tensor | None = None  # those of gate, scale and shift that are wanted, stacked


class WantedVectors(NamedTuple):
    """Which vectors get a gradient, in their order in `NormGrads.dvectors` and `dmodulation`."""

    x_bias: bool = False
    weight: bool = False
    bias: bool = False
    weight1: bool = False
    bias1: bool = False
    gate: bool = False
    scale: bool = False
    shift: bool = False


# All rows share this many of the fields of `WantedVectors`. Each sample has its own of the rest.
SHARED_VECTORS: Final = 5


class GatedSpec(NamedTuple):
    """The checked options of one gated activation."""

    activation: str  # "silu", "gelu" or "gelu_tanh"
    triton: bool
    clamp: float | None = None
    interleaved: bool = False  # a packed input is g0 u0 g1 u1 ..., not [gate | up]


class GatedInputs(NamedTuple):
    gate: Tensor  # without `up`, it holds both operands
    up: Tensor | None = None
    multiplier: Tensor | None = None
    bias: Tensor | None = None


class GatedGrads(NamedTuple):
    """Contiguous buffers for an activation's gradients, with None for those not wanted."""

    dgate: Tensor
    dup: Tensor | None = None
    dmultiplier: Tensor | None = None
    dbias: Tensor | None = None
    out: Tensor | None = None  # the recomputed activation, for the next linear's wgrad


class QKNormSpec(NamedTuple):
    counts: Sequence[int]  # of query, key and value heads
    seq_dim: int
    triton: bool
    factor: float  # multiplies RoPE's cos and sin
    eps: float
    zero_centered: bool


class QKNormInputs(NamedTuple):
    """What QK norm and RoPE read besides the heads. All are contiguous."""

    q_weight: Tensor
    k_weight: Tensor
    frequencies: Tensor | None
    positions: Tensor | None  # [batch, sequence]


class QKNormOutputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    unnormed: Tensor | None  # for backward: the packed input without its values


class QKNormGrads(NamedTuple):
    dpacked: Tensor
    dq_weight: Tensor | None
    dk_weight: Tensor | None


class RouterSpec(NamedTuple):
    """The checked options of one router."""

    top_k: int
    sigmoid: bool  # the scores are sigmoids of the logits, and not their softmax
    normalize: bool  # a token's weights add up to 1
    triton: bool
    seq_dim: int  # the tokens are those of `[s, b]` if this is 0, and of `[b, s]` if it is 1


class Routed(NamedTuple):
    """What a router makes of the logits, `[tokens, experts]`."""

    chosen: Tensor  # int32 [tokens, top_k], the best first
    weights: Tensor  # [tokens, top_k]
    # [b, 2, experts]: over each sequence's real tokens, the sum of each expert's share of the
    # scores, and how many chose it.
    totals: Tensor


class ExpertsSpec(NamedTuple):
    """The checked options of one call of some of a layer's experts."""

    activation: str  # that of `GatedSpec`, or "gpt_oss"
    triton: bool
    clamp: float | None
    interleaved: bool  # the rows of gate_up are g0 u0 g1 u1 ..., not [gate | up]
    first: int  # the number of the first expert that is here
    experts: int  # how many the whole layer has
    distinct: bool  # it is known that no token has chosen one expert twice


class Dispatch(NamedTuple):
    """Where each pair of a token and a chosen expert lies among the rows of the experts' buffers.

    Pair `token * top_k + k` has a row if its expert is here. An expert's rows follow each other in
    the order of their tokens, and are padded to whole tiles of `EXPERT_ROWS`. The buffers have room
    for the heaviest load, and nothing reads or writes beyond the last expert.
    """

    starts: Tensor  # [experts here + 1]: each expert's first row, then the end of the last
    counts: Tensor  # [experts here]: its rows without the padding
    tile_expert: Tensor  # [tiles], counting from the first expert that is here
    row_token: Tensor  # [rows]; padding repeats one of the expert's own tokens
    row_pair: Tensor  # [rows]; -1 for padding
    row_weight: Tensor  # [rows]: the router's weight, and 0 for padding
    pair_row: Tensor  # [tokens, top_k]; -1 where the expert is not here


class Fp8Tensor(NamedTuple):
    """A tensor that equals its FP8 values times `scale`, stored by rows, transposed, or both."""

    rows: Tensor | None  # [..., width]
    columns: Tensor | None  # [width, tokens], with zeros up to a multiple of FP8_MULTIPLE tokens
    scale: Tensor  # one float32

    @property
    def dtype(self) -> torch.dtype:
        values = self.columns if self.rows is None else self.rows
        assert values is not None
        return values.dtype


class Fp8Norm(NamedTuple):
    """The tensors from which backward recomputes a norm's output in FP8."""

    h: Tensor
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor
    scale: Tensor


class Spans(NamedTuple):
    """Who attends to whom, as a `[batch, length]` tensor of integers for each field.

    A query attends to its `first_key`, and to the real tokens after that one and before `end_key`.
    """

    first_key: Tensor
    end_key: Tensor
    unbroken_from: Tensor  # from here to `end_key` there is no padding
    is_real: Tensor
    first_query: Tensor  # queries from this one up to `end_query` attend to this token
    end_query: Tensor


class AttentionInputs(NamedTuple):
    q: Tensor  # [batch, heads, queries, head_dim]
    k: Tensor  # [batch, kv heads, length, head_dim]
    v: Tensor
    spans: Tensor  # int32 [batch, field of Spans, length], contiguous


class AttentionOutputs(NamedTuple):
    out: Tensor
    lse: Tensor  # each query's log-sum-exp, to base 2


class AttentionGrads(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor


class LossTerms(NamedTuple):
    """The weights of the cross-entropy's three terms."""

    label: float = 1.0  # 1 - smoothing
    uniform: float = 0.0  # smoothing / vocabulary
    z_loss: float = 0.0
