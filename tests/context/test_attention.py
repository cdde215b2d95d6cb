"""Attention on a stripe gives the stripe of one process's attention."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tpnorm
from tests.context.grids import batch, grid
from tests.parity import DEVICE, assert_same, randn, recording, saved_bytes
from tpnorm.context.layout import spans_of_stripe
from tpnorm.context.sdpa import StripedSdpa, as_heads, as_tokens
from tpnorm.ops.attention.api import varlen_attention
from tpnorm.torch_internals import SdpaKernel


@pytest.mark.parametrize(
    ("kind", "causal", "window"),
    [("packed left", True, None), ("right", True, 5), ("packed right", False, None)],
)
def test_the_varlen_kernel_takes_a_stripe_of_queries(kind, causal, window):
    ranks, (_, tokens) = 3, batch(kind, rows=2, length=20)
    spans = tpnorm.TokenLayout(2, 20, causal=causal, sliding_window=window, **tokens).spans
    q, k, v = (randn(2, heads, 21, 16).requires_grad_() for heads in (2, 1, 1))
    upstream = F.pad(randn(2, 2, 20, 16), (0, 0, 0, 1))
    wide = [x[:, :, :20].double() for x in (q, k, v)]
    want = varlen_attention(*wide, spans, triton=False)

    stripes = [
        varlen_attention(q[:, :, rank::ranks], k, v, spans_of_stripe(spans, rank, ranks), True)
        for rank in range(ranks)
    ]
    got = torch.stack(stripes, 3).flatten(2, 3)
    assert_same(got[:, :, :20], want)
    grads = torch.autograd.grad(got, (q, k, v), upstream)
    wanted = torch.autograd.grad(want, (q, k, v), upstream[:, :, :20].double())
    assert_same(dict(enumerate(grads)), dict(enumerate(wanted)))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "backend", ["FLASH_ATTENTION", pytest.param("CUDNN_ATTENTION", marks=pytest.mark.gpu)]
)
def test_stripes_merge_on_the_kernels_of_sdpa(backend, causal):
    ranks, dtype = 3, torch.bfloat16 if DEVICE == "cuda" else torch.float32
    q, k, v, dout = (randn(2, heads, 3 * 67, 64, dtype=dtype) for heads in (4, 2, 2, 4))
    wide = [x.double().requires_grad_() for x in (q, k, v)]
    want = F.scaled_dot_product_attention(*wide, is_causal=causal, enable_gqa=True, scale=0.2)
    wanted = [want, *torch.autograd.grad(want, wide, dout.double())]

    def stripe(heads, rank):
        return as_tokens(heads[:, :, rank::ranks])

    with sdpa_kernel(getattr(SDPBackend, backend)):
        kernel = SdpaKernel.chosen_for(*(as_heads(stripe(x, 0)) for x in (q, k, v)), causal)
    assert kernel.name.startswith(backend.lower())
    out, dq, dk, dv = got = [torch.zeros_like(x) for x in wanted]
    for rank in range(ranks):
        pairs = torch.stack([torch.stack([stripe(k, r), stripe(v, r)]) for r in range(ranks)])
        sdpa = StripedSdpa(kernel, rank, causal, 0.2)
        own, lse = sdpa.forward(stripe(q, rank), pairs)
        own_dq = sdpa.backward(stripe(dout, rank), stripe(q, rank), pairs, own.to(dtype), lse)
        out[:, :, rank::ranks], dq[:, :, rank::ranks] = as_heads(own), as_heads(own_dq)
        for source, (key_term, value_term) in enumerate(pairs):
            dk[:, :, source::ranks] += as_heads(key_term)
            dv[:, :, source::ranks] += as_heads(value_term)
    bound = 1e-5 if dtype is torch.float32 else torch.finfo(dtype).eps
    assert_same(dict(enumerate(got)), dict(enumerate(wanted)), bound)


def _results(layer, x, upstream, tp, cp, **tokens):
    seq_dim, x = layer.seq_dim, x.clone().requires_grad_()
    where, length = {"seq_dim": seq_dim}, x.shape[seq_dim]
    own = tpnorm.scatter_context(x, cp, pad=True, **where)
    own = layer(tpnorm.scatter_sequence(own, tp, pad=True, **where), length=length, **tokens)
    stripe = tpnorm.gather_sequence(own, tp, grad="slice", **where)
    out = tpnorm.gather_context(stripe, cp, length=length, **where)
    out.backward(upstream)
    return {"out": out, "dx": x.grad, **tpnorm.full_grads(layer)}


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "tp_size"), [(3, 1), (4, 2)])
def test_a_layer_gives_the_results_of_one_process(world, tp_size):
    mesh = grid(tp=tp_size)
    for kind, length, options in [
        ("whole", 12, {}),
        ("whole", 1, {}),
        ("whole", 13, {"qk_norm": True, "seq_dim": 1, "out_bias": True}),
        ("whole", 12, {"causal": False}),
        ("whole", 13, {"causal": False}),
        ("packed left", 13, {"causal": False}),
        ("packed right", 11, {"sliding_window": 3}),
    ]:
        layers = []
        for groups in ({}, {"tp_group": mesh["tp"], "cp_group": mesh["cp"]}):
            torch.manual_seed(0)
            layers.append(tpnorm.ParallelAttention(32, 4, 2, device=DEVICE, **options, **groups))
        x, upstream = randn(2, *((3, length) if options.get("seq_dim") else (length, 3)), 32)
        _, tokens = batch(kind, length=length)
        want = _results(layers[0], x, upstream, None, None, **tokens)
        assert_same(_results(layers[1], x, upstream, mesh["tp"], mesh["cp"], **tokens), want)


@pytest.mark.ranks(2)
def test_only_keys_and_values_cross_and_only_a_stripe_is_saved():
    sizes = []
    for cp, length in ((None, 32), (dist.group.WORLD, 16)):
        torch.manual_seed(0)
        layer = tpnorm.ParallelAttention(64, 8, 1, device=DEVICE, cp_group=cp).requires_grad_(False)
        x = randn(length, 2, 64).requires_grad_()
        with recording() as events:
            with saved_bytes(layer) as saved:
                out = layer(x)
            out.sum().backward()
        sizes.append(sum(saved.values()))
    keys_and_values = 2 * 32 * 2 * 8 * 4
    sent = [event[:2] for event in events if event[0] != "product"]
    assert sent == [(k, keys_and_values) for k in ("allgather", "allgather", "reduce_scatter")]
    assert sizes[1] <= 0.55 * sizes[0]


@pytest.mark.ranks(2)
def test_what_would_miss_the_other_stripes_is_refused():
    world = dist.group.WORLD
    layer = tpnorm.ParallelAttention(16, 2, device=DEVICE, cp_group=world)
    with pytest.raises(ValueError, match="position_ids must have shape"):
        layer(randn(4, 1, 16), position_ids=torch.arange(4, device=DEVICE))
    layer.core = lambda q, k, v, **_: q
    with pytest.raises(ValueError, match="core cannot be replaced"):
        layer(randn(4, 1, 16))
    with pytest.raises(TypeError, match="Sublayer mixes tokens"):
        tpnorm.context_parallel(tpnorm.Sublayer(), world)
    with pytest.raises(ValueError, match="share both tp_group and cp_group"):
        tpnorm.ParallelAttention(16, 2, device=DEVICE, tp_group=world, cp_group=world)
    with pytest.raises(TypeError, match="cp_group must be None, or a ProcessGroup"):
        tpnorm.ParallelAttention(16, 2, cp_group=2)
    with pytest.raises(ValueError, match="not divisible by the 2 ranks of cp_group"):
        tpnorm.scatter_context(randn(5, 2), world)
