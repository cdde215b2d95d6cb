"""Coalescing changes nothing but the number of all-reduces, and its state ends with the forward."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tpnorm
from tests.blocks import HIDDEN, Stack
from tests.parity import (
    DEVICE,
    KINDS,
    assert_parity,
    assert_same,
    count,
    grid,
    own,
    randn,
    randomise,
    recording,
    run,
    tp_group,
    twins,
)


def _interrupt(module, at, *args):
    def press_control_c(*_):
        raise KeyboardInterrupt

    with at.register_forward_pre_hook(press_control_c), pytest.raises(KeyboardInterrupt) as kept:
        module(*args)
    return kept  # a notebook keeps the traceback, and with it every frame


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_after_control_c_a_model_trains_on_with_its_new_weights(kind):
    def build(group):
        return Stack(group, dropout_p=0.0, dtype=torch.bfloat16)

    model, reference = build(tp_group(kind)), build(tp_group(kind))
    tpnorm.coalesce_grad_reduce(model)
    x, upstream = randn(2, 4, 2, HIDDEN, dtype=torch.bfloat16)
    parameters = list(model.parameters())
    _traceback = _interrupt(model, model.blocks[1].adapter, x)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))

    tpnorm.load_full_state_dict(reference, randomise(model))
    with recording() as events:
        got = run(model, x, upstream)
    assert count(events, "allreduce") == 1
    for ours, theirs in zip(got, run(reference, x, upstream), strict=True):
        assert_same(ours, theirs, 0)


@pytest.mark.ranks(2)
def test_after_control_c_a_replicated_module_has_its_parameters():
    whole, sharded = twins(
        lambda g: tpnorm.replicate(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE), g),
        tp_group("group"),
    )
    sharded = copy.deepcopy(sharded)
    _traceback = _interrupt(sharded, sharded[1], randn(2, 4))
    assert [type(p) for p in sharded.parameters()] == [nn.Parameter] * 2
    assert_parity(whole, sharded, randn(6, 4))


@pytest.mark.ranks(2)
def test_an_interrupted_backward_leaves_nothing_for_the_next():
    whole, sharded = twins(lambda g: Stack(g, True if g else None, 0.0), tp_group("group"))
    tpnorm.coalesce_grad_reduce(sharded)
    x, upstream = randn(2, 8, 2, HIDDEN)
    out = sharded(own(x).requires_grad_())

    def fail(*_):
        raise ZeroDivisionError

    with sharded.blocks[0].register_forward_pre_hook(fail), pytest.raises(ZeroDivisionError):
        out.backward(own(upstream), retain_graph=True)
    sharded.zero_grad()
    out.backward(own(upstream))
    assert_same(tpnorm.full_grads(sharded), run(whole, x, upstream)[2])


class _ChangesItsNorm(nn.Module):
    def __init__(self, group, how):
        super().__init__()
        self.how = how
        self.norm = tpnorm.RMSNorm(4, tp_group=group, device=DEVICE, dtype=torch.bfloat16)

    def forward(self, x, weight):
        if self.how == "functional_call":
            return torch.func.functional_call(self.norm, {"weight": weight}, (x,))
        if self.how == "data":
            self.norm.weight.data = weight.detach()
        else:
            self.norm.weight.detach().copy_(weight.detach())
        return self.norm(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["functional_call", "data", "in place"])
def test_a_weight_that_changes_inside_the_scope_counts(how):
    model = _ChangesItsNorm(tp_group("group"), how)
    tpnorm.coalesce_grad_reduce(model)
    x, upstream = randn(2, 6, 4, dtype=torch.bfloat16)
    weight = randn(4, dtype=torch.bfloat16).requires_grad_()
    want = tpnorm.rms_norm(x, weight)
    (dweight,) = torch.autograd.grad(want, weight, upstream)
    got = model(own(x), weight)
    got.backward(own(upstream))
    assert_same(got, own(want), 0)
    assert_same((weight if how == "functional_call" else model.norm.weight).grad, dweight, 1e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_selective_checkpointing(kind, dtype):
    model, reference = (Stack(tp_group(kind), dtype=dtype) for _ in range(2))
    tpnorm.load_full_state_dict(reference, randomise(model))
    tpnorm.coalesce_grad_reduce(model)
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    x, upstream = randn(2, 4, 2, HIDDEN, dtype=dtype)
    for got, want in zip(run(model, x, upstream), run(reference, x, upstream), strict=True):
        assert_same(got, want)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_forward(reentrant):
    torch.compiler.reset()
    whole, sharded = twins(lambda g: Stack(g, dropout_p=0.0), tp_group("group"))
    tpnorm.coalesce_grad_reduce(sharded)
    block = sharded.blocks[1]
    compiled = torch.compile(block.forward, fullgraph=True, backend="aot_eager")
    block.forward = partial(checkpoint, compiled, use_reentrant=reentrant)
    assert_parity(whole, sharded, randn(8, 2, HIDDEN))


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_compiled_forward_has_one_all_reduce_for_its_norms():
    torch.compiler.reset()
    whole, sharded = twins(lambda g: Stack(g, dropout_p=0.0), tp_group("group"))
    tpnorm.coalesce_grad_reduce(sharded)
    block = sharded.blocks[1]
    block.forward = tpnorm.compile_forward(block, backend="aot_eager")
    assert_parity(whole, sharded, randn(8, 2, HIDDEN))
    out = sharded(randn(4, 2, HIDDEN))
    with recording() as events:
        out.backward(torch.randn_like(out))
    assert count(events, "_c10d_functional::all_reduce") == 1  # in the graph
    assert count(events, "allreduce") == 1  # for the rest


class _Nested(nn.Module):
    def __init__(self, group, depth):
        super().__init__()
        self.depth = depth
        self.inner = tpnorm.LayerNorm(4, tp_group=group, device=DEVICE)
        self.adopted = tpnorm.replicate(nn.Linear(4, 4, device=DEVICE), group)
        self.last = tpnorm.RMSNorm(4, tp_group=group, device=DEVICE)

    def forward(self, x):
        def call(x):
            return self.adopted(self.inner(x))

        for _ in range(self.depth):
            call = partial(checkpoint, call, use_reentrant=True)
        return self.last(call(x))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("depth", [2, 3])
def test_ddp_around_nested_reentrant_checkpoints(depth):
    whole, sharded = twins(lambda g: _Nested(g, depth if g else 0), tp_group("group", dp=2))
    tpnorm.coalesce_grad_reduce(sharded)
    wrapped = DistributedDataParallel(sharded, process_group=grid(2).get_group("dp"))
    for x, upstream in randn(2, 2, 8, 4):  # the gradients add up
        want = run(whole, x, upstream / 2)[2]
        assert_same(run(wrapped, own(x), own(upstream))[2], want)


@pytest.mark.ranks(2)
def test_a_layer_that_no_rank_uses_gets_no_gradient():
    model = _Nested(tp_group("group"), 0)
    model.spare = tpnorm.RMSNorm(4, tp_group=tp_group("group"), device=DEVICE)
    tpnorm.coalesce_grad_reduce(model)
    model(randn(2, 4)).backward(torch.full((2, 4), -0.0, device=DEVICE))
    assert model.spare.weight.grad is None
    assert not model.last.weight.grad.any()  # used, and its gradient is zero
