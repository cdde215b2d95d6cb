"""The two autograd functions of a mixture of experts, each with one collective each way.

Every rank gathers all tokens, routes them, and runs its own experts on those that chose them. Its
output and all its gradients are then partial sums, as those of a dense MLP are.

                  forward                                backward
    Mixture       gather, route, gate and up             gather again, dgrads, reduce, wgrads
    FinishMixture down, sum each token's rows, reduce    gather

`Mixture` does all arithmetic of backward, since that shares so much. Forward has two steps so that
interleaving can run other work between them, and so that a checkpoint, which recomputes only up to
the last saved tensor, leaves out the second.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.activation import Recompute
from tpnorm.fused.experts.shared import SharedExpert, SharedWeights
from tpnorm.fused.experts.stacks import Stack
from tpnorm.fused.linear import LinearCall, only_in_backward
from tpnorm.fused.matmul import Matmul, token_rows
from tpnorm.fused.wire import Wire
from tpnorm.kernels.spec import ExpertsSpec, RouterSpec
from tpnorm.ops.backend import cast, quick_apply, refuse_double_backward
from tpnorm.ops.experts import autograd as experts
from tpnorm.ops.experts import steps
from tpnorm.ops.experts.autograd import ExpertWeights
from tpnorm.ops.router.api import route, route_backward, wide_matmul
from tpnorm.parallel.parameters import as_gradient, describe
from tpnorm.torch_internals import as_function_output, unwrap


class MixtureCall(NamedTuple):
    """All that one call takes besides the tensors that have gradients."""

    matmul: Matmul  # for the dtype, and for the input's way to and from its sources
    wire: Wire
    recompute: Recompute | None
    router: RouterSpec
    router_dtype: torch.dtype  # that of the stored weight, of which it may get a wider copy
    experts: ExpertsSpec
    stacks: tuple[Stack, Stack]  # gate_up and down
    shared: SharedExpert | None
    given: Tensor | None  # the caller's choice of experts
    real: Tensor | None  # false for the tokens that the totals leave out
    saves: bool  # whether a backward may follow
    under_fsdp: bool


class _Parameters(NamedTuple):
    """All parameters of a layer, or something for each of them."""

    router: Any
    experts: ExpertWeights
    shared: SharedWeights


_PARAMETERS = 1 + len(ExpertWeights._fields) + len(SharedWeights._fields)


def _parameters(flat: Sequence[Any]) -> _Parameters:
    return _Parameters(flat[0], ExpertWeights(*flat[1:5]), SharedWeights(*flat[5:_PARAMETERS]))


def _operands(call: MixtureCall, weights: ExpertWeights) -> ExpertWeights:
    """Return the experts' plain tensors in the matmuls' dtype."""
    dtype, biases = call.matmul.dtype, (weights.gate_up_bias, weights.down_bias)
    gate_up_bias, down_bias = [b if b is None else cast(unwrap(b), dtype) for b in biases]
    gate_up, down = call.stacks[0].matrices(weights.gate_up), call.stacks[1].matrices(weights.down)
    return ExpertWeights(gate_up, gate_up_bias, down, down_bias)


class Mixture(torch.autograd.Function):
    """Returns this rank's partial output, the router's totals and choices, and `finish`.

    In eager code the first has only its shape, and `finish()` computes it. The arguments are in the
    order of a linear's: `tensors` are the other parameters, and then the sources of x.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, router: Tensor, no_bias: None, call: MixtureCall, *tensors: Any
    ) -> tuple[Any, ...]:
        flat, sources = [router, *tensors[: _PARAMETERS - 1]], tensors[_PARAMETERS - 1 :]
        parameters, spec, shared = _parameters(flat), call.experts, call.shared
        own_tokens, for_wgrad = call.matmul.cast_input(x, call.recompute, sources, call.wire)
        whole = call.wire.gather(own_tokens).wait()
        shape, tokens = whole.shape, token_rows(whole)

        logits = wide_matmul(tokens, cast(router, call.router_dtype).t())
        batch = shape[1 - call.router.seq_dim] if whole.dim() == 3 else 1
        chosen, weights, totals = route(call.router, logits, batch, call.given, call.real)
        own = _operands(call, parameters.experts)
        inner, gate_up, rows = steps.up(
            spec, tokens, chosen, weights, own.gate_up, own.gate_up_bias, call.saves
        )
        saved = experts.Saved(chosen, weights, gate_up, rows)  # type: ignore[arg-type]
        of_shared: Any = (None, None) if shared is None else shared.up(tokens, parameters.shared)

        if call.saves:
            # With several ranks, backward may have to recompute rows, and all must gather alike.
            readers = (
                router,
                parameters.experts.gate_up,
                parameters.shared.gate_up,
                parameters.shared.gate,
            )
            trains = any([weight is not None and weight.requires_grad for weight in readers])
            for_wgrad = for_wgrad if trains or call.wire.group.size > 1 else ()
            ctx.save_for_backward(*flat, logits, *of_shared, *saved.tensors(), *for_wgrad)
            ctx.call, ctx.prefetched, ctx.input_tensors = call, None, len(for_wgrad)
            ctx.described = [None if tensor is None else describe(tensor) for tensor in flat]
        down, down_bias = own.down, own.down_bias

        def finish() -> Tensor:
            out = experts.finish_forward(spec, saved, inner, down, down_bias)
            if shared is not None:
                shared.add_output_(out, of_shared[0], of_shared[1], parameters.shared)
            return out.view(shape)

        if torch.compiler.is_compiling():
            return as_function_output(finish()), totals, chosen
        ctx.set_materialize_grads(False)
        ctx.shape = shape
        return whole.new_empty_strided(shape, [0] * len(shape)), totals, chosen, finish

    @staticmethod
    def start_gather(ctx: Any, gradient: Any) -> tuple[Sequence[Any], Any]:
        """Return the other saved tensors, and the gather of the input if backward needs that."""
        matmul, wire, recompute, *_ = ctx.call
        saved, count = ctx.saved_tensors, ctx.input_tensors
        if not count:
            return saved, None
        sources = saved[-count:]
        if torch.compiler.is_compiling() and (wire.splits_tokens or recompute is not None):
            sources = only_in_backward(sources, gradient)
        x = matmul.recast_input(sources, recompute, wire)
        return saved[:-count], wire.gather(x, background=True)

    @staticmethod
    def backward(ctx: Any, dout: Any, dtotals: Any, *_: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("MixtureOfExperts")
        call: MixtureCall = ctx.call
        if dout is None and call.under_fsdp:
            raise RuntimeError(
                "FSDP2 gathers weights and reduces gradients only in a backward through a unit's "
                "output: add the balancing loss to the model's loss, and call backward once"
            )
        if ctx.prefetched is None:
            tensors, gathering = Mixture.start_gather(ctx, dout)
        else:
            (tensors, gathering), ctx.prefetched = ctx.prefetched, None
        parameters, spec, shared = _parameters(tensors), call.experts, call.shared
        logits, shared_gate_up, gate, *others = tensors[_PARAMETERS:]
        saved = experts.saved_from(others)
        needs_dx, needs_drouter, _, _, *needs_others = ctx.needs_input_grad
        needs = [needs_drouter, *needs_others]
        wanted = _parameters([ctx.described[i] if needs[i] else None for i in range(_PARAMETERS)])
        for description in ctx.described:
            if description is not None:
                description.check_unchanged()
        if dout is None:  # only the balancing loss leads here
            dout = logits.new_zeros(ctx.shape, dtype=call.matmul.dtype)
        shape, dout = dout.shape, token_rows(dout).contiguous()

        own = _operands(call, parameters.experts)
        dinner = steps.to_rows(spec, saved.rows, dout, own.down.mT)
        of_shared: Any = None
        if shared is not None:
            of_shared = shared.dgrads(dout, shared_gate_up, gate, parameters.shared)
        x: Any = None if gathering is None else token_rows(gathering.wait())
        with_inner = wanted.experts.down is not None
        grads = experts.through_gate(spec, saved, own, dout, dinner, x, with_inner)
        del dinner
        # Every rank has the same totals, and the ranks' gradients are added up.
        dshares = None if dtotals is None else dtotals[:, 0] / call.wire.group.size
        dlogits = route_backward(
            call.router, dout.dtype, logits, call.real, *saved[:2], grads.dweights, dshares
        )

        if needs_dx:
            dx = steps.to_tokens(spec, saved.rows, grads.dgate_up, own.gate_up.mT)
            dx.addmm_(dlogits, cast(parameters.router, dx.dtype))
            if shared is not None:
                shared.add_dx_(dx, of_shared, parameters.shared)
            reducing = call.wire.reduce(dx.view(shape), background=True)
            del dx
        del own
        drouter = None
        if wanted.router is not None:
            drouter = cast(wide_matmul(dlogits.t(), x), wanted.router.dtype)
        dexperts = _expert_wgrads(call, saved, x, dout, grads, wanted.experts)
        dshared = SharedWeights()
        if shared is not None:
            dshared = shared.wgrads(x, dout, gate, of_shared, wanted.shared)
        of_sources = [None] * (len(needs) - _PARAMETERS)
        own_dx = reducing.wait() if needs_dx else None
        return own_dx, drouter, None, None, *dexperts, *dshared, *of_sources


def _expert_wgrads(
    call: MixtureCall,
    saved: experts.Saved,
    x: Tensor,
    dout: Tensor,
    grads: Any,
    wanted: ExpertWeights,
) -> ExpertWeights:
    """Return the gradient of each parameter that has its `Description` in `wanted`."""
    spec, rows = call.experts, saved.rows
    gate_up = gate_up_bias = down = down_bias = None
    if wanted.gate_up is not None:
        gate_up = call.stacks[0].wgrad((spec, rows, x, grads.dgate_up), wanted.gate_up)
    if wanted.gate_up_bias is not None:
        gate_up_bias = steps.gate_up_bias_grad(spec, rows, grads.dgate_up)
        gate_up_bias = as_gradient(gate_up_bias, wanted.gate_up_bias)
    if wanted.down is not None:
        down = call.stacks[1].wgrad((spec, rows, dout, grads.inner), wanted.down)
    if wanted.down_bias is not None:
        down_bias = as_gradient(experts.down_bias_grad(spec, saved, dout), wanted.down_bias)
    return ExpertWeights(gate_up, gate_up_bias, down, down_bias)


class FinishMixture(torch.autograd.Function):
    """Finishes the partial output of `Mixture`, and reduces it. It takes a linear's arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        partial: Tensor,
        no_weight: None,
        no_bias: None,
        call: LinearCall,
        finish: Callable[[], Tensor] | None,
    ) -> Tensor:
        ctx.call, ctx.prefetched = call, None
        return as_function_output(call.wire.reduce(partial if finish is None else finish()).wait())

    @staticmethod
    def start_gather(ctx: Any, dout: Tensor) -> Any:
        return ctx.call.wire.gather(dout.contiguous(), background=True)

    @staticmethod
    def backward(ctx: Any, dout: Any) -> tuple[Tensor | None, ...]:
        if ctx.prefetched is None:
            gathering = ctx.call.wire.gather(dout.contiguous())
        else:
            gathering, ctx.prefetched = ctx.prefetched, None
        return gathering.wait(), None, None, None, None


mixture, finish_mixture = quick_apply(Mixture), quick_apply(FinishMixture)
