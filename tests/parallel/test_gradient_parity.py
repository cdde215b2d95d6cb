"""The same outputs and gradients as one process, with dropout, however the model is run."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import tpnorm
from tests import builders
from tests.blocks import HIDDEN, Stack
from tests.parity import (
    DEVICE,
    KINDS,
    assert_parity,
    assert_replicated,
    assert_same,
    count,
    grid,
    keeping_shape,
    own,
    randn,
    recording,
    run,
    tp_group,
    twins,
)
from tpnorm.parallel import summation
from tpnorm.testing import assert_gradient_parity


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), [*itertools.product([1, 2, 3, 4], KINDS), (8, "mesh")])
def test_every_layout(world, kind):
    layouts = [(True, 0), (True, 1), (False, 1), (False, 0)]
    if world > 2:  # the two kinds divide the layouts between them
        layouts = layouts[(world + KINDS.index(kind)) % 2 :: 2]
    for sequence_parallel, seq_dim in layouts:
        options = {"sequence_parallel": sequence_parallel, "seq_dim": seq_dim}
        assert_gradient_parity(
            lambda g, o=options: keeping_shape(Stack(g, **o)),
            randn(24, 2, HIDDEN).transpose(0, seq_dim),
            tp_group=tp_group(kind),
            split=sequence_parallel,
            seq_dim=seq_dim,
        )


class _BatchFirst(Stack):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).transpose(0, 1)


@pytest.mark.ranks(2)
def test_batch_first_matches_sequence_first():
    assert_gradient_parity(
        lambda g: keeping_shape(_BatchFirst(g, seq_dim=1) if g else Stack(g)), randn(8, 3, HIDDEN)
    )


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "kind", "reentrant", "coalesce"),
    [
        *itertools.product([2], KINDS, [None, False, True], [False, True]),
        (4, "group", None, False),
        (4, "mesh", False, True),
        (4, "group", True, True),
    ],
)
@pytest.mark.slow
def test_accumulation_and_checkpointing(world, kind, reentrant, coalesce):
    whole, sharded = twins(lambda g: Stack(g, reentrant if g else None), tp_group(kind))
    if coalesce:
        tpnorm.coalesce_grad_reduce(sharded)
    for length in (8, 12):  # the gradients add up
        assert_parity(whole, sharded, randn(length, 2, HIDDEN))


def _wrap(model, wrapper, dp):
    if wrapper == "ddp":
        return DistributedDataParallel(model, process_group=grid(dp).get_group("dp"))
    for block in model.blocks if wrapper == "fsdp-blocks" else ():
        fully_shard(block, mesh=grid(dp)["dp"])
    return fully_shard(model, mesh=grid(dp)["dp"])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "wrapper", "coalesce"),
    [
        *itertools.product([4], ["ddp", "fsdp-root", "fsdp-blocks"], [False, True]),
        (8, "ddp", False),
        (8, "fsdp-blocks", True),
    ],
)
def test_data_parallel(world, wrapper, coalesce):
    """Two replicas with their own data and masks, two micro-batches each."""
    group = tp_group("group" if wrapper == "ddp" else "mesh", dp=2)
    replica, rank = grid(2).get_coordinate()
    for reentrant in (None, False, True) if world == 4 else (None,):
        torch.manual_seed(5)
        whole, sharded = twins(lambda g, r=reentrant: Stack(g, r if g else None), group)
        if coalesce:
            tpnorm.coalesce_grad_reduce(sharded)
        wrapped = _wrap(sharded, wrapper, 2)
        for index, (x, upstream) in enumerate(randn(4, 2, 8, 2, HIDDEN)):
            out, _, want = run(whole, x, upstream / 2, seed=index)
            if index % 2 == replica:
                x, upstream, out = (t.chunk(world // 2)[rank] for t in (x, upstream, out))
                mine = x, upstream, index, out
            if index % 2:
                got_out, _, got = run(wrapped, *mine[:3])
                assert_same(got_out, mine[3])
        assert_same(got, want)
        assert_same(tpnorm.clip_grad_norm_(wrapped, 0.5), tpnorm.clip_grad_norm_(whole, 0.5))
        assert_same(tpnorm.full_grads(wrapped), tpnorm.full_grads(whole))
        assert_same(tpnorm.full_state_dict(wrapped), tpnorm.full_state_dict(whole), 0)


@pytest.mark.ranks(2)
def test_parity_fails_without_the_all_reduce():
    broken = mock.Mock(all_reduce=lambda x, group: mock.Mock(wait=lambda: x))
    failure = pytest.raises(AssertionError, match=r"norm\.weight .*: never reduced")
    with mock.patch.object(summation, "comm", broken), failure:
        assert_gradient_parity(Stack, randn(8, 2, HIDDEN))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("coalesce", [False, True])
def test_autograd_grad_after_two_forwards(coalesce):
    whole, sharded = twins(lambda g: Stack(g, dropout_p=0.0), tp_group("group"))
    if coalesce:
        tpnorm.coalesce_grad_reduce(sharded)
    a, b, upstream = randn(3, 8, 2, HIDDEN)
    want = torch.autograd.grad(whole(a) + whole(b), whole.blocks[0].norm.weight, upstream)
    out = sharded(own(a)) + sharded(own(b))
    got = torch.autograd.grad(out, sharded.blocks[0].norm.weight, own(upstream))
    assert_same(got[0], want[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_coalescing_makes_one_float32_all_reduce(kind, reentrant):
    model = Stack(tp_group(kind), reentrant, dtype=torch.bfloat16)
    tpnorm.coalesce_grad_reduce(model)
    tpnorm.coalesce_grad_reduce(model)
    model = copy.deepcopy(model)
    per_block = 2 * HIDDEN + 2 * 8 + HIDDEN + HIDDEN + HIDDEN + HIDDEN * (HIDDEN + 1)
    for _ in range(2):
        out = model(randn(4, 2, HIDDEN, dtype=torch.bfloat16).requires_grad_())
        with recording() as events:
            out.backward(torch.randn_like(out))
        reductions = [event for event in events if event[0] == "allreduce"]
        assert reductions == [("allreduce", 4 * (2 * per_block + HIDDEN), torch.float32)]


@pytest.mark.ranks(4)
def test_coalescing_makes_one_all_reduce_per_fsdp_unit():
    model = _wrap(Stack(tp_group("mesh", dp=2)), "fsdp-blocks", 2)
    tpnorm.coalesce_grad_reduce(model)
    out = model(randn(4, 2, HIDDEN).requires_grad_())
    with recording() as events:
        out.backward(torch.randn_like(out))
    assert count(events, "allreduce") == 3


@pytest.mark.ranks(2)
def test_a_failed_forward_leaves_no_scope_open():
    whole, sharded = twins(Stack, tp_group("group"))
    tpnorm.coalesce_grad_reduce(sharded)
    with pytest.raises(ValueError, match="hidden_size"):
        sharded(randn(4, 2, HIDDEN + 1))
    _assert_trains_on(whole, sharded)


@pytest.mark.ranks(2)
def test_an_interrupted_forward_leaves_no_scope_open():
    whole, sharded = twins(Stack, tp_group("group"))
    tpnorm.coalesce_grad_reduce(sharded)
    adapter = sharded.blocks[1].adapter
    weight = adapter.weight
    interrupt = mock.patch.object(adapter, "forward", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        sharded(randn(4, 2, HIDDEN))
    assert adapter.weight is weight
    _assert_trains_on(whole, sharded)


def _assert_trains_on(whole, sharded):
    """A scope that stayed open would serve the old weights, or keep a new scope from opening."""
    with torch.no_grad():
        for parameter in (*whole.parameters(), *sharded.parameters()):
            parameter.mul_(0.5)
    assert_parity(whole, sharded, randn(8, 2, HIDDEN))
    out = sharded(randn(4, 2, HIDDEN))
    with recording() as events:
        out.backward(torch.randn_like(out))
    assert count(events, "allreduce") == 1


@pytest.mark.ranks(4)
def test_bfloat16_gradients_are_summed_in_float32_and_rounded_once():
    norm = tpnorm.LayerNorm(64, tp_group=tp_group("group"), device=DEVICE, dtype=torch.bfloat16)
    x = randn(256, 64, dtype=torch.bfloat16)
    upstream = torch.randint_like(x, -100, 100)  # so that float32 sums are exact
    grads = run(norm, own(x), own(upstream))[2]
    assert torch.equal(grads["bias"], upstream.float().sum(0).bfloat16())

    # A module of torch's rounds its own gradient, and the sum of those is still rounded once.
    linear = torch.nn.Linear(64, 64, device=DEVICE, dtype=torch.bfloat16)
    model = torch.nn.Sequential(tpnorm.replicate(linear, tp_group("group")))
    tpnorm.coalesce_grad_reduce(model)
    grads = run(model, own(x[:4]), own(3 * upstream[:4]))[2]
    assert torch.equal(grads["0.bias"], (3 * upstream[:4]).float().sum(0).bfloat16())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_replicas_stay_identical_when_ranks_are_seeded_differently(kind, sequence_parallel):
    x, upstream = randn(2, 4, 2, HIDDEN)
    torch.manual_seed(100 + dist.get_rank())
    model = Stack(tp_group(kind), sequence_parallel=sequence_parallel)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    for _ in range(2):
        out = model(x)
        if not sequence_parallel:
            assert_replicated(out)
        out.backward(upstream)
        tpnorm.clip_grad_norm_(model, 1.0)
        optimizer.step()
    for value in tpnorm.full_state_dict(model).values():
        assert_replicated(value)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapped", [False, True])
def test_float32_residual_survives_fsdp_mixed_precision(wrapped):
    config = builders.config(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        residual_in_fp32=True,
        num_key_value_heads=4,
    )
    whole, sharded = twins(
        lambda g: tpnorm.Llama(config, tp_group=g, device=DEVICE), tp_group("mesh", dp=2)
    )
    if wrapped:
        sharded.layers[1] = checkpoint_wrapper(sharded.layers[1])
    for unit in (*sharded.layers, sharded):
        fully_shard(unit, mesh=grid(2)["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    seen = []
    sharded.layers[0].register_forward_hook(lambda m, args, out: seen.append(out[1]))
    sharded.layers[1].attention.register_forward_pre_hook(lambda m, args: seen.append(args[1]))
    ids = torch.randint(32, (2, 8), device=DEVICE)
    for model in (whole, sharded):
        model(ids, labels=ids).loss.backward()
    assert seen[1].dtype is torch.float32
    assert torch.equal(*seen[:2])
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole), 0.1)  # bfloat16
