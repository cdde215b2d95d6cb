"""The config.json of each mixture of experts: what is read, refused and written."""

import dataclasses
import json

import pytest

from tests import builders
from tests.llama.sparse import SPARSE
from tpnorm import LlamaConfig
from tpnorm.models.config import differences
from tpnorm.models.families import from_hugging_face, to_hugging_face

transformers = pytest.importorskip("transformers")
MIXTRAL, QWEN2, QWEN3, OLMOE = SPARSE.values()


def _through_transformers(fields):
    return from_hugging_face(transformers.AutoConfig.for_model(**fields).to_dict(), {})


@pytest.mark.parametrize("name", SPARSE)
def test_absent_fields_have_the_defaults_of_transformers(name):
    fields = {"model_type": name}
    assert from_hugging_face(fields, {}) == _through_transformers(fields)


@pytest.mark.parametrize("name", SPARSE)
def test_every_spelling_gives_one_config(name):
    config = from_hugging_face(SPARSE[name], {})
    assert _through_transformers(SPARSE[name]) == config
    assert _through_transformers(to_hugging_face(config)) == config
    assert LlamaConfig(**json.loads(json.dumps(dataclasses.asdict(config)))) == config


def test_which_layers_are_sparse():
    fields = {**QWEN3, "num_hidden_layers": 7, "mlp_only_layers": [3, 9]}
    assert from_hugging_face(fields, {}).sparse_layers() == [1, 5]
    dense = from_hugging_face({**QWEN3, "num_experts": 0}, {})
    assert dense.sparse_layers() == [] and to_hugging_face(dense)["model_type"] == "qwen3"


def test_the_width_of_mixtrals_experts_follows_an_override():
    assert from_hugging_face(MIXTRAL, {"intermediate_size": 8}).expert_size() == 8


@pytest.mark.parametrize(
    ("base", "fields", "message"),
    [
        (MIXTRAL, {"router_jitter_noise": 0.01}, "router_jitter_noise must be 0"),
        (MIXTRAL, {"num_experts": 4}, "num_experts is 4, but num_local_experts is 5"),
        (MIXTRAL, {"num_local_experts": None}, "num_experts must be an integer"),
        (MIXTRAL, {"num_experts_per_tok": 6}, "num_experts_per_tok=6 is more than"),
        (MIXTRAL, {"router_aux_loss_coef": -1}, "router_aux_loss_coef"),
        (OLMOE, {"clip_qkv": 8.0}, "clip_qkv"),
        (OLMOE, {"num_experts": 2**20}, "num_experts must be at most"),
        (QWEN2, {"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size"),
        (QWEN3, {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        (QWEN3, {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        (QWEN3, {"mlp_only_layers": [-1]}, "each of mlp_only_layers"),
        (QWEN3, {"num_experts": 2**14, "moe_intermediate_size": 2**22, "hidden_size": 64}, "limit"),
    ],
)
def test_fields_that_are_refused(base, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_hugging_face({**base, **fields}, {})


@pytest.mark.parametrize(
    ("fields", "model_type"),
    [
        ({"moe_intermediate_size": 8}, "mixtral"),
        ({"shared_expert_intermediate_size": 8, "mlp_only_layers": [0]}, "qwen2_moe"),
        ({"qk_norm": True, "norm_topk_prob": False}, "qwen3_moe"),
        ({"qk_norm": True, "qk_norm_across_heads": True}, "olmoe"),
        ({"mlp_only_layers": [0, 1]}, "llama"),
    ],
)
def test_a_config_built_here_gets_a_family_that_expresses_it(fields, model_type):
    config = builders.config(num_experts=4, **fields)
    written = to_hugging_face(config)
    assert written["model_type"] == model_type
    assert not differences(config, _through_transformers(written))


def test_a_mixture_of_families_is_not_exported():
    with pytest.raises(ValueError, match="mixtral: it cannot have norm_topk_prob=False"):
        to_hugging_face(builders.config(num_experts=4, norm_topk_prob=False))
