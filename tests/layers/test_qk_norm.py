"""Attention fuses its QK norms only where nobody could tell that it has not called them."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpnorm
from tests.parity import DEVICE, KINDS, assert_same, own, randn, randomise, run, tp_group, twins
from tpnorm.layers import attention

HIDDEN, DIM = 32, 8


def _attention(group=None):
    return tpnorm.ParallelAttention(HIDDEN, 4, 2, qk_norm=True, tp_group=group, device=DEVICE)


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
