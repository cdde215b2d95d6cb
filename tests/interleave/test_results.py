"""Interleaving gives the results of one process."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.fp8.test_ranks import WHOLE_MODEL
from tests.interleave.models import (
    batch,
    blocks,
    llama,
    own_grads,
    own_step,
    stack_of,
    step,
    tokens,
)
from tests.parity import DEVICE, assert_same, grid, own, randn, tp_group

pytestmark = pytest.mark.filterwarnings("error:tpnorm runs without interleaving")


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("world", "kind", "seq_dim"), [(2, "group", 0), (2, "mesh", 1), (4, "group", 0)]
)
@pytest.mark.slow
def test_llama(world, kind, seq_dim):
    whole, model = llama(None), llama(tp_group(kind), interleave=True, seq_dim=seq_dim)
    for rows, described in [
        (2, "whole"),
        (3, "packed"),
        (3, "padded"),
        (1, "whole"),
        (1, "packed"),
    ]:
        inputs = batch(rows, kind=described)
        assert_same(step(model, inputs), step(whole, inputs))
    with torch.inference_mode():
        assert_same(model.eval()(inputs["input_ids"]).logits, whole.eval()(inputs["input_ids"])[1])


@pytest.mark.ranks(2, interpret=True)
@pytest.mark.parametrize(
    ("shape", "seq_dim"), [((6, 3), 0), ((3, 6), 1), ((1, 6), 1), ((10,), 0)], ids=str
)
@pytest.mark.slow
def test_a_stack_on_the_kernels(shape, seq_dim):
    def build(group):
        return tpnorm.Interleaved(*blocks(group, causal=False, seq_dim=seq_dim)[:2])

    inputs = randn(*shape, 64), randn(*shape, 64)
    tpnorm.testing.assert_gradient_parity(build, inputs, seq_dim=seq_dim)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [1, 3])
def test_keywords_reach_the_sublayers_that_take_them(rows):
    positions = torch.arange(7, device=DEVICE) % torch.arange(3, 3 + rows, device=DEVICE)[:, None]
    options, x = {"position_ids": positions, "length": 7}, randn(8, rows, 64)
    tpnorm.testing.assert_gradient_parity(
        lambda group: tpnorm.Interleaved(*blocks(group)), x, kwargs=options
    )
    first, *others = stack = tpnorm.Interleaved(*blocks(None)).eval()
    want = functools.reduce(lambda pair, block: block(*pair), others, first(x, **options))
    assert torch.equal(stack(x, **options)[0], want[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("fp8_gate_up", [False, True])
def test_fp8(rows, fp8_gate_up):
    options = {"fp8": True, "fp8_gate_up": fp8_gate_up}
    want = step(llama(tp_group("group"), **options), batch(rows))
    got = step(llama(tp_group("group"), interleave=True, **options), batch(rows))
    assert_same(got, want, WHOLE_MODEL)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [1, 2])
def test_autocast_and_a_float32_residual(rows):
    found = []
    for interleave in (False, True):
        model = llama(tp_group("group"), config={"residual_in_fp32": True}, interleave=interleave)
        with torch.autocast(DEVICE, torch.bfloat16):
            found.append(step(model, batch(rows)))
    assert_same(*found, 0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.slow
def test_checkpointing_main_grad_and_one_all_reduce(rows, reentrant, fp8):
    want = step(llama(tp_group("group"), fp8=fp8, interleave=True), batch(rows))
    model = llama(tp_group("group"), fp8=fp8, interleave=True, main_grad=True)
    tpnorm.coalesce_grad_reduce(model)
    layer = model.layers[1]
    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
    for parameter in model.layers.parameters():
        if parameter.dim() > 1:
            parameter.main_grad = torch.zeros_like(parameter)
    assert_same(step(model, batch(rows)), want, WHOLE_MODEL if fp8 else 1e-5)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_fsdp(checkpointed):
    model = llama(tp_group("mesh", dp=2), interleave=True)
    for layer in model.layers:
        if checkpointed:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        fully_shard(layer, mesh=grid(2)["dp"])
    fully_shard(model, mesh=grid(2)["dp"])
    assert_same(step(model, batch(3)), step(llama(None), batch(3)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("trained", ["1.mlp.sublayer.down", "gate_up.bias", "qkv", "add_norm"])
def test_frozen_weights(trained, fp8):
    found = []
    for interleave in (False, True):
        model = llama(tp_group("group"), fp8=fp8, interleave=interleave)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
        grads = step(model, batch(2))
        found.append({name: grad for name, grad in grads.items() if grad is not None})
    assert_same(*found, WHOLE_MODEL if fp8 else 1e-5)


@pytest.mark.ranks(2)
def test_part_of_a_backward_and_then_all_of_it():
    found = []
    for interleave in (False, True):
        model = llama(tp_group("group"), interleave=interleave)
        torch.manual_seed(1)
        loss = model(**batch(2)).loss
        weight = model.layers[1].attention.sublayer.qkv.weight
        (part,) = torch.autograd.grad(loss, weight, retain_graph=True)
        loss.backward()
        found.append({"part": part, **tpnorm.full_grads(model)})
    assert_same(*found)


@pytest.mark.ranks(2)
def test_an_interrupted_backward_leaves_nothing_to_the_next():
    stack, x = stack_of(tp_group("group")).eval(), tokens(2)
    want = own_step(stack, x)
    out, residual = stack(x)
    loss = (out * residual).sum()
    with (
        mock.patch.object(torch.Tensor, "addmm_", side_effect=MemoryError),  # the second half's
        pytest.raises(MemoryError),
    ):
        loss.backward(retain_graph=True)
    stack.zero_grad()
    loss.backward()
    got = own_grads(stack)
    assert_same(got, {name: want[name] for name in got})


@pytest.mark.ranks(2)
def test_both_halves_get_the_same_computed_weight():
    found = []
    for interleave in (False, True):
        stack = stack_of(tp_group("group"), interleave=interleave)
        for module in (stack[0].add_norm, stack[0].sublayer.qkv, stack[1].sublayer.down):
            parametrize.register_parametrization(module, "weight", nn.Dropout(0.3))
        nn.init.ones_(stack[1].sublayer.gate_up.bias)
        parametrize.register_parametrization(stack[1].sublayer.gate_up, "bias", nn.Dropout(0.3))
        found.append(own_step(stack, tokens(2)))
    assert_same(*found)


@pytest.mark.ranks(2)
def test_a_wrapped_sublayer_gets_the_keywords_of_what_it_wraps():
    stack, x = stack_of(tp_group("group")).eval(), tokens(2)
    positions = 3 * torch.arange(32, device=DEVICE)
    want = stack(x, position_ids=positions)
    for block in stack:
        block.sublayer = checkpoint_wrapper(block.sublayer)
    with warnings.catch_warnings(action="ignore"):
        assert_same(stack(x, position_ids=positions)[0], want[0])


class _MixesTheBatch(nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


@pytest.mark.ranks(2)
def test_what_cannot_be_cut_runs_plainly_and_says_so_once():
    seen = []

    def build(group):
        first, second, third = blocks(group)
        second.sublayer.down.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[:2]))
        norm = tpnorm.AddRMSNorm(64, tp_group=group, device=DEVICE)
        return tpnorm.Interleaved(first, second, tpnorm.PreNorm(norm, _MixesTheBatch()), third)

    with warnings.catch_warnings(record=True, action="always") as caught:
        tpnorm.testing.assert_gradient_parity(build, randn(6, 4, 64))
        assert set(seen) == {(6, 4)}
        model, inputs = llama(tp_group("group"), interleave=True), batch(1, length=2)
        for _ in range(2):
            assert_same(step(model, inputs), step(llama(None), inputs))
    said = [str(warning.message) for warning in caught if "interleaving" in str(warning.message)]
    reasons = ["has a hook", "is a _MixesTheBatch", "fewer than two tokens"]
    assert all(reason in message for reason, message in zip(reasons, said, strict=True))


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process")
@pytest.mark.ranks(2)
@pytest.mark.parametrize("hooked", ["layers.0", "layers.1", "layers.1.mlp.sublayer.down"])
def test_a_hook_on_one_rank_is_refused_on_all(hooked):
    model = llama(tp_group("group"), interleave=True)
    if dist.get_rank() == 0:
        model.get_submodule(hooked).register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="would interleave differently"):
        model(**batch(2))


@pytest.mark.ranks(2)
def test_refusals():
    group = tp_group("group")
    stack, x = tpnorm.Interleaved(*blocks(group)), own(randn(4, 2, 64))
    with pytest.raises(ValueError, match="needs sequence_parallel=True"):
        llama(group, interleave=True, sequence_parallel=False)
    with pytest.raises(TypeError, match="takes PreNorms, got Linear"):
        tpnorm.Interleaved(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="at least one"):
        tpnorm.Interleaved()
    with pytest.raises(TypeError, match="no sublayer of this Interleaved takes positions"):
        stack(x, positions=None)
    with pytest.raises(TypeError, match="gives its norms no scale, shift"):
        stack(x, scale=x[0], shift=x[0])
    with pytest.raises(ValueError, match=r"residual.*\(2, 2, 64\)"):
        stack(x, x[:1])
    with pytest.raises(ValueError, match=r"hidden_size=64, got shape \(2, 2, 32\)"):
        stack(x[..., :32])
    for fullgraph in (True, False):
        with pytest.raises(RuntimeError, match="interleaving cannot be compiled"):
            torch.compile(stack, backend="eager", fullgraph=fullgraph)(x)
    assert list(stack[1:].state_dict()) == list(nn.Sequential(*stack)[1:].state_dict())
