"""The models, from tpnorm's public layers."""

from typing import Any

import torch
from torch import Tensor, nn

import tpnorm
from benchmarks.blocks.fake_group import fake_mesh
from benchmarks.blocks.workload import EPS, ROPE_THETA, Model, Sizes
from benchmarks.timing import DEVICE, DTYPE


class Stack(nn.Module):
    """Llama layers on ``[seq / tp, batch, hidden]``."""

    def __init__(
        self,
        sizes: Sizes,
        tp_group: Any,
        *,
        interleave: bool = False,
        fp8_gate_up: bool = False,
        **linear_options: Any,
    ) -> None:
        super().__init__()
        common: dict[str, Any] = {"tp_group": tp_group, "device": DEVICE, "dtype": DTYPE}
        options = common | linear_options
        # `benchmarks.versions` also builds this from commits that have no such option.
        mlp_options = options | {"fp8_gate_up": True} if fp8_gate_up else options
        blocks = []
        for _ in range(sizes.layers):
            attention = tpnorm.ParallelAttention(
                sizes.hidden, sizes.heads, sizes.kv_heads, rope_theta=ROPE_THETA, **options
            )
            mlp = tpnorm.SwiGLUMLP(sizes.hidden, sizes.ffn, **mlp_options)
            for sublayer in (attention, mlp):
                norm = tpnorm.AddRMSNorm(sizes.hidden, EPS, **common)
                blocks.append(tpnorm.PreNorm(norm, sublayer))
        self.sublayers = nn.ModuleList([tpnorm.Interleaved(*blocks)] if interleave else blocks)

    def forward(self, x: Tensor) -> Tensor:
        residual: Any = None
        for sublayer in self.sublayers:
            x, residual = sublayer(x, residual)
        return x.add(residual)


def stack_on(sizes: Sizes, tp_group: Any, **options: bool) -> Model:
    module = Stack(sizes, tp_group, **options)
    tpnorm.coalesce_grad_reduce(module)
    return Model(module, module)


def stack(sizes: Sizes, **precision: bool) -> Model:
    """Layers on one GPU, or with plain shards on a process group."""
    return stack_on(sizes, fake_mesh(sizes.tp).get_group() if sizes.tp > 1 else None, **precision)


def stack_on_mesh(sizes: Sizes) -> Model:
    """Layers with DTensor parameters."""
    return stack_on(sizes, fake_mesh(sizes.tp))


def llama(sizes: Sizes, **precision: Any) -> Model:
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
    module = tpnorm.Llama(config, tp_group=None, device=DEVICE, dtype=DTYPE, **precision)
    return Model(module, lambda ids: module(ids, labels=ids).loss)


def with_changing_weights(model: Model) -> Model:
    """Each forward first changes one element of each weight, so that every step pays its casts."""
    corners = [weight.data.view(-1)[:1] for weight in model.module.parameters() if weight.ndim > 1]

    def forward(x: Tensor) -> Tensor:
        torch._foreach_neg_(corners)
        return model.forward(x)

    return Model(model.module, forward)


def in_fp8(sizes: Sizes, **more: bool) -> Model:
    return with_changing_weights((llama if sizes.vocab else stack)(sizes, fp8=True, **more))


def in_fp8_with_8_bit_gate_up(sizes: Sizes) -> Model:
    return in_fp8(sizes, fp8_gate_up=True)
