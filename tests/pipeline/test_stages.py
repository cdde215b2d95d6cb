"""A stage is built, loaded, clipped and exported as its part of the whole model."""

import contextlib
import copy
import io
import re
from pathlib import Path

import pytest
import torch

import tpnorm
from tests.builders import config, llama, save_llama
from tests.parity import DEVICE, assert_same
from tests.pipeline.pipelines import FIELDS, SPARSE, build, grid, own_stages, shard, uneven_batch

pytestmark = pytest.mark.usefixtures("without_interpreter")


def _assert_parts_of(whole, stages):
    wanted = tpnorm.full_state_dict(whole)
    found = [item for stage in stages for item in tpnorm.full_state_dict(stage).items()]
    assert [name for name, _ in found] == list(wanted)
    assert all(torch.equal(tensor, wanted[name]) for name, tensor in found)


@pytest.mark.parametrize(("count", "fields"), [(1, {}), (5, {}), (3, SPARSE)])
@pytest.mark.parametrize("on_meta", [False, True])
def test_stages_have_the_whole_models_initial_weights(count, fields, on_meta):
    def built(stage):
        model = llama(
            None, FIELDS | fields, seed=4, stage=stage, device="meta" if on_meta else DEVICE
        )
        if on_meta:
            model.to_empty(device=DEVICE).reset_parameters()
        tpnorm.add_lora(
            model,
            rank=2,
            alpha=2,
            targets="all-linear" if fields else ["q_proj", "layers.3.mlp.down_proj"],
        )
        return model, torch.get_rng_state()

    whole, state = built(None)
    stages, states = zip(*(built((index, count)) for index in range(count)), strict=True)
    _assert_parts_of(whole, stages)
    assert all(torch.equal(after, state) for after in states)


def test_layers_keep_their_numbers():
    stage = llama(None, FIELDS, stage=(1, 2))
    assert stage.embedding is None and len(stage.layers) == 2
    assert list(stage.layers) == [stage.layers[3], stage.layers[-1]] == list(stage.layers[1:])
    assert stage.get_submodule("layers.4") is stage.layers[4]
    with pytest.raises(IndexError, match="layers 3 to 4"):
        stage.layers[0]


def test_stages_can_be_called_one_after_the_other():
    whole, batch, hidden = llama(None, FIELDS, seed=0), uneven_batch(), None
    stages = [copy.deepcopy(llama(None, FIELDS, seed=0, stage=(i, 3))) for i in range(3)]
    for stage in stages:
        hidden = stage(**batch, hidden=hidden)
    loss = whole(**batch).loss
    assert_same(hidden, loss[None])
    (hidden + loss).backward()
    assert_same(tpnorm.clip_grad_norm_(stages, 1.0), tpnorm.clip_grad_norm_(whole, 1.0))
    for model in (whole, *stages):
        tpnorm.Muon(model, lr=0.1, ns_steps=1).step()
        model.zero_grad()
    after = {name: t for stage in stages for name, t in tpnorm.full_state_dict(stage).items()}
    assert_same(after, tpnorm.full_state_dict(whole), 1e-2)  # Muon iterates in bfloat16
    with pytest.raises(ValueError, match="each stage of the pipeline once"):
        tpnorm.clip_grad_norm_(stages[0], 1.0)
    with pytest.raises(ValueError, match=r"of shape \(7, 6, 16\), got None"):
        stages[1](**batch)
    for model in (whole, stages[0]):
        with pytest.raises(ValueError, match="after the first"):
            model(**batch, hidden=hidden)
    for call in (stages[2].log_probs, stages[2].hidden_states):
        with pytest.raises(ValueError, match="whole model"):
            call(batch["input_ids"])


@pytest.mark.parametrize(
    ("stage", "fields", "message"),
    [
        (1, {}, "a pair"),
        ((2, 2), {}, "below its count"),
        ((-1, 2), {}, "index in stage"),
        ((0, 6), {}, "too many for 5 layers"),
        ((1, 3), {"tie_word_embeddings": True}, "tied embeddings"),
        ((1, 3), SPARSE | {"output_router_logits": True}, "balancing loss"),
    ],
)
def test_bad_stages_are_refused(stage, fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llama(None, FIELDS | fields, stage=stage)


def test_stages_load_their_parts_of_a_folder(tmp_path):
    pytest.importorskip("safetensors")
    save_llama(tmp_path, **FIELDS)  # which is tied
    untied = {"overrides": {"tie_word_embeddings": False}, "device": DEVICE}
    whole = tpnorm.Llama.from_pretrained(tmp_path, **untied)
    ids, tied = uneven_batch()["input_ids"], tpnorm.Llama.from_pretrained(tmp_path, device=DEVICE)
    assert_same(whole(ids).logits, tied(ids).logits)
    stages = [tpnorm.Llama.from_pretrained(tmp_path, stage=(i, 3), **untied) for i in range(3)]
    _assert_parts_of(whole, stages)

    tpnorm.add_lora(
        whole, rank=2, alpha=4, targets=["layers.0.mlp.up_proj", "layers.4.mlp.up_proj"]
    )
    whole.save_adapter(tmp_path / "adapter")
    for stage in stages:
        stage.load_adapter(tmp_path / "adapter")
    _assert_parts_of(whole, stages)
    with pytest.raises(ValueError, match="each stage of the pipeline once"):
        stages[0].save_pretrained(tmp_path / "part")
    assert not (tmp_path / "part").exists()


def _contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dp", [1, 2])
def test_stages_export_the_files_of_the_whole_model(dp, tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    mesh, ours, theirs = grid(pp=2, dp=dp), tmp_path / "ours", tmp_path / "theirs"
    whole, (first, second) = build("v", mesh, prepare=lambda model: shard(model, mesh["dp"]))
    together = {"other_stages": [second], "pp_group": mesh["pp"]}
    first.save_pretrained(ours, max_shard_bytes=8000, **together)
    whole.save_pretrained(theirs / str(mesh.get_rank()), max_shard_bytes=8000)
    assert len(_contents(ours)) > 4
    assert _contents(ours) == _contents(theirs / str(mesh.get_rank()))
    with pytest.raises(ValueError, match="each stage of the pipeline once"):
        first.save_pretrained(ours, pp_group=mesh["pp"])
    if DEVICE == "cpu":  # on a GPU, a device assertion fails
        with pytest.raises(ValueError, match="each of the 4 stages once"):
            tpnorm.clip_grad_norm_(first, 1.0, pp_group=mesh["pp"])

    options = {"tp_group": mesh["tp"], "device": DEVICE}
    stages = [tpnorm.Llama.from_pretrained(ours, stage=s, **options) for s in own_stages("v", mesh)]
    whole = tpnorm.Llama.from_pretrained(ours, device=DEVICE)
    for model in (whole, *stages):
        torch.manual_seed(0)
        tpnorm.add_lora(model, rank=2, alpha=4, targets=["q_proj"])
    ours, theirs = tmp_path / "adapter", theirs / f"adapter-{mesh.get_rank()}"
    stages[0].save_adapter(ours, other_stages=stages[1:], pp_group=mesh["pp"])
    whole.save_adapter(theirs)
    assert _contents(ours)["adapter_config.json"] == _contents(theirs)["adapter_config.json"]
    assert_same(*(load_file(folder / "adapter_model.safetensors") for folder in (ours, theirs)), 0)


@pytest.mark.ranks(4)
def test_the_example_has_the_same_losses_at_any_size(tmp_path):
    pytest.importorskip("safetensors")
    path = Path(__file__).parents[2] / "examples/pipeline.py"
    example = {"__name__": "example", "__file__": str(path)}
    exec(path.read_text(), example)
    train, example["STEPS"], example["LENGTH"] = example["train"], 2, 4
    example["CONFIG"] = config(num_hidden_layers=4)
    printed, device = [], torch.empty(0, device=DEVICE).device
    for schedule, mesh in (("1f1b", grid(pp=2, dp=2)), ("zero-bubble", grid(pp=2))):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            train(tmp_path / schedule, schedule, mesh, device)
        printed.append([float(number) for number in re.findall(r"\d+\.\d+", out.getvalue())])
        assert (tmp_path / schedule / "model.safetensors").exists()
    assert len(printed[0]) == (4 if mesh.get_rank() == 3 else 0)
    assert printed[0] == pytest.approx(printed[1], abs=2e-4)  # they have four decimals
