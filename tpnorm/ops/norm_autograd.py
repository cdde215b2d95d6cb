"""Allocation and autograd for the norms.

Eager calls go through an autograd function, which costs less host time than the dispatcher.
torch.compile gets the same forward and backward as two custom operators.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.kernels.spec import NormGrads, NormSpec
from tpnorm.ops import norm_torch
from tpnorm.ops.backend import compute_dtype, fill_absent, kernel_module, refuse_double_backward

Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # y, y1, h, statistics


def empty_like(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is x.dtype and x.is_contiguous():
        return torch.empty_like(x)  # keywords cost host time
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _allocate(
    spec: NormSpec, x: Tensor, keep_stats: bool, buffers: Sequence[Tensor | None]
) -> Outputs:
    y, y1, h = buffers
    if y is None:
        y = empty_like(x, spec.out_dtype)
    if y1 is None and spec.two_outputs:
        y1 = torch.empty_like(y)
    if h is None and spec.sum_dtype is not None:
        h = empty_like(y, spec.sum_dtype)
    if not keep_stats:
        return y, y1, h, None
    count = x.numel() // x.shape[-1] * (2 if spec.centered else 1)
    return y, y1, h, x.new_empty(count, dtype=compute_dtype(x.dtype))


def run_forward(
    spec: NormSpec,
    inputs: Sequence[Any],
    keep_stats: bool,
    buffers: Sequence[Tensor | None] = (None, None, None),
) -> Outputs:
    """`inputs` are x, x1, residual, row_scale, x_bias, weight, bias, weight1, bias1 and seed."""
    x = inputs[0]
    outputs = _allocate(spec, x, keep_stats, buffers)
    if x.numel():
        path = kernel_module("norm_forward") if spec.triton else norm_torch
        path.norm_forward(spec, x, inputs[1], inputs[2], inputs[3], inputs[4:9], inputs[9], outputs)
    return outputs


def _allocate_grads(
    h: Tensor, dtypes: Sequence[torch.dtype | None], wanted: Sequence[bool]
) -> NormGrads:
    """`dtypes` are those of the gradients of x, x1, the residual and the vectors."""
    dx = empty_like(h, dtypes[0])
    dx1 = None if dtypes[1] is None else torch.empty_like(dx)
    dresidual = None if dtypes[2] is None else empty_like(dx, dtypes[2])
    vectors = h.new_empty((sum(wanted), h.shape[-1]), dtype=dtypes[3]) if any(wanted) else None
    return NormGrads(dx, dx1, dresidual, vectors, tuple(wanted))


def _run_backward(
    spec: NormSpec,
    tensors: Sequence[Any],
    dtypes: Sequence[torch.dtype | None],
    wanted: Sequence[bool],
) -> Sequence[Any]:
    """`tensors` are dy, dy1, dh, h, the statistics, row_scale, weight, weight1 and seed."""
    grads = _allocate_grads(tensors[3], dtypes, wanted)
    if grads.x.numel():
        path = kernel_module("norm_backward") if spec.triton else norm_torch
        path.norm_backward(spec, tensors[:3], *tensors[3:], grads)
    elif grads.vectors is not None:
        grads.vectors.zero_()
    return grads[:4]


def _remember(ctx: Any, spec: NormSpec, inputs: Sequence[Any], h: Any, stats: Any) -> None:
    x, x1, _, row_scale, x_bias, weight, _, weight1, _, seed = inputs
    saved = (x if h is None else h, stats, row_scale, weight, weight1, seed)
    if row_scale is not None and row_scale.requires_grad:
        ctx.save_for_backward(*saved, x, x1, x_bias)
    else:
        ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    ctx.call = spec, [t if t is None else t.dtype for t in inputs[:9]]


def gradients(
    spec: NormSpec,
    dtypes: Sequence[torch.dtype | None],
    needs: Sequence[bool],
    saved: Sequence[Any],
    upstream: Sequence[Any],
    run: Any = _run_backward,
) -> tuple[Tensor | None, ...]:
    """The gradients of the ten inputs, from what `_remember` keeps and those of y, y1 and h."""
    refuse_double_backward("tpnorm's norm")
    dy, dy1, dh = upstream
    h, stats, row_scale, weight, weight1, seed, *branches = saved
    # Like any parameter that the loss does not depend on, those of an unused output get None.
    used = (True, dy is not None, dy is not None, dy1 is not None, dy1 is not None)
    wanted = [need and use for need, use in zip(needs[4:9], used, strict=True)]
    if dy is None:
        dy = h.new_zeros(h.shape[-1], dtype=spec.out_dtype).expand_as(h)

    # Gradients that are equal are written once.
    drops = spec.threshold > 0 or spec.threshold1 > 0
    residual_dtype = stats.dtype if branches else dtypes[2] if needs[2] else None
    if not drops and row_scale is None and residual_dtype is dtypes[0]:
        residual_dtype = None
    vector_dtypes = {dtype for dtype, want in zip(dtypes[4:], wanted, strict=True) if want}
    vector_dtype = vector_dtypes.pop() if len(vector_dtypes) == 1 else stats.dtype
    grad_dtypes = (dtypes[0], dtypes[1] if drops else None, residual_dtype, vector_dtype)
    tensors = (dy, dy1, dh, h, stats, row_scale, weight, weight1, seed)
    dx, dx1, ds, vectors = run(spec, tensors, grad_dtypes, wanted)

    dscale = None
    if branches:
        x, x1, x_bias = branches
        dscale = (ds * norm_torch.sum_branches(spec, x, x1, x_bias, seed)).sum(-1)
    rows = iter(() if vectors is None else vectors.unbind())
    return (
        dx,
        (dx if dx1 is None else dx1) if needs[1] else None,
        (dx if ds is None else ds) if needs[2] else None,
        dscale,
        *[next(rows) if want else None for want in wanted],
        None,
    )


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
        spec, inputs = args[10], args[:10]
        y, y1, h, stats = run_forward(spec, inputs, True)
        _remember(ctx, spec, inputs, h, stats)
        return y, y1, h

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        spec, dtypes = ctx.call
        return *gradients(spec, dtypes, ctx.needs_input_grad, ctx.saved_tensors, upstream), None


# Function.apply spends microseconds in Python on features that this function does not use.
apply_eager = super(torch.autograd.Function, _Norm).apply

_SPEC_SCHEMA = (
    "bool centered, float eps, bool zero_centered, ScalarType? round_dtype, ScalarType out_dtype, "
    "ScalarType? sum_dtype, bool two_outputs, SymInt threshold, SymInt threshold1, "
    "SymInt seed_value, SymInt row_offset, int seq_dim, bool triton"
)


@torch.library.custom_op(
    "tpnorm::norm",
    mutates_args=(),
    schema="(Tensor x, Tensor? x1, Tensor? residual, Tensor? row_scale, Tensor? x_bias, "
    "Tensor? weight, Tensor? bias, Tensor? weight1, Tensor? bias1, Tensor? seed, "
    f"{_SPEC_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _norm_op(*args: Any) -> tuple[Tensor, ...]:
    return fill_absent(run_forward(NormSpec(*args[10:]), args[:10], True))


@_norm_op.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    return fill_absent(_allocate(NormSpec(*args[10:]), args[0], True, (None, None, None)))


@torch.library.custom_op(
    "tpnorm::norm_backward",
    mutates_args=(),
    schema="(Tensor dy, Tensor? dy1, Tensor? dh, Tensor h, Tensor stats, Tensor? row_scale, "
    "Tensor? weight, Tensor? weight1, Tensor? seed, ScalarType dx_dtype, ScalarType? dx1_dtype, "
    "ScalarType? dresidual_dtype, ScalarType vector_dtype, bool[] wanted, "
    f"{_SPEC_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _norm_backward_op(*args: Any) -> tuple[Tensor, ...]:
    return fill_absent(_run_backward(NormSpec(*args[14:]), args[:9], args[9:13], args[13]))


@_norm_backward_op.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    return fill_absent(_allocate_grads(args[3], args[9:13], args[13])[:4])


def _run_backward_op(
    spec: NormSpec, tensors: Sequence[Any], dtypes: Sequence[Any], wanted: Sequence[bool]
) -> Sequence[Any]:
    grads = _norm_backward_op(*tensors, *dtypes, wanted, *spec)
    present = (True, dtypes[1] is not None, dtypes[2] is not None, any(wanted))
    return [grad if there else None for grad, there in zip(grads, present, strict=True)]


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    spec = NormSpec(*inputs[10:])
    ctx.mark_non_differentiable(output[3])
    _remember(ctx, spec, inputs[:10], None if spec.sum_dtype is None else output[2], output[3])


def _op_gradients(ctx: Any, dy: Any, dy1: Any, dh: Any, _: Any) -> tuple[Tensor | None, ...]:
    spec, dtypes = ctx.call
    upstream = dy, dy1 if spec.two_outputs else None, None if spec.sum_dtype is None else dh
    grads = gradients(
        spec, dtypes, ctx.needs_input_grad, ctx.saved_tensors, upstream, _run_backward_op
    )
    return *grads, *[None] * len(spec)


_norm_op.register_autograd(_op_gradients, setup_context=_setup_op)


def apply_compiled(spec: NormSpec, inputs: Sequence[Any]) -> tuple[Tensor, Any, Any]:
    """y, y1 and h, from the custom operator."""
    y, y1, h, _ = torch.ops.tpnorm.norm(*inputs, *spec)
    return y, y1 if spec.two_outputs else None, None if spec.sum_dtype is None else h
