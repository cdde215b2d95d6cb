"""Norms whose features are split over the group."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import tpnorm
from tests.parity import (
    DEVICE,
    KINDS,
    assert_same,
    grid,
    own,
    randn,
    run,
    saved_bytes,
    tp_group,
    twins,
)
from tests.reference import assert_matches
from tpnorm.fused.split_norm import split_norm
from tpnorm.ops.norm.arguments import NormOptions
from tpnorm.parallel.group import Group


def _own_features(x):
    return own(x, -1)


def _layer_norm(group):
    return tpnorm.LayerNorm(12, shard_features=True, tp_group=group, device=DEVICE)


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 3, 4])
def test_it_is_the_norm_of_the_whole_row(world):
    cases = [
        (tpnorm.RMSNorm, {}, lambda x, p: F.rms_norm(x, (12,), p["weight"], 1e-6)),
        (tpnorm.LayerNorm, {}, lambda x, p: F.layer_norm(x, (12,), p["weight"], p["bias"])),
        (tpnorm.LayerNorm, {"elementwise_affine": False}, lambda x, p: F.layer_norm(x, (12,))),
        (
            tpnorm.RMSNorm,
            {"zero_centered": True, "sequence_parallel": False},
            lambda x, p: F.rms_norm(x, (12,), 1 + p["weight"], 1e-6),
        ),
    ]
    for kind in KINDS:
        for module, options, reference in cases:
            norm = module(
                12, shard_features=True, tp_group=tp_group(kind), device=DEVICE, **options
            )
            assert_matches(norm, reference, 3 + randn(5, 2, 12), _own_features, _own_features)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("centered", [False, True])
def test_unequal_shares_and_features_that_several_ranks_hold(centered):
    held = [slice(0, 5), slice(3, 6), slice(4, 10)]
    holders = torch.zeros(10, device=DEVICE)
    for features in held:
        holders[features] += 1
    x, weight = randn(4, 10).requires_grad_(), randn(10).requires_grad_()
    upstreams = [randn(4, 10)[:, features] for features in held]
    want = (F.layer_norm if centered else F.rms_norm)(x.double(), (10,), weight.double(), eps=1e-5)
    loss = sum((want[:, f] * upstream).sum() for f, upstream in zip(held, upstreams, strict=True))

    mine = held[dist.get_rank()]
    y = split_norm(
        x[:, mine],
        weight[mine],
        None,
        NormOptions(centered=centered, eps=1e-5),
        width=10,
        group=Group(dist.group.WORLD),
        share=1 / holders[mine],
    )
    assert_same(y, want[:, mine])
    parts = torch.autograd.grad(y, (x, weight), upstreams[dist.get_rank()])
    for part, whole in zip(parts, torch.autograd.grad(loss, (x, weight)), strict=True):
        dist.all_reduce(part)
        assert_same(part, whole)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", KINDS)
def test_fsdp_clipping_and_the_state_dict(kind):
    whole, sharded = twins(_layer_norm, tp_group(kind, dp=2))
    fully_shard(sharded, mesh=grid(2)["dp"])
    assert_same(tpnorm.full_state_dict(sharded), whole.state_dict())
    x, upstream = randn(2, 5, 12)
    mine = [t.chunk(2, -1)[grid(2).get_local_rank("tp")] for t in (x, upstream)]
    assert_same(run(sharded, *mine)[2], run(whole, x, upstream)[2])
    want = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
    assert_same(tpnorm.clip_grad_norm_(sharded, 0.1), want)
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_it_compiles_whole(kind):
    torch.compiler.reset()
    whole, sharded = twins(_layer_norm, tp_group(kind))
    x, upstream = randn(2, 5, 12)
    compiled = torch.compile(sharded, fullgraph=True, backend="aot_eager")
    y, dx, grads = run(sharded, own(x, -1), own(upstream, -1), call=compiled.__call__)
    want_y, want_dx, want_grads = run(whole, x, upstream)
    assert_same(y, own(want_y, -1))
    assert_same(dx, own(want_dx, -1))
    assert_same(grads, want_grads)


@pytest.mark.ranks(2)
def test_it_saves_x_and_the_statistics_and_takes_a_buffer():
    norm, x = _layer_norm(tp_group("group")), randn(8, 6, dtype=torch.bfloat16).requires_grad_()
    with saved_bytes(norm) as sizes:
        y = norm(x)
    assert y.dtype is torch.bfloat16 and sum(sizes.values()) == x.nbytes + 2 * 8 * 4
    with torch.no_grad():
        assert norm(x, out=x) is x and torch.equal(x, y)


@pytest.mark.ranks(2)
def test_a_reset_leaves_a_users_own_shard_alone():
    norm, gain = _layer_norm(tp_group("group")), randn(12)
    norm.gain = torch.nn.Parameter(gain)
    tpnorm.shard_parameter(norm, "gain", 0, tp_group("group"))
    norm.reset_parameters()
    assert torch.equal(norm.gain, own(gain))


@pytest.mark.ranks(2)
def test_bad_arguments_are_named():
    group = tp_group("group")
    with pytest.raises(ValueError, match="this rank's 6 of hidden_size=12"):
        _layer_norm(group)(randn(3, 12))
    with pytest.raises(ValueError, match="leave reduce_grad out"):
        tpnorm.RMSNorm(12, shard_features=True, reduce_grad=True, tp_group=group)
    with pytest.raises(TypeError, match="AddRMSNorm has no option 'shard_features'"):
        tpnorm.AddRMSNorm(12, shard_features=True, tp_group=group)
