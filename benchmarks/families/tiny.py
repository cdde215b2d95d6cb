"""Tiny models of transformers' families, with random weights, and their comparison."""

import copy
import dataclasses
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import tpnorm

MOST_PARAMETERS = 40_000_000
VOCABULARY = 131  # two ranks do not divide it
_SIZES = {
    "vocab_size vocab_size_per_layer_input decoder_vocab_size": VOCABULARY,
    "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim embedding_dim": 32,
    "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size dim_ff": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size": 24,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads linear_num_value_heads linear_num_heads swa_num_attention_heads": 4,
    "num_key_value_heads num_kv_heads num_global_key_value_heads linear_num_key_heads "
    "swa_num_key_value_heads": 2,
    "head_dim global_head_dim linear_key_head_dim linear_value_head_dim v_head_dim swa_head_dim "
    "qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input dim_head d_head "
    "linear_head_dim": 8,
    "kv_lora_rank q_lora_rank": 16,
    "index_topk indexer_budget": 8,  # sparse attention drops no key of `parallelize`'s own input
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
    "n_group topk_group first_k_dense_replace num_dense_layers": 1,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth": 4,
    "sliding_window rotary_dim": 4,
    "num_kv_shared_layers": 0,
    "mamba_n_heads mamba_num_heads": 8,
    "mamba_d_head mamba_head_dim mamba_d_state state_size ssm_state_size": 8,
    "chunk_size mamba_chunk_size": 8,
    "mamba_d_ssm": 64,
    "mamba_n_groups n_groups": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_BY_NAME = {name: size for names, size in _SIZES.items() for name in names.split()}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
# What some families need besides, for their sizes to fit each other.
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_compress_ratio": 2,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    # With their own eps, the norms of such narrow heads magnify rounding a thousand times.
    "gemma4_text": {"rms_norm_eps": 1e-2},
    "qwen3_5_moe_text": {"rms_norm_eps": 1e-3},
    "qwen3_5_text": {"rms_norm_eps": 1e-3},
}


def _tiny_options(kind: Any) -> dict[str, Any]:
    fields = {field.name for field in dataclasses.fields(kind)}
    options: dict[str, Any] = {name: size for name, size in _BY_NAME.items() if name in fields}
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        options["num_key_value_heads"] = 4
    if "is_decoder" in fields:
        options["is_decoder"] = True
    for name, part in kind.sub_configs.items():
        if dataclasses.is_dataclass(part):
            options[name] = _tiny_options(part)
    return options


def tiny_model(family: str, auto: str = "AutoModelForCausalLM", **changes: Any) -> Any:
    """Return a model of the family in eval mode, with no weight left at 0 or 1."""
    kind = transformers.CONFIG_MAPPING[family]
    config, build = (
        kind(**_tiny_options(kind) | _BY_FAMILY.get(family, {}) | changes),
        getattr(transformers, auto).from_config,
    )
    with torch.device("meta"):
        count = sum(p.numel() for p in build(copy.deepcopy(config)).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = build(config).float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def tiny_batch(device: Any, rows: int = 3, length: int = 7, seed: int = 1) -> dict[str, Tensor]:
    """Return a batch with padding, whose length and token count two ranks do not divide."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def generated_logits(model: Any) -> Tensor:
    """Return the logits of three greedy steps with a KV cache, from prompts padded on the left."""
    prompts = {n: x.flip(1) for n, x in tiny_batch(model.device).items() if n != "labels"}
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    output = model.generate(**prompts, **options, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


class Results(dict[str, Tensor]):
    """The loss, logits and whole gradients of one forward and backward."""

    def __init__(self, model: nn.Module, batch: dict[str, Any]) -> None:
        model.zero_grad()
        torch.manual_seed(2)
        output = model(**batch)
        output.loss.backward()
        super().__init__(tpnorm.full_grads(model), loss=output.loss.detach())
        self["logits"] = torch.cat([output.logits.detach()])

    def largest_error(self, expected: "Results") -> tuple[float, str]:
        """Return the largest error relative to its tensor's norm, and that tensor's name."""
        if self.keys() != expected.keys():
            return float("inf"), min(self.keys() ^ expected.keys())
        # Some gradients, such as that of a key's bias, are nothing but rounding.
        floor = 1e-2 * torch.stack([tensor.norm() for tensor in expected.values()]).median()
        errors = {n: (self[n] - t).norm() / t.norm().clamp(min=floor) for n, t in expected.items()}
        return max((float(e.nan_to_num(float("inf"))), name) for name, e in errors.items())
