"""Transformer blocks as a user would build them."""

from torch import nn
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.parity import DEVICE

HIDDEN = 48


class Block(nn.Module):
    """Every kind of summed gradient: norms, per-head norms, row biases and an adopted module."""

    def __init__(self, group, dropout_p=0.1, **options):
        super().__init__()
        options = {"tp_group": group, "device": DEVICE, **options}
        self.attention = tpnorm.PreNorm(
            tpnorm.AddLayerNorm(HIDDEN, dropout_p=dropout_p, **options),
            tpnorm.ParallelAttention(
                HIDDEN, 48, 24, head_dim=8, qkv_bias=True, out_bias=True, qk_norm=True, **options
            ),
        )
        self.norm = tpnorm.AddRMSNorm(HIDDEN, dropout_p=dropout_p, **options)
        self.mlp = tpnorm.SwiGLUMLP(HIDDEN, 72, bias=True, **options)
        adapter = nn.Linear(HIDDEN, HIDDEN, device=options["device"], dtype=options.get("dtype"))
        self.adapter = tpnorm.replicate(
            adapter, group, reduce_grad=options.get("sequence_parallel", True)
        )

    def forward(self, x, residual=None):
        y, residual = self.norm(*self.attention(x, residual))
        return self.mlp(y) + self.adapter(y), residual


class Stack(nn.Module):
    """`reentrant` is None for no activation checkpointing."""

    def __init__(self, group, reentrant=None, dropout_p=0.1, **options):
        super().__init__()
        self.reentrant = reentrant
        self.blocks = nn.ModuleList(Block(group, dropout_p, **options) for _ in range(2))
        options = {"tp_group": group, "device": DEVICE, **options}
        self.norm = tpnorm.AddRMSNorm(HIDDEN, dropout_p=dropout_p, **options)

    def forward(self, x):
        residual = None
        for block in self.blocks:
            if self.reentrant is None:
                x, residual = block(x, residual)
            else:
                x, residual = checkpoint(block, x, residual, use_reentrant=self.reentrant)
        return self.norm(x, residual)[0]
