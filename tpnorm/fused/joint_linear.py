"""Several column-parallel linears that read one input, with one gather and one matmul.

It serves models that keep q, k and v, or gate and up, as separate parameters. The joined weight is
made again in backward, so that it is not saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.linear import LinearCall
from tpnorm.fused.matmul import Matmul
from tpnorm.ops.backend import quick_apply, refuse_double_backward
from tpnorm.parallel.parameters import describe
from tpnorm.torch_internals import as_function_output


def _joined(matmul: Matmul, weights: Sequence[Tensor]) -> Tensor:
    matrices = [matmul.cast_weight(weight) for weight in weights]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


class JointColumnLinear(torch.autograd.Function):
    """`ColumnLinear` for `[tokens, in]` and `count` plain weights, which the sources follow."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, call: LinearCall, count: int, *tensors: Any
    ) -> Tensor:
        matmul, wire, recompute, _ = call
        weights, sources = tensors[:count], tensors[count:]
        own_tokens, for_wgrad = matmul.cast_input(x, recompute, sources, wire)
        trains = any([weight.requires_grad for weight in weights])
        ctx.save_for_backward(*weights, *(for_wgrad if trains else ()))
        ctx.call, ctx.count, ctx.bias = call, count, None if bias is None else describe(bias)
        whole = wire.gather(own_tokens).wait()
        return as_function_output(matmul.forward(whole, _joined(matmul, weights), bias))

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a column-parallel linear")
        matmul, wire, recompute, _ = ctx.call
        needs_dx, needs_dbias, _, _, *needs_others = ctx.needs_input_grad
        saved = ctx.saved_tensors
        weights, for_wgrad = saved[: ctx.count], saved[ctx.count :]
        trains = any(needs_others[: ctx.count])
        dout, grads = dout.contiguous(), [None] * len(needs_others)
        if trains:
            own_tokens = matmul.recast_input(for_wgrad, recompute, wire)
            gathering = wire.gather(own_tokens, background=True)
        if needs_dx:
            reducing = wire.reduce(matmul.dgrad(dout, _joined(matmul, weights)), background=True)
        if trains:
            dweight = torch.mm(dout.t(), gathering.wait())
            grads[: ctx.count] = dweight.split([len(weight) for weight in weights])
        dbias = matmul.bias_grad(dout, ctx.bias) if needs_dbias else None
        return reducing.wait() if needs_dx else None, dbias, None, None, *grads


joint_column_linear = quick_apply(JointColumnLinear)
