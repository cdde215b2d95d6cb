"""The norms in plain PyTorch, with the signatures, results and masks of the kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tpnorm.kernels.spec import (
    SHARED_VECTORS,
    NormGrads,
    NormInputs,
    NormOutputs,
    NormSaved,
    NormSpec,
    NormUpstream,
    QKNormSpec,
    Seed,
    WantedVectors,
)
from tpnorm.ops.backend import compute_dtype
from tpnorm.ops.dropout import keep_mask


def _dropout(x: Tensor, spec: NormSpec, seed: Seed, branch: int) -> Tensor:
    threshold = spec.threshold1 if branch else spec.threshold
    scale = spec.keep_scale1 if branch else spec.keep_scale
    if scale == 1:
        return x
    keep = keep_mask(
        like=x.new_empty(0),
        shape=x.shape,
        threshold=threshold,
        seed_value=seed.on_host,
        seed=seed.on_device,
        row_offset=spec.row_offset,
        seq_dim=spec.seq_dim,
        branch=branch,
        row_gap=spec.row_gap,
    )
    return torch.where(keep, x * scale, 0)


def weighted(x: Tensor, weight: Tensor | None, spec: NormSpec | QKNormSpec) -> Tensor:
    if weight is None:
        return x
    weight = weight.to(x.dtype)
    return x * (weight + 1 if spec.zero_centered else weight)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: NormSpec) -> Tensor:
    x = weighted(x, weight, spec)
    return x if bias is None else x + bias


def _scaled(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else x * (1 + scale.to(x.dtype))


def rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return x if dtype is None else x.to(dtype).to(x.dtype)


def amax_bits(x: Tensor) -> Tensor:
    """Return the largest magnitude in `x` as a float32's bits, as `kernels.fp8_blocks` does."""
    return x.abs().max().float().view(1).view(torch.int32) & 0x7FFFFFFF


def sum_branches(
    spec: NormSpec, x: Tensor, x1: Tensor | None, x_bias: Tensor | None, seed: Seed
) -> Tensor:
    """Return `dropout(x + x_bias) + dropout(x1)` in the compute dtype."""
    total = x.to(compute_dtype(x.dtype))
    total = _dropout(total if x_bias is None else total + x_bias, spec, seed, 0)
    return total if x1 is None else total + _dropout(x1.to(total.dtype), spec, seed, 1)


def forward(spec: NormSpec, inputs: NormInputs, seed: Seed, outputs: NormOutputs) -> None:
    y, y1, h, stats = outputs
    total = sum_branches(spec, inputs.x, inputs.x1, inputs.x_bias, seed)
    if inputs.row_scale is not None:
        total = total * inputs.row_scale[..., None]
    if inputs.gate is not None:
        total = total * inputs.gate
    if inputs.residual is not None:
        total = total + inputs.residual
    if h is not None:
        total = h.copy_(total).to(total.dtype)
    total = total.contiguous()  # the order of a sum follows the strides
    if spec.centered:
        mean = total.mean(-1, keepdim=True)
        total = total - mean
    rstd = torch.rsqrt((total * total).mean(-1, keepdim=True) + spec.eps)
    if stats is not None:
        stats.copy_((torch.stack([rstd, mean]) if spec.centered else rstd).flatten())
    normed = rounded(total * rstd, spec.round_dtype)
    for out, weight, bias in ((y, inputs.weight, inputs.bias), (y1, inputs.weight1, inputs.bias1)):
        if out is not None:
            scaled = _scaled(_affine(normed, weight, bias, spec), inputs.scale)
            out.copy_(scaled if inputs.shift is None else scaled + inputs.shift)


def _modulation_terms(
    spec: NormSpec,
    upstream: NormUpstream,
    saved: NormSaved,
    seed: Seed,
    wanted: WantedVectors,
    normed: Tensor,
    dgated: Tensor,
) -> Iterator[Tensor]:
    """Yield each row's term of dgate, dscale and dshift, for those that are wanted."""
    dy, dy1 = upstream.dy.to(normed.dtype), upstream.dy1
    if wanted.gate:
        assert saved.x is not None
        yield dgated * sum_branches(spec, saved.x, saved.x1, saved.x_bias, seed)
    if wanted.scale:
        term = dy * _affine(normed, saved.weight, saved.bias, spec)
        yield (
            term if dy1 is None else term + dy1 * _affine(normed, saved.weight1, saved.bias1, spec)
        )
    if wanted.shift:
        yield dy if dy1 is None else dy + dy1


def backward(
    spec: NormSpec,
    upstream: NormUpstream,
    saved: NormSaved,
    seed: Seed,
    wanted: WantedVectors,
    grads: NormGrads,
    dx_amax: Tensor | None = None,
) -> None:
    h, wide = saved.h, saved.stats.dtype
    dy = _scaled(upstream.dy.to(wide).contiguous(), saved.scale)
    dy1 = dy if upstream.dy1 is None else _scaled(upstream.dy1.to(wide).contiguous(), saved.scale)
    stats = saved.stats.view(-1, *h.shape[:-1], 1)
    rstd = stats[0]
    normed = h.to(wide).contiguous()
    normed = (normed - stats[1] if spec.centered else normed) * rstd
    g = weighted(dy, saved.weight, spec)
    if upstream.dy1 is not None:
        g = g + weighted(dy1, saved.weight1, spec)
    ds = g - normed * (g * normed).mean(-1, keepdim=True)
    ds = (ds - g.mean(-1, keepdim=True) if spec.centered else ds) * rstd
    if upstream.dh is not None:
        ds = ds + upstream.dh
    if grads.dresidual is not None:
        grads.dresidual.copy_(ds)
    if saved.row_scale is not None:
        ds = ds * saved.row_scale[..., None]
    normed = rounded(normed, spec.round_dtype)
    if grads.dmodulation is not None:
        terms = _modulation_terms(spec, upstream, saved, seed, wanted, normed, ds)
        for out, term in zip(grads.dmodulation, terms, strict=True):
            out.copy_(term.sum_to_size(out.shape))
    if saved.gate is not None:
        ds = ds * saved.gate
    if grads.dx1 is not None:
        grads.dx1.copy_(_dropout(ds, spec, seed, 1))
    dx = _dropout(ds, spec, seed, 0)
    grads.dx.copy_(dx)
    if dx_amax is not None:
        dx_amax.copy_(amax_bits(grads.dx))
    if grads.dvectors is not None:
        pairs = ((dx, None), (dy, normed), (dy, None), (dy1, normed), (dy1, None))
        chosen = [pair for pair, want in zip(pairs, wanted[:SHARED_VECTORS], strict=True) if want]
        for out, (grad, factor) in zip(grads.dvectors.view(-1, h.shape[-1]), chosen, strict=True):
            out.copy_((grad if factor is None else grad * factor).reshape(-1, h.shape[-1]).sum(0))
