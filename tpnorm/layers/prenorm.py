"""A norm and the sublayer after it, fused across the gather."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from tpnorm.layers.attention import ParallelAttention
from tpnorm.layers.base import ParallelModule
from tpnorm.layers.linear import ColumnParallelLinear
from tpnorm.layers.mlp import SwiGLUMLP
from tpnorm.layers.norm import AddNorm
from tpnorm.layers.recipe import Recipe
from tpnorm.layers.stream import KeepsResidual

Sublayer = ColumnParallelLinear | SwiGLUMLP | ParallelAttention


class PreNorm(KeepsResidual, ParallelModule):
    """`(x, residual) -> (sublayer(y), h)`, where `y, h = add_norm(x, residual)`.

    It saves only this rank's h. Backward computes y again and gathers it for the weight gradient
    of the linear layer that opens the sublayer.
    """

    def __init__(self, add_norm: AddNorm, sublayer: Sublayer) -> None:
        if not isinstance(add_norm, AddNorm):
            raise TypeError(
                f"add_norm must be an AddRMSNorm or AddLayerNorm, got {type(add_norm).__name__}"
            )
        if not isinstance(sublayer, Sublayer):
            raise TypeError(
                "sublayer must be a ColumnParallelLinear, SwiGLUMLP or ParallelAttention, "
                f"got {type(sublayer).__name__}"
            )
        column = isinstance(sublayer, ColumnParallelLinear)
        width = sublayer.in_features if column else sublayer.hidden_size
        for name, ours, theirs in (
            ("hidden_size", add_norm.hidden_size, width),
            ("kind of tp_group", add_norm._group.mesh is None, sublayer._group.mesh is None),
            ("tp_group", add_norm._group.process_group, sublayer._group.process_group),
            ("sequence_parallel", add_norm.sequence_parallel, sublayer.sequence_parallel),
            ("seq_dim", add_norm.seq_dim, sublayer.seq_dim),
        ):
            if ours != theirs:
                raise ValueError(f"add_norm and sublayer must have the same {name}")
        super().__init__(add_norm._group, add_norm.sequence_parallel, add_norm.seq_dim)
        self.add_norm, self.sublayer = add_norm, sublayer

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        x_bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        **sublayer_options: Any,
    ) -> tuple[Tensor, Tensor]:
        """`x_bias` and `row_scale` go to the norm, and other keywords to the sublayer."""
        add_norm = self.add_norm
        if isinstance(add_norm, FSDPModule):
            raise ValueError(
                "add_norm cannot be an FSDP2 unit of its own, because the sublayer's backward "
                "needs its weight: shard the PreNorm or the block around it"
            )
        recipe = Recipe() if torch.is_grad_enabled() else None
        y, h = add_norm(x, residual, x_bias=x_bias, row_scale=row_scale, _recipe=recipe)
        return self.sublayer(y, _recipe=recipe, **sublayer_options), h
