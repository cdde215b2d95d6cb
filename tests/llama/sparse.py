"""Tiny mixtures of experts, as config.json spells them, and what transformers computes for them."""

from tests import builders
from tests.llama.peers import record

# No group size divides the five experts, and the last of four ranks has none.
_SIZES = {**builders.SIZES, "num_experts_per_tok": 2, "eos_token_id": 2}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
SPARSE = {
    "mixtral": {**_SIZES, **_BALANCED, "num_local_experts": 5, "sliding_window": 3},
    "qwen2_moe": {
        **_SIZES,
        **_BALANCED,
        "num_hidden_layers": 3,
        "num_experts": 5,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 20,
        "mlp_only_layers": [1],
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 2,
    },
    "qwen3_moe": {
        **_SIZES,
        "num_experts": 5,
        "moe_intermediate_size": 12,
        "decoder_sparse_step": 2,
        "norm_topk_prob": True,
        "head_dim": 8,
        "tie_word_embeddings": True,
    },
    "olmoe": {**_SIZES, **_BALANCED, "num_experts": 5, "num_experts_per_tok": 3, "clip_qkv": None},
}
SPARSE = {name: {"model_type": name, **fields} for name, fields in SPARSE.items()}


def write_sparse(name, root):
    """Save the model with its experts one by one in NAME, and stacked in NAME-stacked."""
    peer = builders.save_peer(SPARSE[name], root / name)
    peer.save_pretrained(root / f"{name}-stacked", save_original_format=False)
    record(peer, root / f"{name}.pt")
