"""The two passes over a chunk of logits. `tpnorm.kernels.cross_entropy` has the maths."""

import torch
from torch import Tensor

from tpnorm.ops.backend import compute_dtype, kernel_module


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == labels[:, None]


def logit_stats(logits: Tensor, labels: Tensor, triton: bool) -> Tensor:
    """`[rows, 3]`: the log-sum-exp, the label's logit (0 if not here) and the sum of the logits."""
    dtype = compute_dtype(logits.dtype)
    if triton and logits.numel():
        stats = logits.new_empty((len(logits), 3), dtype=dtype)
        kernel_module("cross_entropy").logit_stats(logits, labels, stats)
        return stats
    x = logits.to(dtype)
    return torch.stack([x.logsumexp(1), x.where(_is_label(x, labels), 0).sum(1), x.sum(1)], 1)


def logit_grad_(
    logits: Tensor,
    labels: Tensor,
    counted: Tensor,
    stats: Tensor,
    terms: tuple[float, float, float],
    triton: bool,
) -> None:
    """Overwrite `logits` with the gradient of the summed loss, given `stats` over all ranks."""
    if triton and logits.numel():
        kernel_module("cross_entropy").logit_grad_(logits, labels, counted, stats, terms)
        return
    hit, floor, z_loss = terms
    lse = stats[:, :1]
    grad = (logits - lse).exp_().mul_(1 + 2 * z_loss * lse).sub_(floor)
    grad = torch.where(_is_label(logits, labels), grad - hit, grad)
    logits.copy_(grad.where(counted[:, None] != 0, 0))
