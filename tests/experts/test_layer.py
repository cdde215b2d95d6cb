"""`MixtureOfExperts` against float64 torch and against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker

import tpnorm
from tests.experts.reference import FFN, HIDDEN, balancing_loss, build, float64_leaves, mixture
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

EVERYTHING = {"bias": True, "clamp": 1.5, "shared_ffn_size": 7, "shared_gate": True}
OPTIONS = {
    "plain": {},
    "everything": EVERYTHING,
    "sigmoid": {"scores": "sigmoid", "shared_ffn_size": 12, "bias": True, "activation": "gelu"},
    "batch first": {"normalize": False, "seq_dim": 1, "experts": 4},
    "a rank with no expert": {"experts": 1, "top_k": 1, "normalize": False, "bias": True},
    "whole tokens": {"sequence_parallel": False, **EVERYTHING},
}


def assert_matches_float64(layer, split=True, experts=None):
    seq_dim = layer.seq_dim
    cut = functools.partial(own, dim=seq_dim) if split and layer.sequence_parallel else lambda t: t
    torch.manual_seed(1)
    shape = (3, 12, HIDDEN) if seq_dim else (12, 3, HIDDEN)
    x, upstream, weights = randn(*shape), randn(*shape), float64_leaves(layer)
    wide = x.double().requires_grad_()
    want, _ = mixture(layer, weights, wide, experts)
    want.backward(upstream.double())
    mine = cut(x).clone().requires_grad_()
    got = layer(mine, experts=experts)
    got.backward(cut(upstream))
    assert_same({"out": got, "dx": mine.grad}, {"out": cut(want), "dx": cut(wide.grad)})
    assert_same(tpnorm.full_grads(layer), {name: t.grad for name, t in weights.items()})


@pytest.mark.parametrize("name", ["plain", "everything"])
def test_one_process_on_the_kernels(name):
    assert_matches_float64(build(**OPTIONS[name] | {"experts": 3}), split=False)


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_experts_on_any_group(world, kind):
    for options in OPTIONS.values():
        assert_matches_float64(build(tp_group(kind), **options))


@pytest.mark.ranks(2)
def test_initial_weights_are_those_of_one_process():
    states = []
    for group in (None, tp_group("group"), tp_group("mesh")):
        torch.manual_seed(0)
        layer = tpnorm.MixtureOfExperts(HIDDEN, FFN, 5, 2, tp_group=group, device=DEVICE)
        states.append(tpnorm.full_state_dict(layer))
    shapes = {name: tuple(tensor.shape) for name, tensor in states[0].items()}
    assert shapes == {
        "router.weight": (5, HIDDEN),
        "gate_up.weight": (5, 2 * FFN, HIDDEN),
        "down.weight": (5, HIDDEN, FFN),
    }
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_no_token_is_dropped_when_all_choose_one_ranks_experts():
    layer = build(tp_group("group"), experts=4)
    x, upstream, weights = randn(900, HIDDEN), randn(900, HIDDEN), float64_leaves(layer)
    experts = torch.tensor([3, 2], device=DEVICE).expand(900, 2)
    want, _ = mixture(layer, weights, x.double(), experts)
    want.backward(upstream.double())
    got = layer(own(x), experts=experts)
    got.backward(own(upstream))
    grads = tpnorm.full_grads(layer)
    assert_same({"": got, **grads}, {"": own(want), **{n: t.grad for n, t in weights.items()}})
    assert not grads["gate_up.weight"][:2].any() and not grads["down.weight"][:2].any()


def step(blocks, run, x, upstream, mask, experts=None, split=True):
    """The output, the balancing loss and all gradients of `run(x, **keywords)`."""
    cut = own if split else lambda t: t
    x = cut(x).clone().requires_grad_()
    blocks.zero_grad()
    with tpnorm.record_routing(blocks) as routing:
        out, h = run(x, attention_mask=mask, **({} if experts is None else {"experts": experts}))
    loss = routing.balancing_loss()
    by_sequence = routing.balancing_loss(per_sequence=True)
    scales = torch.arange(len(by_sequence), device=DEVICE)
    (((out + h) * cut(upstream)).sum() + 3 * loss + (by_sequence * scales).sum()).backward()
    return {
        "out": (out + h).detach() if split else own(out + h).detach(),
        "dx": x.grad if split else own(x.grad),
        "loss": loss.detach(),
        "by sequence": by_sequence.detach(),
        "loads": routing.tokens_per_expert().float(),
        "chosen": torch.stack(routing.chosen_experts()).float(),
        **tpnorm.full_grads(blocks),
    }


def in_a_row(blocks):
    def run(x, residual=None, **options):
        for block in blocks:
            x, residual = block(x, residual, **options)
        return x, residual

    return run


def two_blocks(group, **options):
    first = build(group, norm=True, **EVERYTHING | options)
    return torch.nn.Sequential(first, build(group, norm=True, **options))


def batch_of(batch, length=12):
    torch.manual_seed(2)
    mask = (torch.arange(length) < length - 2 - torch.arange(batch)[:, None]).to(DEVICE)
    return randn(length, batch, HIDDEN), randn(length, batch, HIDDEN), mask


def test_the_balancing_loss_is_over_the_real_tokens_of_all_layers(without_interpreter):
    layers = torch.nn.ModuleList([build(), build(normalize=False)])
    x, _, mask = batch_of(3)
    with tpnorm.record_routing(layers) as outer, tpnorm.record_routing(layers) as routing:
        layers[1](layers[0](x, attention_mask=mask), attention_mask=mask)
    weights = [float64_leaves(layer) for layer in layers]
    out, first = mixture(layers[0], weights[0], x.double())
    logits = torch.stack([first, mixture(layers[1], weights[1], out)[1]]).unflatten(1, (12, 3))
    real = mask.t().expand(2, -1, -1)
    want = balancing_loss(logits, 2, real)
    each = torch.stack([balancing_loss(logits[:, :, i], 2, real[:, :, i]) for i in range(3)])
    assert_same(routing.balancing_loss(per_sequence=True), each)
    assert_same(outer.balancing_loss(), want)
    assert routing.tokens_per_expert().sum(1).tolist() == [2 * mask.sum()] * 2
    routing.balancing_loss().backward()  # with no other loss
    want.backward()
    for layer, leaves in zip(layers, weights, strict=True):
        assert_same(layer.router.weight.grad, leaves["router.weight"].grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("replays", [False, True])
def test_checkpoints_and_interleaving(kind, batch, replays):
    tensors = batch_of(batch)
    experts = torch.randint(5, (12, batch, 2)).to(DEVICE) if replays else None
    whole = two_blocks(None)
    want = step(whole, in_a_row(whole), *tensors, experts, split=False)
    blocks = two_blocks(tp_group(kind))
    stack = tpnorm.Interleaved(*blocks)
    checkpointed = functools.partial(checkpoint, in_a_row(blocks), use_reentrant=False)
    for run in (in_a_row(blocks), checkpointed, stack):
        assert_same(step(blocks, run, *tensors, experts), want)
    tpnorm.checkpoint_layers(stack)
    assert_same(step(blocks, stack, *tensors, experts), want)
    tpnorm.checkpoint_layers(blocks)
    assert_same(step(blocks, in_a_row(blocks), *tensors, experts), want)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_compiled(kind):
    one = slice(0, 1) if kind == "group" else slice(1, 2)  # with every option, or with none
    tensors, whole, blocks = batch_of(3), two_blocks(None)[one], two_blocks(tp_group(kind))[one]
    want = step(whole, in_a_row(whole), *tensors, split=False)
    options = {"backend": "inductor" if DEVICE == "cuda" else "aot_eager"}
    torch.compiler.reset()
    if kind == "group":
        run = torch.compile(in_a_row(blocks), dynamic=True, fullgraph=True, **options)
    else:  # backward runs the compiled code again, when the recording is over
        for block in blocks:
            block.forward = tpnorm.compile_forward(block, **options)
        tpnorm.checkpoint_layers(blocks)
        run = in_a_row(blocks)
    assert_same(step(blocks, run, *tensors), want)
    blocks.zero_grad()
    copy.deepcopy(blocks)  # it must leave out the last call's routing, which has a graph


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("experts", [1, 3, 8])
def test_fsdp2(kind, experts):
    options = {"experts": experts, "top_k": 1, "normalize": False, "norm": True, **EVERYTHING}
    whole, block = build(**options), build(tp_group(kind, dp=2), **options)
    fully_shard(block, mesh=grid(2)["dp"], reshard_after_forward=True)
    x, upstream = randn(2, 6, 3, HIDDEN), randn(2, 6, 3, HIDDEN)
    for replica in range(2):
        whole(x[replica])[0].backward(upstream[replica] / 2)
    replica, rank = grid(2).get_coordinate()
    block(x[replica].chunk(2)[rank])[0].backward(upstream[replica].chunk(2)[rank])
    assert_same(tpnorm.full_grads(block), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
def test_fsdp2_refuses_a_backward_of_the_balancing_loss_alone():
    layer = fully_shard(build(), mesh=grid(2)["dp"])
    with tpnorm.record_routing(layer) as routing:
        layer(randn(4, HIDDEN))
    with pytest.raises(RuntimeError, match="call backward once"):
        routing.balancing_loss().backward()


@pytest.mark.ranks(2)
def test_hooks_on_all_modules_change_nothing():
    tensors, blocks = batch_of(2), two_blocks(tp_group("group"))
    want = step(blocks, in_a_row(blocks), *tensors)
    with ModuleTracker():  # as in torch's FLOP counter and memory tracker
        assert_same(step(blocks, in_a_row(blocks), *tensors), want)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("interleaves", [False, True])
def test_main_grad_adds_up_in_float32(interleaves):
    tensors, group = batch_of(2), tp_group("group")
    plain, blocks = two_blocks(group), two_blocks(group, main_grad=True)
    step(plain, in_a_row(plain), *tensors)
    is_sharded = lambda name: name.endswith(("gate_up.weight", "down.weight"))  # noqa: E731
    for name, parameter in blocks.named_parameters():
        if is_sharded(name):
            parameter.main_grad = torch.ones_like(parameter)
    step(blocks, tpnorm.Interleaved(*blocks) if interleaves else in_a_row(blocks), *tensors)
    got = {n: p.main_grad - 1 if is_sharded(n) else p.grad for n, p in blocks.named_parameters()}
    assert_same(got, {name: parameter.grad for name, parameter in plain.named_parameters()})
    assert blocks[0].sublayer.down.weight.grad is None


@pytest.mark.ranks(2)
def test_it_costs_the_collectives_of_a_dense_mlp_and_saves_no_gathered_tokens():
    group, x = tp_group("group"), randn(512, 2, HIDDEN).requires_grad_()
    block = build(group, experts=8, norm=True, shared_ffn_size=8)
    block(x)  # the first call compares the weights
    with recording() as events, saved_bytes(block) as saved:
        block(x)[0].sum().backward()
    assert (count(events, "allgather"), count(events, "reduce_scatter")) == (3, 2)
    tokens, rows = 2048, (2048 * 5 // 4 + 4 * 127) // 128 * 128
    routing = tokens * (8 + 3 * 2) + 3 * (2 * tokens + 4 * 128)
    elements = 1024 * (HIDDEN + 1) + rows * 2 * FFN + tokens * 8 + routing + 100
    assert sum(saved.values()) <= 4 * elements


@pytest.mark.ranks(2)
def test_frozen_experts_skip_their_wgrads():
    from tpnorm.ops.experts import steps

    layer, x = build(tp_group("group")), randn(6, 2, HIDDEN)
    grads = []
    for frozen in (False, True):
        layer.zero_grad()
        for child in layer.linears():
            child.requires_grad_(not frozen)
        mine = x.clone().requires_grad_()
        with pytest.MonkeyPatch.context() as patch:
            if frozen:
                patch.delattr(steps, "wgrad")
            layer(mine).square().sum().backward()
        grads.append({"x": mine.grad, "router": layer.router.weight.grad})
    assert_same(*grads)


def test_under_autocast_the_router_keeps_its_float32_weight(without_interpreter):
    layer = build(experts=2, top_k=1, normalize=False)
    with torch.no_grad():
        layer.router.weight.fill_(1.0)[1] += 2**-12  # bf16 cannot tell the two rows apart
    with tpnorm.record_routing(layer) as routing, torch.autocast(DEVICE, torch.bfloat16):
        out = layer(torch.ones(4, HIDDEN, device=DEVICE))
    out.sum().backward()
    assert out.dtype is torch.bfloat16 and routing.tokens_per_expert().tolist() == [[0, 4]]
    assert all(parameter.grad.dtype is torch.float32 for parameter in layer.parameters())


def test_no_tokens():
    layer = build(**EVERYTHING)
    with tpnorm.record_routing(layer) as routing:
        out = layer(randn(0, 2, HIDDEN))
    (out.sum() + routing.balancing_loss()).backward()
    assert out.shape == (0, 2, HIDDEN) and routing.balancing_loss() == 0
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_shapes_on_the_meta_device():
    layer = tpnorm.MixtureOfExperts(HIDDEN, FFN, 5, 2, device="meta", **EVERYTHING)
    x = torch.empty(6, 2, HIDDEN, device="meta", requires_grad=True)
    layer(x).sum().backward()
    assert all(leaf.grad.shape == leaf.shape for leaf in (x, *layer.parameters()))


def test_a_reentrant_checkpoint_cannot_lose_the_balancing_loss(without_interpreter):
    layer = build()
    with tpnorm.record_routing(layer) as routing:
        checkpoint(layer, randn(4, HIDDEN).requires_grad_(), use_reentrant=True)
        with pytest.raises(RuntimeError, match="after the block"):
            routing.balancing_loss()
    with pytest.raises(ValueError, match="use_reentrant=False"):
        routing.balancing_loss()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_belongs_only_to_a_recording_that_it_opens(reentrant, without_interpreter):
    layer, x = build(), randn(6, 2, HIDDEN).requires_grad_()

    def loss(x):
        with tpnorm.record_routing(layer) as routing:
            out = layer(x)
        return out.sum() + routing.balancing_loss()

    loss(x).backward()
    want = tpnorm.full_grads(layer)
    layer.zero_grad()
    with tpnorm.record_routing(layer) as outer:
        checkpoint(loss, x, use_reentrant=reentrant).backward()
    assert_same(tpnorm.full_grads(layer), want)
    assert len(outer.tokens_per_expert()) == 1


def test_more_calls_in_one_recording_compile_no_more(without_interpreter):
    graphs, layer, inputs = [], build(), randn(4, 6, HIDDEN)
    torch.compiler.reset()
    run = torch.compile(layer, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    loads = []
    for call in (layer, run):
        with torch.no_grad(), tpnorm.record_routing(layer) as routing:
            for x in inputs:
                call(x.clone())
        loads.append(routing.tokens_per_expert())
    assert len(graphs) <= 2 and torch.equal(*loads)


def test_bad_arguments():
    for options, message in [
        ({"top_k": 6}, "top_k=6 is more than num_experts=5"),
        ({"scores": "relu"}, "scores must be"),
        ({"shared_gate": True}, "needs a shared expert"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(**options)
    layer, x = build().cpu(), torch.randn(4, 2, HIDDEN)
    with pytest.raises(ValueError, match=r"\(4, 2, 2\), got shape \(2, 4, 2\)"):
        layer(x, experts=torch.zeros(2, 4, 2, dtype=torch.int64))
    with pytest.raises(ValueError, match="experts must be from 0 to 4, got -1"):
        layer(x, experts=torch.full((4, 2, 2), -1))
    with pytest.raises(TypeError, match="takes no keyword 'expert'"):
        layer(x, expert=None)
    layer.router.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="weights of its `router`, and never calls it"):
        layer(x)


@pytest.mark.ranks(2)
def test_ranks_that_would_route_differently_are_refused():
    layer = build(tp_group("group"))
    experts = torch.full((4, 2), dist.get_rank(), device=DEVICE)
    with pytest.raises((ValueError, RuntimeError), match="experts"):
        layer(randn(2, HIDDEN), experts=experts)
    torch.manual_seed(dist.get_rank())
    layer.reset_parameters()
    with pytest.raises(ValueError, match=r"router.weight .* seeded differently"):
        layer(randn(2, HIDDEN))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_graph_replays_any_routing():
    block = build(tp_group("group"), experts=8, norm=True, dtype=torch.bfloat16, **EVERYTHING)

    def train(x):
        block.zero_grad(set_to_none=False)
        with tpnorm.record_routing(block) as routing:
            out, _ = block(x)
        (out.square().sum() + routing.balancing_loss()).backward()
        return [out.detach(), *[parameter.grad.clone() for parameter in block.parameters()]]

    graphed = tpnorm.graph_step(train)
    for tokens in (512, 512, 512, 512, 1, 1, 3):  # few distinct tokens make a very uneven load
        x = randn(tokens, HIDDEN, dtype=torch.bfloat16)[torch.arange(512) % tokens]
        got = [tensor.clone() for tensor in graphed(x)]
        torch.testing.assert_close(got, train(x), rtol=0, atol=0)
