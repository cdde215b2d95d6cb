"""What the functions save, and how they behave inside a graph."""

import contextlib
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import tpnorm
from tests.ops.accuracy import F64, assert_identical, outputs_and_grads, randn
from tests.ops.cases import ACTIVATIONS, OPERANDS, WIDTH, call_norm, norm_tensors


@contextlib.contextmanager
def saved_tensors():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        yield saved


@pytest.mark.parametrize("name", OPERANDS)
def test_norm_gradcheck(name):
    tensors = norm_tensors((2, 2, 5), OPERANDS[name], F64)
    options = {"dropout_p": 0.3, "seed": 3, "zero_centered": True} if "add" in name else {}

    def function(*values):
        return call_norm(name, **dict(zip(tensors, values, strict=True)), **options)

    assert torch.autograd.gradcheck(function, [t.requires_grad_() for t in tensors.values()])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_gradcheck(activation):
    def function(gate, multiplier, bias):
        return ACTIVATIONS[activation](gate, multiplier=multiplier, bias=bias, clamp=1.0)

    inputs = [randn(*shape, dtype=F64, grad=True) for shape in [(3, 8), (3, 4), (8,)]]
    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("name", OPERANDS)
def test_a_norm_saves_one_activation_and_row_statistics(name, backend):
    tensors = norm_tensors((6, WIDTH), OPERANDS[name].replace("row_scale", ""))
    options = {"dropout_p": 0.1} if "add" in name else {}
    with saved_tensors() as saved:
        leaves = {key: t.requires_grad_() for key, t in tensors.items()}
        outputs = call_norm(name, **leaves, **options, backend=backend)
    activation = outputs[-1] if "add" in name else tensors["x"]
    known = {t.data_ptr() for t in tensors.values() if t.dim() == 1} | {activation.data_ptr()}
    assert activation.data_ptr() in [t.data_ptr() for t in saved]
    assert sum(t.nbytes for t in saved if t.data_ptr() not in known) <= 6 * 2 * 4 + 8


def test_a_gate_saves_its_inputs_alone(backend):
    packed = randn(6, 2 * WIDTH, grad=True)
    with saved_tensors() as saved:
        tpnorm.swiglu(packed, backend=backend)
    assert [t.data_ptr() for t in saved] == [packed.data_ptr()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_saved_without_gradients(mode, backend):
    x, weight = randn(6, WIDTH, grad=True), randn(WIDTH, grad=True)

    def run():
        y, h = tpnorm.add_rms_norm(x, x, weight, backend=backend)
        return y, h, tpnorm.swiglu(x, x, backend=backend)

    with mode(), saved_tensors() as saved:
        outputs = run()
    assert not saved
    assert not any(t.requires_grad for t in outputs)
    torch.testing.assert_close(outputs, run())


def test_shared_gradients_are_neither_overwritten_nor_aliased(backend):
    """An addition hands one tensor to both nodes, and x and residual have equal gradients."""
    x, residual, weight = (randn(*s, grad=True) for s in [(6, WIDTH), (6, WIDTH), (WIDTH,)])
    y, h = tpnorm.add_rms_norm(x, residual, weight, backend=backend)
    total, upstream = y + h, randn(6, WIDTH)
    before = upstream.clone()
    want = torch.autograd.grad(
        (y, h), (x, residual, weight), (before.clone(), before.clone()), retain_graph=True
    )
    for _ in range(2):
        total.backward(upstream, retain_graph=True)
    assert_identical([x.grad, residual.grad, weight.grad], [2 * grad for grad in want])
    assert_identical(upstream, before)


def test_a_scalar_loss_expands_its_gradient(backend):
    x, weight = randn(6, WIDTH, grad=True), randn(WIDTH, grad=True)
    for y in (tpnorm.rms_norm(x, weight, backend=backend), tpnorm.swiglu(x, x, backend=backend)):
        want = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
        assert_identical(torch.autograd.grad(y.sum(), x), want)


def test_changing_the_saved_residual_is_noticed(backend):
    x = randn(6, WIDTH, grad=True)
    y, h = tpnorm.add_rms_norm(x, x, backend=backend)
    h.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("function", [tpnorm.rms_norm, tpnorm.swiglu])
def test_second_derivatives_are_refused(function):
    x = randn(2, 8, grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(function(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("function", [tpnorm.rms_norm, tpnorm.swiglu])
def test_transforms_and_tangents_are_refused(function):
    x, message = randn(2, 8), r"torch\.func's transforms or forward-mode AD"
    for transformed in (torch.vmap(function), torch.func.grad(lambda x: function(x).sum())):
        with pytest.raises(RuntimeError, match=message):
            transformed(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=message):
        function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_drawn_masks(reentrant, backend):
    def block(x, residual, weight):
        y, h = tpnorm.add_rms_norm(x, residual, weight, dropout_p=0.5, backend=backend)
        return tpnorm.add_rms_norm(y.sin(), h, weight, dropout_p=0.5, backend=backend)

    inputs = randn(6, WIDTH), randn(6, WIDTH), randn(WIDTH)
    results = []
    for function in (block, partial(checkpoint, block, use_reentrant=reentrant)):
        torch.manual_seed(1)
        results.append([*outputs_and_grads(function, *inputs), *block(*inputs)])
    assert_identical(*results)
