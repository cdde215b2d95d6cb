"""How a linear layer can compute its input again instead of saving it."""

import torch
from torch import Tensor

from tpnorm.kernels.spec import NormSpec
from tpnorm.ops.norm_autograd import apply_compiled, run_forward


class Recipe:
    """`PreNorm` passes one to its norm, which fills it in, and then to its sublayer."""

    def __init__(self) -> None:
        self.output: Tensor | None = None
        self.version = 0
        self.spec: NormSpec | None = None
        self.ingredients: tuple[Tensor | None, ...] = ()  # h, weight and bias

    def fill(self, output: Tensor, spec: NormSpec, *ingredients: Tensor | None) -> None:
        self.output, self.spec, self.ingredients = output, spec, ingredients
        if not torch.compiler.is_compiling():
            self.version = output._version

    def makes(self, x: Tensor) -> bool:
        """False if a hook in between has replaced or changed the norm's output."""
        return x is self.output and (torch.compiler.is_compiling() or x._version == self.version)


def recompute(spec: NormSpec, h: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    inputs = (h, None, None, None, None, weight, bias, None, None, None)
    if torch.compiler.is_compiling():
        return apply_compiled(spec, inputs)[0]
    return run_forward(spec, inputs, False)[0]
