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
from tests.builders import llama, random_llama
from tests.optim.reference import (
    SAME_SPLIT,
    assert_matches_torch,
    llama_matrices,
    our_changes,
    random_grads,
    torch_changes,
)
from tests.parity import DEVICE, assert_same, grid, tp_group, twins
from tpnorm.optim import newton_schulz, rounds

# No group size divides the KV heads or the MLP, so that shards end inside q, k and v.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4, "intermediate_size": 9}


def _with_fsdp(model, mesh, **options):
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def _check(model, whole, idle_ranks=0, **options):
    """The update is one process's and torch's, and all ranks together do one process's work."""
    config = getattr(whole, "config", None)
    weights, matrices_of = tpnorm.full_state_dict(whole), partial(llama_matrices, config)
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
    assert counts.count(0) == idle_ranks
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
    _check(_with_fsdp(model, grid(dp)["dp"]) if dp > 1 else model, random_llama(None, fields))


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
        counts = _check(model, random_llama(), **options)
    assert max(counts) <= 2 * min(counts)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dim", [1, -1])
def test_fsdp2_on_other_dimensions(dim):
    def placement(parameter):
        return Shard(dim % parameter.dim())

    _check(_with_fsdp(random_llama(), grid(2)["dp"], shard_placement_fn=placement), random_llama())


@pytest.mark.ranks(8)
def test_three_axes():
    mesh = init_device_mesh(DEVICE, (2, 2, 2), mesh_dim_names=("replicas", "dp", "tp"))
    _check(
        _with_fsdp(random_llama(mesh["tp"], UNEVEN), mesh["replicas", "dp"]),
        random_llama(None, UNEVEN),
    )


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
    _check(_with_fsdp(model, grid(2)["dp"]) if fsdp else model, random_llama())


def _experts(group):
    options = {"shared_ffn_size": 10, "shared_gate": True, "bias": True, "device": DEVICE}
    layer = tpnorm.MixtureOfExperts(16, 12, 5, 2, tp_group=group, **options)
    return torch.nn.ModuleDict({"mlp": layer})


@pytest.mark.ranks(4)
@pytest.mark.parametrize("way", ["group", "mesh", "FSDP2", "FSDP2 cuts each expert", "dp_group"])
def test_each_expert_is_a_matrix(way):
    """Of four tensor-parallel ranks, the last has no expert."""
    kind, dp = (way, 1) if way in ("group", "mesh") else ("mesh", 2)
    whole, model = twins(_experts, tp_group(kind, dp))
    if "FSDP2" in way:
        placement = (lambda p: Shard(int(p.dim() == 3))) if "cuts" in way else None
        fully_shard(model["mlp"], mesh=grid(2)["dp"], shard_placement_fn=placement)
    dp_group = grid(2)["dp"] if way == "dp_group" else None
    _check(model, whole, idle_ranks=int(dp == 1), dp_group=dp_group)


@pytest.mark.ranks(4)
def test_pipeline_stages_need_only_their_own_ranks():
    whole, index = random_llama(), grid(2).get_local_rank("dp")
    weights = tpnorm.full_state_dict(whole)
    stage = llama(grid(2).get_group("tp"), stage=(index, 2))
    names = tpnorm.full_state_dict(stage).keys()
    tpnorm.load_full_state_dict(stage, {name: weights[name] for name in names})
    steps = random_grads(weights, steps=1 + index)  # so a collective over both would hang
    own = [{name: grads[name] for name in names} for grads in steps]
    got, want = our_changes(stage, own, tpnorm.Muon([stage], 0.01)), our_changes(whole, steps)
    assert_same(got, {name: want[name] for name in names}, SAME_SPLIT)
