"""`iter_full_weights` and `lora_disabled`, on a `Llama` and on a parallelized model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests import builders
from tests.parity import DEVICE, KINDS, assert_same, grid, randomise, tp_group

peft = pytest.importorskip("peft")
FIELDS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "phi3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 3},
}


def _ids():
    return torch.randint(259, (2, 7), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def _adapted_llama(folder, family, group):
    """Return a `Llama` with a random adapter, and transformers' model of its base."""
    if dist.get_rank() == 0:
        builders.peer(family, **builders.SIZES, **FIELDS[family]).save_pretrained(folder)
    dist.barrier()
    model = tpnorm.Llama.from_pretrained(folder, tp_group=group, device=DEVICE)
    tpnorm.add_lora(model, rank=2, alpha=4)
    state = tpnorm.full_state_dict(model)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            state[name] = 0.1 * torch.randn_like(state[name])
    tpnorm.load_full_state_dict(model, state)
    return model, builders.load_peer(folder).to(DEVICE)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "mesh"), ("llama", "fsdp"), ("phi3", "group"), ("mixtral", "group")],
)
def test_an_engine_gets_the_weights_of_a_llama(family, kind, tmp_path):
    model, engine = _adapted_llama(tmp_path, family, None if kind == "fsdp" else tp_group(kind))
    if kind == "fsdp":
        fully_shard(model, mesh=grid(2)["dp"])
    before, base = tpnorm.full_state_dict(model), copy.deepcopy(dict(engine.named_parameters()))
    with torch.no_grad():
        policy, reference = model(_ids()).logits, engine(_ids()).logits
        with tpnorm.lora_disabled(model):
            with tpnorm.lora_disabled(model):
                assert_same(dict(tpnorm.iter_full_weights(model)), base, 0)
            assert_same(model(_ids()).logits, reference)
        weights = dict(tpnorm.iter_full_weights(model))
        assert weights.keys() == base.keys()
        engine.load_state_dict(weights, strict=False)  # which lacks only a tied head
        assert_same(engine(_ids()).logits, policy)
    assert not torch.allclose(policy, reference, atol=1e-2)
    assert_same(tpnorm.full_state_dict(model), before, 0)


@pytest.mark.ranks(2)
def test_a_reference_between_forward_and_backward_changes_no_gradient(tmp_path):
    model, _ = _adapted_llama(tmp_path, "llama", tp_group("mesh"))
    tpnorm.checkpoint_layers(model)
    model(_ids(), labels=_ids()).loss.backward()
    want = tpnorm.full_grads(model)
    model.zero_grad()
    loss = model(_ids(), labels=_ids()).loss
    with pytest.raises(KeyError), tpnorm.lora_disabled(model), torch.no_grad():
        model(_ids())
        raise KeyError
    loss.backward()
    assert_same(tpnorm.full_grads(model), want, 0)


def _with_peft(family, **options):
    model = builders.peer(family, **builders.SIZES, **FIELDS[family])
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
    randomise(model)
    return model.eval()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_an_engine_gets_the_weights_of_a_parallelized_model(family, kind):
    model = _with_peft(family, target_modules=["qkv_proj", "q_proj", "o_proj"])
    plain = copy.deepcopy(model).to(DEVICE)
    tpnorm.parallelize(model, tp_group(kind))
    with torch.no_grad(), tpnorm.lora_disabled(model), plain.disable_adapter():
        assert_same(model(_ids()).logits, plain(_ids()).logits)
        base = dict(tpnorm.iter_full_weights(model))
    assert_same(base, copy.deepcopy(plain).unload().state_dict(), 0)
    assert_same(dict(tpnorm.iter_full_weights(model)), plain.merge_and_unload().state_dict(), 1e-6)
    with torch.no_grad():
        assert_same(model(_ids()).logits, plain(_ids()).logits)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "target_parameters": ["gate_up_proj", "down_proj"]},
    ],
    ids=["dora", "experts"],
)
def test_every_kind_of_peft_layer_is_merged(options):
    model = _with_peft("mixtral", **options)
    assert_same(dict(tpnorm.iter_full_weights(model)), model.merge_and_unload().state_dict(), 1e-6)


def test_an_adapter_that_transformers_has_added_is_disabled():
    model, ids = builders.peer(**builders.SIZES), _ids().cpu()
    reference = model(ids).logits
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    policy, trained = model(ids).logits, [p.requires_grad for p in model.parameters()]
    with tpnorm.lora_disabled(model):
        assert torch.equal(model(ids).logits, reference)
    assert torch.equal(model(ids).logits, policy) and not torch.equal(policy, reference)
    assert [p.requires_grad for p in model.parameters()] == trained


def test_bad_models_are_refused():
    model = builders.llama()
    with pytest.raises(ValueError, match="has no adapter"), tpnorm.lora_disabled(model):
        pass
    with pytest.raises(TypeError, match="must be a Llama or a transformers model"):
        tpnorm.iter_full_weights(model.layers)
    del model.layers[1]
    with pytest.raises(ValueError, match="another model"):
        tpnorm.iter_full_weights(model)
