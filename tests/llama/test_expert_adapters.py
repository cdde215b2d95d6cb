"""LoRA on routers and experts, against PEFT."""

import json
import warnings

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.builders import load_peer
from tests.llama.peers import batch
from tests.llama.sparse import SPARSE
from tests.llama.test_lora import WEIGHTS, _peft_adapter, _randomise_adapters
from tests.parity import DEVICE, assert_same, grid, saved_bytes, tp_group
from tpnorm import Llama

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
ADAPTERS = {
    "all": ("qwen2_moe", {}),
    "mixtral": ("mixtral", {"use_rslora": True}),
    "own rank": (
        "olmoe",
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["mlp.experts.gate_up_proj"],
            "rank_pattern": {"experts.gate_up_proj": 1},
        },
    ),
}


@pytest.fixture(scope="session")
def adapters(sparse, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name, (base, settings) in ADAPTERS.items():
        _peft_adapter(sparse / base, root / name, **settings)
    return root


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind", "dp"), [(2, "group", 1), (4, "mesh", 1), (4, "mesh", 2)])
def test_logits_and_gradients_are_pefts(world, kind, dp, sparse, adapters, tmp_path):
    for name, (base, _) in ADAPTERS.items():
        want = torch.load(adapters / name / "record.pt", DEVICE)
        model = Llama.from_pretrained(sparse / base, tp_group=tp_group(kind, dp), device=DEVICE)
        model.load_adapter(adapters / name)
        for unit in (*model.layers, model) if dp > 1 else ():
            fully_shard(unit, mesh=grid(dp)["dp"])
        ids, rest = batch(259, DEVICE)
        model(ids, **rest).loss.backward()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.no_grad():  # so that saving gives the gradients PEFT's names
            for parameter in trained:
                parameter.copy_(parameter.grad)
        model.save_adapter(tmp_path / name)
        assert_same(safetensors.load_file(tmp_path / name / WEIGHTS, DEVICE), want["grads"], 5e-5)

        model.load_adapter(adapters / name)
        tpnorm.merge_lora(model)
        with torch.no_grad():
            assert_same(model(ids).logits, want["logits"], 2e-5)


def _shapes(folder):
    return {key: value.shape for key, value in safetensors.load_file(folder / WEIGHTS).items()}


@pytest.mark.parametrize(
    ("base", "targets"),
    [
        *[(name, "all-linear") for name in SPARSE],
        ("qwen3_moe", ["v_proj", "gate_proj", "up_proj"]),
        ("mixtral", ["gate", "w2"]),
    ],
)
def test_the_targets_are_pefts(base, targets, sparse, tmp_path):
    model = Llama.from_pretrained(sparse / base)
    tpnorm.add_lora(model, rank=4, alpha=12, targets=targets)
    model.save_adapter(tmp_path / "ours")
    _peft_adapter(sparse / base, tmp_path / "theirs", target_modules=targets)
    assert _shapes(tmp_path / "ours") == _shapes(tmp_path / "theirs")
    model.load_adapter(tmp_path / "theirs")  # which compares each rank and alpha


@pytest.mark.parametrize(
    ("base", "targets"),
    [
        ("qwen2_moe", "all-linear"),
        ("mixtral", "all-linear"),
        ("olmoe", ["gate_up_proj"]),
        ("qwen2_moe", r".*shared_expert\..*"),
        ("qwen2_moe", r".*\.2\.mlp\.(gate|experts\..*)"),
    ],
)
def test_peft_loads_the_adapter(base, targets, sparse, tmp_path):
    model, ids = Llama.from_pretrained(sparse / base), batch(259)[0]
    before = model(ids).logits
    tpnorm.add_lora(model, rank=3, alpha=5, targets=targets)
    assert_same(model(ids).logits, before, 1e-6)
    _randomise_adapters(model)
    model.save_adapter(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="peft")  # as of missing keys
        peer = peft.PeftModel.from_pretrained(load_peer(sparse / base), tmp_path)
    assert_same(peer(ids).logits, model(ids).logits, 2e-5)
    with tpnorm.lora_disabled(model):
        assert_same(model(ids).logits, before, 1e-6)
    merged = load_peer(sparse / base)
    merged.load_state_dict(dict(tpnorm.iter_full_weights(model)))
    assert_same(merged(ids).logits, model(ids).logits, 2e-5)


def test_half_of_the_experts_gate_and_up_is_refused(sparse):
    with pytest.raises(ValueError, match="both or neither"):
        tpnorm.add_lora(Llama.from_config(sparse / "olmoe"), rank=2, alpha=2, targets=["up_proj"])


def test_pairs_that_peft_would_not_use_are_refused(sparse, adapters):
    model = Llama.from_pretrained(sparse / "qwen2_moe")
    fields = json.loads((adapters / "all" / "adapter_config.json").read_text())
    for left_out in fields["target_parameters"]:
        others = [name for name in fields["target_parameters"] if name != left_out]
        with pytest.raises(ValueError, match=r"mlp\.(gate|experts)"):
            model.load_adapter(adapters / "all", overrides={"target_parameters": others})


def test_backward_keeps_no_copy_of_the_adapted_experts():
    experts = tpnorm.MixtureOfExperts(128, 256, 4, 1)
    tpnorm.add_lora(experts, rank=1, alpha=1)
    with saved_bytes(experts) as sizes:
        experts(torch.randn(1, 1, 128))
    assert 0 < max(sizes.values()) < experts.down.weight.nbytes
