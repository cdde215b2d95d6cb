"""A model's experts as tpnorm's op, with its collectives, under the model's own router."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.activation import Recompute
from tpnorm.fused.matmul import matmul_dtype
from tpnorm.hf.parallelize.formulas import EXPERT_PARAMETERS, ExpertsFormula
from tpnorm.hf.parallelize.linears import sources_of
from tpnorm.hf.parallelize.parameters import own_share
from tpnorm.hf.parallelize.split_tensor import from_own_tokens, own_tokens, whole
from tpnorm.kernels.spec import ExpertsSpec
from tpnorm.ops import checks
from tpnorm.ops.backend import cast, quick_apply, uses_triton
from tpnorm.ops.experts.api import check_chosen
from tpnorm.ops.experts.autograd import Experts
from tpnorm.parallel import comm
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group, chunk_range


class _Call(NamedTuple):
    spec: ExpertsSpec
    group: Group
    dtype: torch.dtype
    recompute: Recompute | None
    saves: bool


class _Context:
    """Takes the place of autograd's context for `Experts`, so that its input is not saved."""

    saved_tensors: Sequence[Any] = ()
    needs_input_grad: Sequence[bool] = ()
    spec: ExpertsSpec

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


class _GatheredExperts(torch.autograd.Function):
    """Gathers the tokens, runs this rank's experts, and reduce-scatters.

    Like a column-parallel linear, it saves only this rank's tokens or their sources. `tensors` are
    the four `ExpertWeights`, and then those sources.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, chosen: Tensor, call: _Call, *tensors: Any
    ) -> Tensor:
        parameters, inputs, inner = tensors[:4], tensors[4:] or (x,), _Context()
        ctx.call, ctx.tokens, ctx.inputs = call, len(chosen), len(inputs)
        tokens = comm.all_gather(cast(x, call.dtype), call.group).wait()[: ctx.tokens]
        arguments: Any = tokens, weights, *parameters, chosen, call.spec, call.saves
        out = Experts.forward(inner, *arguments)
        ctx.save_for_backward(*inputs, *inner.saved_tensors[1:])
        return comm.reduce_scatter(pad_end(out, 0, call.group.size), call.group).wait()

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        (spec, group, dtype, recompute, _), saved = ctx.call, ctx.saved_tensors
        needs_dx, needs_dweights, _, _, *needs_others = ctx.needs_input_grad
        x = saved[0] if recompute is None else recompute.run(*saved[: ctx.inputs])
        x, dout = [comm.all_gather(cast(t, dtype), group).wait()[: ctx.tokens] for t in (x, dout)]
        inner = _Context()
        inner.spec, inner.saved_tensors = spec, (x, *saved[ctx.inputs :])
        inner.needs_input_grad = needs_dx, needs_dweights, *needs_others[:4]
        dx, dweights, *grads = Experts.backward(inner, dout)
        if dx is not None:
            dx = comm.reduce_scatter(pad_end(dx, 0, group.size), group).wait()
        if dweights is not None:
            dweights = comm.all_reduce(dweights, group).wait()
        return dx, dweights, None, None, *grads[:4], *[None] * len(needs_others[4:])


_apply = quick_apply(_GatheredExperts)


def experts_forward(module: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Take the tokens, their chosen experts and those experts' weights, all of the whole shape."""
    if kwargs:
        args = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
    x, chosen, weights = args[0], whole(args[1]), whole(args[2])
    formula: ExpertsFormula = module._formula
    group, count = module._sharding.group, module._sharding.layouts["down_proj"].shape[0]
    check_chosen("the chosen experts", chosen, count)
    gate_up, down, gate_up_bias, down_bias = [own_share(module, n) for n in EXPERT_PARAMETERS]
    if formula.transposed:
        gate_up, down = gate_up.mT, down.mT
    tensors = gate_up, gate_up_bias, down, down_bias
    local, (recompute, sources) = own_tokens(x, group), sources_of(x)
    spec = ExpertsSpec(
        formula.activation,
        uses_triton(local, None),
        None if formula.clamp is None else float(formula.clamp),
        formula.interleaved,
        first=chunk_range(count, group.size, group.rank).start,
        experts=count,
        distinct=False,
    )
    saves = checks.records_grad(local, weights, *tensors)
    call = _Call(spec, group, matmul_dtype(local, gate_up), recompute, saves)
    summed = _apply(local, weights, chosen, call, *tensors, *sources)
    return from_own_tokens(summed.to(x.dtype), x.shape[:-1], group)
