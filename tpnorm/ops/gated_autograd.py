"""Allocation and autograd for gated activations, eager and as custom operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tpnorm.kernels.spec import GateSpec
from tpnorm.ops import gated_torch
from tpnorm.ops.backend import fill_absent, kernel_module, quick_apply, refuse_double_backward

_INPUTS = "Tensor gate, Tensor? up, Tensor? multiplier, Tensor? bias"
_SPEC = "str activation, float? clamp, bool interleaved, bool triton"


def _allocate(gate: Tensor, up: Tensor | None) -> Tensor:
    if up is not None and gate.is_contiguous():
        return torch.empty_like(gate)  # the quickest way
    *leading, width = gate.shape
    return gate.new_empty([*leading, width // 2 if up is None else width])


def _allocate_results(inputs: Sequence[Any], bias_grad: bool, with_output: bool) -> list[Any]:
    gate, up, multiplier, bias = inputs
    like = (gate, up, multiplier, bias if bias_grad else None)
    grads = [None if t is None else t.new_empty(t.shape) for t in like]
    return [*grads, _allocate(gate, up) if with_output else None]


def _forward(spec: GateSpec, inputs: Sequence[Any], out: Tensor | None = None) -> Tensor:
    out = _allocate(inputs[0], inputs[1]) if out is None else out
    if out.numel():
        (kernel_module("gated") if spec.triton else gated_torch).gated_forward(spec, *inputs, out)
    return out


def _backward(
    spec: GateSpec, dout: Tensor, inputs: Sequence[Any], bias_grad: bool, with_output: bool
) -> list[Any]:
    results = _allocate_results(inputs, bias_grad, with_output)
    if dout.numel():
        path = kernel_module("gated") if spec.triton else gated_torch
        path.gated_backward(spec, dout, *inputs, results)
    elif bias_grad:
        results[3].zero_()
    return results


def run_forward(spec: GateSpec, inputs: Sequence[Any], out: Tensor | None = None) -> Tensor:
    """The activation of `inputs`: gate, up, multiplier and bias. Eager calls record no graph."""
    if torch.compiler.is_compiling():
        return torch.ops.tpnorm.gated(*inputs, *spec)
    return _forward(spec, inputs, out)


def run_backward(
    spec: GateSpec, dout: Tensor, inputs: Sequence[Any], bias_grad: bool, with_output: bool
) -> Sequence[Any]:
    """The gradients of `inputs`, then the output again if asked for."""
    if torch.compiler.is_compiling():
        return torch.ops.tpnorm.gated_backward(dout, *inputs, bias_grad, with_output, *spec)
    return _backward(spec, dout, inputs, bias_grad, with_output)


def _wanted(ctx: Any, results: Sequence[Any]) -> list[Tensor | None]:
    return [results[index] if ctx.needs_input_grad[index] else None for index in range(4)]


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.spec = args[4]
        ctx.save_for_backward(*args[:4])
        return _forward(args[4], args[:4])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("tpnorm's gated activation")
        inputs = ctx.saved_tensors
        results = _backward(ctx.spec, upstream[0], inputs, ctx.needs_input_grad[3], False)
        return *_wanted(ctx, results), None


apply_gated = quick_apply(Gated)


@torch.library.custom_op("tpnorm::gated", mutates_args=(), schema=f"({_INPUTS}, {_SPEC}) -> Tensor")
def _gated_op(*args: Any) -> Tensor:
    return _forward(GateSpec(*args[4:]), args[:4])


@_gated_op.register_fake
def _(*args: Any) -> Tensor:
    return _allocate(args[0], args[1])


@torch.library.custom_op(
    "tpnorm::gated_backward",
    mutates_args=(),
    schema=f"(Tensor dout, {_INPUTS}, bool bias_grad, bool with_output, {_SPEC}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _gated_backward_op(*args: Any) -> tuple[Tensor, ...]:
    return fill_absent(_backward(GateSpec(*args[7:]), args[0], args[1:5], args[5], args[6]))


@_gated_backward_op.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    return fill_absent(_allocate_results(args[1:5], args[5], args[6]))


def _setup_op(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.spec = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _op_gradients(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    bias_grad = ctx.needs_input_grad[3]
    results = _gated_backward_op(dout, *ctx.saved_tensors, bias_grad, False, *ctx.spec)
    return *_wanted(ctx, results), *[None] * len(ctx.spec)


_gated_op.register_autograd(_op_gradients, setup_context=_setup_op)
