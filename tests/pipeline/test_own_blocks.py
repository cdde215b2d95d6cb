"""Stages made of a user's own blocks: the work of a split backward, and how a batch is cut."""

from collections import Counter

import pytest
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining.microbatch import TensorChunkSpec
from torch.multiprocessing.reductions import StorageWeakRef

import tpnorm
from tests.parity import DEVICE, assert_same, randn, randomise, recording
from tests.pipeline.pipelines import MICRO_BATCHES, build, grid, schedule_of, step, uneven_batch

HIDDEN = 16


class Stack(nn.Module):
    def __init__(self, tp_group, seq_dim):
        super().__init__()
        where = {"tp_group": tp_group, "seq_dim": seq_dim, "device": DEVICE}
        sublayers = (
            tpnorm.ParallelAttention(HIDDEN, 4, qk_norm=True, **where),
            tpnorm.SwiGLUMLP(HIDDEN, 24, **where),
            tpnorm.ParallelMLP(HIDDEN, 24, **where),
        )
        self.blocks = nn.ModuleList(
            tpnorm.PreNorm(tpnorm.AddLayerNorm(HIDDEN, **where), sublayer) for sublayer in sublayers
        )

    def forward(self, x):
        residual = None
        for block in self.blocks:
            x, residual = block(x, residual)
        return x + residual


def _twins(tp_group, seq_dim):
    wholes, stages = ([Stack(group, seq_dim) for _ in range(2)] for group in (None, tp_group))
    for whole, stage in zip(wholes, stages, strict=True):
        randomise(whole)
        tpnorm.load_full_state_dict(stage, tpnorm.full_state_dict(whole))
    return wholes, stages


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("tp", "coalesces", "seq_dim"), [(False, False, 0), (True, False, 1), (True, True, 0)]
)
def test_a_split_backward_gives_the_gradients_of_one_process(tp, coalesces, seq_dim):
    mesh = grid(pp=1)
    group = mesh["tp"] if tp else None
    wholes, stages = _twins(group, seq_dim)
    for stage in stages if coalesces else ():
        tpnorm.coalesce_grad_reduce(stage)
    x, upstream = randn(2, 2 * MICRO_BATCHES, 8, HIDDEN)

    def arranged(rows):
        return rows if seq_dim else rows.transpose(0, 1)

    schedule = schedule_of(
        "v",
        stages,
        mesh,
        lambda out, rows: (out * arranged(rows)).sum(),
        scale_grads=False,
        args_chunk_spec=TensorChunkSpec.from_tuple((1 - seq_dim,)),
    )
    own_x, own_upstream = (tpnorm.scatter_sequence(t, group, seq_dim=1) for t in (x, upstream))
    schedule.step(arranged(own_x), target=own_upstream, return_outputs=False)
    nn.Sequential(*wholes)(arranged(x)).backward(arranged(upstream))
    for whole, stage in zip(wholes, stages, strict=True):
        assert_same(tpnorm.full_grads(stage), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("interleaves", [False, True])
def test_micro_batches_of_pieces_of_sequences_are_refused(interleaves):
    mesh = grid(pp=1)
    _, stages = _twins(mesh["tp"], seq_dim=0)
    if interleaves:
        stages[0].blocks = nn.ModuleList([tpnorm.Interleaved(*stages[0].blocks)])
    x = randn(4 * MICRO_BATCHES, 4, HIDDEN)
    with pytest.raises(ValueError, match="cuts each sequence into micro-batches"):
        schedule_of("v", stages, mesh, F.mse_loss).step(x, target=x)


@pytest.mark.ranks(2)
def test_a_stage_after_a_frozen_one_trains_or_is_refused():
    """torch 2.11 makes every received tensor require a gradient, and later versions do not."""
    mesh, x = grid(pp=1), randn(MICRO_BATCHES, 8, HIDDEN)
    wholes, stages = _twins(None, seq_dim=1)
    stages[0].requires_grad_(False)
    try:
        schedule_of("v", stages, mesh, F.mse_loss).step(x, target=x)
    except RuntimeError as error:
        assert "call requires_grad_() on their output" in str(error.__cause__)
    else:
        F.mse_loss(nn.Sequential(*wholes)(x), x).backward()
        assert_same(tpnorm.full_grads(stages[1]), tpnorm.full_grads(wholes[1]))


def _work(kind, prepare):
    """Count the matmuls and collectives of a step, after the one in which torch infers shapes."""
    mesh, batch = grid(pp=1), uneven_batch(length=2)  # a square micro-batch, too
    _, stages = build(kind, mesh, tp_group=mesh.get_group("tp"), prepare=prepare)
    schedule = schedule_of(kind, stages, mesh)
    step(schedule, batch)
    with recording() as events:
        step(schedule, batch)
    return Counter(kind for kind, *_ in events)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("prepare", ["coalesce_grad_reduce", "checkpoint_layers"])
def test_a_split_backward_repeats_no_matmul(prepare):
    unsplit, split = (_work(kind, getattr(tpnorm, prepare)) for kind in ("interleaved", "v"))
    assert split["product"] == unsplit["product"]
    assert split["allreduce"] == unsplit["allreduce"]
    assert split["reduce_scatter"] == unsplit["reduce_scatter"]
    if prepare == "coalesce_grad_reduce":  # 4 linears in 2 layers, and one of the head's matmuls
        assert split["product"] == MICRO_BATCHES * (3 * 4 * 2 + 1)
        assert split["allreduce"] == MICRO_BATCHES * 2


@pytest.mark.ranks(2)
def test_the_weight_pass_has_the_wgrads():
    mesh = grid(pp=1)
    _, stages = build("v", mesh)
    schedule, counts = schedule_of("v", stages, mesh), []
    last = schedule._stages[1]
    weight_pass = last.backward_weight_one_chunk

    def counting(*args, **kwargs):
        with recording() as events:
            weight_pass(*args, **kwargs)
        counts.append(sum(kind == "product" for kind, *_ in events))

    last.backward_weight_one_chunk = counting
    step(schedule, uneven_batch())
    assert counts == [4 * len(stages[1].layers)] * MICRO_BATCHES


@pytest.mark.ranks(2)
def test_a_step_leaves_no_activation_behind():
    mesh, outputs = grid(pp=1), []
    _, stages = build("v", mesh)
    attention = stages[1].layers[-1].attention.sublayer
    attention.out.register_forward_pre_hook(
        lambda _, args: outputs.append(StorageWeakRef(args[0].untyped_storage()))
    )
    schedule = schedule_of("v", stages, mesh)
    step(schedule, uneven_batch())
    assert len(outputs) > MICRO_BATCHES and all(output.expired() for output in outputs)
