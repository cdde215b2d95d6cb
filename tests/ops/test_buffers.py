"""Results written into the caller's buffers, however those lie among the inputs."""

from functools import partial

import pytest
import torch

import tpnorm
from tests.ops.accuracy import assert_identical, laid_out, randn
from tests.ops.cases import WIDTH

# The alignment of a buffer picks the kernel variant, and so the order of a row's sum.
assert_same = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded", "offset"])
def test_separate_buffers(layout, backend):
    inputs = [randn(6, WIDTH) for _ in range(3)] + [randn(WIDTH) for _ in range(4)]
    call = partial(tpnorm.parallel_add_norm, *inputs, dropout_p=0.2, seed=1, backend=backend)
    buffers = [laid_out(randn(6, WIDTH), layout) for _ in range(3)]
    got = call(out=buffers[0], out1=buffers[1], residual_out=buffers[2])
    assert all(result is buffer for result, buffer in zip(got, buffers, strict=True))
    assert_same(got, call())


@pytest.mark.parametrize("width", [WIDTH, 32769])
@pytest.mark.parametrize("crossed", [False, True])
@pytest.mark.slow
def test_in_place(width, crossed, backend):
    x, residual, weight = randn(3, width), randn(3, width), randn(width)
    want = tpnorm.add_layer_norm(x, residual, weight, backend=backend)
    y, h = (residual, x) if crossed else (x, residual)
    tpnorm.add_layer_norm(x, residual, weight, out=y, residual_out=h, backend=backend)
    assert_identical((y, h), want)
    want = tpnorm.layer_norm(x, backend=backend)
    assert_identical(tpnorm.layer_norm(x, out=x, backend=backend), want)


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_buffer_that_overlaps_an_input_by_other_rows(shift, backend):
    for function in (tpnorm.rms_norm, lambda x, **options: tpnorm.swiglu(x, x, **options)):
        memory = randn(202, WIDTH)
        x, out = memory[1:201], memory[1 + shift : 201 + shift]
        want = function(x, backend=backend)
        assert function(x, out=out, backend=backend) is out
        assert_identical(out, want)


def test_a_buffer_that_holds_the_weight(backend):
    x, out = randn(200, WIDTH), randn(200, WIDTH)
    want = tpnorm.rms_norm(x, out[0], backend=backend)
    assert_identical(tpnorm.rms_norm(x, out[0], out=out, backend=backend), want)


def test_halves_of_one_tensor(backend):
    x, residual, both = randn(6, WIDTH), randn(6, WIDTH), randn(6, 2 * WIDTH)
    y, h = both.chunk(2, -1)
    tpnorm.add_rms_norm(x, residual, out=y, residual_out=h, backend=backend)
    assert_identical((y, h), tpnorm.add_rms_norm(x, residual, backend=backend))
    want = tpnorm.swiglu(both, backend=backend)
    assert_identical(tpnorm.swiglu(both, out=y, backend=backend), want)


def test_gate_in_place(backend):
    gate, up = randn(6, WIDTH), randn(6, WIDTH)
    want = tpnorm.swiglu(gate, up, backend=backend)
    assert_identical(tpnorm.swiglu(gate, up, out=up, backend=backend), want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_trainable_weights_with_gradients_off(mode, backend):
    weight = randn(WIDTH, grad=True)
    with mode():
        x = randn(6, WIDTH)
        want = tpnorm.rms_norm(x, weight, backend=backend)
        assert_identical(tpnorm.rms_norm(x, weight, out=x, backend=backend), want)


def test_a_graph_that_saved_the_buffer_notices(backend):
    buffer = randn(6, WIDTH)
    loss = (randn(6, WIDTH, grad=True) * buffer).sum()
    tpnorm.rms_norm(buffer, out=buffer, backend=backend)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
