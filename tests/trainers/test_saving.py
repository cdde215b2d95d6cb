"""`save_pretrained` of a parallelized model writes the files of the plain one."""

import copy

import pytest
import torch
import torch.distributed as dist

import tpnorm
from tests import builders
from tests.parity import KINDS, tp_group
from tests.trainers.runs import FAMILIES

peft = pytest.importorskip("peft")


def _assert_same_files(folder, other):
    if dist.get_rank() == 0:
        got, want = ({p.name: p.read_bytes() for p in f.iterdir()} for f in (folder, other))
        assert got.keys() == want.keys() and any(name.endswith(".safetensors") for name in got)
        assert [name for name in got if got[name] != want[name]] == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "kind"), [("llama", "group"), ("mixtral", "mesh")])
def test_a_model_is_saved_as_the_plain_one(family, kind, tmp_path):
    model = builders.peer(family, **builders.SIZES, **FAMILIES[family])
    model.save_pretrained(tmp_path / "plain")
    copy.deepcopy(tpnorm.parallelize(model, tp_group(kind))).save_pretrained(tmp_path / "split")
    assert (tmp_path / "split/model.safetensors").exists()  # also for a rank that has not written
    _assert_same_files(tmp_path / "split", tmp_path / "plain")
    with pytest.raises(ValueError, match="one rank's shard"):
        model.save_pretrained(tmp_path / "shards", state_dict=model.state_dict())
    with pytest.raises(OSError, match="is a file"):
        model.save_pretrained(tmp_path / "plain/config.json")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("peft_comes_first", [True, False])
def test_an_adapter_is_saved_as_the_plain_one(kind, peft_comes_first, tmp_path):
    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules="all-linear", bias="all")
        model = peft.get_peft_model(model, config)
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if "lora" in name:
                tpnorm.to_local(parameter.detach()).copy_(torch.randn(parameter.shape))
        return model

    model, group = builders.peer(**builders.SIZES, attention_bias=True), tp_group(kind)
    if dist.get_rank() == 0:
        adapted(copy.deepcopy(model)).save_pretrained(
            tmp_path / "plain", save_embedding_layers=True
        )
    if peft_comes_first:
        model = tpnorm.parallelize(adapted(model), group)
    else:
        model = adapted(tpnorm.parallelize(model, group))
    model.save_pretrained(tmp_path / "split", save_embedding_layers=True)
    _assert_same_files(tmp_path / "split", tmp_path / "plain")
