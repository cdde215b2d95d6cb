"""The model's sizes and options."""

from dataclasses import dataclass
from typing import Any

from tpnorm.ops.checks import check_integer, check_number

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings",
)  # fmt: skip


@dataclass(kw_only=True)
class LlamaConfig:
    """Hugging Face's field names and defaults, and then four of tpnorm's own.

    Attributes:
        qkv_bias: a bias on the QKV projection alone, as in Qwen2.
        qk_norm: an RMSNorm on each query and key head, as in Qwen3.
        residual_dropout: dropout on each sublayer's output.
        residual_in_fp32: keep the residual stream in float32 beside 16-bit activations.
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    initializer_range: float = 0.02
    rms_norm_eps: float = 1e-6
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    pretraining_tp: int = 1
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # the newer spelling of the two above
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False

    qkv_bias: bool = False
    qk_norm: bool = False
    residual_dropout: float = 0.0
    residual_in_fp32: bool = False

    def __post_init__(self) -> None:
        for name in _SIZES:
            if getattr(self, name) is not None or name not in ("num_key_value_heads", "head_dim"):
                check_integer(name, getattr(self, name))
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.head_dim is None:
            if self.hidden_size % self.num_attention_heads:
                raise ValueError(
                    f"hidden_size={self.hidden_size} is not divisible by "
                    f"num_attention_heads={self.num_attention_heads}"
                )
            self.head_dim = self.hidden_size // self.num_attention_heads
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads={self.num_attention_heads} is not divisible by "
                f"num_key_value_heads={self.num_key_value_heads}"
            )
        if self.rope_parameters is not None:
            if self.rope_scaling is not None:
                raise ValueError("give rope_parameters or rope_scaling, not both")
            scaling = dict(self.rope_parameters)
            self.rope_theta = scaling.pop("rope_theta", self.rope_theta)
            self.rope_scaling, self.rope_parameters = scaling, None
        check_number("initializer_range", self.initializer_range, 0)
        check_number("rms_norm_eps", self.rms_norm_eps, 0)
        check_number("residual_dropout", self.residual_dropout, 0, 1)
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(
                f"hidden_act must be one of {list(ACTIVATIONS)}, got {self.hidden_act!r}"
            )
        if self.attention_dropout:
            raise ValueError(
                "attention_dropout must be 0, because SDPA's mask would depend on the group size: "
                "use residual_dropout"
            )
