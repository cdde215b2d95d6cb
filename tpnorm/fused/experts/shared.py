"""The shared expert: a gated MLP that every token goes through, times an optional sigmoid gate.

It is split like any MLP, but works on the tokens that were gathered for the other experts, and adds
to their partial sum. So it costs no collective of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.activation import Gate
from tpnorm.fused.matmul import Matmul
from tpnorm.kernels.spec import GatedInputs
from tpnorm.ops.backend import cast
from tpnorm.ops.gated import autograd as gated
from tpnorm.ops.router.api import wide_matmul


class SharedWeights(NamedTuple):
    """The shared expert's parameters, or something for each of them."""

    gate_up: Any = None
    gate_up_bias: Any = None
    down: Any = None
    down_bias: Any = None
    gate: Any = None  # [1, hidden]


class SharedGrads(NamedTuple):
    """What the shared expert's wgrads need of its dgrads."""

    dgate_up: Tensor
    inner: Tensor
    dlogit: Tensor | None  # of the gate


class SharedExpert(NamedTuple):
    """The steps of one call. All take `[tokens, ...]` for the whole group, and record no graph."""

    gate_up: Matmul
    down: Matmul
    activation: Gate
    ranks: int  # each adds this share of the replicated bias

    def up(self, x: Tensor, weights: SharedWeights) -> tuple[Tensor, Tensor | None]:
        """Return gate and up, and each token's gate."""
        matrix = self.gate_up.cast_weight(weights.gate_up)
        gate = None if weights.gate is None else wide_matmul(x, weights.gate.t()).sigmoid()
        return self.gate_up.forward(x, matrix, weights.gate_up_bias), gate

    def add_output_(
        self, out: Tensor, gate_up: Tensor, gate: Tensor | None, weights: SharedWeights
    ) -> None:
        inner = _times(self.activation.run(gate_up), gate)
        out.add_(self.down.forward(inner, self.down.cast_weight(weights.down)))
        if weights.down_bias is not None:
            bias = weights.down_bias / self.ranks
            out.add_(bias if gate is None else gate * bias)

    def dgrads(
        self, dout: Tensor, gate_up: Tensor, gate: Tensor | None, weights: SharedWeights
    ) -> SharedGrads:
        """Go back through down and the activation."""
        dinner = self.down.dgrad(dout, self.down.cast_weight(weights.down, for_dgrad=True))
        run = gated.backward_by_op if torch.compiler.is_compiling() else gated.backward
        spec, inputs = self.activation.spec, GatedInputs(gate_up)
        grads = run(spec, _times(dinner, gate), inputs, with_dbias=False, with_output=True)
        assert grads.out is not None
        if gate is None:
            return SharedGrads(grads.dgate, grads.out, None)
        dgate = (dinner * grads.out).sum(1, keepdim=True, dtype=gate.dtype)
        if weights.down_bias is not None:
            dgate = dgate + wide_matmul(dout, weights.down_bias[:, None]) / self.ranks
        dlogit = cast(dgate * gate * (1 - gate), dout.dtype)
        return SharedGrads(grads.dgate, _times(grads.out, gate), dlogit)

    def add_dx_(self, dx: Tensor, grads: SharedGrads, weights: SharedWeights) -> None:
        matrix = self.gate_up.cast_weight(weights.gate_up, for_dgrad=True)
        dx.add_(self.gate_up.dgrad(grads.dgate_up, matrix))
        if grads.dlogit is not None:
            dx.addmm_(grads.dlogit, cast(weights.gate, dx.dtype))

    def wgrads(
        self, x: Any, dout: Tensor, gate: Tensor | None, grads: SharedGrads, wanted: SharedWeights
    ) -> SharedWeights:
        """Return the gradient of each parameter that has its `Description` in `wanted`."""
        gate_up, gate_up_bias, down, down_bias, of_gate = wanted
        dbias = dgate = None
        if down_bias is not None:
            dbias = self.down.bias_grad(_times(dout, gate), down_bias) / self.ranks
        if of_gate is not None and grads.dlogit is not None:
            dgate = cast(wide_matmul(grads.dlogit.t(), x), of_gate.dtype)
        return SharedWeights(
            None if gate_up is None else self.gate_up.wgrad(grads.dgate_up, x, gate_up),
            None if gate_up_bias is None else self.gate_up.bias_grad(grads.dgate_up, gate_up_bias),
            None if down is None else self.down.wgrad(dout, grads.inner, down),
            dbias,
            dgate,
        )


def _times(values: Tensor, gate: Tensor | None) -> Tensor:
    return values if gate is None else cast(values * gate, values.dtype)
