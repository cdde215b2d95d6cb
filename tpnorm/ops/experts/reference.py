"""The experts in plain PyTorch, with the signatures and results of the kernels.

It loops over the experts, so on a GPU the host waits for their loads.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.kernels.spec import EXPERT_ROWS, Dispatch, ExpertsSpec
from tpnorm.ops.backend import compute_dtype


def _spans(rows: Dispatch) -> Iterator[tuple[int, slice]]:
    """Yield each expert with its rows. This path never touches the padding."""
    pairs = zip(rows.starts.tolist(), rows.counts.tolist(), strict=False)
    for expert, (start, count) in enumerate(pairs):
        yield expert, slice(start, start + count)


def _product(a: Tensor, b: Tensor) -> Tensor:
    wide = compute_dtype(a.dtype)
    with torch.autocast(a.device.type, enabled=False):
        return a.to(wide) @ b.to(wide)


def _gate_and_up(spec: ExpertsSpec, packed: Tensor) -> tuple[Tensor, ...]:
    return (packed[:, 0::2], packed[:, 1::2]) if spec.interleaved else packed.chunk(2, 1)


def _gate(spec: ExpertsSpec, g: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return act(g), its derivative, and the factor that it is multiplied by."""
    if spec.clamp is not None:
        g, u = g.clamp(max=spec.clamp), u.clamp(-spec.clamp, spec.clamp)
    if spec.activation in ("silu", "gpt_oss"):
        scale, offset = (1.702, 1.0) if spec.activation == "gpt_oss" else (1.0, 0.0)
        cdf = torch.sigmoid(scale * g)
        return g * cdf, cdf + scale * g * cdf * (1 - cdf), u + offset
    approximate = "tanh" if spec.activation == "gelu_tanh" else "none"
    slope = torch.ops.aten.gelu_backward(torch.ones_like(g), g, approximate=approximate)
    return F.gelu(g, approximate=approximate), slope, u


def dispatch(order: Tensor, bounds: Tensor, weights: Tensor, out: Dispatch) -> None:
    out.counts.copy_(bounds.diff())
    out.starts.copy_(F.pad((out.counts + -out.counts % EXPERT_ROWS).cumsum(0), (1, 0)))
    edges = bounds.tolist()
    for expert, span in _spans(out):
        pairs = order[edges[expert] : edges[expert + 1]]
        out.row_pair[span], out.row_token[span] = pairs, pairs // out.pair_row.shape[1]
        out.row_weight[span] = weights.view(-1)[pairs]
        out.pair_row.view(-1)[pairs] = torch.arange(span.start, span.stop).to(out.pair_row)


def matmul(rows: Dispatch, x: Tensor, weight: Tensor, out: Tensor, gather: bool) -> None:
    for expert, span in _spans(rows):
        out[span] = _product(x[rows.row_token[span] if gather else span], weight[expert].t())


def gate_up(
    spec: ExpertsSpec,
    rows: Dispatch,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    inner: Tensor | None,
    first_row: int = 0,
) -> None:
    for expert, span in _spans(rows):
        if span.stop <= first_row:
            continue
        wide = _product(x[rows.row_token[span]], weight[expert].t())
        both = (wide if bias is None else wide + bias[expert]).to(x.dtype)
        if out is not None:
            out[span] = both[: len(out[span])]
        if inner is not None:
            act, _, factor = _gate(spec, *_gate_and_up(spec, both.to(wide.dtype)))
            inner[span] = act * factor * rows.row_weight[span, None]


def gate_backward(
    spec: ExpertsSpec,
    rows: Dispatch,
    saved: Tensor,
    dinner: Tensor,
    dgate_up: Tensor,
    inner: Tensor | None,
    dweights: Tensor,
) -> None:
    wide = compute_dtype(dinner.dtype)
    for _, span in _spans(rows):
        both = torch.cat([saved[span], dgate_up[span][len(saved[span]) :]])
        g, u = _gate_and_up(spec, both.to(wide))
        act, slope, factor = _gate(spec, g, u)
        pairs, upstream = rows.row_pair[span], dinner[span].to(wide)
        weight = rows.row_weight[span, None]
        dweights.view(-1)[pairs] = (upstream * act * factor).sum(1).to(dweights.dtype)
        if inner is not None:
            inner[span] = act * factor * weight
        dg, du = upstream * weight * factor * slope, upstream * weight * act
        if spec.clamp is not None:
            dg, du = dg.masked_fill(g > spec.clamp, 0), du.masked_fill(u.abs() > spec.clamp, 0)
        for target, gradient in zip(_gate_and_up(spec, dgate_up[span]), (dg, du), strict=True):
            target.copy_(gradient)


def sum_rows(rows: Dispatch, values: Tensor, out: Tensor) -> None:
    total = torch.zeros_like(out, dtype=compute_dtype(out.dtype))
    for row in rows.pair_row.unbind(1):
        total += values[row.clamp(min=0)].masked_fill_(row[:, None] < 0, 0)
    out.copy_(total)


def wgrad(rows: Dispatch, tokens: Tensor, values: Tensor, out: Tensor, accumulate: bool) -> None:
    for expert, span in _spans(rows):
        product = _product(tokens[rows.row_token[span]].t(), values[span])
        out[expert] = out[expert] + product if accumulate else product
