"""transformers' Llama, with Liger's kernels or compiled."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from benchmarks.stacks.model import EPS, ROPE_THETA, Model, Sizes, compile_static
from benchmarks.timing import DEVICE, DTYPE, ON_GPU

_VARLEN_OPTIONS: dict[str, Any] = {"window_size": (-1, 0)}  # Causal.
if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # Older torch needs no flag.
    _VARLEN_OPTIONS["enable_gqa"] = True


def _varlen_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Causal attention within each document of `[1, heads, tokens, head_dim]`."""
    if mask is not None:  # transformers builds none for a name without a mask function.
        raise ValueError("transformers built a mask for varlen attention")
    output: Any = varlen_attn(
        query=query.squeeze(0).transpose(0, 1),
        key=key.squeeze(0).transpose(0, 1),
        value=value.squeeze(0).transpose(0, 1),
        cu_seq_q=kwargs["cu_seq_lens_q"],
        cu_seq_k=kwargs["cu_seq_lens_k"],
        max_q=kwargs["max_length_q"],
        max_k=kwargs["max_length_k"],
        scale=kwargs["scaling"],
        **_VARLEN_OPTIONS,
    )
    return output.unsqueeze(0), None


AttentionInterface.register("torch_varlen", _varlen_attention)


def _llama(sizes: Sizes) -> Any:
    fields: dict[str, Any] = {
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.ffn,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocab or 8,  # A stack of layers leaves the embedding unused.
        "max_position_embeddings": sizes.tokens,
        "rms_norm_eps": EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "tie_word_embeddings": sizes.is_tied,
        "use_cache": False,
    }
    with torch.device(DEVICE):
        config = LlamaConfig(**fields)
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa")


def through_layers(llama: Any, layers: list[Any], sizes: Sizes) -> Callable[[Tensor], Tensor]:
    """Causal layers on `[batch, seq, hidden]`, with no mask and the rotary tables made once."""
    positions = torch.arange(sizes.seq, device=DEVICE)[None]
    cos, sin = llama.model.rotary_emb(llama.lm_head.weight, positions)
    llama.model.layers[0].register_buffer("cos", cos)
    llama.model.layers[0].register_buffer("sin", sin)

    def forward(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, position_embeddings=(cos, sin))
        return x

    return forward


def _patch_with_liger(llama: Any) -> Any:
    """Give `llama` Liger's RMSNorm, SwiGLU and fused loss. Call it `with_liger_rope`."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    # Liger patches transformers' globals too. Keep that from reaching the compiled stack.
    classes = {name: getattr(modeling_llama, name) for name in ("LlamaRMSNorm", "LlamaMLP")}
    with mock.patch.multiple(modeling_llama, **classes):
        apply_liger_kernel_to_llama(rope=False, model=llama)
    return llama.train()


def with_liger_rope(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with Liger's RoPE, which replaces a global of transformers during each call."""
    from liger_kernel.transformers import liger_rotary_pos_emb

    return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)(function)


def with_liger(sizes: Sizes) -> Model:
    """Liger's default patches: RoPE, RMSNorm, SwiGLU and fused linear cross-entropy."""
    llama = _patch_with_liger(_llama(sizes))
    layers = through_layers(llama, list(llama.model.layers), sizes)

    @with_liger_rope
    def forward(x: Tensor) -> Any:
        return llama(x, labels=x).loss if sizes.vocab else layers(x)

    return Model(llama if sizes.vocab else llama.model.layers, forward, batch_first=True)


def tile_mlps(llama: Any) -> None:
    """Give each MLP the forward of Liger's tiled one, with its default tiles."""
    from liger_kernel.transformers.tiled_mlp import LigerTiledSwiGLUMLP

    for layer in llama.model.layers:
        layer.mlp.num_shards = None
        for name in ("forward", "_mlp_forward"):
            setattr(layer.mlp, name, getattr(LigerTiledSwiGLUMLP, name).__get__(layer.mlp))


def load_with_liger(sizes: Sizes, weights: dict[str, Tensor], attention: str) -> Any:
    """A model of `weights`, with Liger's patches and transformers' attention of that name."""
    llama = _llama(sizes)
    llama.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights)
    llama.config._attn_implementation = attention
    return _patch_with_liger(llama)


def compiled(sizes: Sizes, *, fp8_recipe: str | None = None) -> Model:
    """Each layer is one compiled region; the last norm, the head and the loss are another.

    Compiled whole, the model would build a dense mask and lose its causal attention kernel.
    `fp8_recipe` names one of torchao's recipes for the layers.
    """
    llama = _llama(sizes).train()
    if fp8_recipe is not None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = replace(Float8LinearConfig.from_recipe_name(fp8_recipe), emulate=not ON_GPU)
        convert_to_float8_training(llama.model.layers, config=config)
    layers = through_layers(llama, [compile_static(layer) for layer in llama.model.layers], sizes)
    if not sizes.vocab:
        return Model(llama.model.layers, layers, batch_first=True, is_compiled=True)

    @compile_static
    def loss(x: Tensor, labels: Tensor) -> Any:
        return llama.loss_function(llama.lm_head(llama.model.norm(x)), labels, sizes.vocab)

    def forward(ids: Tensor) -> Any:
        return loss(layers(llama.model.embed_tokens(ids)), ids)

    return Model(llama, forward, is_compiled=True)
