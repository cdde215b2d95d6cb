"""The mixtures of experts: Mixtral, Qwen2-MoE, Qwen3-MoE and OLMoE."""

from tpnorm.models.config import SLIDING
from tpnorm.models.families.family import Family, Fields, Refusal, layer_types
from tpnorm.ops.checks import check_integer

_FIELDS = (
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "output_router_logits",
    "router_aux_loss_coef",
)
_QWEN_FIELDS = (
    *_FIELDS,
    "norm_topk_prob",
    "decoder_sparse_step",
    "mlp_only_layers",
    "sliding_window",
)
_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "max_position_embeddings": 32768,
    "bos_token_id": None,
    "eos_token_id": None,
    "sliding_window": 4096,
    "norm_topk_prob": False,
}


def _read_expert_count(fields: Fields, default: int, least: int = 1) -> None:
    """Give the count under both of the names that transformers reads it from."""
    names = ("num_experts", "num_local_experts")
    count, *others = [fields[name] for name in names if name in fields] or [default]
    if others and others != [count]:
        raise ValueError(f"num_experts is {count}, but num_local_experts is {others[0]}")
    check_integer("num_experts", count, least)
    fields |= dict.fromkeys(names, count)


def _write_one_width(fields: Fields) -> None:
    """A family without dense layers gives its experts the `intermediate_size`."""
    fields["intermediate_size"] = fields.pop("moe_intermediate_size") or fields["intermediate_size"]


def _read_mixtral(fields: Fields) -> None:
    _read_expert_count(fields, default=8)
    fields["moe_intermediate_size"] = None


def _read_olmoe(fields: Fields) -> None:
    _read_expert_count(fields, default=64)
    fields["moe_intermediate_size"] = None


def _write_olmoe(fields: Fields) -> None:
    _write_one_width(fields)
    if fields["num_attention_heads"] * fields["head_dim"] != fields["hidden_size"]:
        raise ValueError("the heads must add up to hidden_size, which is the width of its q_norm")


def _read_qwen(fields: Fields) -> None:
    if not fields.get("use_sliding_window"):
        fields["sliding_window"] = None
    if fields["num_experts"] == 0:  # every layer is then dense
        sizes = ("num_experts", "moe_intermediate_size", "shared_expert_intermediate_size")
        fields |= dict.fromkeys(sizes)


def _write_qwen(fields: Fields) -> None:
    if fields["num_experts"] is None:
        raise ValueError("it needs num_experts")
    fields["moe_intermediate_size"] = fields["moe_intermediate_size"] or fields["intermediate_size"]
    fields["mlp_only_layers"] = fields["mlp_only_layers"] or []
    fields["use_sliding_window"] = fields["sliding_window"] is not None


def _read_qwen2_moe(fields: Fields) -> None:
    check_integer("num_experts", fields["num_experts"], 0)
    check_integer("shared_expert_intermediate_size", fields["shared_expert_intermediate_size"])
    _read_qwen(fields)
    if fields.get("layer_types") is None and fields["sliding_window"] is not None:
        end, layers = fields["max_window_layers"], range(fields["num_hidden_layers"])
        check_integer("max_window_layers", end, 0)
        fields["layer_types"] = layer_types([index % 2 == 0 and index < end for index in layers])


def _write_qwen2_moe(fields: Fields) -> None:
    if fields["shared_expert_intermediate_size"] is None:
        raise ValueError("it needs a shared expert")
    _write_qwen(fields)
    fields["max_window_layers"] = len(fields["layer_types"]) * (SLIDING in fields["layer_types"])


def _read_qwen3_moe(fields: Fields) -> None:
    _read_expert_count(fields, default=128, least=0)
    _read_qwen(fields)


MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    fields=(*_FIELDS, "sliding_window", "router_jitter_noise"),
    renamed={"num_experts": "num_local_experts"},
    implied={"norm_topk_prob": True},
    defaults={
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000000.0,
    },
    sparse_mlp="block_sparse_moe",
    expert_modules={"gate_up": ("w1", "w3"), "down": ("w2",)},
    read=_read_mixtral,
    write=_write_one_width,
)

QWEN2_MOE = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    fields=(*_QWEN_FIELDS, "shared_expert_intermediate_size", "qkv_bias", "layer_types"),
    defaults={
        **_QWEN_DEFAULTS,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "max_window_layers": 28,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "qkv_bias": True,
    },
    read=_read_qwen2_moe,
    write=_write_qwen2_moe,
)

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    fields=(*_QWEN_FIELDS, "attention_bias"),
    implied={"qk_norm": True},
    defaults={
        **_QWEN_DEFAULTS,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    read=_read_qwen3_moe,
    write=_write_qwen,
)

OLMOE = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    fields=(*_FIELDS, "norm_topk_prob", "attention_bias"),
    implied={"qk_norm": True, "qk_norm_across_heads": True},
    defaults={
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 1,
        "bos_token_id": None,
        "eos_token_id": 50279,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.01,
    },
    refused={
        "clip_qkv": Refusal("clipped queries, keys and values"),
        # Of transformers' kinds of attention, only flash attention heeds it in this family.
        "sliding_window": Refusal("a sliding window"),
    },
    read=_read_olmoe,
    write=_write_olmoe,
)
