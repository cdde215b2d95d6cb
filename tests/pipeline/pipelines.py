"""Builds pipelines of tiny Llamas, and compares a step with one process. For `ranks` tests."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.builders import llama, random_llama
from tests.parity import DEVICE, assert_same

MICRO_BATCHES = 3
FIELDS = {"num_hidden_layers": 5, "vocab_size": 37}
SPARSE = {
    "model_type": "qwen2_moe",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "mlp_only_layers": [0],
    "qkv_bias": True,
}
SCHEDULES = {
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "v": pipelining.ScheduleZBVZeroBubble,
}


@functools.cache
def grid(pp, dp=1):
    shape = (pp, dp, dist.get_world_size() // pp // dp)
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("pp", "dp", "tp"))


def own_stages(kind, mesh):
    """The `(index, count)` of this rank's stages."""
    rank, size = mesh["pp"].get_local_rank(), mesh["pp"].size()
    if kind == "1f1b":
        return [(rank, size)]
    return [(rank, 2 * size), (2 * size - 1 - rank if kind == "v" else size + rank, 2 * size)]


def schedule_of(kind, modules, mesh, loss_fn=lambda loss, _: loss, **options):
    device = torch.empty(0, device=DEVICE).device
    stages = [
        pipelining.PipelineStage(module, *stage, device, group=mesh.get_group("pp"))
        for module, stage in zip(modules, own_stages(kind, mesh), strict=True)
    ]
    for stage in stages:  # torch 2.11 greets each neighbour, and gloo cannot send to its own rank
        if kind == "v" or mesh["pp"].size() == 1:
            stage._get_init_p2p_neighbors_ops = list
    stages = stages[0] if kind == "1f1b" else stages
    return SCHEDULES[kind](stages, MICRO_BATCHES, loss_fn=loss_fn, **options)


def build(kind, mesh, fields=(), tp_group=None, prepare=lambda model: None, **options):
    """A whole Llama with random weights, and this rank's stages of it. `prepare` gets each."""
    _, count = own_stages(kind, mesh)[0]
    layers = count + (kind == "1f1b")  # one on each stage, and in the shortest pipeline a spare one
    fields = FIELDS | {"num_hidden_layers": layers} | dict(fields)
    whole = random_llama(None, fields)
    state, stages = tpnorm.full_state_dict(whole), []
    for stage in own_stages(kind, mesh):
        model = llama(tp_group or mesh["tp"], fields, stage=stage, **options)
        tpnorm.load_full_state_dict(model, {name: state[name] for name in model.state_dict()})
        prepare(model)
        stages.append(model)
    return whole, stages


def shard(model, mesh, **options):
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, **options)


def uneven_batch(rows=2 * MICRO_BATCHES, length=7):
    """Padded and packed rows, whose micro-batches have different counts of targets, or none."""
    torch.manual_seed(1)
    ids = torch.randint(FIELDS["vocab_size"], (rows, length), device=DEVICE)
    places = torch.arange(length, device=DEVICE)
    mask = places < torch.randint(2, length + 1, (rows, 1), device=DEVICE)
    positions = places % torch.randint(2, length + 1, (rows, 1), device=DEVICE)
    labels = ids.masked_fill(~mask, -100)
    labels[2:4] = -100
    return {"input_ids": ids, "labels": labels, "attention_mask": mask, "position_ids": positions}


def step(schedule, batch):
    """Run a step, and return the micro-batches' losses on the last stage's ranks."""
    losses = []
    schedule.step(**batch, target=batch["labels"], losses=losses)
    return [loss.detach() for loss in losses]


def assert_gradients(stages, whole, bound=1e-5):
    wanted = tpnorm.full_grads(whole)
    for model in stages:
        names = [name for name in tpnorm.full_state_dict(model) if name in wanted]
        assert names
        assert_same(tpnorm.full_grads(model), {name: wanted[name] for name in names}, bound)


def assert_step(kind, mesh, whole, stages, bound=1e-5):
    """Check the loss and the gradients of a step, and return the schedule."""
    batch, schedule = uneven_batch(), schedule_of(kind, stages, mesh)
    losses = step(schedule, batch)
    wanted = whole(**batch).loss
    wanted.backward()
    assert bool(losses) == any(model.stage.is_last for model in stages)
    if losses:
        assert_same(torch.cat(losses).mean(), wanted.detach(), bound)
    assert_gradients(stages, whole, bound)
    return schedule
