"""The shapes that `--model` knows by name."""

from typing import Any

from tpnorm.models.config import LlamaConfig


def _llama3(*, hidden: int, ffn: int, layers: int, heads: int, **more: Any) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=128256,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_theta=500000.0,
        bos_token_id=128000,
        eos_token_id=128001,
        **more,
    )


PRESETS = {
    "small": LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        bos_token_id=None,
        eos_token_id=None,
    ),
    "small-moe": LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        router_aux_loss_coef=0.01,
        bos_token_id=None,
        eos_token_id=None,
        model_type="mixtral",
    ),
    "llama3-1b": _llama3(hidden=2048, ffn=8192, layers=16, heads=32, tie_word_embeddings=True),
    "llama3-8b": _llama3(hidden=4096, ffn=14336, layers=32, heads=32),
    "llama3-70b": _llama3(hidden=8192, ffn=28672, layers=80, heads=64),
}
