"""`Muon` on transformers' models, whose fused weights it takes apart by their names."""

import pytest

import tpnorm
from tests.builders import SIZES, peer
from tests.optim.reference import assert_matches_torch, our_changes, random_grads, torch_changes
from tests.parity import DEVICE, tp_group

pytestmark = pytest.mark.usefixtures("without_interpreter")
FIELDS = {**SIZES, "num_hidden_layers": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MORE = {
    "phi3": {},
    "qwen2_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 12,
    },
}


def _matrices_of(name, tensor):
    if "_proj" not in name or tensor.dim() == 1:
        return None
    matrices = list(tensor) if tensor.dim() == 3 else [tensor]
    if "qkv_proj" in name:
        return tensor.split([16, 8, 8])
    return [half for m in matrices for half in m.chunk(2)] if "gate_up" in name else matrices


def _check(model):
    weights = tpnorm.full_state_dict(model)
    steps = random_grads(weights)
    want = torch_changes(weights, steps, _matrices_of)
    assert_matches_torch(our_changes(model, steps), want, _matrices_of)


@pytest.mark.parametrize("family", MORE)
def test_the_update_is_torchs_on_each_matrix(family):
    _check(peer(family, **FIELDS, **MORE[family]).to(DEVICE))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "kind"), [("phi3", "mesh"), ("qwen2_moe", "group")])
def test_a_parallelized_model(family, kind):
    _check(tpnorm.parallelize(peer(family, **FIELDS, **MORE[family]), tp_group(kind)))


def test_an_unknown_order_is_refused():
    model = peer("gpt_neox", **FIELDS)
    with pytest.raises(ValueError, match=r"query_key_value.weight holds several matrices"):
        tpnorm.Muon(model)
    optimizer = tpnorm.Muon(model, adamw=[model.base_model.layers[0].attention.query_key_value])
    assert len(optimizer.param_groups[0]["params"]) == 3
