"""The families that must be split throughout, against one process."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import tpnorm
from tests.parallelize.compare import assert_same_results, pair, small, tiny_batch
from tests.parity import DEVICE, assert_replicated, assert_same

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SPARSE = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "moe_intermediate_size": 24}
FAMILIES = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 4}),
    ("qwen3", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 3.0}),
    ("gemma3_text", {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}),
    ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | {"num_kv_shared_layers": 2}),
    ("granite", {"logits_scaling": 3.0, "residual_multiplier": 0.5, "embedding_multiplier": 2.0}),
    ("olmo3", {"num_key_value_heads": 1}),
    ("ministral3", {"intermediate_size": 47}),
    ("qwen3_5_text", HYBRID),
    ("qwen3_5_moe_text", HYBRID | SPARSE),
    ("qwen3_moe", SPARSE),
    ("mixtral", SPARSE),
    ("gpt_oss", SPARSE),
    ("deepseek_v3", {}),
    ("phi3", {}),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "changes"), FAMILIES, ids=[name for name, _ in FAMILIES])
def test_results_and_generated_tokens(family, changes):
    plain, parallel = pair(small(family, **changes))
    assert parallel.whole_sublayers == {}
    assert type(parallel) is type(plain) and list(parallel.state_dict()) == list(plain.state_dict())
    assert all(isinstance(parameter, DTensor) for parameter in parallel.parameters())
    own, whole = [
        sum(tpnorm.to_local(p).numel() for p in m.parameters()) for m in (parallel, plain)
    ]
    assert own < 0.65 * whole
    assert_same_results(parallel, plain)

    plain.config.output_router_logits = parallel.config.output_router_logits = False
    prompt = {name: x.flip(1) for name, x in tiny_batch(DEVICE).items() if name != "labels"}
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    got, want = [model.generate(**prompt, **options) for model in (parallel, plain)]
    assert torch.equal(got.sequences, want.sequences)
    assert_same(torch.stack(got.logits), torch.stack(want.logits), 1e-3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["olmo3", "qwen3_5_moe_text"])
def test_ranks_that_divide_nothing(family):
    changes = HYBRID if family != "olmo3" else {}
    plain, parallel = pair(small(family, **changes), "group")
    assert parallel.whole_sublayers == {}
    assert_same_results(parallel, plain)


@pytest.mark.ranks(2)
def test_a_rank_with_no_expert_on_a_mesh():
    plain, parallel = pair(small("gpt_oss", num_local_experts=1, num_experts_per_tok=1))
    assert parallel.whole_sublayers == {}
    assert_same_results(parallel, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_vision_tower_stays_whole_and_trains(family):
    from benchmarks.families.tiny import tiny_model

    batch = tiny_batch(DEVICE, rows=1, length=9)
    batch["input_ids"][0, 2:6] = 99
    kinds = (batch["input_ids"] == 99).long()
    text = {"vocab_size": 131, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
        options = {"mm_tokens_per_image": 4, "image_token_index": 99}
        batch |= {"pixel_values": torch.randn(1, 3, 8, 8).to(DEVICE), "token_type_ids": kinds}
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        vision |= {
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [0],
        }
        options = {"image_token_id": 99}
        batch |= {"pixel_values": torch.randn(16, 24).to(DEVICE), "mm_token_type_ids": kinds}
        batch["image_grid_thw"] = torch.tensor([[1, 4, 4]], device=DEVICE)
    model = tiny_model(
        family, "AutoModelForImageTextToText", text_config=text, vision_config=vision, **options
    )
    plain, parallel = pair(model)
    assert parallel.whole_sublayers and all("vis" in name for name in parallel.whole_sublayers)
    assert_same_results(parallel, plain, batch)
    tower = [p for name, p in parallel.named_parameters() if "vis" in name and p.grad is not None]
    assert tower
    assert_replicated(torch.cat([p.grad.to_local().flatten() for p in tower]))
