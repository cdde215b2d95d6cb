"""The router in plain PyTorch, with the signatures and results of the kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.kernels.spec import Routed, RouterSpec


def _log_scores(spec: RouterSpec, logits: Tensor) -> Tensor:
    return F.logsigmoid(logits) if spec.sigmoid else logits


def _over_real(values: Tensor, real: Tensor | None) -> Tensor:
    return values if real is None else values.masked_fill(~real[:, None], 0)


def _by_sequence(spec: RouterSpec, values: Tensor, batch: int) -> Tensor:
    """View `[tokens, experts]` as `[b, s, experts]`."""
    if spec.seq_dim:
        return values.unflatten(0, (batch, -1))
    return values.unflatten(0, (-1, batch)).transpose(0, 1)


def _spread(values: Tensor, chosen: Tensor, like: Tensor) -> Tensor:
    """Return `[tokens, experts]`, with each of the `[tokens, top_k]` values at its expert."""
    return torch.zeros_like(like).scatter_add_(1, chosen.long(), values)


def forward(
    spec: RouterSpec, logits: Tensor, given: Tensor | None, real: Tensor | None, out: Routed
) -> None:
    if given is None:  # a stable sort gives a tie to the lower number, which `topk` may not
        given = logits.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
    out.chosen.copy_(given)
    log_scores = _log_scores(spec, logits)
    shares, picked = log_scores.softmax(1), log_scores.gather(1, given.long())
    if spec.normalize:
        out.weights.copy_(picked.softmax(1))
    else:
        out.weights.copy_(picked.exp() if spec.sigmoid else shares.gather(1, given.long()))
    choices = _spread(torch.ones_like(picked), given, logits)
    for total, values in zip(out.totals.unbind(1), (shares, choices), strict=True):
        total.copy_(_by_sequence(spec, _over_real(values, real), len(total)).sum(1))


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
    shares = _log_scores(spec, logits).softmax(1)
    dlog = _spread(weights * dweights, chosen, logits)
    if spec.normalize:
        dlog -= _spread(weights, chosen, logits) * dlog.sum(1, keepdim=True)
    elif not spec.sigmoid:
        dlog -= shares * dlog.sum(1, keepdim=True)
    if dshares is not None:
        weighted = shares.clone()
        _by_sequence(spec, weighted, len(dshares)).mul_(dshares[:, None])
        dlog += _over_real(weighted - shares * weighted.sum(1, keepdim=True), real)
    dlogits.copy_(dlog * torch.sigmoid(-logits) if spec.sigmoid else dlog)
