"""Modulated norms on several ranks, whose vectors' gradients are summed like a weight's."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import tpnorm
from tests.fp8.test_ranks import ONE_BLOCK
from tests.parity import (
    DEVICE,
    KINDS,
    assert_same,
    count,
    grid,
    own,
    randn,
    recording,
    saved_bytes,
    tp_group,
)
from tpnorm.testing import assert_gradient_parity

HIDDEN, BATCH = 32, 3


class Block(nn.Module):
    def __init__(self, group, seq_dim=0, sequence_parallel=True, dropout_p=0.2, **linear):
        super().__init__()
        placement = {"tp_group": group, "seq_dim": seq_dim, "sequence_parallel": sequence_parallel}
        with torch.device(DEVICE):
            modulation = nn.Linear(HIDDEN, 8 * HIDDEN)
            self.modulation = tpnorm.replicate(modulation, group, reduce_grad=False)
            self.mlp = tpnorm.PreNorm(
                tpnorm.AddLayerNorm(HIDDEN, dropout_p=dropout_p, **placement),
                tpnorm.ParallelMLP(HIDDEN, 96, **placement, **linear),
            )
            self.add_norm = tpnorm.AddRMSNorm(HIDDEN, dropout_p=dropout_p, **placement)
            self.norm = tpnorm.LayerNorm(HIDDEN, elementwise_affine=False, **placement)
        self.seq_dim = seq_dim

    def forward(self, x, condition):
        vectors = self.modulation(condition[:, None] if self.seq_dim else condition).chunk(8, -1)
        x, h = self.mlp(x, x.cos(), gate=vectors[0], scale=vectors[1], shift=vectors[2])
        y, h = self.add_norm(x, h, gate=vectors[3], scale=vectors[4], shift=vectors[5])
        return self.norm(y, scale=vectors[6], shift=vectors[7]), h


def _assert_parity(build, seq_dim=0, split=True, **options):
    inputs = randn(12, BATCH, HIDDEN).transpose(0, seq_dim), randn(BATCH, HIDDEN)
    assert_gradient_parity(build, inputs, split=(split, False), seq_dim=seq_dim, **options)


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 3, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_parity(world, kind):
    for seq_dim, split in [(0, True), (1, True), (0, False)]:
        build = partial(Block, seq_dim=seq_dim, sequence_parallel=split)
        _assert_parity(build, seq_dim, split, tp_group=tp_group(kind))


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.slow
def test_on_the_kernels():
    _assert_parity(Block)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_in_bfloat16(kind):
    inputs = randn(12, BATCH, HIDDEN).bfloat16(), randn(BATCH, HIDDEN).bfloat16()
    assert_gradient_parity(
        lambda group: Block(group).bfloat16(), inputs, split=(True, False), tp_group=tp_group(kind)
    )


@pytest.mark.ranks(2)
def test_in_fp8():
    _assert_parity(partial(Block, fp8=True), tolerance=ONE_BLOCK)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_compiled():
    def build(group):
        block = Block(group, dropout_p=0.0)
        if group is not None:
            block.compile(fullgraph=True, backend="aot_eager")
        return block

    torch.compiler.reset()
    _assert_parity(build)


@pytest.mark.ranks(2)
def test_y_is_not_saved_and_the_three_vectors_share_an_all_reduce():
    group = tp_group("group")
    norm = tpnorm.AddLayerNorm(HIDDEN, elementwise_affine=False, tp_group=group)
    block = tpnorm.PreNorm(
        norm, tpnorm.ColumnParallelLinear(HIDDEN, 2, tp_group=group, device=DEVICE)
    )
    x = randn(50, BATCH, HIDDEN).requires_grad_()
    vectors = {name: randn(BATCH, HIDDEN).requires_grad_() for name in ("gate", "scale", "shift")}
    with saved_bytes(block) as saved:
        out, _ = block(x, x.detach(), **vectors)
    assert [size for size in saved.values() if size >= x.nbytes] == [x.nbytes] * 2  # x and h
    with recording() as events:
        out.sum().backward()
    assert count(events, "allreduce") == 1


@pytest.mark.ranks(2)
def test_on_a_dtensor():
    x, upstream, vectors = randn(6, BATCH, HIDDEN), randn(6, BATCH, HIDDEN), randn(2, BATCH, HIDDEN)
    found = []
    for spread in (lambda t: t, lambda t: distribute_tensor(t, grid()["tp"], [Shard(0)])):
        leaf = vectors.clone().requires_grad_()
        y = tpnorm.RMSNorm(HIDDEN, elementwise_affine=False)(
            spread(x), scale=leaf[0], shift=leaf[1]
        )
        y.backward(spread(upstream))
        found.append((y, leaf.grad))
    (want, want_grad), (y, grad) = found
    assert_same({"y": y.to_local(), "grad": grad}, {"y": own(want), "grad": want_grad})


@pytest.mark.ranks(2)
def test_what_would_be_summed_wrongly_is_refused():
    group, x = tp_group("group"), randn(4, BATCH, HIDDEN)
    norm = tpnorm.LayerNorm(HIDDEN, tp_group=group, device=DEVICE)
    summing = tpnorm.replicate(nn.Linear(HIDDEN, HIDDEN, device=DEVICE), group)
    with pytest.raises(
        ValueError, match=r"scale is computed from a replicated .*reduce_grad=False"
    ):
        norm(x, scale=summing(randn(BATCH, HIDDEN)))
    with pytest.raises(ValueError, match="varies along dimension 0 of x, which is not the batch"):
        norm(x, shift=randn(4, 1, HIDDEN))
