"""The children of a mixture of experts: its stacked weights, and its replicated ones."""

from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.fused.activation import Activation
from tpnorm.fused.experts.autograd import FinishMixture, Mixture, finish_mixture
from tpnorm.fused.experts.stacks import LoraStack, MainGradStack, Stack
from tpnorm.fused.linear import LinearCall
from tpnorm.fused.matmul import Matmul, check_main_grad
from tpnorm.fused.wire import choose_wire
from tpnorm.layers.base import ParallelModule
from tpnorm.layers.linear import LinearOptions, placement_of, reset_linear
from tpnorm.layers.lora import LowRank
from tpnorm.layers.uneven import MayBeEmpty
from tpnorm.ops.backend import compute_dtype
from tpnorm.ops.router.api import without_autocast
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.parameters import add_parameter, operand
from tpnorm.parallel.reduction import stand_ins


class _Weight(ParallelModule):
    """A weight `[..., out, in]` that its `MixtureOfExperts` computes with."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    adapter: LowRank | None

    def __init__(self, layout: Layout, bias: bool, options: LinearOptions) -> None:
        super().__init__(*placement_of(options))
        self.out_features, self.in_features = layout.shape[-2:]
        self.init_std = options.get("init_std")
        where = options.get("device"), options.get("dtype")
        add_parameter(self, "weight", layout, *where)
        if bias:
            add_parameter(self, "bias", Layout(layout.shape[:-1], layout.dim), *where)
        else:
            self.register_parameter("bias", None)
        self.register_module("adapter", None)
        self.reset_parameters()

    @property
    def lora(self) -> LowRank | None:
        return self.adapter

    def set_lora(self, adapter: LowRank | None) -> None:
        """Give the weight an adapter, or take it away."""
        self.adapter = adapter

    def reset_parameters(self) -> None:
        reset_linear(self)

    def extra_repr(self) -> str:
        shape = self._sharding.layouts["weight"].shape
        return f"shape={shape}, bias={self.bias is not None}, tp={self._group.size}"

    def _check_frozen(self, weight: Tensor) -> None:
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("the weight under an adapter must stay frozen: merge_lora to train it")

    def forward(self, x: Any) -> Tensor:
        raise TypeError(f"a {type(self).__name__} only holds weights: call its MixtureOfExperts")


class GateWeight(_Weight):
    """The weight of the router, or of the shared expert's gate. Every rank has all of it."""

    def __init__(self, hidden_size: int, outputs: int, options: LinearOptions) -> None:
        super().__init__(Layout((outputs, hidden_size)), False, options)
        self._sharding.reduce_grad = True  # each rank has the gradient through its own experts

    def operand(self) -> tuple[Tensor, torch.dtype]:
        """Return the matrix to compute with, and the narrowest dtype that holds its values."""
        weight = self.weight
        matrix = stand_ins(self._sharding, {"weight": weight})["weight"]
        if self.lora is None:
            return matrix, weight.dtype
        self._check_frozen(weight)
        wide = compute_dtype(weight.dtype)
        a, b = self.lora.matrices()
        with without_autocast(matrix):
            return torch.addmm(matrix.to(wide), b.to(wide), a.to(wide)), wide


class StackedWeight(MayBeEmpty, _Weight):
    """One matrix for each expert. The ranks have whole experts, cut as by `torch.chunk`.

    To the norm before it and to interleaving, it is a linear that runs in 16 bits or more.
    """

    fp8 = _takes_fp8 = gather_output = False
    takes_tokens: bool

    def __init__(self, shape: tuple[int, int, int], bias: bool, options: LinearOptions) -> None:
        super().__init__(Layout(shape, 0), bias, options)
        self._sharding.main_grad = options.get("main_grad", False)
        overlap = options.get("overlap", False)
        self._wire = choose_wire(
            self._group, self.sequence_parallel, self.seq_dim, overlap
        ).unfused()

    def stack(self, dtype: torch.dtype) -> tuple[Stack, Tensor]:
        """Return the `Stack` of one call, and the tensor that it trains as its weight."""
        weight: Tensor = self.weight
        if self.lora is not None:
            self._check_frozen(weight)
            a, b = self.lora.matrices()
            factors = torch.cat([a.flatten(), b.flatten()]).to(dtype)
            stack = LoraStack(dtype, self.takes_tokens, operand(weight), factors, self.lora.rank)
            return stack, factors
        if self._sharding.main_grad and weight.requires_grad and torch.is_grad_enabled():
            check_main_grad(self, weight)
            return MainGradStack(dtype, self.takes_tokens, weight), weight
        return Stack(dtype, self.takes_tokens), operand(weight)


class ExpertsGateUp(StackedWeight):
    """The experts' first matrices, which take the place of a column-parallel linear."""

    takes_tokens = True
    _start_gather = staticmethod(Mixture.start_gather)


class ExpertsDown(StackedWeight):
    """The experts' second matrices, which take the place of a row-parallel linear."""

    takes_tokens = False
    _start_gather = staticmethod(FinishMixture.start_gather)

    def forward(self, x: Any) -> Tensor:
        """Finish what `MixtureOfExperts.run_column` has begun, and return this rank's tokens."""
        if not isinstance(x, Activation):
            return super().forward(x)
        call, finish = LinearCall(Matmul(x.tensor.dtype), self._wire), x.sources[0]
        if x.around is not None:
            return x.around(finish_mixture, x.tensor, None, None, call, finish)
        return finish_mixture(x.tensor, None, None, call, finish)
