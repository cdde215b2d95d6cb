"""`Muon` on several ranks."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import tpnorm
from tests.builders import random_llama
from tests.optim.reference import (
    SAME_SPLIT,
    assert_matches_torch,
    llama_matrices,
    our_changes,
    random_grads,
    torch_changes,
)
from tests.parity import DEVICE, assert_same, grid, tp_group
from tpnorm.optim import newton_schulz, rounds

# No group size divides the KV heads or the MLP, so that shards end inside q, k and v.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4, "intermediate_size": 9}


def _with_fsdp(model, mesh, **options):
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def _check(model, fields, **options):
    """The update is one process's and torch's, and all ranks together do one process's work."""
    whole = random_llama(None, fields)
    weights, matrices_of = tpnorm.full_state_dict(whole), partial(llama_matrices, whole.config)
    steps = random_grads(weights)
    spy = mock.Mock(wraps=newton_schulz.orthogonalise)
    with mock.patch.object(newton_schulz, "orthogonalise", spy):
        got = our_changes(model, steps, **options)
    assert_same(got, our_changes(whole, steps), SAME_SPLIT)
    assert_matches_torch(got, torch_changes(weights, steps, matrices_of), matrices_of)

    counts = [None] * dist.get_world_size()
    own = sum(len(stack) for call in spy.call_args_list for stack in call.args[0])
    dist.all_gather_object(counts, own)
    matrices = sum(len(matrices_of(name, weight) or ()) for name, weight in weights.items())
    assert sum(counts) == len(steps) * matrices
    assert min(counts) > 0
    return counts


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "dp", "kind", "fields"),
    [
        (2, 1, "group", {}),
        (2, 1, "mesh", UNEVEN),
        (2, 2, "none", UNEVEN),
        (4, 1, "group", UNEVEN),  # the last rank has nothing of the MLP
        (4, 1, "mesh", {}),  # two ranks share a KV head
        (4, 2, "mesh", UNEVEN),
        (4, 2, "group", UNEVEN),
    ],
)
def test_any_split(world, dp, kind, fields):
    model = random_llama(tp_group(kind, dp), fields)
    _check(_with_fsdp(model, grid(dp)["dp"]) if dp > 1 else model, fields)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("way", ["DDP", "inside DDP", "dp_group", "HSDP", "FSDP2 and dp_group"])
def test_replicas_share_the_work_in_several_rounds(way):
    mesh, options = grid(2), {}
    if way == "HSDP":
        model = _with_fsdp(random_llama(), mesh)
    else:
        model = random_llama(mesh.get_group("tp"))
    if "DDP" in way:
        wrapper = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
        model = wrapper if way == "DDP" else model
    if "dp_group" in way:
        options["dp_group"] = mesh["dp"]
    if "FSDP2" in way:
        _with_fsdp(model, mesh["dp"])
    with mock.patch.object(rounds, "ROUND_ELEMENTS", 800):
        counts = _check(model, {}, **options)
    assert max(counts) <= 2 * min(counts)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [1, -1])
def test_fsdp2_on_other_dimensions(dim):
    def placement(parameter):
        return Shard(dim % parameter.dim())

    _check(_with_fsdp(random_llama(), grid(2)["dp"], shard_placement_fn=placement), {})


@pytest.mark.ranks(8)
def test_three_axes():
    mesh = init_device_mesh(DEVICE, (2, 2, 2), mesh_dim_names=("replicas", "dp", "tp"))
    _check(_with_fsdp(random_llama(mesh["tp"], UNEVEN), mesh["replicas", "dp"]), UNEVEN)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["group", "mesh"])
def test_training_passes_the_checks_across_ranks(kind):
    def losses(model):
        optimizer, found = tpnorm.Muon(model, 0.01), []
        for _ in range(5):
            (loss := model(ids, labels=ids).loss).backward()
            tpnorm.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.detach())
        return torch.stack(found)

    ids = torch.randint(259, (4, 32)).to(DEVICE)
    got = losses(random_llama(tp_group(kind)))
    assert_same(got, losses(random_llama()), SAME_SPLIT)
    assert got[-1] < got[0]


@pytest.mark.ranks(2)
def test_a_distributed_checkpoint_resumes_at_another_size(tmp_path):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model = random_llama(tp_group("mesh"), UNEVEN)
    first, second = random_grads(tpnorm.full_state_dict(model))
    optimizer = tpnorm.Muon(model, 0.01)
    our_changes(model, [first], optimizer)
    dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)
    want = our_changes(model, [second], optimizer)

    for other in random_llama(None, UNEVEN), _with_fsdp(random_llama(None, UNEVEN), grid(2)["dp"]):
        resumed = tpnorm.Muon(other, 1.0)
        dcp.load(state := state_of(other, resumed), checkpoint_id=tmp_path)
        set_state_dict(
            other, resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        assert_same(our_changes(other, [second], resumed), want, SAME_SPLIT)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("fsdp", [False, True])
def test_context_parallel_ranks_share_the_work(fsdp):
    model = random_llama(grid(2)["tp"], cp_group=grid(2)["dp"])
    _check(_with_fsdp(model, grid(2)["dp"]) if fsdp else model, {})
