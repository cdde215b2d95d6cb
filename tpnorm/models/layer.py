"""One layer of the decoder, built as the config says."""

from typing import Any

import torch
from torch import Tensor, nn

from tpnorm.layers.attention import ParallelAttention
from tpnorm.layers.base import ParallelModule
from tpnorm.layers.block import (
    AddWithoutNorm,
    KeepsResidual,
    PostNorm,
    PreNorm,
    call_keeping_residual,
)
from tpnorm.layers.mlp import SwiGLUMLP
from tpnorm.layers.moe import MixtureOfExperts
from tpnorm.layers.norm import AddRMSNorm, RMSNorm
from tpnorm.models.config import ACTIVATIONS, LlamaConfig
from tpnorm.ops.token_layout import TokenLayout

Options = dict[str, Any]


def _norm_options(config: LlamaConfig) -> Options:
    return {"eps": config.rms_norm_eps, "zero_centered": config.zero_centered_norms}


def _add_options(config: LlamaConfig, dropout: bool) -> Options:
    return {
        "dropout_p": config.residual_dropout if dropout else 0.0,
        "residual_dtype": torch.float32 if config.residual_in_fp32 else None,
    }


def add_norm(config: LlamaConfig, dropout: bool, options: Options) -> AddRMSNorm:
    return AddRMSNorm(
        config.hidden_size, **_norm_options(config), **_add_options(config, dropout), **options
    )


def _block(config: LlamaConfig, sublayer: nn.Module, dropout: bool, options: Options) -> PreNorm:
    """Give `sublayer` its norms. `dropout` applies to the output of the block before."""
    if config.norm_placement == "pre":
        return PreNorm(add_norm(config, dropout, options), sublayer)
    after = RMSNorm(config.hidden_size, **_norm_options(config), **options)
    if config.norm_placement == "sandwich":
        return PostNorm(add_norm(config, dropout, options), sublayer, after)
    add = AddWithoutNorm(config.hidden_size, **_add_options(config, dropout), **options)
    return PostNorm(add, sublayer, after)


def _rope_options(config: LlamaConfig, index: int, window: int | None) -> Options:
    if config.no_rope_layers is not None and not config.no_rope_layers[index]:
        return {"rope_theta": None}
    theta, scaling = config.rope_theta, config.rope_scaling
    if window is not None and config.rope_local_base_freq is not None:
        theta, scaling = config.rope_local_base_freq, None
    return {"rope_theta": theta, "rope_scaling": scaling, "rotary_dim": config.rotary_width()}


def _attention(config: LlamaConfig, index: int, options: Options) -> ParallelAttention:
    window, scalar = config.sliding_windows()[index], config.query_pre_attn_scalar
    return ParallelAttention(
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        head_dim=config.head_dim,
        qkv_bias=config.attention_bias or config.qkv_bias,
        out_bias=config.attention_bias,
        qk_norm=config.qk_norm,
        qk_norm_eps=config.rms_norm_eps,
        qk_norm_across_heads=config.qk_norm_across_heads,
        qk_norm_zero_centered=config.qk_norm and config.zero_centered_norms,
        scale=None if scalar is None else scalar**-0.5,
        sliding_window=window,
        **_rope_options(config, index, window),
        **options,
    )


def _mlp(config: LlamaConfig, options: Options) -> SwiGLUMLP:
    activation: Any = ACTIVATIONS[config.hidden_act]
    hidden, ffn = config.hidden_size, config.intermediate_size
    return SwiGLUMLP(hidden, ffn, bias=config.mlp_bias, activation=activation, **options)


def _experts(config: LlamaConfig, options: Options) -> MixtureOfExperts:
    assert config.num_experts is not None
    activation: Any = ACTIVATIONS[config.hidden_act]
    return MixtureOfExperts(
        config.hidden_size,
        config.expert_size(),
        config.num_experts,
        config.num_experts_per_tok,
        normalize=config.norm_topk_prob,
        shared_ffn_size=config.shared_expert_intermediate_size,
        shared_gate=config.shared_expert_intermediate_size is not None,
        activation=activation,
        **{name: value for name, value in options.items() if name != "fp8_gate_up"},
    )


class DecoderLayer(KeepsResidual, ParallelModule):
    """Attention and an MLP or experts, `(x, residual) -> (x, residual)`. The next norm adds."""

    def __init__(
        self,
        config: LlamaConfig,
        index: int,
        options: Options,
        attention_options: Options,
        mlp_options: Options,
    ) -> None:
        """Build layer `index`. `options` go to the norms and to both sublayers."""
        super().__init__(options["tp_group"], options["sequence_parallel"], options["seq_dim"])
        attention = _attention(config, index, {**options, **attention_options})
        self.is_sparse = config.is_sparse(index)
        mlp = (_experts if self.is_sparse else _mlp)(config, {**options, **mlp_options})
        # The first block gets the embeddings, which are no sublayer's output.
        self.attention = _block(config, attention, index > 0, options)
        self.mlp = _block(config, mlp, True, options)

    def keywords(
        self, tokens: TokenLayout | None, experts: Tensor | None
    ) -> tuple[Options, Options]:
        """Return the keywords for the attention block, and those for the MLP's."""
        of_layout: Options = {} if tokens is None else {"token_layout": tokens}
        of_mlp = of_layout if self.is_sparse else {}
        return of_layout, of_mlp if experts is None else {**of_mlp, "experts": experts}

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        tokens: TokenLayout | None = None,
        experts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        of_attention, of_mlp = self.keywords(tokens, experts)
        x, residual = self.attention(x, residual, **of_attention)
        return self.mlp(x, residual, **of_mlp)


def call_layer(
    layer: Any,
    x: Tensor,
    residual: Tensor | None,
    layout: TokenLayout | None,
    experts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Call one layer, which may be inside a wrapper that is an FSDP2 unit or a checkpoint."""
    replayed = () if experts is None else (experts,)
    out, residual = call_keeping_residual(layer, layer, x, residual, layout, *replayed)
    has_no_graph = torch.is_grad_enabled() and not (x.requires_grad or out.requires_grad)
    if has_no_graph and any([parameter.requires_grad for parameter in layer.parameters()]):
        raise ValueError(
            "a layer has parameters to train, but recorded no graph: behind a frozen embedding, "
            "checkpoint it with use_reentrant=False"
        )
    return out, residual
