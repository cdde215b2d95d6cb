"""The gated MLP."""

from typing import Literal, Unpack

from torch import Tensor

from tpnorm.kernels.spec import GateSpec
from tpnorm.layers.base import ParallelModule, check_options
from tpnorm.layers.linear import (
    ColumnParallelLinear,
    LinearOptions,
    RowParallelLinear,
    placement_of,
)
from tpnorm.layers.recipe import Recipe
from tpnorm.ops.backend import Backend, check_backend, uses_triton
from tpnorm.ops.checks import check_integer
from tpnorm.ops.gated import check_clamp
from tpnorm.parallel.layout import Packing


class SwiGLUMLP(ParallelModule):
    """`down(act(gate(x)) * up(x))`, with `ffn_size` split over the ranks.

    `[s / tp, b, hidden]` in and out: one all-gather and one reduce-scatter each way, and a second
    gather in backward. Of the inner activations it saves only gate and up. `activation="gelu"` or
    `"gelu_tanh"` makes it GeGLU; `clamp` is that of `swiglu`. The other options are those of
    `ColumnParallelLinear`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        *,
        bias: bool = False,
        activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
        clamp: float | None = None,
        backend: Backend = None,
        **options: Unpack[LinearOptions],
    ) -> None:
        check_options(self, options, LinearOptions)
        super().__init__(*placement_of(options))
        check_integer("hidden_size", hidden_size)
        check_integer("ffn_size", ffn_size)
        self._group.divide("ffn_size", ffn_size)
        if activation not in ("silu", "gelu", "gelu_tanh"):
            raise ValueError(
                f"activation must be 'silu', 'gelu' or 'gelu_tanh', got {activation!r}"
            )
        self.hidden_size, self.ffn_size, self.activation = hidden_size, ffn_size, activation
        self.clamp, self.backend = check_clamp(clamp), check_backend(backend)
        pairs = Packing((ffn_size, ffn_size), ffn_size)
        self.gate_up = ColumnParallelLinear(hidden_size, 2 * ffn_size, bias, parts=pairs, **options)
        self.down = RowParallelLinear(ffn_size, hidden_size, bias, **options)

    def forward(self, x: Tensor, *, _recipe: Recipe | None = None) -> Tensor:
        pairs = self.gate_up(x, _recipe=_recipe)
        gate = GateSpec(self.activation, self.clamp, True, uses_triton(pairs, self.backend))
        return self.down(pairs, _gate=gate)
