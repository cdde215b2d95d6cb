"""FP8 on several ranks, against one process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests import builders
from tests.fp8.test_layers import SUMS, mlp_block
from tests.ops.accuracy import GPU
from tests.parity import (
    DEVICE,
    KINDS,
    assert_same,
    grid,
    own,
    randn,
    recording,
    run,
    tp_group,
    twins,
)

# A sum in another order moves a few roundings to FP8, and each of those moves more in the next
# matmul. The gradients of the models below are 0.1 or more from those without FP8.
ONE_BLOCK, WHOLE_MODEL = (0.02, 0.1) if GPU else (2e-3, 0.03)


def _llama(group, layers=2, **options):
    config = builders.config(
        num_hidden_layers=layers,
        vocab_size=67,
        hidden_size=64,
        intermediate_size=128,
        residual_dropout=0.1,
        attention_bias=True,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    return tpnorm.Llama(config, tp_group=group, fp8=True, device=DEVICE, **options)


def _step(model, call=None):
    torch.manual_seed(1)
    ids = torch.randint(67, (3, 21), device=DEVICE)
    positions = torch.arange(21, device=DEVICE) % 8
    loss = (model if call is None else call)(ids, labels=ids, position_ids=positions).loss
    loss.backward()
    return {"loss": loss.detach(), **tpnorm.full_grads(model)}


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", [False, True])
def test_a_linear_has_the_values_of_one_process(world, kind, column):
    linear = tpnorm.ColumnParallelLinear if column else tpnorm.RowParallelLinear
    whole, sharded = twins(
        lambda g: linear(96, 96, fp8=True, tp_group=g, device=DEVICE), tp_group(kind)
    )
    x, dout = randn(6, 5, 96), randn(6, 5, 96)
    x[0], dout[5] = 4 * x[0], 4 * dout[5]  # so that the ranks would choose different scales
    x_dim, out_dim = (0, 2) if column else (2, 0)
    out, dx, grads = run(sharded, own(x, x_dim), own(dout, out_dim))
    want_out, want_dx, want_grads = run(whole, x, dout)
    want = {"out": own(want_out, out_dim), "dx": own(want_dx, x_dim), **want_grads}
    assert_same({"out": out, "dx": dx, **grads}, want, max(SUMS, 3e-5))  # with a few underflows


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize("fp8_gate_up", [False, True])
@pytest.mark.slow
def test_a_block_on_the_kernels(fp8_gate_up):
    tpnorm.testing.assert_gradient_parity(
        lambda group: mlp_block(group, bias=True, fp8=True, fp8_gate_up=fp8_gate_up),
        randn(10, 3, 32),
        tolerance=ONE_BLOCK,
    )


@pytest.mark.ranks(2)
def test_gathers_move_a_byte_an_element_and_reduce_scatters_two():
    block = mlp_block(tp_group("group"), fp8=True, dtype=torch.bfloat16)
    x = randn(8, 2, 32, dtype=torch.bfloat16)
    with recording() as events:
        block(own(x).requires_grad_())[0].backward(own(x))
    gather, scatter = ("allgather", x.numel(), torch.uint8), ("reduce_scatter", x.nbytes, x.dtype)
    amax, norm = ("allreduce", 4, torch.int32), ("allreduce", 32 * 4, torch.float32)
    collectives = [event for event in events if event[0] != "product"]
    assert collectives == [gather, scatter, amax, gather, gather, scatter, norm]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "kind", "options"),
    [
        (2, "mesh", {"seq_dim": 1}),
        (2, "group", {"sequence_parallel": False, "fp8_gate_up": True}),
        (4, "group", {}),
    ],
)
def test_llama(world, kind, options):
    want = _step(_llama(None, **options))
    assert_same(_step(_llama(tp_group(kind), **options)), want, WHOLE_MODEL)


@pytest.mark.ranks(2)
def test_main_grad_and_checkpointing():
    want, model = _step(_llama(tp_group("group"))), _llama(tp_group("group"), main_grad=True)
    for layer in model.layers:
        layer.forward = lambda *args, run=layer.forward: checkpoint(run, *args, use_reentrant=False)
        for parameter in layer.parameters():
            if parameter.dim() > 1:
                parameter.main_grad = torch.zeros_like(parameter)
    assert_same(_step(model), want)


@pytest.mark.ranks(4)
def test_fsdp():
    plain, sharded = _llama(tp_group("mesh", dp=2)), _llama(tp_group("mesh", dp=2))
    for unit in (*sharded.layers, sharded):
        fully_shard(unit, mesh=grid(2)["dp"], mp_policy=MixedPrecisionPolicy())
    for _ in range(2):
        assert_same(_step(sharded), _step(plain))
        for model in (plain, sharded):
            model.zero_grad()
            for parameter in model.parameters():
                parameter.data.mul_(-1.25)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_compiled():
    torch.compiler.reset()
    model = _llama(tp_group("mesh"), layers=1).eval()
    want = _step(model)
    model.zero_grad()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if GPU else "aot_eager")
    assert_same(_step(model, compiled), want, WHOLE_MODEL)


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_in_a_graph():
    found = []
    for wrap in (lambda fn: fn, tpnorm.graph_step):
        model = _llama(tp_group("group"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def fn(ids, positions, model=model):
            model(ids, labels=ids, position_ids=positions).loss.backward()

        step = wrap(fn)
        for index in range(6):
            step(torch.randint(67, (2, 16), device=DEVICE), torch.arange(16, device=DEVICE) % 5)
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        found.append(tpnorm.full_state_dict(model))
    assert_same(found[1], found[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_ranks_bad_gradient_reaches_every_rank(value):
    block, upstream = mlp_block(tp_group("group"), fp8=True), randn(4, 32)
    if dist.get_rank() == 1:
        upstream[2, 3] = value
    block(randn(4, 32))[0].backward(upstream)
    assert block.sublayer.down.weight.grad.isnan().all()
    assert tpnorm.clip_grad_norm_(block, 1.0).isnan()


@pytest.mark.ranks(2)
def test_a_shard_that_is_too_narrow_is_refused():
    with pytest.raises(ValueError, match="ffn_size is 48, which is 24 on each of 2 ranks"):
        tpnorm.SwiGLUMLP(32, 48, fp8=True, tp_group=tp_group("group"), device=DEVICE)


@pytest.mark.ranks(2)
def test_a_weight_on_a_mesh_that_changes_before_backward():
    mlp = tpnorm.SwiGLUMLP(32, 64, fp8=True, tp_group=tp_group("mesh"), device=DEVICE)
    for weight in (mlp.down.weight, tpnorm.to_local(mlp.down.weight).detach()):
        out = mlp(randn(4, 2, 32))
        with torch.no_grad():
            weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()
