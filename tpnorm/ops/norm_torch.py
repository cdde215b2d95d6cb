"""The norms in plain PyTorch, with the signatures, results and masks of the kernels."""

import torch
from torch import Tensor

from tpnorm.kernels.spec import NormGrads, NormSpec, keep_scale
from tpnorm.ops.backend import compute_dtype
from tpnorm.ops.dropout import keep_mask


def _dropout(x: Tensor, spec: NormSpec, seed: Tensor | None, branch: int) -> Tensor:
    threshold = spec.threshold1 if branch else spec.threshold
    if not threshold:
        return x
    place = (spec.row_offset, spec.seq_dim, branch)
    keep = keep_mask(x.new_empty(0), x.shape, threshold, spec.seed, seed, *place)
    return torch.where(keep, x * keep_scale(threshold), 0)


def _weighted(x: Tensor, weight: Tensor | None, spec: NormSpec) -> Tensor:
    if weight is None:
        return x
    weight = weight.to(x.dtype)
    return x * (weight + 1 if spec.zero_centered else weight)


def _rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.to(dtype).to(x.dtype)


def sum_branches(
    spec: NormSpec, x: Tensor, x1: Tensor | None, x_bias: Tensor | None, seed: Tensor | None
) -> Tensor:
    """dropout(x + x_bias) + dropout(x1), not yet rounded."""
    total = x.to(compute_dtype(x.dtype))
    total = _dropout(total if x_bias is None else total + x_bias, spec, seed, 0)
    return total if x1 is None else total + _dropout(x1.to(total.dtype), spec, seed, 1)


def norm_forward(
    spec: NormSpec,
    x: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    row_scale: Tensor | None,
    vectors: tuple[Tensor | None, ...],
    seed: Tensor | None,
    outputs: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
) -> None:
    y, y1, h, stats = outputs
    x_bias, weight, bias, weight1, bias1 = vectors
    total = sum_branches(spec, x, x1, x_bias, seed)
    if row_scale is not None:
        total = total * row_scale[..., None]
    if residual is not None:
        total = total + residual
    if h is not None:
        total = h.copy_(total).to(total.dtype)
    total = total.contiguous()  # the order of a sum follows the strides
    if spec.centered:
        mean = total.mean(-1, keepdim=True)
        total = total - mean
    rstd = torch.rsqrt((total * total).mean(-1, keepdim=True) + spec.eps)
    if stats is not None:
        stats.copy_((torch.stack([rstd, mean]) if spec.centered else rstd).flatten())
    normed = _rounded(total * rstd, spec.round_dtype)
    for out, w, b in ((y, weight, bias), (y1, weight1, bias1)):
        if out is not None:
            scaled = _weighted(normed, w, spec)
            out.copy_(scaled if b is None else scaled + b)


def norm_backward(
    spec: NormSpec,
    upstream: tuple[Tensor, Tensor | None, Tensor | None],
    h: Tensor,
    stats: Tensor,
    row_scale: Tensor | None,
    weight: Tensor | None,
    weight1: Tensor | None,
    seed: Tensor | None,
    grads: NormGrads,
) -> None:
    dy = upstream[0].to(stats.dtype).contiguous()
    dy1 = dy if upstream[1] is None else upstream[1].to(stats.dtype).contiguous()
    stats = stats.view(-1, *h.shape[:-1], 1)
    rstd = stats[0]
    normed = h.to(stats.dtype).contiguous()
    normed = (normed - stats[1] if spec.centered else normed) * rstd
    g = _weighted(dy, weight, spec)
    if upstream[1] is not None:
        g = g + _weighted(dy1, weight1, spec)
    ds = g - normed * (g * normed).mean(-1, keepdim=True)
    ds = (ds - g.mean(-1, keepdim=True) if spec.centered else ds) * rstd
    if upstream[2] is not None:
        ds = ds + upstream[2]
    if grads.residual is not None:
        grads.residual.copy_(ds)
    if row_scale is not None:
        ds = ds * row_scale[..., None]
    if grads.x1 is not None:
        grads.x1.copy_(_dropout(ds, spec, seed, 1))
    dx = _dropout(ds, spec, seed, 0)
    grads.x.copy_(dx)
    if grads.vectors is not None:
        normed = _rounded(normed, spec.round_dtype)
        terms = ((dx, None), (dy, normed), (dy, None), (dy1, normed), (dy1, None))
        chosen = [term for term, wanted in zip(terms, grads.wanted, strict=True) if wanted]
        for out, (grad, factor) in zip(grads.vectors, chosen, strict=True):
            out.copy_((grad if factor is None else grad * factor).reshape(-1, h.shape[-1]).sum(0))
