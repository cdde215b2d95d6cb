"""What `Matmul` is to a linear, for the stacked weights of experts, `[experts here, out, in]`.

The experts' matmuls are the same for every kind of weight. What differs is how the matrices follow
from the tensor that trains, and where their gradient goes.
"""

import torch
from torch import Tensor

from tpnorm.fused.matmul import MainGradMatmul
from tpnorm.kernels.spec import Dispatch, ExpertsSpec
from tpnorm.ops.backend import cast
from tpnorm.ops.experts import steps
from tpnorm.parallel.parameters import Description, as_gradient
from tpnorm.torch_internals import unwrap, version_of

# The operands of `steps.wgrad`.
Operands = tuple[ExpertsSpec, Dispatch, Tensor, Tensor]


class Stack:
    """A weight that trains itself. `takes_tokens` is true for gate_up, and false for down."""

    def __init__(self, dtype: torch.dtype, takes_tokens: bool) -> None:
        self.dtype, self.takes_tokens = dtype, takes_tokens

    def matrices(self, weight: Tensor) -> Tensor:
        return cast(unwrap(weight), self.dtype)

    def wgrad(self, operands: Operands, weight: Description) -> Tensor | None:
        """Return what autograd gets as the gradient of the weight."""
        return as_gradient(steps.wgrad(*operands, weight.dtype, self.takes_tokens), weight)


class MainGradStack(Stack):
    """The wgrad adds straight into a float32 `weight.main_grad`."""

    def __init__(self, dtype: torch.dtype, takes_tokens: bool, parameter: Tensor) -> None:
        super().__init__(dtype, takes_tokens)
        self._as_linear = MainGradMatmul(dtype, None, parameter)

    def wgrad(self, operands: Operands, weight: Description) -> Tensor | None:
        total = unwrap(self._as_linear.parameter.main_grad)
        steps.add_wgrad_(*operands, total.mT if self.takes_tokens else total)
        return self._as_linear.dummy_gradient()


class LoraStack(Stack):
    """The matrices are `frozen + b @ a`, as in PEFT, and `factors` trains.

    That sum is made anew for backward, since saving it would double the memory of the weights.

    `factors` is a and b flattened into one vector, so that their gradients have the usual strides
    even on a rank with no expert. Else DTensor would start an all-gather on that rank alone.
    """

    def __init__(
        self, dtype: torch.dtype, takes_tokens: bool, frozen: Tensor, factors: Tensor, rank: int
    ) -> None:
        super().__init__(dtype, takes_tokens)
        self.frozen, self.factors, self.rank = frozen, factors.detach(), rank
        self._version_in_forward = self._frozen_version()

    def _frozen_version(self) -> int | None:
        if torch.compiler.is_compiling() or self.frozen.is_inference():
            return None
        return version_of(self.frozen)

    def _split(self) -> tuple[Tensor, Tensor]:
        (experts, rows, columns), rank = unwrap(self.frozen).shape, self.rank
        a, b = self.factors.split([experts * rank * columns, experts * rows * rank])
        return a.view(experts, rank, columns), b.view(experts, rows, rank)

    def matrices(self, weight: Tensor) -> Tensor:
        then, now = self._version_in_forward, self._frozen_version()
        if then is not None and now is not None and then != now:
            raise RuntimeError("the weight under an adapter was changed in place before backward")
        a, b = self._split()
        return cast(torch.baddbmm(super().matrices(self.frozen), b, a), self.dtype)

    def wgrad(self, operands: Operands, weight: Description) -> Tensor:
        a, b = self._split()
        dweight = steps.wgrad(*operands, self.dtype, self.takes_tokens)
        da, db = b.mT @ dweight, dweight @ a.mT
        return cast(torch.cat([da.flatten(), db.flatten()]), self.dtype)
