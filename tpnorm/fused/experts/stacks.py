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
    """The matrices are `frozen + b @ a`, as in PEFT, and `factors`, which is `[a | b.T]`, trains.

    That sum is made anew for backward, since saving it would double the memory of the weights.
    """

    def __init__(
        self, dtype: torch.dtype, takes_tokens: bool, frozen: Tensor, factors: Tensor
    ) -> None:
        super().__init__(dtype, takes_tokens)
        self.frozen, self.factors = frozen, factors.detach()
        self._version_in_forward = self._frozen_version()

    def _frozen_version(self) -> int | None:
        if torch.compiler.is_compiling() or self.frozen.is_inference():
            return None
        return version_of(self.frozen)

    def _split(self) -> tuple[Tensor, Tensor]:
        width = self.frozen.shape[2]
        return self.factors[..., :width], self.factors[..., width:]

    def matrices(self, weight: Tensor) -> Tensor:
        then, now = self._version_in_forward, self._frozen_version()
        if then is not None and now is not None and then != now:
            raise RuntimeError("the weight under an adapter was changed in place before backward")
        a, b_transposed = self._split()
        return cast(torch.baddbmm(super().matrices(self.frozen), b_transposed.mT, a), self.dtype)

    def wgrad(self, operands: Operands, weight: Description) -> Tensor:
        a, b_transposed = self._split()
        dweight = steps.wgrad(*operands, self.dtype, self.takes_tokens)
        return cast(torch.cat([b_transposed @ dweight, a @ dweight.mT], 2), self.dtype)
