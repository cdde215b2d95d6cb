"""The split into normed heads in plain PyTorch, with the signatures and results of the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tpnorm.kernels.spec import QKNormGrads, QKNormInputs, QKNormOutputs, QKNormSpec
from tpnorm.ops.backend import compute_dtype
from tpnorm.ops.norm.reference import weighted
from tpnorm.ops.rotary.reference import rotated, views_by_group


def _normed(spec: QKNormSpec, grouped: Tensor) -> tuple[Tensor, Tensor]:
    """Return one of `views_by_group` as normed `[b, heads, s, d]`, and the factor that did it."""
    x = grouped.flatten(1, 2).to(compute_dtype(grouped.dtype)).contiguous()
    rstd = torch.rsqrt((x * x).mean(-1, keepdim=True) + spec.eps)
    return x * rstd, rstd


def forward(spec: QKNormSpec, packed: Tensor, inputs: QKNormInputs, outputs: QKNormOutputs) -> None:
    q, k, v, unnormed = outputs
    *queries_and_keys, values = views_by_group(packed, [q, k, v], spec.seq_dim)
    weights = inputs.q_weight, inputs.k_weight
    for out, grouped, weight in zip((q, k), queries_and_keys, weights, strict=True):
        y = weighted(_normed(spec, grouped)[0], weight, spec)
        out.copy_(rotated(y, inputs.frequencies, inputs.positions, spec.factor, 1))
    v.copy_(values.flatten(1, 2))
    if unnormed is not None:
        copies = views_by_group(unnormed, [q, k], spec.seq_dim)
        for copy, grouped in zip(copies, queries_and_keys, strict=True):
            copy.copy_(grouped)


def backward(
    spec: QKNormSpec,
    dheads: Sequence[Tensor],
    unnormed: Tensor,
    inputs: QKNormInputs,
    grads: QKNormGrads,
) -> None:
    *targets, dvalues = views_by_group(grads.dpacked, dheads, spec.seq_dim)
    dq, dk, dv = dheads
    saved = views_by_group(unnormed, [dq, dk], spec.seq_dim)
    weights, dweights = (inputs.q_weight, inputs.k_weight), (grads.dq_weight, grads.dk_weight)
    of_each_norm = zip((dq, dk), saved, weights, targets, dweights, strict=True)
    for dout, grouped, weight, target, dweight in of_each_norm:
        normed, rstd = _normed(spec, grouped)
        dout = dout.to(normed.dtype).contiguous()
        dy = rotated(dout, inputs.frequencies, inputs.positions, spec.factor, -1)
        if dweight is not None:
            dweight.copy_((dy * normed).sum((0, 1, 2)))
        dnormed = weighted(dy, weight, spec)
        dx = (dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * rstd
        target.copy_(dx.reshape(target.shape))
    dvalues.copy_(dv.reshape(dvalues.shape))
