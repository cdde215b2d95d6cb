"""`linear_log_probs` on several ranks, against float64 torch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.ops.test_log_probs import plain
from tests.parity import (
    DEVICE,
    KINDS,
    assert_replicated,
    assert_same,
    grid,
    own,
    randn,
    recording,
    saved_bytes,
    tp_group,
    twins,
)
from tests.reference import assert_matches

HIDDEN = 16


class _Head(tpnorm.VocabParallelEmbedding):
    def __init__(self, group, size=33, **options):
        super().__init__(size, HIDDEN, tp_group=group, device=DEVICE)
        self.options = {"tp_group": group, "temperature": 0.7, **options}

    def forward(self, x, labels):
        return torch.stack(tpnorm.linear_log_probs(x, self.weight, labels, **self.options))


def _labels(size, *shape):
    labels = torch.randint(size, shape, device=DEVICE)
    labels[::5] = -100
    return labels


def _assert_matches(head, size, cut, tokens=(12, 12)):
    labels = _labels(size, *tokens)

    def reference(x, parameters):
        return torch.stack(plain(x, parameters["weight"][:size], labels, 0.7))

    assert_matches(head, reference, 3 * randn(*tokens, HIDDEN), cut, labels=labels)


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "size"), [(2, 333), (3, 32), (4, 5)])  # 5 leaves a rank no rows
def test_against_float64(world, size):
    for group in map(tp_group, KINDS):
        _assert_matches(_Head(group, size), size, own)
        _assert_matches(_Head(group, size, seq_dim=1, vocab_size=size), size, partial(own, dim=1))
        _assert_matches(_Head(group, size, sequence_parallel=False), size, None)
        _assert_matches(_Head(group, 2 * size + 2, unpadded_vocab_size=size), size, own)


@pytest.mark.ranks(2, interpret=True)
def test_on_the_kernels():
    _assert_matches(_Head(tp_group("group"), backend="triton"), 33, own, tokens=(4, 2))


@pytest.mark.ranks(2)
def test_any_split_of_the_vocabulary():
    x, weight, labels = randn(6, HIDDEN), randn(9, HIDDEN), _labels(9, 6)
    shard = weight.split([2, 7])[dist.get_rank()]
    got = torch.stack(tpnorm.linear_log_probs(own(x), shard, labels, tp_group=tp_group("group")))
    assert_same(got, torch.stack(plain(x, weight, labels)))
    assert_replicated(got)


@pytest.mark.ranks(2)
def test_what_it_communicates_and_saves():
    head, x = _Head(tp_group("group"), 1000, vocab_size=1000), randn(8, HIDDEN)
    shard = own(x).clone().requires_grad_()
    with recording() as events, saved_bytes(head) as sizes:
        head(shard, _labels(1000, 8)).sum().backward()
    collectives = [(kind, size) for kind, size, _ in events if kind != "product"]
    gather, stats = ("allgather", x.nbytes), ("allgather", 2 * 8 * 16)
    assert collectives == [gather, stats, gather, ("reduce_scatter", x.nbytes)]
    assert sum(sizes.values()) == shard.nbytes + 8 * 24


@pytest.mark.ranks(2)
def test_the_debug_switch_finds_ranks_with_different_losses():
    out = _Head(tp_group("group"))(randn(2, HIDDEN), _labels(33, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPNORM_DEBUG", "1")
        with pytest.raises(ValueError, match="gradient of log_probs and entropy must be the same"):
            out[:, dist.get_rank()].sum().backward()


@pytest.mark.ranks(4)
def test_fsdp2():
    whole, sharded = twins(_Head, tp_group("mesh", dp=2))
    fully_shard(sharded, mesh=grid(2)["dp"], reshard_after_forward=True)
    x, upstream, labels = randn(2, 6, HIDDEN), randn(2, 2, 6), _labels(33, 6)
    replica, rank = divmod(dist.get_rank(), 2)
    for index in range(2):
        whole(x[index], labels).backward(upstream[index] / 2)
    sharded(x[replica].chunk(2)[rank], labels).backward(upstream[replica])
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_compiled(kind):
    torch.compiler.reset()
    head = _Head(tp_group(kind), vocab_size=33)
    head.compile(fullgraph=True, backend="aot_eager", dynamic=kind == "group")
    for length in (6, 10) if kind == "group" else (6,):
        head.zero_grad()
        _assert_matches(head, 33, own, tokens=(length, 3))


@pytest.mark.gpu
def test_in_a_cuda_graph():
    graphed, eager = twins(_Head, None)
    labels = _labels(33, 8)

    def backward(head, x):
        out = head(x, labels)
        out.square().sum().backward()
        return out.detach()

    step = tpnorm.graph_step(partial(backward, graphed))
    for x in randn(5, 8, HIDDEN):
        assert_same(step(x), backward(eager, x))
    assert step.graph_count == 1
    assert_same(graphed.weight.grad, eager.weight.grad)
