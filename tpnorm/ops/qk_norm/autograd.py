"""Allocation and autograd for the split into normed heads.

Backward needs the queries and keys from before the norm. Forward saves a copy of those, since to
save `packed` would keep the values a second time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.kernels.spec import QKNormGrads, QKNormInputs, QKNormOutputs, QKNormSpec
from tpnorm.ops.backend import kernel_module, refuse_double_backward, without_grads_after
from tpnorm.ops.operators import as_operator
from tpnorm.ops.qk_norm import reference
from tpnorm.ops.rotary.autograd import allocate_heads, allocate_packed
from tpnorm.torch_internals import direct_apply


def _allocate_outputs(
    spec: QKNormSpec, packed: Tensor, inputs: QKNormInputs, saves: bool = True
) -> QKNormOutputs:
    q, k, v = allocate_heads(packed, spec.counts, spec.seq_dim)
    return QKNormOutputs(q, k, v, allocate_packed([q, k], spec.seq_dim) if saves else None)


def _allocate_grads(
    spec: QKNormSpec,
    dheads: list[Tensor],
    unnormed: Tensor,
    inputs: QKNormInputs,
    with_dweights: bool,
) -> QKNormGrads:
    dpacked = allocate_packed(dheads, spec.seq_dim)
    if not with_dweights:
        return QKNormGrads(dpacked, None, None)
    allocate = torch.empty_like if dpacked.numel() else torch.zeros_like
    return QKNormGrads(dpacked, allocate(inputs.q_weight), allocate(inputs.k_weight))


def forward(
    spec: QKNormSpec, packed: Tensor, inputs: QKNormInputs, saves: bool = True
) -> QKNormOutputs:
    outputs = _allocate_outputs(spec, packed, inputs, saves)
    if packed.numel():
        path = kernel_module("qk_norm") if spec.triton else reference
        path.forward(spec, packed.contiguous(), inputs, outputs)
    return outputs


def backward(
    spec: QKNormSpec,
    dheads: list[Tensor],
    unnormed: Tensor,
    inputs: QKNormInputs,
    with_dweights: bool,
) -> QKNormGrads:
    grads = _allocate_grads(spec, dheads, unnormed, inputs, with_dweights)
    if unnormed.numel():
        path = kernel_module("qk_norm") if spec.triton else reference
        path.backward(spec, dheads, unnormed, inputs, grads)
    return grads


def _gradients(
    ctx: Any, needs_grad: Sequence[bool], dheads: Sequence[Tensor], run: Any = backward
) -> list[Tensor | None]:
    """Return the gradients of `packed` and the two weights, or None where one needs none."""
    refuse_double_backward("tpnorm's attention")
    unnormed, *inputs = ctx.saved_tensors
    _packed, trains_q, trains_k, *_ = needs_grad
    grads = run(ctx.spec, list(dheads), unnormed, QKNormInputs(*inputs), trains_q or trains_k)
    return [grad if needed else None for grad, needed in zip(grads, needs_grad, strict=False)]


class SplitNormedHeads(torch.autograd.Function):
    """Takes `packed`, the fields of `QKNormInputs`, and the `QKNormSpec`. Returns q, k and v."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *inputs, ctx.spec = arguments
        q, k, v, unnormed = forward(ctx.spec, packed, QKNormInputs(*inputs))
        ctx.save_for_backward(unnormed, *inputs)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *dheads: Any) -> tuple[Tensor | None, ...]:
        return without_grads_after(_gradients(ctx, ctx.needs_input_grad, dheads), ctx)


apply_eager = direct_apply(SplitNormedHeads)


# Compiled code runs `forward` and `backward` as custom operators.


def _save_for_op(ctx: Any, *arguments: Any) -> None:
    ctx.spec, _packed, inputs, outputs = arguments
    ctx.mark_non_differentiable(outputs.unnormed)
    ctx.save_for_backward(outputs.unnormed, *inputs)


_backward_op = as_operator("join_normed_heads", backward, _allocate_grads)
apply_compiled = as_operator(
    "split_normed_heads",
    forward,
    _allocate_outputs,
    _save_for_op,
    lambda ctx, needs_grad, doutputs: _gradients(ctx, needs_grad, doutputs[:3], _backward_op),
)
