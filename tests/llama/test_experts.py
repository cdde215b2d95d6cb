"""The mixtures of experts against transformers, with each of tpnorm's ways to run."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests import builders
from tests.builders import load_peer
from tests.llama.peers import assert_matches_record, assert_same_weights, batch
from tests.llama.sparse import SPARSE
from tests.parity import DEVICE, assert_same, grid, tp_group
from tpnorm import Llama
from tpnorm.hf import pretrained

safetensors = pytest.importorskip("safetensors.torch")
BOUND = 2e-5
WEIGHTS = "model.safetensors"


def _load(sparse, name, group=None, **options):
    return Llama.from_pretrained(sparse / name, tp_group=group, device=DEVICE, **options)


def _step(model, **options):
    ids, rest = batch(259, DEVICE)
    model.zero_grad()
    loss = model(ids, **rest, **options).loss
    loss.backward()
    return {"loss": loss.detach(), **tpnorm.full_grads(getattr(model, "_orig_mod", model))}


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), [(1, "none"), (2, "mesh"), (4, "group")])
def test_logits_and_gradients(world, kind, sparse):
    for name in SPARSE:
        model = _load(sparse, name, tp_group(kind))
        assert_matches_record(model, sparse / f"{name}.pt", BOUND)
        assert_same_weights(_load(sparse, f"{name}-stacked", tp_group(kind)), model)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options", [{"seq_dim": 1}, {"sequence_parallel": False}, {"interleave": True}], ids=str
)
def test_other_ways_to_run(options, sparse):
    model = _load(sparse, "qwen2_moe", tp_group("group"), **options)
    assert_matches_record(model, sparse / "qwen2_moe.pt", BOUND)


@pytest.mark.ranks(4)
def test_fsdp2_with_checkpointing(sparse, tmp_path):
    def shard(model):
        tpnorm.checkpoint_layers(model)
        tpnorm.coalesce_grad_reduce(model)
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=grid(2)["dp"])

    for name, stack in (("mixtral", False), ("qwen2_moe", True)):
        model = _load(sparse, name, tp_group("mesh", 2), prepare=shard)
        assert_matches_record(model, sparse / f"{name}.pt", BOUND)
        model.save_pretrained(tmp_path / name, stack_experts=stack)
        want = safetensors.load_file(sparse / (f"{name}-stacked" if stack else name) / WEIGHTS)
        got = safetensors.load_file(tmp_path / name / WEIGHTS)
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["olmoe", "olmoe-stacked"])
def test_a_rank_reads_only_its_own_experts(name, sparse, monkeypatch):
    class Counted:
        elements = 0

        def __init__(self, stored):
            self.stored, self.get_shape, self.get_dtype = stored, stored.get_shape, stored.get_dtype

        def __getitem__(self, box):
            Counted.elements += (values := self.stored[box]).numel()
            return values

    def counting(*arguments, open_file=pretrained.open_file):
        found = open_file(*arguments)
        return found | {key: Counted(found[key]) for key in found if ".experts." in key}

    monkeypatch.setattr(pretrained, "open_file", counting)
    _load(sparse, name, tp_group("group"))
    assert Counted.elements == 2 * (3, 2)[dist.get_rank()] * 3 * 24 * 16


@pytest.mark.parametrize("name", SPARSE)
def test_transformers_loads_a_trained_export(name, sparse, tmp_path):
    model = Llama.from_pretrained(sparse / name)
    ids, rest = batch(259)
    model(ids, **rest).loss.backward()
    torch.optim.AdamW(model.parameters(), 1e-2).step()
    model.save_pretrained(tmp_path, max_shard_bytes=20_000)
    peer = load_peer(tmp_path)
    assert peer.config.model_type == name and peer.config.architectures == [type(peer).__name__]
    assert pretrained.read_config(tmp_path) == model.config
    assert_same(peer(ids, **rest).loss, model(ids, **rest).loss, BOUND)


def test_an_edited_router_is_not_exported(sparse, tmp_path):
    model = Llama.from_config(sparse / "mixtral")
    model.layers[1].mlp.sublayer.top_k = 1
    with pytest.raises(ValueError, match="has top_k=1, but its config gives 2"):
        model.save_pretrained(tmp_path)


def test_a_missing_expert_is_named(sparse, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    tensors = safetensors.load_file(sparse / "mixtral" / WEIGHTS)
    del tensors[name]
    safetensors.save_file(tensors, tmp_path / WEIGHTS)
    (tmp_path / "config.json").write_text((sparse / "mixtral" / "config.json").read_text())
    with pytest.raises(ValueError, match=f"lacks {name}$"):
        Llama.from_pretrained(tmp_path)


def test_micro_batches_weigh_their_balancing_losses_by_their_targets(sparse):
    model, peer = Llama.from_pretrained(sparse / "olmoe"), load_peer(sparse / "olmoe")
    ids, rest = batch(259)
    rest["labels"][0, :4] = -100
    counts = (rest["labels"][:, 1:] != -100).sum(1)
    for row, count in enumerate(counts):
        inputs = {name: values[row, None] for name, values in {"input_ids": ids, **rest}.items()}
        got = model(**inputs, num_items_in_batch=counts.sum()).loss
        assert_same(got, peer(**inputs).loss * count / counts.sum(), BOUND)


def test_the_parts_give_the_loss_of_the_whole(sparse):
    model, (ids, rest) = Llama.from_pretrained(sparse / "qwen2_moe"), batch(259)
    prepared = model.prepare(ids, **rest)
    x, residual = model.embed(prepared), None
    for index in range(3):
        x, residual = model.run_layers(x, residual, prepared, layers=slice(index, index + 1))
    assert_same(model.read_out(x, residual, prepared).loss, model(ids, **rest).loss)


def test_a_checkpoint_of_your_own_cannot_lose_the_balancing_loss(sparse, without_interpreter):
    model, (ids, rest) = _load(sparse, "olmoe"), batch(259, DEVICE)
    want, zero = _step(model), torch.zeros((), device=DEVICE, requires_grad=True)
    for reentrant in (False, True):
        model.zero_grad()
        loss = checkpoint(lambda z: model(ids, **rest).loss + z, zero, use_reentrant=reentrant)
        loss.backward()
        assert_same({"loss": loss.detach(), **tpnorm.full_grads(model)}, want)
    prepared = model.prepare(ids, **rest)
    hidden = checkpoint(model.run_layers, model.embed(prepared), None, prepared, use_reentrant=True)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model.read_out(*hidden, prepared)


@pytest.mark.ranks(2)
def test_a_recording_around_a_call_leaves_out_padding(sparse):
    model, (ids, rest) = _load(sparse, "qwen2_moe", tp_group("group")), batch(259, DEVICE)
    with tpnorm.record_routing(model) as routing:
        with_balancing = model(ids, **rest).loss
    model.config.output_router_logits = False
    assert_same(model(ids, **rest).loss + 0.5 * routing.balancing_loss(), with_balancing)
    real = rest["attention_mask"].bool()
    counts = [chosen[real].flatten().bincount(minlength=5) for chosen in routing.chosen_experts()]
    assert routing.tokens_per_expert().equal(torch.stack(counts))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", ["tp_group", "cp_group"])
def test_balancing_mask_leaves_out_padding_that_attention_does_not_see(split, sparse):
    model = Llama.from_pretrained(sparse / "qwen2_moe", device=DEVICE, **{split: tp_group("group")})
    ids = batch(259, DEVICE)[0]
    mask = torch.arange(11, device=DEVICE) < torch.tensor([[6], [11]], device=DEVICE)
    labels = ids.masked_fill(~mask, -100)
    want = _load(sparse, "qwen2_moe")(ids, labels=labels, attention_mask=mask).loss
    assert_same(model(ids, labels=labels, balancing_mask=mask).loss, want)
    assert not torch.isclose(model(ids, labels=labels).loss, want)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["plain", "interleaved", "checkpointed"])
def test_a_routing_is_replayed(way, sparse):
    load = partial(_load, sparse, "qwen2_moe", overrides={"output_router_logits": False})
    model, ids = load(tp_group("group"), interleave=way == "interleaved"), batch(259, DEVICE)[0]
    if way == "checkpointed":
        tpnorm.checkpoint_layers(model)
    with tpnorm.record_routing(model) as routing:
        own = model.log_probs(ids)[0]
    assert_same(model.log_probs(ids, experts=routing.chosen_experts())[0], own)

    others = [(chosen + 1) % 5 for chosen in routing.chosen_experts()]
    with tpnorm.record_routing(model) as replayed:
        got = _step(model, experts=others)
    assert torch.stack(replayed.chosen_experts()).equal(torch.stack(others))
    assert_same(got, _step(load(), experts=torch.stack(others)), BOUND)
    assert not torch.isclose(got["loss"], _step(model)["loss"])


@pytest.mark.parametrize(
    ("experts", "message"),
    [
        ([torch.zeros(2, 11, 2).long()], "one tensor for each of the 2 sparse layers, got 1"),
        (torch.zeros(2, 11, 2, 2).long(), r"\[batch, length, top_k\] = \(2, 11, 2\)"),
        (torch.full((2, 2, 11, 2), 4), "experts"),
    ],
)
def test_a_routing_that_does_not_fit_is_refused(experts, message):
    with pytest.raises(ValueError, match=message):
        builders.llama(None, {"num_experts": 4}, device="cpu")(batch(259)[0], experts=experts)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_whole_model_compiles(sparse):
    model = _load(sparse, "mixtral", tp_group("group"))
    want = _step(model)
    assert_same(_step(torch.compile(model, fullgraph=True, backend="aot_eager")), want, BOUND)
