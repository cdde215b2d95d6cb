"""Attention's core for a stripe: this rank's queries attend to the keys and values of all ranks.

Forward all-gathers the keys and values, and saves only this rank's. Backward gathers them again,
and reduce-scatters their gradients. A row with a mask takes the varlen kernel, and one without
takes SDPA's, as in one process.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.context import replicas
from tpnorm.context.layout import StripeLayout, spans_of_stripe, unmasked_spans
from tpnorm.context.sdpa import StripedSdpa, as_heads, as_tokens
from tpnorm.kernels.spec import AttentionGrads, AttentionInputs, AttentionOutputs
from tpnorm.ops.attention import autograd as varlen
from tpnorm.ops.backend import (
    Backend,
    cast,
    compute_dtype,
    quick_apply,
    refuse_double_backward,
    uses_triton,
    without_grads_after,
)
from tpnorm.ops.operators import as_operator
from tpnorm.ops.token_layout import TokenLayout
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.guard import check_equal_shards
from tpnorm.torch_internals import SdpaKernel, group_named


class StripeCore:
    """The `core` of a `ParallelAttention` on a `cp_group`. Its layout is a `StripeLayout`.

    Args:
        weights: those of the model that this layer is in.
        is_first: this is the model's first attention, which prepares the weights in each forward.
    """

    def __init__(self, weights: replicas.Replicas, is_first: bool, backend: Backend) -> None:
        self.weights, self.is_first, self.backend = weights, is_first, backend

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layout: TokenLayout | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        if not isinstance(layout, StripeLayout):
            raise TypeError("with a cp_group, core needs the layout that its layer's forward makes")
        cp = layout.cp
        if torch.compiler.is_compiling():
            replicas.mark_unprepared()
        else:
            self.weights.before_forward(refresh=self.is_first)
            check_equal_shards("attention's keys", k, cp)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        spec = _Spec(cp.name, cp.rank, causal, scale, uses_triton(v, self.backend))
        out = _apply(cast(q, v.dtype), cast(k, v.dtype), v, layout.spans, spec)
        return F.pad(out[:, :, :-1], (0, 0, 0, 1)) if layout.ends_in_filling() else out


class _Spec(NamedTuple):
    group_name: str
    rank: int
    causal: bool
    scale: float
    triton: bool


def _gather(k: Tensor, v: Tensor, cp: Group) -> Tensor:
    """Return all keys and values, as `[rank, key or value, tokens, batch, heads, head_dim]`."""
    own = torch.stack([k.movedim(2, 0), v.movedim(2, 0)])
    return comm.all_gather(own[None], cp).wait()


def _sdpa_for(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, spec: _Spec
) -> StripedSdpa | None:
    """Return attention on SDPA's kernel, unless there is a mask or that gives no log-sum-exp."""
    kernel = SdpaKernel.chosen_for(q, k, v, spec.causal) if spans is None else None
    return None if kernel is None else StripedSdpa(kernel, spec.rank, spec.causal, spec.scale)


def _varlen_inputs(
    q: Tensor, keys_values: Tensor, spans: Tensor | None, spec: _Spec
) -> AttentionInputs:
    """Put the gathered keys and values into the row's order."""
    k, v = map(as_heads, keys_values.movedim(0, 2).flatten(1, 2))
    if spans is None:
        whole = unmasked_spans(len(q), k.shape[2], spec.causal, q.device)
        spans = spans_of_stripe(whole, spec.rank, len(keys_values))
    return AttentionInputs(q, k, v, spans)


def _allocate_outputs(q: Tensor, *_: Any) -> AttentionOutputs:
    """Allocate `out` with the strides of q, so that the next linear reads it without a copy."""
    lse = q.new_empty(q.shape[:3], dtype=compute_dtype(q.dtype))
    return AttentionOutputs(torch.empty_like(q), lse)


def _allocate_grads(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> AttentionGrads:
    return AttentionGrads(torch.empty_like(q), torch.empty_like(k), torch.empty_like(v))


def forward(q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, spec: _Spec) -> AttentionOutputs:
    """Return the output and the log-sum-exp for this rank's `[b, heads, s / cp, head_dim]`."""
    replicas.prepare_unprepared()
    if not q.numel() or q.is_meta:
        return _allocate_outputs(q)
    cp, sdpa = Group(group_named(spec.group_name)), _sdpa_for(q, k, v, spans, spec)
    if sdpa is None:
        inputs = _varlen_inputs(q, _gather(k, v, cp), spans, spec)
        return varlen.forward(*inputs, spec.scale, spec.triton)
    results, outputs = sdpa.forward(as_tokens(q), _gather(k, v, cp)), _allocate_outputs(q)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(as_heads(result))
    return outputs


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor | None,
    outputs: AttentionOutputs,
    dout: Tensor,
    spec: _Spec,
) -> AttentionGrads:
    """Return the gradients of this rank's q, k and v, from the arguments and results of forward."""
    if not q.numel() or q.is_meta:
        return _allocate_grads(q, k, v)
    cp, sdpa = Group(group_named(spec.group_name)), _sdpa_for(q, k, v, spans, spec)
    if sdpa is None:
        inputs = _varlen_inputs(q, _gather(k, v, cp), spans, spec)
        dq, *of_row = varlen.backward(inputs, outputs, dout, spec.scale, spec.triton)
        del inputs
        by_rank = [grad.movedim(2, 0).unflatten(0, (-1, cp.size)).movedim(1, 0) for grad in of_row]
        terms = torch.stack(by_rank, 1)
    else:
        terms = _gather(k, v, cp)
        out, lse = map(as_tokens, outputs)
        wide_dq = sdpa.backward(as_tokens(dout), as_tokens(q), terms, out, lse)
        dq = torch.empty_like(q).copy_(as_heads(wide_dq))
    dk, dv = map(as_heads, comm.reduce_scatter(terms, cp).wait()[0])
    return AttentionGrads(dq, torch.empty_like(k).copy_(dk), torch.empty_like(v).copy_(dv))


def _gradients(ctx: Any, dout: Tensor, run: Any = backward) -> AttentionGrads:
    refuse_double_backward("tpnorm's attention")
    *inputs, out, lse = ctx.saved_tensors
    return run(*inputs, AttentionOutputs(out, lse), dout, ctx.spec)


class _StripeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, spans: Tensor | None, spec: _Spec
    ) -> Tensor:
        out, lse = forward(q, k, v, spans, spec)
        ctx.save_for_backward(q, k, v, spans, out, lse)
        ctx.spec = spec
        return out

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        return without_grads_after(_gradients(ctx, dout), ctx)


# Compiled code runs both passes as custom operators. If it saw the collectives, it would take the
# two all-gathers for one, and save the keys and values of the whole row.


def _save_for_op(ctx: Any, *arguments: Any) -> None:
    q, k, v, spans, ctx.spec, (out, lse) = arguments
    ctx.mark_non_differentiable(lse)
    ctx.save_for_backward(q, k, v, spans, out, lse)


_backward_op = as_operator("stripe_attention_backward", backward, _allocate_grads)
_forward_op = as_operator(
    "stripe_attention",
    forward,
    _allocate_outputs,
    _save_for_op,
    lambda ctx, needs_grad, upstream: _gradients(ctx, upstream.out, _backward_op),
)
_apply = quick_apply(_StripeAttention, operator=lambda *arguments: _forward_op(*arguments).out)
