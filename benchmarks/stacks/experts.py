"""One layer's experts under a given routing, and whole layers that have experts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import tpnorm
from benchmarks.case import Work
from benchmarks.stacks.fake_group import fake_mesh
from benchmarks.stacks.model import (
    EPS,
    ROPE_THETA,
    Model,
    Sizes,
    compile_static,
    randomise,
    training_work,
)
from benchmarks.timing import DEVICE, DTYPE, capture
from tpnorm.ops.experts.api import experts_swiglu


@dataclass(frozen=True)
class SparseSizes(Sizes):
    """`ffn` is one expert's width. `crowding` is the share of the tokens that choose the first."""

    experts: int = 128
    top_k: int = 8
    crowding: float = 0.0

    @property
    def head_dim(self) -> int:
        return 2 * self.hidden // self.heads  # as in Qwen3-30B-A3B

    def shrunk(self, tiny: bool) -> "SparseSizes":
        small: Any = replace(super().shrunk(tiny), ffn=16, experts=16, top_k=4)  # type: ignore[call-arg]
        return small if tiny else self


def routing(sizes: SparseSizes) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. Loads range from half the mean to twice it."""
    logits = torch.randn(sizes.tokens, sizes.experts, device=DEVICE)
    logits += 0.15 * torch.randn(sizes.experts, device=DEVICE)
    if sizes.crowding:
        is_crowded = torch.rand(sizes.tokens, device=DEVICE) < sizes.crowding
        logits[:, 0] = torch.where(is_crowded, logits.amax(1) + 0.1, -torch.inf)
    best, chosen = logits.topk(sizes.top_k)
    return chosen, best.softmax(1).to(DTYPE)


def _config(sizes: SparseSizes) -> Any:
    from transformers import Qwen3MoeConfig

    return Qwen3MoeConfig(
        hidden_size=sizes.hidden,
        moe_intermediate_size=sizes.ffn,
        num_experts=sizes.experts // sizes.tp,
        num_experts_per_tok=sizes.top_k,
        norm_topk_prob=True,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        vocab_size=8,
        rms_norm_eps=EPS,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
        use_cache=False,
        experts_implementation="grouped_mm",
    )


def _liger_function() -> Any:
    """Liger's fused MoE. Its autotuner tries all candidates, each for 20 ms in place of 100."""
    import triton
    from liger_kernel.ops import LigerFusedMoEFunction, fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        if isinstance(kernel, triton.runtime.Autotuner):
            kernel.do_bench = partial(triton.testing.do_bench, warmup=5, rep=20)
    return LigerFusedMoEFunction


def _experts_of(stack: str, sizes: SparseSizes, gate_up: Any, down: Any) -> Callable[..., Tensor]:
    """The function of x, the chosen experts and their weights that this stack has."""
    if stack == "tpnorm":
        return partial(experts_swiglu, gate_up=gate_up, down=down, num_experts=sizes.experts)
    if stack == "liger":
        fused = _liger_function()
        return lambda x, chosen, weights: fused.apply(x, gate_up, down, chosen.int(), weights)
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    with torch.device("meta"):
        module = Qwen3MoeExperts(_config(sizes))
    module.gate_up_proj, module.down_proj = gate_up, down
    # Its expert parallelism gives all other ranks' experts one number past its own.
    return compile_static(
        lambda x, chosen, weights: module(x, chosen.clamp(max=len(down)), weights)
    )


def _in_graph_on_ranks(work: Work, sizes: SparseSizes) -> Work:
    return work if sizes.tp == 1 else replace(work, step=capture(work.step))


def experts_alone(stack: str, sizes: SparseSizes) -> Work:
    """The first rank's experts on all tokens, with no router and no collective."""
    chosen, weights = routing(sizes)
    here = sizes.experts // sizes.tp
    options: dict[str, Any] = {"device": DEVICE, "dtype": DTYPE}
    x, upstream = (torch.randn(sizes.tokens, sizes.hidden, **options) for _ in range(2))
    gate_up = nn.Parameter(0.02 * torch.randn(here, 2 * sizes.ffn, sizes.hidden, **options))
    down = nn.Parameter(0.02 * torch.randn(here, sizes.hidden, sizes.ffn, **options))
    experts = _experts_of(stack, sizes, gate_up, down)
    work = training_work(
        lambda: experts(x, chosen, weights),
        [x.requires_grad_(), weights.requires_grad_(), gate_up, down],
        weights=[gate_up, down],
        upstream=upstream,
    )
    return _in_graph_on_ranks(work, sizes)


def _mixture(sizes: SparseSizes, **options: Any) -> tpnorm.MixtureOfExperts:
    return tpnorm.MixtureOfExperts(sizes.hidden, sizes.ffn, sizes.experts, sizes.top_k, **options)


def whole_mixture(sizes: SparseSizes) -> Work:
    """`MixtureOfExperts` on the same routing. It adds its router, and the fake group's copies."""
    chosen, _ = routing(sizes)
    layer = _mixture(sizes, tp_group=fake_mesh(sizes.tp).get_group(), device=DEVICE, dtype=DTYPE)
    randomise(layer)
    x, upstream = (
        torch.randn(sizes.tokens // sizes.tp, sizes.hidden, device=DEVICE, dtype=DTYPE)
        for _ in range(2)
    )
    work = training_work(
        lambda: layer(x, experts=chosen),
        [x.requires_grad_(), *layer.parameters()],
        weights=list(layer.parameters()),
        upstream=upstream,
    )
    return _in_graph_on_ranks(work, sizes)


def layers(sizes: SparseSizes, *, tp_group: Any = None, interleave: bool = False) -> Model:
    """Qwen3-MoE's layers from tpnorm's, on `[seq / tp, batch, hidden]`."""
    common: dict[str, Any] = {"tp_group": tp_group, "device": DEVICE, "dtype": DTYPE}
    heads: dict[str, Any] = {"head_dim": sizes.head_dim, "qk_norm": True, "rope_theta": ROPE_THETA}
    blocks = [
        tpnorm.PreNorm(tpnorm.AddRMSNorm(sizes.hidden, EPS, **common), sublayer)
        for _ in range(sizes.layers)
        for sublayer in (
            tpnorm.ParallelAttention(sizes.hidden, sizes.heads, sizes.kv_heads, **heads | common),
            _mixture(sizes, **common),
        )
    ]
    module = nn.ModuleList([tpnorm.Interleaved(*blocks)] if interleave else blocks)

    def forward(x: Tensor) -> Tensor:
        residual: Any = None
        for block in module:
            x, residual = block(x, residual)
        return x.add(residual)

    return Model(module, forward)


def layers_of_transformers(sizes: SparseSizes, *, liger: bool = False) -> Model:
    """transformers' layers: each one compiled, or else with all of Liger's patches."""
    from unittest import mock

    from transformers import AutoModelForCausalLM
    from transformers.models.qwen3_moe import modeling_qwen3_moe as modeling

    from benchmarks.stacks.with_transformers import through_layers

    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            _config(sizes), dtype=DTYPE, attn_implementation="sdpa"
        ).train()
    blocks = model.model.layers
    if not liger:
        forward = through_layers(model, [compile_static(layer) for layer in blocks], sizes)
        return Model(blocks, forward, batch_first=True, is_compiled=True)
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe, liger_rotary_pos_emb

    _liger_function()
    # Liger patches transformers' globals too. Keep that from reaching the compiled stack.
    classes = {name: getattr(modeling, name) for name in ("Qwen3MoeRMSNorm", "Qwen3MoeExperts")}
    with mock.patch.multiple(modeling, **classes):
        apply_liger_kernel_to_qwen3_moe(rope=False, model=model)
    with_its_rope = mock.patch.object(modeling, "apply_rotary_pos_emb", liger_rotary_pos_emb)
    return Model(
        blocks, with_its_rope(through_layers(model, list(blocks), sizes)), batch_first=True
    )
