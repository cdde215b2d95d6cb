"""The autograd functions of the parallel linears, each with its collectives.

The split is that of Megatron's tensor and sequence parallelism. Each function is one node, which
unwraps DTensor parameters itself and saves as little as it can. How it multiplies is up to its
`Matmul`, and how it communicates is up to its `Wire`.

Both backwards begin with a gather. A caller that has the gradient early may start that gather
itself, by setting `node.prefetched = start_gather(node, dout)`.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.activation import Gate, Recompute
from tpnorm.fused.matmul import Matmul
from tpnorm.fused.wire import NO_WIRE, Wire
from tpnorm.kernels.spec import GatedInputs
from tpnorm.ops.backend import quick_apply, refuse_double_backward
from tpnorm.ops.gated import autograd as gated
from tpnorm.parallel.parameters import describe
from tpnorm.torch_internals import PIPELINING, as_function_output, backward_wants, writable


class LinearCall(NamedTuple):
    """All that one call of a linear takes besides tensors. `Activation` explains the last two."""

    matmul: Matmul
    wire: Wire
    recompute: Recompute | None = None
    gate: Gate | None = None


@torch.library.custom_op("tpnorm::after", mutates_args=())
def _after(tensor: Tensor, earlier: Tensor) -> Tensor:
    """Return a copy of `tensor`, which a compiler cannot make before `earlier` is there."""
    return tensor.clone()


_after.register_fake(lambda tensor, earlier: torch.empty_like(tensor))


def only_in_backward(saved: Sequence[Any], dout: Tensor) -> list[Any]:
    """Make the last of the saved tensors, which is the smallest, depend on `dout`.

    Otherwise torch.compile would move what follows from them into forward, and save that after all.
    """
    last = max([index for index, tensor in enumerate(saved) if tensor is not None])
    return [*saved[:last], torch.ops.tpnorm.after(saved[last], dout), *saved[last + 1 :]]


def _needed_gradients(ctx: Any) -> Sequence[bool]:
    """Return `ctx.needs_input_grad`, less what a split backward leaves to its other pass.

    Other kinds of `Matmul` hand state from dgrad to wgrad, or write their result elsewhere.
    """
    needs = ctx.needs_input_grad
    if torch.compiler.is_compiling() or PIPELINING not in sys.modules:
        return needs
    if type(ctx.call.matmul) is not Matmul:
        return needs
    return backward_wants(ctx, 0), backward_wants(ctx, 1), *needs[2:]


class ColumnLinear(torch.autograd.Function):
    """Gathers the tokens and multiplies. It saves this rank's tokens only, or their sources.

    Backward gathers them again under the dgrad, and reduces under the wgrad.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: LinearCall, *sources: Any
    ) -> Any:
        matmul, wire = call.matmul, call.wire
        own_tokens, for_wgrad = matmul.cast_input(x, call.recompute, sources, wire)
        ctx.save_for_backward(weight, *(for_wgrad if weight.requires_grad else ()))
        ctx.call, ctx.prefetched = call, None
        ctx.weight, ctx.bias = describe(weight), None if bias is None else describe(bias)
        return as_function_output(wire.gather_then_forward(own_tokens, matmul, weight, bias))

    @staticmethod
    def start_gather(ctx: Any, gradient: Tensor) -> tuple[Tensor, Any]:
        """Return the weight, and the gather of the input if the wgrad needs it.

        `gradient` is any tensor that only backward has.
        """
        matmul, wire, recompute, _ = ctx.call
        weight, *saved = ctx.saved_tensors
        if not _needed_gradients(ctx)[1]:
            return weight, None
        is_derived = wire.splits_tokens or recompute is not None or matmul.quantizes
        if is_derived and torch.compiler.is_compiling():
            saved = only_in_backward(saved, gradient)
        return weight, wire.gather(matmul.recast_input(saved, recompute, wire), background=True)

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        return ColumnLinear.gradients(ctx, dout, gradient=dout)

    @staticmethod
    def gradients(ctx: Any, dout: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Run backward. `dout` may be an operand already, and `gradient` is for `start_gather`."""
        refuse_double_backward("ColumnParallelLinear")
        needs_dx, needs_dweight, needs_dbias, *others = _needed_gradients(ctx)
        matmul, wire = ctx.call.matmul, ctx.call.wire
        if ctx.prefetched is None:
            weight, gathering = ColumnLinear.start_gather(ctx, gradient)
        else:
            (weight, gathering), ctx.prefetched = ctx.prefetched, None

        if ctx.weight.version is not None:
            ctx.weight.check_unchanged()
        dx = dweight = None
        operand = matmul.cast_gradient(dout, NO_WIRE, needs_dx, needs_dweight)
        if needs_dx:
            matrix = matmul.cast_weight(weight, for_dgrad=True)
            reducing = wire.reduce(matmul.dgrad(operand, matrix), background=True)
            del matrix
        if needs_dweight:
            dweight = matmul.wgrad(operand, gathering.wait(), ctx.weight)
        dbias = matmul.bias_grad(dout, ctx.bias) if needs_dbias else None
        if needs_dx:
            dx = reducing.wait()
        return dx, dweight, dbias, *[None] * len(others)


class RowLinear(torch.autograd.Function):
    """Applies the call's gated activation if it has one, multiplies, reduces, and adds the bias.

    The activation's output is not saved: its backward kernel writes it again for the wgrad.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: LinearCall, *sources: Any
    ) -> Tensor:
        matmul, _, recompute, gate = call
        if x.dtype is not matmul.dtype:
            x = x.to(matmul.dtype)
        if gate is None:
            operand, for_wgrad = matmul.cast_input(x, recompute, sources, NO_WIRE)
            ctx.save_for_backward(weight, *(for_wgrad if weight.requires_grad else ()))
        else:
            operand = gate.run(x)
            ctx.save_for_backward(weight, x)
        return RowLinear.multiply(ctx, operand, weight, bias, call)

    @staticmethod
    def multiply(ctx: Any, x: Any, weight: Tensor, bias: Tensor | None, call: LinearCall) -> Tensor:
        """Run the rest of forward on the operand `x`: the matmul, the reduce and the bias."""
        ctx.call, ctx.prefetched = call, None
        ctx.weight, ctx.bias = describe(weight), None if bias is None else describe(bias)
        out = call.wire.forward_then_reduce(x, call.matmul, weight)
        return as_function_output(out if bias is None else writable(out).add_(bias))

    @staticmethod
    def start_gather(ctx: Any, dout: Tensor) -> Any:
        """Return the gather of the output's gradient, or None if no matmul needs it."""
        matmul, wire = ctx.call.matmul, ctx.call.wire
        needs_dx, needs_dweight, *_ = ctx.needs_input_grad
        if not (needs_dx or needs_dweight):
            return None
        operand = matmul.cast_gradient(dout, wire, needs_dx, needs_dweight)
        return wire.gather(operand, background=True)

    @staticmethod
    def gather_and_dgrad(ctx: Any, dout: Tensor, weight: Tensor, needs_dx: bool) -> tuple[Any, Any]:
        """Return the operand for all tokens of `dout`, and the dgrad if `needs_dx`.

        Both matmuls need the gathered gradient, so neither can hide its gather.
        """
        matmul, wire = ctx.call.matmul, ctx.call.wire
        if ctx.weight.version is not None:
            ctx.weight.check_unchanged()
        if ctx.prefetched is None and needs_dx:
            operand = matmul.cast_gradient(dout, wire, needs_dx, ctx.needs_input_grad[1])
            return wire.gather_then_dgrad(operand, matmul, weight)
        if ctx.prefetched is None:
            gathering = RowLinear.start_gather(ctx, dout)
        else:
            gathering, ctx.prefetched = ctx.prefetched, None
        whole = None if gathering is None else gathering.wait()
        if not needs_dx:
            return whole, None
        return whole, matmul.dgrad(whole, matmul.cast_weight(weight, for_dgrad=True))

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("RowParallelLinear")
        needs_dx, needs_dweight, needs_dbias, *others = _needed_gradients(ctx)
        matmul, _, recompute, gate = ctx.call
        weight, *saved = ctx.saved_tensors
        dbias = matmul.bias_grad(dout, ctx.bias) if needs_dbias else None
        whole, dx = RowLinear.gather_and_dgrad(ctx, dout, weight, needs_dx)

        x = None
        if gate is not None and needs_dx:
            run = gated.backward_by_op if torch.compiler.is_compiling() else gated.backward
            inputs = GatedInputs(gate=saved[0])
            grads = run(gate.spec, dx, inputs, with_dbias=False, with_output=needs_dweight)
            dx, x = grads.dgate, grads.out
        elif needs_dweight:
            if matmul.quantizes and torch.compiler.is_compiling():
                saved = only_in_backward(saved, dout)
            x = matmul.recast_input(saved, gate or recompute, NO_WIRE)
        dweight = matmul.wgrad(whole, x, ctx.weight) if needs_dweight else None
        return dx, dweight, dbias, *[None] * len(others)


column_linear, row_linear = quick_apply(ColumnLinear), quick_apply(RowLinear)
