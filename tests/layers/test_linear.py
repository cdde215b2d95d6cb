"""The linear layers and the MLP, against float64 torch."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tpnorm
from tests.parity import (
    DEVICE,
    assert_same,
    grid,
    own,
    randn,
    randomise,
    recording,
    run,
    tp_group,
    twins,
)
from tests.reference import assert_matches

GROUPS = [(1, "none"), (2, "group"), (3, "mesh")]


def _options(kind, **more):
    return {"tp_group": tp_group(kind), "device": DEVICE, **more}


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), GROUPS)
@pytest.mark.parametrize("parts", [1, 2, (24, 6, 6)])
def test_column(world, kind, parts):
    sizes = parts if isinstance(parts, tuple) else 36 // parts
    for split, gather in [(True, False), (True, True), (False, False), (False, True)]:
        options = _options(kind, sequence_parallel=split, parts=parts, gather_output=gather)
        assert_matches(
            tpnorm.ColumnParallelLinear(10, 36, **options),
            lambda x, p: F.linear(x, p["weight"], p["bias"]),
            randn(6, 2, 10),
            own if split else None,
            None if gather else lambda y: torch.cat([own(t, -1) for t in y.split(sizes, -1)], -1),
        )


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), GROUPS)
@pytest.mark.parametrize("split", [True, False])
def test_row(world, kind, split):
    assert_matches(
        tpnorm.RowParallelLinear(12, 10, **_options(kind, sequence_parallel=split)),
        lambda x, p: F.linear(x, p["weight"], p["bias"]),
        randn(6, 12),
        lambda x: own(x, -1),
        own if split else None,
    )


@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), GROUPS)
@pytest.mark.parametrize(("activation", "clamp"), [("silu", None), ("gelu", 0.7)])
def test_mlp(world, kind, activation, clamp):
    def reference(x, p):
        gate, up = F.linear(x, p["gate_up.weight"], p["gate_up.bias"]).chunk(2, -1)
        if clamp:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        return F.linear(getattr(F, activation)(gate) * up, p["down.weight"], p["down.bias"])

    mlp = tpnorm.SwiGLUMLP(10, 18, bias=True, activation=activation, clamp=clamp, **_options(kind))
    assert_matches(mlp, reference, randn(6, 2, 10), own, own)


@pytest.mark.ranks(2)
def test_outputs_can_be_changed_in_place_and_may_be_empty():
    column = tpnorm.ColumnParallelLinear(4, 4, **_options("group"))
    row = tpnorm.RowParallelLinear(4, 4, **_options("group"))
    for rows in (2, 0):
        out = row(column(randn(rows, 3, 4)).relu_()).mul_(2)
        out.sum().backward()
        assert out.shape == (rows, 3, 4)
    assert torch.equal(row.bias.grad, torch.full_like(row.bias, 24))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["group", "mesh"])
def test_autocast_gives_the_numbers_of_bfloat16_weights(kind):
    master = tpnorm.SwiGLUMLP(16, 16, **_options(kind))
    narrow = tpnorm.SwiGLUMLP(16, 16, dtype=torch.bfloat16, **_options(kind))
    tpnorm.load_full_state_dict(narrow, randomise(master))
    x, upstream = randn(2, 4, 16)
    want = run(narrow, x.bfloat16(), upstream.bfloat16())
    got = run(master, x, upstream.bfloat16(), call=torch.autocast(DEVICE, torch.bfloat16)(master))
    assert got[0].dtype is torch.bfloat16 and got[2]["down.weight"].dtype is torch.float32
    for a, b in zip(got, want, strict=True):
        assert_same(a, b, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_grad(dtype):
    options = _options("group", dtype=dtype, parts=2, main_grad=True)
    layer = tpnorm.ColumnParallelLinear(8, 12, False, **options)
    batches = randn(2, 4, 8, dtype=dtype)
    upstreams = randn(2, 4, 2, 6, dtype=dtype)
    with pytest.raises(ValueError, match=r"needs weight\.main_grad"):
        layer(own(batches[0]))
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    for x, upstream in zip(batches, upstreams, strict=True):
        grads = run(layer, own(x), own(upstream, 2).flatten(1))[2]
    assert layer.weight.grad is None
    assert_same(grads["weight"], upstreams.double().view(8, 12).t() @ batches.double().view(8, 8))

    layer.weight.sum().backward()  # a use outside the layer
    assert_same(tpnorm.full_grads(layer)["weight"], grads["weight"] + 1)

    layer.weight.grad_added_to_main_grad = False
    layer(own(batches[0])).sum().backward()
    assert layer.weight.grad_added_to_main_grad and layer.weight.grad is not None

    layer.weight.grad, layer.weight.zero_out_wgrad = None, True
    out = layer(own(batches[0]))
    with mock.patch.object(torch, "empty_like", partial(torch.full_like, fill_value=torch.nan)):
        out.sum().backward()
    assert not layer.weight.grad.any()


@pytest.mark.ranks(2)
def test_main_grad_is_refused_under_data_parallelism():
    for wrap in (DistributedDataParallel, lambda m: fully_shard(m, mesh=grid(2)["dp"])):
        mlp = wrap(tpnorm.SwiGLUMLP(8, 8, main_grad=True, device=DEVICE))
        with pytest.raises(ValueError, match="DDP or FSDP2"):
            mlp(randn(2, 8))


@pytest.mark.gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("seq_dim", "backend"), [(0, None), (1, None), (0, "undefined")])
def test_overlap(seq_dim, backend):
    """A bare `init_process_group()` gives a group whose backend is "undefined"."""
    group = tp_group("group") if backend is None else torch.distributed.new_group(backend=backend)

    def build(group):
        options = {"tp_group": group, "seq_dim": seq_dim, "device": DEVICE}
        return tpnorm.SwiGLUMLP(64, 128, bias=True, overlap=group is not None, **options)

    whole, sharded = twins(build, group)
    x, upstream = randn(2, 16, 16, 64)
    with recording() as events:
        sharded(own(x, seq_dim))
    assert not [event for event in events if event[0] in ("allgather", "reduce_scatter")]
    want, got = run(whole, x, upstream), run(sharded, own(x, seq_dim), own(upstream, seq_dim))
    assert_same(got[0], own(want[0], seq_dim))
    assert_same(got[1], own(want[1], seq_dim))
    assert_same(got[2], want[2])


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_overlap_compiled_and_in_a_graph():
    def build(group):
        return tpnorm.SwiGLUMLP(64, 128, overlap=group is not None, tp_group=group, device=DEVICE)

    torch.compiler.reset()
    whole, sharded = twins(build, dist.new_group())
    forward = torch.compile(sharded, fullgraph=True, dynamic=False, backend="aot_eager")
    step = tpnorm.graph_step(lambda x, upstream: forward(x).backward(upstream))
    for length in (16, 64, 16):  # the second needs more symmetric memory than the first's graph has
        x, upstream = randn(2, length, 4, 64)
        whole(x).backward(upstream)
        step(own(x).contiguous(), own(upstream).contiguous())
    assert step.graph_count == 2
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


def test_overlap_is_refused_where_it_cannot_run():
    with pytest.raises(ValueError, match="overlap=True needs sequence_parallel"):
        tpnorm.SwiGLUMLP(8, 8, overlap=True, sequence_parallel=False)
    with pytest.raises(ValueError, match=r"overlap=True needs.* GPU"):
        tpnorm.SwiGLUMLP(8, 8, overlap=True, device="cpu")(torch.ones(2, 8))


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_before_any_collective():
    options, mesh = _options("group"), tp_group("mesh")
    column, row = tpnorm.ColumnParallelLinear, tpnorm.RowParallelLinear
    cases = [
        (lambda: column(4, 5, **options), ValueError, "out_features=5"),
        (lambda: column(4, 6, parts=2, **options), ValueError, "parts=3"),
        (lambda: column(4, 6, parts=4, **options), ValueError, "parts=4"),
        (lambda: column(4, 6, parts=(2, 2), **options), ValueError, "parts"),
        (lambda: column(4.0, 6, **options), TypeError, "in_features"),
        (lambda: column(4, 6, dtype=torch.int8, **options), TypeError, "dtype"),
        (lambda: column(4, 6, dist.group.WORLD), TypeError, "bias must be True or False"),
        (lambda: row(4, 6, sequence_parallel="no"), TypeError, "sequence_parallel must be"),
        (lambda: tpnorm.RMSNorm(4, reduce_grad=dist.group.WORLD), TypeError, "reduce_grad must"),
        (lambda: row(4, 6, group=None), TypeError, "RowParallelLinear has no option 'group'"),
        (lambda: tpnorm.AddRMSNorm(4, p=0.1), TypeError, "AddRMSNorm has no option 'p'"),
        (lambda: tpnorm.PreNorm(tpnorm.AddRMSNorm(4), column(6, 4)), ValueError, "hidden_size"),
        (
            lambda: tpnorm.PreNorm(tpnorm.AddRMSNorm(4, tp_group=mesh), column(4, 4, **options)),
            ValueError,
            "kind of tp_group",
        ),
        (lambda: row(5, 4, **options), ValueError, "in_features=5"),
        (lambda: row(4, 4, seq_dim=2, **options), ValueError, "seq_dim"),
        (lambda: tpnorm.SwiGLUMLP(4, 0, **options), ValueError, "ffn_size"),
        (lambda: tpnorm.SwiGLUMLP(4, 8, activation="relu"), ValueError, "activation"),
        (lambda: column(4, 4, **options)(randn(2, 5)), ValueError, "x must end in 4"),
        (lambda: column(4, 4, **options)(randn(4)), ValueError, "x of shape"),
        (lambda: column(4, 4, **options)(randn(2, 4).half()), TypeError, "x is torch.float16"),
        (lambda: column(4, 4, **options)(randn(2, 4).to("meta")), ValueError, "x is on meta"),
        (lambda: row(4, 4, **options)(randn(2, 4)), ValueError, "x must end in 2"),
        (lambda: row(4, 4, **options)(randn(3, 2)), ValueError, "x has sequence length 3"),
        (
            lambda: tpnorm.AddRMSNorm(4, dropout_p=0.5, sequence_parallel=False, **options)(
                randn(2, 4), randn(3, 4)
            ),
            ValueError,
            "residual",
        ),
    ]
    for call, error, message in cases if dist.get_rank() else ():  # one rank alone would hang
        with pytest.raises(error, match=message):
            call()
