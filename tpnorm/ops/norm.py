"""The public norm functions."""

from typing import Literal

import torch
from torch import Tensor

from tpnorm.ops.backend import Backend
from tpnorm.ops.dropout import Seed
from tpnorm.ops.norm_call import fused_norm

NormKind = Literal["rms", "layer"]


def resolve_kind(norm: NormKind, eps: float | None) -> tuple[bool, float]:
    """Whether the norm subtracts the mean, and its eps."""
    if norm not in ("rms", "layer"):
        raise ValueError(f"norm must be 'rms' or 'layer', got {norm!r}")
    default = 1e-5 if norm == "layer" else 1e-6
    return norm == "layer", default if eps is None else eps


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight + bias` over the last dimension, computed in float32.

    Args:
        zero_centered: multiply by `1 + weight`.
        round_before_weight: round to the dtype of `x` before the weight, as Hugging Face's Llama.
        out_dtype: the result's dtype; by default that of `x`, under autocast too.
        out: a buffer for the result, which may be `x`. Only where no gradient is recorded.
        backend: "triton" or "torch"; by default Triton on a GPU and PyTorch elsewhere.
    """
    return fused_norm(
        False, 1, x, (None, weight, bias, None, None), eps, zero_centered, round_before_weight,
        out_dtype, backend, (out, None, None),
    )[0]  # fmt: skip


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: Backend = None,
) -> Tensor:
    """`rms_norm` of `x - mean(x)`, with the same options."""
    return fused_norm(
        True, 1, x, (None, weight, bias, None, None), eps, zero_centered, round_before_weight,
        out_dtype, backend, (out, None, None),
    )[0]  # fmt: skip


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    seed: Seed = None,
    row_offset: int = 0,
    seq_dim: int = 0,
    x_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(h), h)` with `h = row_scale * dropout(x + x_bias) + residual`, in one kernel.

    Backward keeps only h and the row statistics. Options beyond those of `rms_norm`:

    Args:
        seed: an integer or a one-element int64 tensor; by default drawn from torch's generator.
        row_offset: the global number of the first row, where `x` is a shard of the sequence.
        seq_dim: 0 for `[s, b, h]` or `[tokens, h]`, 1 for `[b, s, h]`. Both get the same mask.
        row_scale: broadcasts to `x.shape[:-1]`.
        residual_dtype: the dtype of h; by default that of `x + residual`.
        residual_out: a buffer for h, which may be `residual`.
    """
    y, _, h = fused_norm(
        False, 2, x, (x_bias, weight, bias, None, None), eps, zero_centered, round_before_weight,
        out_dtype, backend, (out, None, residual_out), residual, residual_dtype, row_scale,
        dropout_p, seed, row_offset, seq_dim,
    )  # fmt: skip
    return y, h


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    seed: Seed = None,
    row_offset: int = 0,
    seq_dim: int = 0,
    x_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    backend: Backend = None,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` with LayerNorm in place of RMSNorm."""
    y, _, h = fused_norm(
        True, 2, x, (x_bias, weight, bias, None, None), eps, zero_centered, round_before_weight,
        out_dtype, backend, (out, None, residual_out), residual, residual_dtype, row_scale,
        dropout_p, seed, row_offset, seq_dim,
    )  # fmt: skip
    return y, h


def parallel_add_norm(
    x: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    *,
    norm: NormKind = "rms",
    eps: float | None = None,
    dropout_p: float = 0.0,
    dropout1_p: float | None = None,
    seed: Seed = None,
    row_offset: int = 0,
    seq_dim: int = 0,
    x_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    zero_centered: bool = False,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    out1: Tensor | None = None,
    residual_out: Tensor | None = None,
    backend: Backend = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(y, y1, h)` for a block whose attention and MLP run side by side.

    `h = row_scale * (dropout(x + x_bias) + dropout(x1)) + residual` is normalised once; y takes
    `weight` and `bias`, and y1 takes `weight1` and `bias1`. `x1` has a mask of its own, at the
    rate `dropout1_p` (by default `dropout_p`). The other options are those of `add_rms_norm`.
    """
    centered, eps = resolve_kind(norm, eps)
    return fused_norm(
        centered, 3, x, (x_bias, weight, bias, weight1, bias1), eps, zero_centered,
        round_before_weight, out_dtype, backend, (out, out1, residual_out), residual,
        residual_dtype, row_scale, dropout_p, seed, row_offset, seq_dim, x1,
        dropout_p if dropout1_p is None else dropout1_p,
    )  # fmt: skip
