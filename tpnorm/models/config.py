"""The model's sizes and options."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from tpnorm.ops.checks import check_integer, check_number
from tpnorm.ops.rotary.frequencies import rope_frequencies, settle_scaling

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL_CONTEXT = "original_max_position_embeddings"
MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "olmo2", "gemma3_text"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe"),
)
_CHOICES = {
    "model_type": MODEL_TYPES,
    "hidden_act": tuple(ACTIVATIONS),
    "norm_placement": ("pre", "post", "sandwich"),
}
# The fields that have no part in the logits of a model in evaluation mode.
_NOT_IN_LOGITS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "use_cache"),
    *("model_type", "initializer_range", "pretraining_tp", "residual_dropout", "residual_in_fp32"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
}
_OF_SPARSE_LAYERS = (
    *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
    *("shared_expert_intermediate_size", "mlp_only_layers"),
)
# The largest value of each size. They are far above any real model's, and turn a typo into an
# error, where it would fill the memory or build layers for hours.
SIZE_LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**20,
    "intermediate_size": 2**22,
    "num_hidden_layers": 2**12,
    "num_attention_heads": 2**14,
    "num_key_value_heads": 2**14,
    "head_dim": 2**16,
    "max_position_embeddings": 2**40,
    "sliding_window": 2**40,
    "num_experts": 2**14,
    "moe_intermediate_size": 2**22,
    "shared_expert_intermediate_size": 2**22,
}
MAX_PARAMETERS = 10**13
_OPTIONAL_SIZES = (
    *("num_key_value_heads", "head_dim", "sliding_window"),
    *("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size"),
)


def check_size(name: str, value: int) -> None:
    check_integer(name, value)
    if value > SIZE_LIMITS[name]:
        raise ValueError(f"{name} must be at most {SIZE_LIMITS[name]:,}, got {value:,}")


def check_no_rope_layers(flags: Any, layers: int) -> None:
    is_list = isinstance(flags, list | tuple) and len(flags) == layers
    if not is_list or any(flag not in (0, 1) for flag in flags):
        raise ValueError(f"no_rope_layers must have a 0 or a 1 for each of the {layers} layers")


@dataclass(kw_only=True)
class LlamaConfig:
    """A decoder's config. It has the fields and defaults of transformers, and then tpnorm's own.

    Attributes:
        model_type: the family that `save_pretrained` writes, if that one can express the rest.
        sliding_window: how many tokens each one attends to, itself included.
        layer_types: "sliding_attention" or "full_attention" for each layer. Without it, all layers
            have the window.
        partial_rotary_factor: the share of each head that RoPE turns, as in Phi-4-mini.
        no_rope_layers: 1 for each layer that has RoPE and 0 for each that has none, as in SmolLM3.
        rope_local_base_freq: the layers with a window take this in place of `rope_theta`, and no
            `rope_scaling`, as in Gemma 3.
        query_pre_attn_scalar: scores are divided by its root, in place of that of `head_dim`.
        num_experts: with it, each layer's MLP is a `MixtureOfExperts`, and the layer is sparse.
        num_experts_per_tok, norm_topk_prob: that sublayer's `top_k` and `normalize`.
        moe_intermediate_size: each expert's width; by default `intermediate_size`.
        shared_expert_intermediate_size: adds a shared expert with a gate, as in Qwen2-MoE.
        decoder_sparse_step: one layer in so many is sparse, and the others keep a dense MLP.
        mlp_only_layers: the indices of further layers that keep a dense MLP.
        output_router_logits: the loss includes `router_aux_loss_coef` times the balancing loss.
        qkv_bias: a bias on the QKV projection alone, as in Qwen2.
        qk_norm: an RMSNorm on each query and key head, as in Qwen3.
        qk_norm_across_heads: those two norms take all heads as one vector, as in OLMo 2.
        norm_placement: a norm before each sublayer ("pre"), after it as in OLMo 2 ("post"), or both
            as in Gemma 3 ("sandwich"). None of them is on the residual stream itself.
        zero_centered_norms: all norms multiply by `1 + weight`, as in Gemma 3.
        scale_embeddings: multiply the embeddings by the root of `hidden_size`, as in Gemma 3.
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
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    partial_rotary_factor: float = 1.0
    no_rope_layers: list[int] | None = None
    rope_local_base_freq: float | None = None
    query_pre_attn_scalar: float | None = None
    num_experts: int | None = None
    num_experts_per_tok: int = 2
    norm_topk_prob: bool = True
    moe_intermediate_size: int | None = None
    shared_expert_intermediate_size: int | None = None
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] | None = None
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001
    router_jitter_noise: float = 0.0
    model_type: str = "llama"

    qkv_bias: bool = False
    qk_norm: bool = False
    qk_norm_across_heads: bool = False
    norm_placement: str = "pre"
    zero_centered_norms: bool = False
    scale_embeddings: bool = False
    residual_dropout: float = 0.0
    residual_in_fp32: bool = False

    def __post_init__(self) -> None:
        for name in SIZE_LIMITS:
            if getattr(self, name) is not None or name not in _OPTIONAL_SIZES:
                check_size(name, getattr(self, name))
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
        self._check_experts()
        self._check_parameter_count(self.num_key_value_heads, self.head_dim)
        self._normalise_rope()
        self._normalise_windows()
        for name in (field.name for field in fields(self) if field.type is bool):
            if name != "use_cache" and not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be true or false, got {getattr(self, name)!r}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")
        if self.qk_norm_across_heads and not self.qk_norm:
            raise ValueError("qk_norm_across_heads needs qk_norm")
        for name in ("rope_local_base_freq", "query_pre_attn_scalar"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1e-30)
        if self.pad_token_id is not None:
            check_integer("pad_token_id", self.pad_token_id, -self.vocab_size)
            check_number("pad_token_id", self.pad_token_id, -self.vocab_size, self.vocab_size - 1)
        check_number("initializer_range", self.initializer_range, 0)
        check_number("rms_norm_eps", self.rms_norm_eps, 0)
        check_number("residual_dropout", self.residual_dropout, 0, 1)
        if self.attention_dropout:
            raise ValueError(
                "attention_dropout must be 0, because SDPA's mask would depend on the group size: "
                "use residual_dropout"
            )

    def _check_experts(self) -> None:
        for name in ("moe_intermediate_size", "shared_expert_intermediate_size"):
            if self.num_experts is None and getattr(self, name) is not None:
                raise ValueError(f"{name} needs num_experts")
        check_integer("num_experts_per_tok", self.num_experts_per_tok)
        if self.num_experts is not None and self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok={self.num_experts_per_tok} is more than "
                f"num_experts={self.num_experts}"
            )
        if self.num_experts is not None and self.mlp_bias:
            raise ValueError("mlp_bias must be false in a model with experts")
        check_integer("decoder_sparse_step", self.decoder_sparse_step)
        if not isinstance(self.mlp_only_layers, list | tuple | None):
            raise TypeError(f"mlp_only_layers must be a list, got {self.mlp_only_layers!r}")
        for index in self.mlp_only_layers or ():
            check_integer("each of mlp_only_layers", index, 0)
        self.mlp_only_layers = list(self.mlp_only_layers or ()) or None
        check_number("router_aux_loss_coef", self.router_aux_loss_coef, 0)
        if self.router_jitter_noise:
            raise ValueError(
                "router_jitter_noise must be 0, because tpnorm adds no noise to the experts' "
                "input. It acts only in training, so setting it to 0 keeps the model's logits"
            )

    def is_sparse(self, index: int) -> bool:
        """Whether layer `index` has experts in place of an MLP."""
        if self.num_experts is None or index in (self.mlp_only_layers or ()):
            return False
        return (index + 1) % self.decoder_sparse_step == 0

    def sparse_layers(self) -> list[int]:
        """The indices of the layers that have experts."""
        return list(filter(self.is_sparse, range(self.num_hidden_layers)))

    def expert_size(self) -> int:
        """The width of each routed expert."""
        return self.moe_intermediate_size or self.intermediate_size

    def _check_parameter_count(self, kv_heads: int, head_dim: int) -> None:
        """Sizes that are each within their limit can still multiply to an absurd model."""
        attention_rows = 2 * (self.num_attention_heads + kv_heads) * head_dim
        layers, sparse = self.num_hidden_layers, len(self.sparse_layers())
        routed = (self.num_experts or 0) * self.expert_size()
        ffn = sparse * (routed + (self.shared_expert_intermediate_size or 0))
        ffn += (layers - sparse) * self.intermediate_size
        count = (2 * self.vocab_size + layers * attention_rows + 3 * ffn) * self.hidden_size
        if count > MAX_PARAMETERS:
            raise ValueError(
                f"these sizes give about {count:.1e} parameters, and the limit is "
                f"{MAX_PARAMETERS:.0e}: check hidden_size, intermediate_size, num_hidden_layers, "
                "head_dim, vocab_size and num_experts"
            )

    def _normalise_rope(self) -> None:
        """Bring every spelling to one: `rope_theta`, and `rope_scaling` with a `rope_type`."""
        if self.rope_parameters is not None and self.rope_scaling is not None:
            raise ValueError("give rope_parameters or rope_scaling, not both")
        name = "rope_scaling" if self.rope_parameters is None else "rope_parameters"
        given = getattr(self, name)
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name} must be a dict, got {type(given).__name__}")
        scaling = dict(given or {})
        self.rope_theta = scaling.pop("rope_theta", self.rope_theta)
        if (share := scaling.pop("partial_rotary_factor", None)) is not None:
            self.partial_rotary_factor = share
        scaling = settle_scaling(scaling, self.max_position_embeddings)
        self.rope_scaling = None if scaling["rope_type"] == "default" else scaling
        self.rope_parameters = None

        check_number("partial_rotary_factor", self.partial_rotary_factor, 0, 1)
        width = self.rotary_width()
        if self.partial_rotary_factor != 1 and (width % 2 or not width):
            raise ValueError(
                f"partial_rotary_factor={self.partial_rotary_factor} leaves RoPE {width} features "
                f"of head_dim={self.head_dim}, and it needs one or more pairs"
            )
        rope_frequencies(width, self.rope_theta, scaling)  # refuses what it cannot compute
        if self.no_rope_layers is not None:
            check_no_rope_layers(self.no_rope_layers, self.num_hidden_layers)
            flags = [int(flag) for flag in self.no_rope_layers]
            self.no_rope_layers = None if all(flags) else flags

    def rotary_width(self) -> int:
        """How many features of each head RoPE turns."""
        assert self.head_dim is not None
        return int(self.head_dim * self.partial_rotary_factor)

    def _normalise_windows(self) -> None:
        """Keep `layer_types` only where the layers differ."""
        kinds = self.layer_types
        if kinds is None:
            return
        if not isinstance(kinds, list | tuple) or len(kinds) != self.num_hidden_layers:
            raise ValueError(f"layer_types must list all {self.num_hidden_layers} layers")
        for kind in kinds:
            if kind not in (FULL, SLIDING):
                raise ValueError(f"layer_types must be {FULL!r} or {SLIDING!r}, got {kind!r}")
        if SLIDING not in kinds:
            self.sliding_window = None
        elif self.sliding_window is None:
            raise ValueError(f"layer_types has {SLIDING!r}, but no sliding_window is in use")
        self.layer_types = list(kinds) if len(set(kinds)) > 1 else None

    def sliding_windows(self) -> list[int | None]:
        """Each layer's sliding window, or None where the layer attends to all earlier tokens."""
        kinds = self.layer_types or [SLIDING] * self.num_hidden_layers
        return [self.sliding_window if kind == SLIDING else None for kind in kinds]


def _logit_fields(config: LlamaConfig) -> dict[str, Any]:
    """The fields that decide the logits, with one spelling for those that have several."""
    config = replace(config)  # checks the fields that were assigned to
    config.qkv_bias |= config.attention_bias
    config.query_pre_attn_scalar = config.query_pre_attn_scalar or config.head_dim
    is_global_rope = (config.rope_local_base_freq, config.rope_scaling) == (config.rope_theta, None)
    if config.sliding_window is None or is_global_rope:
        config.rope_local_base_freq = None
    layers = range(config.num_hidden_layers)
    dense = [index for index in layers if not config.is_sparse(index)]
    config.moe_intermediate_size = config.expert_size()
    config.mlp_only_layers, config.decoder_sparse_step = dense, 1
    found = {name: value for name, value in asdict(config).items() if name not in _NOT_IN_LOGITS}
    if len(dense) == len(layers):
        found |= dict.fromkeys(_OF_SPARSE_LAYERS)
    if not dense:
        found["intermediate_size"] = None
    return found


def differences(config: LlamaConfig, other: LlamaConfig) -> str:
    """The settings of `config` that give other logits than `other`'s, as text. It may be empty."""
    ours, theirs = _logit_fields(config), _logit_fields(other)
    return ", ".join(f"{name}={value!r}" for name, value in ours.items() if value != theirs[name])
