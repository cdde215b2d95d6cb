"""The kernel of `ParallelMLP`."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.ops.accuracy import (
    BACKENDS_AND_DTYPES,
    F32,
    HALF,
    LAYOUTS,
    assert_identical,
    check,
    outputs_and_grads,
    randn,
)
from tests.ops.cases import WIDTH, looping_rows
from tpnorm.ops.bias_activation.api import bias_activation

PLAIN = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}


def check_bias_activation(activation, shape, backend, dtype=F32, bias_dtype=F32, **how):
    """There is no bias if `bias_dtype` is None."""
    tensors = {"x": 2 * randn(*shape, dtype=dtype)}
    if bias_dtype is not None:
        tensors["bias"] = randn(shape[-1], dtype=bias_dtype)

    def fused(x, bias=None):
        return bias_activation(x, bias, activation, backend == "triton")

    def plain(x, bias=0.0):
        return PLAIN[activation](x + bias).to(x.dtype)

    return check(fused, plain, tensors, **how)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS_AND_DTYPES)
@pytest.mark.parametrize("activation", PLAIN)
def test_against_float64(activation, backend, dtype):
    check_bias_activation(activation, (5, 3, WIDTH), backend, dtype, bias_dtype=dtype)


@pytest.mark.parametrize("shape", [(131, 3), (3, 1031), (1, WIDTH), (0, WIDTH), (WIDTH,)])
def test_shapes_that_fill_no_block(shape, backend):
    check_bias_activation("gelu", shape, backend, HALF)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(layout, backend):
    check_bias_activation("relu2", (5, 3, WIDTH), backend, layout=layout)


def test_absent_and_frozen_operands(backend):
    check_bias_activation("relu2", (7, WIDTH), backend, bias_dtype=None)
    for name in ("x", "bias"):
        check_bias_activation("relu2", (7, WIDTH), backend, frozen=[name])


@pytest.mark.slow
def test_the_bias_gradient_of_many_rows_is_right_and_repeats_exactly(backend):
    shape = (looping_rows(WIDTH), WIDTH)
    check_bias_activation("relu2", shape, backend)
    fused = partial(bias_activation, activation="relu2", triton=backend == "triton")
    x, bias = randn(*shape), randn(WIDTH)
    assert_identical(outputs_and_grads(fused, x, bias), outputs_and_grads(fused, x, bias))


@pytest.mark.parametrize("activation", PLAIN)
def test_nan_passes_through_and_large_values_stay_finite(activation, backend):
    x = randn(2, WIDTH)
    x[0, :3] = torch.tensor([math.nan, 1e4, -1e4])
    fused = partial(bias_activation, activation=activation, triton=backend == "triton")
    out, dx, _ = outputs_and_grads(fused, x, randn(WIDTH))
    for result in (out, dx):
        assert torch.equal(result.isfinite(), x.isfinite())
