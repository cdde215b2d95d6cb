"""Each gradient counts once over `cp_group`, whoever reduces it, and a mistake is an error."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tpnorm
from tests.builders import llama, random_llama
from tests.context.grids import batch, grid, step
from tests.parity import DEVICE, assert_same, count, randn, recording
from tests.pipeline import pipelines


def _of_both_replicas(whole):
    """The gradients of the mean loss of two batches."""
    for seed in range(2):
        grads = step(whole, *batch("packed", seed=seed))
    return {name: grad / 2 for name, grad in grads.items() if name != "loss"}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("tool", ["fsdp", "fsdp of the layers", "ddp", "ddp without cp"])
def test_with_data_parallel_replicas(tool):
    mesh = grid(dp=2)
    model = call = random_llama(cp_group=mesh["cp"])
    if tool.startswith("fsdp"):
        for unit in (*model.layers, model) if tool == "fsdp" else model.layers:
            fully_shard(unit, mesh=mesh["dp", "cp"])
    else:
        replicas = None if tool == "ddp" else mesh.get_group("dp")
        call = DistributedDataParallel(model, process_group=replicas)
    if tool == "fsdp of the layers":  # nothing reduces the others over dp
        ids, want = batch("packed"), step(random_llama(), *batch("packed"))
    else:
        ids, want = (
            batch("packed", seed=mesh.get_local_rank("dp")),
            _of_both_replicas(random_llama()),
        )
    got = step(model, *ids, call)
    assert_same({name: got[name] for name in want}, want)
    norm = torch.cat([grad.flatten() for name, grad in want.items() if name != "loss"]).norm()
    assert_same(tpnorm.clip_grad_norm_(model, 1.0), norm)
    # The step compares the ranks' gradients. foreach takes no mix of DTensors and plain tensors.
    torch.optim.SGD(model.parameters(), foreach=False).step()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sharded", [False, True])
def test_on_a_tensor_parallel_mesh_gradients_accumulate(sharded):
    mesh = grid(tp=2)
    whole, model = random_llama(), random_llama(mesh["tp"], cp_group=mesh["cp"])
    if sharded:
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh["cp"])
    for seed in range(2):
        assert_same(step(model, *batch(seed=seed)), step(whole, *batch(seed=seed)))
        if not sharded:  # this swaps the DTensors' insides
            model.double(), whole.double()


@pytest.mark.ranks(4)
def test_in_pipeline_stages():
    """tests/pipeline has the case of a split backward."""
    mesh = pipelines.grid(pp=2, dp=2)
    pipelines.assert_step("1f1b", mesh, *pipelines.build("1f1b", mesh, cp_group=mesh["dp"]))


@pytest.mark.ranks(2)
def test_fsdp_alone_reduces_the_weights_that_it_has():
    model = random_llama(cp_group=grid()["cp"])
    fully_shard(model, mesh=grid()["cp"])
    ids, _ = batch()
    with recording() as events:
        model(ids, labels=ids).loss.backward()
    assert count(events, "allreduce") == 2  # the loss, and its gradient


@pytest.mark.ranks(2)
def test_a_copy_a_penalty_on_the_weights_and_autograd_grad():
    results, (ids, _) = [], batch()
    for model in (random_llama(), copy.deepcopy(random_llama(cp_group=dist.group.WORLD))):
        weights = dict(model.named_parameters())
        loss = model(ids, labels=ids).loss + sum(w.square().mean() for w in weights.values())
        results.append(dict(zip(weights, torch.autograd.grad(loss, weights.values()), strict=True)))
    assert_same(results[1], results[0])
    with pytest.raises(ValueError, match="taken out of its context-parallel model"):
        copy.deepcopy(model.layers[0])(randn(4, 1, 16))


@pytest.mark.ranks(2)
def test_main_grad_accumulates():
    whole, model = random_llama(), random_llama(cp_group=dist.group.WORLD, main_grad=True)
    model.use_main_grad_for_vocabulary()
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
    for seed in range(2):
        assert_same(step(model, *batch(seed=seed)), step(whole, *batch(seed=seed)))


class _Blocks(nn.Module):
    def __init__(self, tp=None, cp_group=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(16, 16)
        self.block = tpnorm.PreNorm(
            tpnorm.AddRMSNorm(16, dropout_p=0.25, tp_group=tp),
            tpnorm.ParallelAttention(16, 2, tp_group=tp, cp_group=cp_group),
        )
        self.to(DEVICE)

    def forward(self, x):
        return sum(self.block(self.first(x)))


@pytest.mark.ranks(2)
def test_blocks_of_your_own_with_a_mean_loss_on_each_stripe():
    world, whole, model = dist.group.WORLD, _Blocks(), _Blocks()
    tpnorm.context_parallel(model, world)
    x = randn(8, 2, 16)
    for module, tokens in ((whole, x), (model, tpnorm.scatter_context(x, world))):
        torch.manual_seed(1)
        module(tokens).square().mean().backward()
    assert_same(tpnorm.full_grads(model), tpnorm.full_grads(whole))
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.ranks(4)
def test_blocks_that_are_replicated_over_tp_group_too():
    mesh, whole = grid(tp=2), _Blocks()
    tp, cp = mesh.get_group("tp"), mesh.get_group("cp")
    model = _Blocks(tp)
    tpnorm.replicate(model, tp)
    tpnorm.context_parallel(model, cp)
    x = randn(8, 2, 16)
    torch.manual_seed(1)
    whole(x).square().sum().backward()
    torch.manual_seed(1)
    own = model(tpnorm.scatter_sequence(tpnorm.scatter_context(x, cp), tp))
    tpnorm.gather_context(
        tpnorm.gather_sequence(own, tp, grad="slice"), cp
    ).square().sum().backward()
    assert_same(tpnorm.full_grads(model), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
def test_a_forgotten_sum_stops_the_first_step():
    world = dist.group.WORLD
    only_attention, left_to_us = _Blocks(cp_group=world), _Blocks()
    tpnorm.context_parallel(left_to_us, world, reduce_grad=False)
    for model in (only_attention, left_to_us):
        model(tpnorm.scatter_context(randn(8, 2, 16), world)).square().mean().backward()
        with pytest.raises(ValueError, match=r"parameter 0, .* was not reduced over that group"):
            torch.optim.AdamW(model.parameters()).step()


@pytest.mark.ranks(4)
def test_fsdp_that_leaves_out_the_group_is_refused():
    mesh = grid(dp=2)
    with pytest.raises(ValueError, match="FSDP2's mesh leaves out the ranks of cp_group"):
        fully_shard(llama(cp_group=mesh["cp"]), mesh=mesh["dp"])
    model = llama()
    fully_shard(model, mesh=mesh["dp"])
    with pytest.raises(ValueError, match="FSDP2's mesh leaves out the ranks of cp_group"):
        tpnorm.context_parallel(model, mesh["cp"])


@pytest.mark.ranks(2)
def test_other_weights_or_another_batch_on_each_rank_are_refused():
    world, rank = dist.group.WORLD, dist.get_rank()
    with pytest.raises(ValueError, match="input_ids must be the same on every rank of cp_group"):
        step(llama(seed=0, cp_group=world), *batch(seed=rank))
    with pytest.raises(ValueError, match=r"embedding.weight .* same on every rank of cp_group"):
        step(llama(seed=rank, cp_group=world), *batch())
