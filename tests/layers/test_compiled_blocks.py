"""Whole blocks under torch.compile and in CUDA graphs."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tpnorm
from tests.blocks import HIDDEN, Block, Stack
from tests.parity import DEVICE, KINDS, assert_parity, assert_same, own, randn, tp_group, twins


def _all_reduces_in_backward(out):
    """By the profiler: under a dispatch mode, a checkpoint would recompute without compiling."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out.sum().backward()
    return sum(event.name == "c10d::allreduce_" for event in profile.events())


class _OneBlock(Block):
    def forward(self, x):
        return torch.add(*super().forward(x, x.cos()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "coalesce"), [("group", False), ("mesh", True)])
@pytest.mark.slow
def test_block_compiles_whole(kind, coalesce):
    torch.compiler.reset()
    whole, sharded = twins(_OneBlock, tp_group(kind))
    if coalesce:
        tpnorm.coalesce_grad_reduce(sharded)
    # Compiled code draws its seeds in another way than eager code, so both are compiled.
    whole = torch.compile(whole, fullgraph=True, backend="eager")
    sharded = torch.compile(sharded, fullgraph=True, dynamic=False, backend="aot_eager")
    assert_parity(whole, sharded, randn(8, 2, HIDDEN))
    all_reduces = _all_reduces_in_backward(
        sharded(own(randn(8, 2, HIDDEN)).clone().requires_grad_())
    )
    assert all_reduces == 1 if coalesce else all_reduces > 1


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_compiled_layers_in_an_eager_coalescing_model():
    torch.compiler.reset()
    whole, sharded = twins(lambda g: _llama(g, num_key_value_heads=1), tp_group("group"))
    tpnorm.coalesce_grad_reduce(sharded)
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"  # on a CPU it builds C++ for minutes
    for layer in sharded.layers:
        layer.compile(fullgraph=True, dynamic=True, backend=compiler)
    for length in (11, 17):
        ids = torch.randint(33, (3, length), device=DEVICE)
        for model in (whole, sharded):
            model(ids, labels=ids).loss.backward()
        assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_llama_and_the_collectives_compile_whole(kind):
    torch.compiler.reset()
    group = tp_group(kind)
    whole, sharded = twins(lambda g: _llama(g, num_hidden_layers=1), group)
    ids = torch.randint(33, (2, 7), device=DEVICE)
    for model in (whole, torch.compile(sharded, fullgraph=True, backend="aot_eager")):
        model(ids, labels=ids, position_ids=ids).loss.backward()
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def doubled(x):
        x = tpnorm.gather_sequence(tpnorm.scatter_sequence(x, group), group, grad="slice")
        return tpnorm.reduce_from_group(tpnorm.copy_to_group(x, group), group)

    x = randn(4, 3).requires_grad_()
    assert_same(torch.autograd.grad(doubled(x), x, x)[0], 2 * x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_checkpoint_around_a_compiled_layer_in_a_coalescing_model(kind):
    torch.compiler.reset()
    whole, sharded = twins(lambda g: _llama(g, num_hidden_layers=1), tp_group(kind))
    compiled = torch.compile(sharded.layers[0], fullgraph=True, backend="aot_eager")
    sharded.layers[0] = checkpoint_wrapper(compiled)
    tpnorm.coalesce_grad_reduce(sharded)
    ids = torch.randint(33, (2, 8), device=DEVICE)
    for model in (whole, sharded):
        model(ids, labels=ids).loss.backward()
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))
    assert _all_reduces_in_backward(sharded(ids, labels=ids).loss) == 2  # the layer, and the rest


def _llama(group, dtype=None, **fields):
    sizes = {"vocab_size": 33, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = tpnorm.LlamaConfig(**{**sizes, "num_attention_heads": 4, **fields})
    return tpnorm.Llama(config, tp_group=group, device=DEVICE, dtype=dtype)


def _captured(model, step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = step()
    return graph, result


@pytest.mark.gpu
@pytest.mark.ranks
@pytest.mark.parametrize(("world", "kind"), [(1, "none"), (2, "group"), (2, "mesh")])
def test_forward_and_backward_in_a_cuda_graph(world, kind):
    whole, sharded = twins(_llama, tp_group(kind))
    tpnorm.coalesce_grad_reduce(sharded)
    ids = torch.randint(33, (2, 9), device=DEVICE)
    graph, _ = _captured(sharded, lambda: sharded(ids, labels=ids).loss.backward())
    ids.random_(33)
    graph.replay()
    whole(ids, labels=ids).loss.backward()
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))

    stack, x = Stack(tp_group(kind)), randn(4, 2, HIDDEN)
    graph, out = _captured(stack, lambda: stack(x).detach())
    replays = [(graph.replay(), out.clone())[1] for _ in range(2)]
    assert not torch.equal(*replays)
