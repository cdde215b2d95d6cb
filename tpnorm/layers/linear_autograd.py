"""The matrix products of the parallel linear layers, with their collectives.

Each is one autograd node, which unwraps DTensor parameters itself and saves as little as it can.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tpnorm.kernels.spec import GateSpec, NormSpec
from tpnorm.layers import overlap
from tpnorm.layers.main_grad import accumulate_main_grad
from tpnorm.layers.recipe import recompute
from tpnorm.ops import gated_autograd
from tpnorm.ops.backend import compute_dtype, quick_apply, refuse_double_backward
from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.layout import Packing
from tpnorm.parallel.parameters import as_gradient, describe, unwrap


class Plan(NamedTuple):
    group: Group
    sharded: bool  # the tokens are split over more than one rank
    seq_dim: int
    dtype: torch.dtype  # of the product
    overlap: bool
    main_grad: Tensor | None  # the parameter whose `main_grad` takes the weight gradient
    packing: Packing | None = None  # the output is wanted part after part
    norm: NormSpec | None = None  # the input can be computed again with this
    gate: GateSpec | None = None  # the input goes through this first


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _matrix(weight: Tensor, plan: Plan) -> Tensor:
    matrix = _cast(unwrap(weight), plan.dtype)
    if matrix.dim() == 3:
        matrix = matrix.flatten(0, 1)
    return matrix if plan.packing is None else plan.packing.separate(matrix)


def _gather(x: Tensor, plan: Plan, background: bool = False) -> comm.Pending:
    if plan.sharded:
        return comm.all_gather(x, plan.group, plan.seq_dim, background)
    return comm.Pending(x)


def _reduce(x: Tensor, plan: Plan, background: bool = False) -> comm.Pending:
    if plan.sharded:
        return comm.reduce_scatter(x, plan.group, plan.seq_dim, background)
    return comm.all_reduce(x, plan.group, background)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _weight_gradient(dout: Tensor, x: Tensor, weight: Any, plan: Plan) -> Tensor | None:
    dout = _rows(dout)
    if plan.main_grad is not None:
        stored = dout if plan.packing is None else plan.packing.interleave(dout, 1)
        return accumulate_main_grad(plan.main_grad, stored.t(), _rows(x))
    grad = torch.mm(dout.t(), _rows(x))
    return as_gradient(grad if plan.packing is None else plan.packing.interleave(grad), weight)


def _bias_gradient(dout: Tensor, bias: Any, plan: Plan) -> Tensor:
    grad = _rows(dout).sum(0, dtype=compute_dtype(dout.dtype))
    return as_gradient(grad if plan.packing is None else plan.packing.interleave(grad), bias)


class ColumnProduct(torch.autograd.Function):
    """All-gather, then the product. Saves the input's shard, or what a norm made it from.

    In backward the gather runs under the input gradient's product, and the reduce-scatter under
    the weight gradient's.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, weight: Tensor, bias: Any, *source: Any) -> Tensor:
        ctx.plan, ctx.dtype = plan, x.dtype
        ctx.parameters = describe(weight), None if bias is None else describe(bias)
        ctx.save_for_backward(weight, *((source or (x,)) if weight.requires_grad else ()))
        x, matrix = _cast(x, plan.dtype), _matrix(weight, plan)
        if bias is not None:
            bias = _cast(unwrap(bias), plan.dtype)
            bias = bias if plan.packing is None else plan.packing.separate(bias)
        if plan.overlap:
            _, out = overlap.gather_and_multiply(x, matrix.t(), plan.group, plan.seq_dim, False)
            return _owned(out if bias is None else out.add_(bias))
        return _owned(F.linear(_gather(x, plan).wait(), matrix, bias))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("ColumnParallelLinear")
        plan, needs, dout = ctx.plan, ctx.needs_input_grad, upstream[0].contiguous()
        weight, *source = ctx.saved_tensors
        dx = dweight = dbias = None
        if needs[2]:
            x = source[0] if plan.norm is None else recompute(plan.norm, *source)
            gathering = _gather(_cast(x, plan.dtype), plan, True)
        if needs[1]:
            reducing = _reduce(_cast(dout @ _matrix(weight, plan), plan.dtype), plan, True)
        if needs[2]:
            dweight = _weight_gradient(dout, gathering.wait(), ctx.parameters[0], plan)
        if needs[3]:
            dbias = _bias_gradient(dout, ctx.parameters[1], plan)
        if needs[1]:
            dx = _cast(reducing.wait(), ctx.dtype)
        return None, dx, dweight, dbias, *[None] * (len(needs) - 4)


class RowProduct(torch.autograd.Function):
    """A gated activation if the plan has one, the product, then reduce-scatter and the bias.

    The activation's output is not saved: its backward kernel writes it again.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        ctx.plan, ctx.dtype = plan, x.dtype
        ctx.parameters = describe(weight), None if bias is None else describe(bias)
        x, matrix = _cast(x, plan.dtype), _matrix(weight, plan)
        needed = weight.requires_grad or plan.gate is not None
        ctx.save_for_backward(weight, x if needed else None)
        if plan.gate is not None:
            x = gated_autograd.run_forward(plan.gate, (x, None, None, None))
        if plan.overlap:
            out = overlap.multiply_and_scatter(x, matrix, plan.group, plan.seq_dim)
        else:
            out = _reduce(F.linear(x, matrix), plan).wait()
        return _owned(out if bias is None else out.add_(bias))

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("RowParallelLinear")
        plan, needs, shard = ctx.plan, ctx.needs_input_grad, upstream[0].contiguous()
        weight, x = ctx.saved_tensors
        dx: Any = None
        dweight = None
        dbias = _bias_gradient(shard, ctx.parameters[1], plan) if needs[3] else None
        if needs[1] and plan.overlap:
            matrix = _matrix(weight, plan)
            dout, dx = overlap.gather_and_multiply(shard, matrix, plan.group, plan.seq_dim, True)
        elif needs[1] or needs[2]:
            dout = _gather(shard, plan).wait()  # both products need it, so nothing can hide it
            dx = _cast(dout @ _matrix(weight, plan), plan.dtype) if needs[1] else None
        if plan.gate is not None and needs[1]:
            packed = (x, None, None, None)
            dx, _, _, _, x = gated_autograd.run_backward(plan.gate, dx, packed, False, needs[2])
        elif plan.gate is not None and needs[2]:
            x = gated_autograd.run_forward(plan.gate, (x, None, None, None))
        if needs[2]:
            dweight = _weight_gradient(dout, x, ctx.parameters[0], plan)
        return None, None if dx is None else _cast(dx, ctx.dtype), dweight, dbias


def _owned(out: Tensor) -> Tensor:
    """Autograd forbids in-place changes to a view that a function returns."""
    return out if torch.compiler.is_compiling() or not out._is_view() else out.detach()


column_product, row_product = quick_apply(ColumnProduct), quick_apply(RowProduct)
