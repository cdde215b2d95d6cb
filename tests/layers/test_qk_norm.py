"""Attention fuses its QK norms only where nobody could tell that it has not called them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpnorm
from tests.ops.accuracy import needs_triton
from tests.ops.paths import kernels_only
from tests.parity import DEVICE, KINDS, assert_same, own, randn, randomise, run, tp_group, twins
from tpnorm.layers import attention

HIDDEN, DIM = 32, 8
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def _attention(group=None, **options):
    options |= {"qk_norm": True, "rope_scaling": YARN, "tp_group": group, "device": DEVICE}
    return tpnorm.ParallelAttention(HIDDEN, 4, 2, **options)


def _watched():
    return mock.patch.object(attention, "split_normed_heads", wraps=attention.split_normed_heads)


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"eps": 0.5}, False),
        ({"zero_centered": True}, False),
        ({"bias": True}, False),
        ({"elementwise_affine": False}, False),
        ({"round_before_weight": True}, False),
        ({"out_dtype": torch.float32}, False),
        ({"backend": "torch"}, False),
    ],
)
@pytest.mark.usefixtures("without_interpreter")
def test_a_replaced_norm_gives_what_its_call_gives(options, is_fused):
    layer, x, upstream = _attention(), randn(5, 2, HIDDEN), randn(5, 2, HIDDEN)
    layer.k_norm = tpnorm.RMSNorm(DIM, device=DEVICE, **options)
    randomise(layer)
    with _watched() as fused:
        got = run(layer, x, upstream)
    assert fused.called == is_fused

    layer.zero_grad()
    shapes = []
    layer.q_norm.register_forward_hook(lambda module, args, out: shapes.append(out.shape))
    for result, want in zip(got, run(layer, x, upstream), strict=True):
        assert_same(result, want)
    assert shapes == [(5, 2, 4, DIM)]


@needs_triton
def test_one_kernel_runs_each_way():
    with kernels_only() as launched:
        run(_attention(), randn(5, 2, HIDDEN), randn(5, 2, HIDDEN))
    assert launched == {"qk_norm_forward", "qk_norm_backward"}


@pytest.mark.usefixtures("without_interpreter")
def test_a_norm_whose_heads_the_core_ignores_gets_no_gradient():
    layer = _attention()
    layer.core = lambda q, k, v, **_: 2 * q
    layer(randn(5, 2, HIDDEN)).backward(randn(5, 2, HIDDEN))
    assert layer.q_norm.weight.grad is not None
    assert layer.k_norm.weight.grad is None


@pytest.mark.ranks(2)
def test_norms_that_do_not_fit_the_heads_are_refused():
    group = tp_group("group")
    for across, message in ((True, "must end in hidden_size=8"), (False, "this rank's 4 of")):
        layer = _attention(group, qk_norm_across_heads=across)
        options = {"shard_features": not across, "tp_group": group, "device": DEVICE}
        layer.q_norm, layer.k_norm = (tpnorm.RMSNorm(DIM, **options) for _ in range(2))
        with pytest.raises(ValueError, match=message):
            layer(randn(3, 2, HIDDEN))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_on_one_rank_changes_no_gradient(kind):
    whole, sharded = twins(_attention, tp_group(kind))
    if dist.get_rank() == 0:
        sharded.k_norm.register_forward_hook(lambda *_: None)
    x, upstream = randn(6, 2, HIDDEN), randn(6, 2, HIDDEN)
    with _watched() as fused:
        _, _, grads = run(sharded, own(x), own(upstream))
    assert fused.called == (dist.get_rank() == 1)
    assert_same(grads, run(whole, x, upstream)[2])


@pytest.mark.slow
@pytest.mark.usefixtures("without_interpreter")
def test_compiled_attention_is_fused_too():
    layer, x, upstream = _attention(), randn(5, 2, HIDDEN), randn(5, 2, HIDDEN)
    randomise(layer)
    want = run(layer, x, upstream)
    layer.zero_grad()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = run(layer, x, upstream, call=compiled)
    assert "tpnorm::join_normed_heads" in {event.name for event in profile.events()}
    for result, wanted in zip(got, want, strict=True):
        assert_same(result, wanted)
