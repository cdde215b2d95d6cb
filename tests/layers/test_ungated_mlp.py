"""`ParallelMLP`, against float64 torch and against one process."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.fp8 import reference as fp8
from tests.fp8.test_ranks import ONE_BLOCK
from tests.ops.test_bias_activation import PLAIN
from tests.parity import (
    DEVICE,
    KINDS,
    assert_parity,
    assert_same,
    grid,
    own,
    randn,
    randomise,
    recording,
    run,
    saved_bytes,
    tp_group,
    twins,
)
from tests.reference import assert_matches
from tpnorm.testing import assert_gradient_parity

HIDDEN, FFN = 32, 192


def _mlp(group, **options):
    return tpnorm.ParallelMLP(HIDDEN, FFN, tp_group=group, device=DEVICE, **options)


def _block(group, **options):
    norm = tpnorm.AddLayerNorm(HIDDEN, dropout_p=0.1, tp_group=group, device=DEVICE)
    return tpnorm.PreNorm(norm, _mlp(group, **options))


def _plain(x, parameters, activation="gelu"):
    inner = PLAIN[activation](F.linear(x, parameters["up.weight"], parameters.get("up.bias")))
    return F.linear(inner, parameters["down.weight"], parameters.get("down.bias"))


class _Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("activation", PLAIN)
@pytest.mark.parametrize("bias", [True, False])
def test_on_one_device(activation, bias):
    mlp = _mlp(None, activation=activation, bias=bias)
    assert_matches(mlp, partial(_plain, activation=activation), randn(5, 2, HIDDEN))


@pytest.mark.ranks
@pytest.mark.parametrize("world", [2, 3, 4])
def test_on_several_ranks(world):
    x = randn(12, 12, HIDDEN)
    for kind in KINDS:
        for activation in PLAIN:
            mlp = _mlp(tp_group(kind), activation=activation)
            assert_matches(mlp, partial(_plain, activation=activation), x, own, own)
        cut = partial(own, dim=1)
        assert_matches(_mlp(tp_group(kind), seq_dim=1), _plain, x, cut, cut)
        assert_matches(_mlp(tp_group(kind), sequence_parallel=False), _plain, x)
        assert_gradient_parity(_block, (x, x.cos()), tp_group=tp_group(kind))


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize(("in_fp8", "tolerance"), [(False, 1e-5), (True, ONE_BLOCK)])
@pytest.mark.slow
def test_a_block_on_the_kernels(in_fp8, tolerance):
    build = partial(_block, fp8=in_fp8, backend="triton")
    assert_gradient_parity(build, randn(4, 3, HIDDEN), tp_group=grid()["tp"], tolerance=tolerance)


def _saved_widths(block, x):
    """Of the activations that a forward saves, each storage once."""
    saved = {}

    def note(tensor):
        if tensor.numel() >= x.numel():
            saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(x)
    weights = {p.untyped_storage().data_ptr() for p in block.parameters()}
    return sorted(size // (x.numel() // HIDDEN) for at, size in saved.items() if at not in weights)


@pytest.mark.parametrize("case", ["plain", "fp8", "hooked up", "wrapped down"])
def test_it_saves_neither_the_norms_output_nor_the_activations(case):
    block = _block(None, fp8=case == "fp8", backend="torch")
    if case == "hooked up":
        block.sublayer.up.register_forward_hook(lambda *_: None)
    elif case == "wrapped down":
        block.sublayer.down = _Wrapper(block.sublayer.down)
    assert _saved_widths(block, randn(5, 2, HIDDEN).requires_grad_()) == [HIDDEN, FFN]


def test_the_matmul_leaves_the_bias_to_the_activations_kernel():
    mlp, x = _mlp(None), randn(5, HIDDEN)
    state, saved = randomise(mlp), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mlp(x)
    inner = next(tensor for tensor in saved if tensor.shape == (5, FFN))
    assert_same(inner, x @ state["up.weight"].t())


@pytest.mark.ranks(2)
def test_the_collectives_are_those_of_a_gated_mlp():
    group, x = tp_group("group"), randn(4, 2, HIDDEN)
    ungated = _block(group)
    gated = tpnorm.SwiGLUMLP(HIDDEN, FFN, bias=True, tp_group=group, device=DEVICE)
    found = []
    for block in (ungated, tpnorm.PreNorm(ungated.add_norm, gated)):
        with recording() as events, saved_bytes(block) as sizes:
            out, _ = block(x.clone().requires_grad_())
            out.backward(x)
        found.append((events, sum(sizes.values())))
    assert found[0][0] == found[1][0]
    assert found[1][1] - found[0][1] == 16 * FFN // 2 * 4  # the gate


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_hooks_and_wrappers(kind):
    x = randn(6, 2, HIDDEN)
    mlp, seen = _mlp(tp_group(kind)), {}
    mlp.up.register_forward_hook(lambda _, args, out: seen.update(up=out))
    mlp.down.register_forward_pre_hook(lambda _, args: seen.update(down=args[0]))
    assert_matches(mlp, _plain, x, own, own)
    assert_same(seen["down"], F.gelu(seen["up"]))

    def build(group, name):
        block = _block(group)
        setattr(block.sublayer, name, _Wrapper(getattr(block.sublayer, name)))
        return block

    for name in ("up", "down"):
        assert_gradient_parity(partial(build, name=name), x, tp_group=tp_group(kind))


@pytest.mark.parametrize("frozen", ["up.weight", "up.bias", "up", "down", ""])
def test_frozen_parameters(frozen):
    mlp, x, upstream = _mlp(None, backend="torch"), randn(5, HIDDEN), randn(5, HIDDEN)
    randomise(mlp)
    partly = copy.deepcopy(mlp)
    for name, parameter in partly.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    _, want_dx, want = run(mlp, x, upstream)
    _, dx, grads = run(partly, x, upstream)
    assert_same(dx, want_dx)
    assert_same(grads, {name: grad for name, grad in want.items() if not name.startswith(frozen)})


def test_checkpointing_autocast_and_inference():
    mlp, x, upstream = _mlp(None, backend="torch"), randn(5, HIDDEN), randn(5, HIDDEN)
    randomise(mlp)
    want_out, _, want = run(mlp, x, upstream)
    for reentrant in (False, True):
        mlp.zero_grad()
        call = partial(checkpoint, mlp, use_reentrant=reentrant)
        assert_same(run(mlp, x, upstream, call=call)[2], want)
    mlp.zero_grad()
    call = torch.autocast(DEVICE, torch.bfloat16)(mlp)
    out, _, grads = run(mlp, x, upstream.bfloat16(), call=call)
    assert out.dtype is torch.bfloat16
    assert_same(grads, want, 2e-2)
    mlp.down = _Wrapper(mlp.down)
    with torch.inference_mode():
        assert_same(mlp(x), want_out)


def test_fp8_multiplies_the_rounded_operands():
    mlp, x, upstream = _mlp(None, fp8=True), randn(16, HIDDEN), randn(16, HIDDEN)
    state = randomise(mlp)
    up, down = state["up.weight"], state["down.weight"]
    inner = (fp8.rounded(x) @ fp8.rounded(up).t() + state["up.bias"]).requires_grad_()
    activated = F.gelu(inner)
    out, dactivated, ddown = fp8.linear(activated, down, upstream)
    (dinner,) = torch.autograd.grad(activated, inner, dactivated)
    _, dx, dup = fp8.linear(x, up, dinner)
    want = {"up.weight": dup, "up.bias": dinner.sum(0), "down.weight": ddown, "dx": dx}
    want |= {"down.bias": upstream.sum(0), "out": out + state["down.bias"]}
    out, dx, grads = run(mlp, x, upstream)
    assert_same({"out": out, "dx": dx, **grads}, want, ONE_BLOCK)


@pytest.mark.ranks(2)
def test_main_grad():
    plain, mlp = _mlp(tp_group("group")), _mlp(tp_group("group"), main_grad=True)
    tpnorm.load_full_state_dict(mlp, randomise(plain))
    for linear in (mlp.up, mlp.down):
        linear.weight.main_grad = torch.ones_like(linear.weight)
    x, upstream = own(randn(6, HIDDEN)), own(randn(6, HIDDEN))
    for module in (plain, mlp):
        module(x).backward(upstream)
    for linear, want in ((mlp.up, plain.up), (mlp.down, plain.down)):
        assert linear.weight.grad is None
        assert_same(linear.weight.main_grad, 1 + want.weight.grad)
        assert_same(linear.bias.grad, want.bias.grad)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("units", ["", "sublayer", "sublayer.up", "sublayer.down"])
def test_fsdp2(units):
    whole, sharded = twins(_block, tp_group("mesh", dp=2))
    for name in dict.fromkeys([units, ""]):
        fully_shard(sharded.get_submodule(name), mesh=grid(2)["dp"], reshard_after_forward=True)
    x, upstream = randn(2, 2, 6, 2, HIDDEN)
    replica, rank = divmod(dist.get_rank(), 2)
    for index in range(2):
        (whole.eval()(x[index])[0] / 2).backward(upstream[index])
    sharded.eval()(x[replica].chunk(2)[rank])[0].backward(upstream[replica].chunk(2)[rank])
    assert_same(tpnorm.full_grads(sharded), tpnorm.full_grads(whole))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("in_fp8", "tolerance"), [(False, 1e-5), (True, 0.1)])
def test_interleaved(kind, in_fp8, tolerance):
    def build(group):
        return tpnorm.Interleaved(*[_block(group, fp8=in_fp8, activation=a) for a in PLAIN])

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tpnorm runs without interleaving")
        assert_gradient_parity(
            build, randn(6, 2, HIDDEN), tp_group=tp_group(kind), tolerance=tolerance
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "bias"), [("group", False), ("mesh", True)])
@pytest.mark.slow
def test_compiled(kind, bias):
    torch.compiler.reset()
    whole, sharded = twins(partial(_mlp, bias=bias), tp_group(kind))
    compiled = torch.compile(sharded, fullgraph=True, backend="aot_eager")
    assert_parity(whole, compiled, randn(8, 2, HIDDEN))
    with saved_bytes(sharded) as sizes:
        compiled(randn(4, 2, HIDDEN).requires_grad_())
    assert list(sizes.values()).count(16 * FFN // 2 * 4) == 1


@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.slow
def test_a_compiled_block(in_fp8):
    torch.compiler.reset()
    block, x, upstream = _block(None, fp8=in_fp8).eval(), *randn(2, 8, 2, HIDDEN)
    randomise(block)
    want = run(block, x, upstream, call=lambda x: block(x)[0])
    block.zero_grad()
    compiled = torch.compile(lambda x: block(x)[0], fullgraph=True, backend="aot_eager")
    for got, expected in zip(run(block, x, upstream, call=compiled), want, strict=True):
        assert_same(got, expected)


def test_bad_arguments():
    with pytest.raises(ValueError, match="activation must be 'gelu', 'gelu_tanh' or 'relu2'"):
        _mlp(None, activation="silu")
    with pytest.raises(TypeError, match="ParallelMLP has no option 'clamp'"):
        _mlp(None, clamp=7.0)
    with pytest.raises(ValueError, match="ffn_size"):
        tpnorm.ParallelMLP(HIDDEN, 40, fp8=True)
    with pytest.raises(ValueError, match="must have the same hidden_size"):
        tpnorm.PreNorm(tpnorm.AddRMSNorm(8), _mlp(None))
    mlp = _mlp(None)
    mlp.up = nn.Linear(HIDDEN, 8, device=DEVICE)
    with pytest.raises(ValueError, match=f"up must give {FFN} features"):
        mlp(randn(2, HIDDEN))
