"""Forward and backward of the experts, in the parts that a layer puts its collectives between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.kernels.spec import Dispatch, ExpertsSpec
from tpnorm.ops.backend import cast, quick_apply, refuse_double_backward
from tpnorm.ops.experts import steps
from tpnorm.ops.router.api import wide_matmul


class ExpertWeights(NamedTuple):
    """The parameters of the experts that are here, or something for each of them."""

    gate_up: Any  # [experts, 2 * ffn, hidden]
    gate_up_bias: Any
    down: Any  # [experts, hidden, ffn]
    down_bias: Any


class Saved(NamedTuple):
    """What backward needs of forward, besides the input and the parameters."""

    chosen: Tensor
    weights: Tensor
    gate_up: Tensor
    rows: Dispatch

    def tensors(self) -> tuple[Tensor, ...]:
        return self.chosen, self.weights, self.gate_up, *self.rows


def saved_from(tensors: Sequence[Tensor]) -> Saved:
    chosen, weights, gate_up, *rows = tensors
    return Saved(chosen, weights, gate_up, Dispatch(*rows))


def in_dtype(parameters: ExpertWeights, dtype: torch.dtype) -> ExpertWeights:
    return ExpertWeights(*[None if p is None else cast(p, dtype) for p in parameters])


def _bias_factors(spec: ExpertsSpec, saved: Saved, dtype: torch.dtype) -> Tensor:
    """Return `[tokens, experts here]`: how much of each expert's down bias a token gets."""
    is_own = steps.own_choices(spec, saved.chosen, saved.rows.counts.shape[0])
    return torch.where(is_own, saved.weights[..., None], 0).sum(1).to(dtype)


def finish_forward(
    spec: ExpertsSpec, saved: Saved, inner: Tensor, down: Tensor, bias: Tensor | None
) -> Tensor:
    """Return the sum of these experts' outputs for each token, from what `steps.up` has given."""
    out = steps.to_tokens(spec, saved.rows, inner, down)
    return out if bias is None else out.addmm_(_bias_factors(spec, saved, out.dtype), bias)


def through_gate(
    spec: ExpertsSpec,
    saved: Saved,
    parameters: ExpertWeights,
    dout: Tensor,
    dinner: Tensor,
    x: Tensor | None,
    with_inner: bool,
) -> steps.GateGrads:
    """Go on from down's dgrad, to the gradients of gate and up and of the router's weights."""
    first = parameters.gate_up, parameters.gate_up_bias
    grads = steps.gate_backward(spec, saved.rows, dinner, with_inner, saved.gate_up, x, *first)
    if parameters.down_bias is None:
        return grads
    is_own = steps.own_choices(spec, saved.chosen, parameters.down_bias.shape[0])
    of_bias = torch.where(is_own, wide_matmul(dout, parameters.down_bias.t())[:, None], 0).sum(2)
    return steps.GateGrads(grads.dgate_up, grads.dweights + of_bias, grads.inner)


def down_bias_grad(spec: ExpertsSpec, saved: Saved, dout: Tensor) -> Tensor:
    return wide_matmul(_bias_factors(spec, saved, dout.dtype).t(), dout)


def _wgrad_like(
    weight: Tensor, spec: ExpertsSpec, rows: Dispatch, tokens: Tensor, values: Any, transposed: bool
) -> Tensor:
    """Return `steps.wgrad` with the strides of `weight`, so that autograd need not copy it."""
    if not weight.is_contiguous() and weight.mT.is_contiguous():
        return steps.wgrad(spec, rows, tokens, values, weight.dtype, not transposed).mT
    return steps.wgrad(spec, rows, tokens, values, weight.dtype, transposed)


class Experts(torch.autograd.Function):
    """The experts on one device. `saves` says whether a backward may follow."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        gate_up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        chosen: Tensor,
        spec: ExpertsSpec,
        saves: bool,
    ) -> Tensor:
        parameters = ExpertWeights(gate_up, gate_up_bias, down, down_bias)
        own = in_dtype(parameters, x.dtype)
        first = steps.up(spec, x, chosen, weights, own.gate_up, own.gate_up_bias, saves)
        saved = Saved(chosen, weights, first.gate_up, first.rows)  # type: ignore[arg-type]
        if saves:
            needs_x = gate_up.requires_grad or saved.gate_up.shape[0] < first.inner.shape[0]
            ctx.save_for_backward(x if needs_x else None, *parameters, *saved.tensors())
            ctx.spec = spec
        return finish_forward(spec, saved, first.inner, own.down, own.down_bias)

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("tpnorm's experts")
        spec, (x, *tensors) = ctx.spec, ctx.saved_tensors
        parameters, saved = ExpertWeights(*tensors[:4]), saved_from(tensors[4:])
        needs_dx, needs_dweights = ctx.needs_input_grad[:2]
        needs = ExpertWeights(*ctx.needs_input_grad[2:6])
        own, dout, rows = in_dtype(parameters, dout.dtype), dout.contiguous(), saved.rows

        dinner = steps.to_rows(spec, rows, dout, own.down.mT)
        dgate_up, dweights, inner = through_gate(spec, saved, own, dout, dinner, x, needs.down)
        del dinner
        dx = steps.to_tokens(spec, rows, dgate_up, own.gate_up.mT) if needs_dx else None
        return (
            dx,
            dweights if needs_dweights else None,
            _wgrad_like(parameters.gate_up, spec, rows, x, dgate_up, True)
            if needs.gate_up
            else None,
            steps.gate_up_bias_grad(spec, rows, dgate_up) if needs.gate_up_bias else None,
            _wgrad_like(parameters.down, spec, rows, dout, inner, False) if needs.down else None,
            down_bias_grad(spec, saved, dout) if needs.down_bias else None,
            None,
            None,
            None,
        )


apply = quick_apply(Experts)
