"""The models, from tpnorm's public layers."""

from typing import Any

from torch import Tensor, nn

import tpnorm
from benchmarks.blocks.fake_group import fake_mesh
from benchmarks.blocks.workload import EPS, ROPE_THETA, Model, Sizes
from benchmarks.timing import DEVICE, DTYPE


class Stack(nn.Module):
    """Llama layers on ``[seq / tp, batch, hidden]``."""

    def __init__(self, sizes: Sizes, tp_group: Any) -> None:
        super().__init__()
        common: dict[str, Any] = {"tp_group": tp_group, "device": DEVICE, "dtype": DTYPE}
        self.sublayers = nn.ModuleList()
        for _ in range(sizes.layers):
            attention = tpnorm.ParallelAttention(
                sizes.hidden, sizes.heads, sizes.kv_heads, rope_theta=ROPE_THETA, **common
            )
            for sublayer in (attention, tpnorm.SwiGLUMLP(sizes.hidden, sizes.ffn, **common)):
                norm = tpnorm.AddRMSNorm(sizes.hidden, EPS, **common)
                self.sublayers.append(tpnorm.PreNorm(norm, sublayer))

    def forward(self, x: Tensor) -> Tensor:
        residual: Any = None
        for sublayer in self.sublayers:
            x, residual = sublayer(x, residual)
        return x.add(residual)


def _stack(sizes: Sizes, tp_group: Any) -> Model:
    module = Stack(sizes, tp_group)
    tpnorm.coalesce_grad_reduce(module)
    return Model(module, module)


def stack(sizes: Sizes) -> Model:
    """Layers on one GPU, or with plain shards on a process group."""
    return _stack(sizes, fake_mesh(sizes.tp).get_group() if sizes.tp > 1 else None)


def stack_on_mesh(sizes: Sizes) -> Model:
    """Layers with DTensor parameters."""
    return _stack(sizes, fake_mesh(sizes.tp))


def llama(sizes: Sizes) -> Model:
    """The whole model with its loss, on one GPU."""
    config = tpnorm.LlamaConfig(
        hidden_size=sizes.hidden,
        intermediate_size=sizes.ffn,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        vocab_size=sizes.vocab,
        max_position_embeddings=sizes.seq,
        rms_norm_eps=EPS,
        rope_theta=ROPE_THETA,
        tie_word_embeddings=True,
    )
    module = tpnorm.Llama(config, tp_group=None, device=DEVICE, dtype=DTYPE)
    return Model(module, lambda ids: module(ids, labels=ids).loss)
