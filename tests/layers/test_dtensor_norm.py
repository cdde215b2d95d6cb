"""The norm modules on DTensor activations, against one process and torch's own plan."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.multiprocessing.reductions import StorageWeakRef

import tpnorm
from tests.parity import (
    DEVICE,
    assert_replicated,
    assert_same,
    count,
    grid,
    randn,
    randomise,
    recording,
    tp_group,
)
from tpnorm.compat.transformers import LlamaRMSNorm

WIDTH = 12
BUILDS = ["mesh", "style"]


def _spread(x, placement):
    spread = distribute_tensor(x.detach(), tp_group("mesh"), [placement], src_data_rank=None)
    return spread.requires_grad_()


def _norm(how, kind, seq_dim=0, **options):
    """A norm on the mesh, or one without a group under torch's style, or else a plain one."""
    mesh = tp_group("mesh")
    group = mesh if how == "mesh" else None
    norm = kind(WIDTH, tp_group=group, seq_dim=seq_dim, device=DEVICE, **options)
    if how == "style":
        parallelize_module(norm, mesh, SequenceParallel(sequence_dim=seq_dim))
    return norm


def _check(norm, whole, shape, placement, operands=1, call=lambda module, *xs: module(*xs)):
    """Compares with one process, and returns the collectives of forward and of backward."""
    tpnorm.load_full_state_dict(norm, randomise(whole))
    inputs = [randn(*shape).requires_grad_() for _ in range(operands)]
    spread, upstream = [_spread(x, placement) for x in inputs], randn(operands, *shape)
    torch.manual_seed(1)
    want = call(whole, *inputs)
    torch.manual_seed(1 + dist.get_rank() * placement.is_replicate())
    with recording() as forward:
        got = call(norm, *spread)
    torch.manual_seed(2)
    want, got = ((out,) if operands == 1 else out for out in (want, got))
    torch.autograd.backward(want, list(upstream))
    upstream = [_spread(grad, placement).detach() for grad in upstream]
    with recording() as backward:
        torch.autograd.backward(got, upstream)
    got, want = [*got, *(x.grad for x in spread)], [*want, *(x.grad for x in inputs)]
    for ours, theirs in zip(got, want, strict=True):
        assert ours.placements == (placement,)
        assert_same(ours.full_tensor(), theirs)
    assert_same(tpnorm.full_grads(norm), tpnorm.full_grads(whole))
    for parameter in norm.parameters():
        assert parameter.grad.placements == (Replicate(),)
        assert_replicated(parameter.grad.to_local())
    return forward, backward


@pytest.mark.ranks(3)
@pytest.mark.parametrize("how", BUILDS)
@pytest.mark.parametrize("seq_dim", [0, 1])
@pytest.mark.parametrize("length", [6, 7, 2])  # equal shards, unequal ones, and an empty one
def test_shards_need_one_float32_all_reduce_and_no_gather(how, seq_dim, length):
    shape = (2, length, WIDTH) if seq_dim else (length, 2, WIDTH)
    for kind, operands, options in [
        (tpnorm.RMSNorm, 1, {}),
        (tpnorm.AddLayerNorm, 2, {"dropout_p": 0.3}),
        (tpnorm.ParallelAddNorm, 3, {"dropout_p": 0.3, "dropout1_p": 0.5}),
    ]:
        norm, whole = (_norm(h, kind, seq_dim, **options) for h in (how, None))
        forward, backward = _check(norm, whole, shape, Shard(seq_dim), operands)
        assert forward == []
        assert backward == [("allreduce", 4 * WIDTH * min(operands, 2), torch.float32)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("coalesce", [False, True])
def test_replicas_get_one_mask_and_sum_nothing(coalesce):
    norm, whole = (_norm(how, tpnorm.AddLayerNorm, dropout_p=0.3) for how in ("mesh", None))
    if coalesce:
        tpnorm.coalesce_grad_reduce(norm)
    forward, backward = _check(norm, whole, (5, 2, WIDTH), Replicate(), 2)
    assert [event[0] for event in forward] == ["c10d::broadcast_"] and backward == []


@pytest.mark.ranks(2)
def test_the_placement_overrides_the_options():
    norm, whole = (_norm(how, tpnorm.LayerNorm, sequence_parallel=False) for how in ("mesh", None))
    _check(norm, whole, (2, 3, 4, WIDTH), Shard(2))  # a per-head norm


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", BUILDS)
@pytest.mark.parametrize("computed", [False, True])
def test_x_bias_and_row_scale(how, computed):
    plain = [randn(WIDTH).requires_grad_(), randn(3, 1).requires_grad_()]
    spread = [_spread(t, Replicate()) for t in plain]

    def call(module, x, residual):
        bias, scale = spread if isinstance(x, DTensor) else plain
        return module(x, residual, x_bias=bias * 2 if computed else bias, row_scale=scale)

    norm, whole = (_norm(h, tpnorm.AddRMSNorm, 1) for h in (how, None))
    _check(norm, whole, (3, 5, WIDTH), Shard(1), 2, call)
    assert spread[0].grad.placements == (Replicate(),)
    for ours, theirs in zip(spread, plain, strict=True):
        assert_same(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", BUILDS)
def test_bfloat16_gradients_are_rounded_once(how):
    norm = _norm(how, tpnorm.LayerNorm, dtype=torch.bfloat16)
    x = randn(256, WIDTH, dtype=torch.bfloat16)
    upstream = torch.randint_like(x, -100, 100)  # so that float32 sums are exact
    norm(_spread(x, Shard(0))).backward(_spread(upstream, Shard(0)).detach())
    assert torch.equal(norm.bias.grad.to_local(), upstream.float().sum(0).bfloat16())


@pytest.mark.ranks(2)
@torch.no_grad()
def test_buffers():
    norm, (x, residual) = _norm("mesh", tpnorm.AddRMSNorm), randn(2, 5, WIDTH)
    stream = _spread(residual.clone(), Shard(0)).detach()
    norm(_spread(x, Shard(0)), stream, residual_out=stream)
    assert_same(stream.full_tensor(), x + residual)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", BUILDS)
@pytest.mark.slow
def test_compiles_whole(how):
    torch.compiler.reset()
    (x, residual), results = randn(2, 5, 2, WIDTH), []
    for build, place in [(how, lambda t: _spread(t, Shard(0))), (None, lambda t: t)]:
        norm = _norm(build, tpnorm.AddLayerNorm, dropout_p=0.3)
        torch.manual_seed(1)
        y, h = torch.compile(norm, fullgraph=True, backend="aot_eager")(place(x), place(residual))
        (y * h).backward(place(x).detach())
        results.append((y.full_tensor() if build else y, tpnorm.full_grads(norm)))
    _assert_steps_agree(*results)


class _TorchAddNorm(nn.LayerNorm):
    def forward(self, x, *, residual):
        h = x + residual
        return super().forward(h), h


class _Block(nn.Module):
    def __init__(self, ours, group=None, seq_dim=1):
        super().__init__()
        options = {"tp_group": group, "seq_dim": seq_dim} if ours else {}
        self.first = (tpnorm.RMSNorm if ours else nn.RMSNorm)(WIDTH, 1e-6, **options)
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.last = (tpnorm.AddLayerNorm if ours else _TorchAddNorm)(WIDTH, **options)
        self.to(DEVICE)

    def forward(self, x):
        return torch.mul(*self.last(self.down(self.up(self.first(x)).tanh()), residual=x))


def _planned(how, mesh, seq_dim=1):
    block = _Block(how != "torch", mesh if how == "mesh" else None, seq_dim)
    plan = {
        "up": ColwiseParallel(input_layouts=Shard(seq_dim)),
        "down": RowwiseParallel(output_layouts=Shard(seq_dim), use_local_output=False),
    }
    if how != "mesh":
        plan |= {name: SequenceParallel(sequence_dim=seq_dim) for name in ("first", "last")}
    return parallelize_module(block, mesh, plan)


def _step(block, x, upstream, mesh=None, seq_dim=1):
    """The output and gradients, and the numbers of all-gathers and of reduce-scatters."""
    if mesh is not None:
        x, upstream = (distribute_tensor(t, mesh, [Shard(seq_dim)]) for t in (x, upstream))
    x = x.detach().requires_grad_()
    with CommDebugMode() as mode:
        out = block(x)
        out.backward(upstream)
    counts = mode.get_comm_counts().items()
    moved = [sum(n for op, n in counts if kind in str(op)) for kind in ("gather", "scatter")]
    out, dx = (t if mesh is None else t.full_tensor() for t in (out, x.grad))
    return (out, dx, tpnorm.full_grads(block)), moved


def _assert_steps_agree(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs)


@pytest.mark.ranks(2, interpret=True)  # the kernels cannot read a collective that is still running
@pytest.mark.parametrize("how", BUILDS)
@pytest.mark.parametrize("seq_dim", [0, 1])
@pytest.mark.slow
def test_beside_torchs_parallel_linears(how, seq_dim):
    mesh, whole, (x, upstream) = tp_group("mesh"), _Block(False), randn(2, 4, 6, WIDTH)
    ours, torchs = copy.deepcopy(_planned(how, mesh, seq_dim)), _planned("torch", mesh, seq_dim)
    state = randomise(whole)
    for block in (ours, torchs):
        tpnorm.load_full_state_dict(block, state)
    got, moved = _step(ours, x, upstream, mesh, seq_dim)
    peer, peer_moved = _step(torchs, x, upstream, mesh, seq_dim)
    _assert_steps_agree(got, _step(whole, x, upstream)[0])
    _assert_steps_agree(got, peer)
    assert moved == peer_moved == [2, 2]

    ours.zero_grad()  # outside any dispatch mode, torch leaves its collectives running
    x, upstream = (_spread(t, Shard(seq_dim)) for t in (x, upstream))
    ours(x).backward(upstream.detach())
    assert_same(tpnorm.full_grads(ours), got[2])


@pytest.mark.ranks(2)
def test_norms_on_a_mesh_coalesce():
    block = _planned("mesh", tp_group("mesh"))
    tpnorm.coalesce_grad_reduce(block)
    out = block(_spread(randn(2, 4, WIDTH), Shard(1))).to_local()
    with recording() as events:
        out.sum().backward()
    assert count(events, "allreduce") == 1


@pytest.mark.ranks(4)
@pytest.mark.parametrize("how", BUILDS)
def test_under_fsdp(how):
    mesh, whole, (x, upstream) = grid(2)["tp"], _Block(False), randn(2, 2, 4, WIDTH)
    block = fully_shard(_planned(how, mesh), mesh=grid(2)["dp"])
    tpnorm.load_full_state_dict(block, randomise(whole))
    _assert_steps_agree(_step(block, x, upstream, mesh)[0], _step(whole, x, upstream)[0])


@pytest.mark.ranks(2)
def test_bad_placements():
    norm, x = _norm("mesh", tpnorm.AddRMSNorm, dropout_p=0.1), randn(4, 2, WIDTH)
    shard, partial = _spread(x, Shard(0)), DTensor.from_local(x, tp_group("mesh"), [Partial()])
    for arguments, message in [
        ([partial], "x must be Replicate, or a Shard .* got Partial"),
        ([_spread(x, Shard(2))], "whole rows"),
        ([_spread(x, Shard(1))], "seq_dim=1"),
        ([_spread(x[..., :4], Shard(0))], "hidden_size=12"),
        ([shard, _spread(x, Replicate())], "residual must be Shard"),
        ([shard, _spread(x[:3], Shard(0))], "residual must have shape"),
        ([distribute_tensor(x, grid(), [Replicate(), Shard(0)])], "1-D mesh"),
        ([distribute_tensor(x, grid()["dp"], [Shard(0)])], "mesh of the norm's tp_group"),
    ]:
        with pytest.raises(ValueError, match=message):
            norm(*arguments)
    with pytest.raises(ValueError, match="x_bias must be Replicate"):
        norm(shard, x_bias=_spread(x[0, 0], Shard(0)))
    with pytest.raises(TypeError, match="residual must be a plain tensor"):
        norm(x, shard)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", BUILDS)
def test_changing_what_backward_needs_is_an_error(how):
    plain, adding = _norm(how, tpnorm.RMSNorm), _norm(how, tpnorm.AddRMSNorm)
    x = _spread(randn(4, WIDTH), Shard(0))
    stream = x * 1
    for y, changed in [(plain(stream), stream), adding(x, x)]:
        changed += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward(x.detach())

    y, h = adding(stream, x)  # neither y nor the branch is kept
    (want,) = torch.autograd.grad([y * 2, h], x, [x.detach()] * 2, retain_graph=True)
    stream += 1
    (got,) = torch.autograd.grad([y.mul_(2), h], x, [x.detach()] * 2)
    assert_same(got.full_tensor(), want.full_tensor())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
def test_the_drop_in_for_transformers(placement):
    norm, whole = LlamaRMSNorm(WIDTH).to(DEVICE), nn.RMSNorm(WIDTH, 1e-6, device=DEVICE)
    distribute_module(norm, tp_group("mesh"))
    forward, backward = _check(norm, whole, (5, 2, WIDTH), placement)
    assert forward == [] and count(backward, "allreduce") == placement.is_shard()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("used", [0, 1, 2])
@pytest.mark.parametrize("offload", [False, True])
def test_outputs_may_be_unused_and_activations_offloaded(used, offload):
    x, upstream, grads = *randn(2, 5, WIDTH), []
    for how, place in [("mesh", lambda t: _spread(t, Shard(0))), (None, torch.Tensor.detach)]:
        leaf = place(x).requires_grad_()
        with torch.autograd.graph.save_on_cpu(pin_memory=True) if offload else nullcontext():
            out = _norm(how, tpnorm.ParallelAddNorm)(leaf, leaf, leaf)[used]
        out.backward(place(upstream).detach())
        grads.append(leaf.grad)
    assert_same(grads[0].full_tensor(), grads[1])


@pytest.mark.ranks(2)
def test_backward_frees_the_residual():
    x = _spread(randn(4, WIDTH), Shard(0))
    y, h = _norm("mesh", tpnorm.AddRMSNorm)(x, x)
    memory = StorageWeakRef(h._local_tensor.untyped_storage())
    del h
    assert not memory.expired()
    y.backward(x.detach())
    assert memory.expired()
