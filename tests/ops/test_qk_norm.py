"""Splitting packed QKV into normed and rotated heads."""

import pytest
import torch

from tests.ops.accuracy import (
    BACKENDS_AND_DTYPES,
    F32,
    F64,
    GPU,
    HALF,
    assert_identical,
    needs_triton,
    randn,
)
from tests.ops.cases import check_normed_heads, rope_frequencies
from tests.ops.paths import kernels_only
from tpnorm.kernels.spec import QKNormInputs, QKNormSpec
from tpnorm.ops.qk_norm.api import split_normed_heads

SPEC = QKNormSpec((2, 1, 1), seq_dim=0, triton=False, factor=1.25, eps=1e-3, zero_centered=True)


@pytest.mark.parametrize(("backend", "dtype"), BACKENDS_AND_DTYPES)
def test_grouped_queries(backend, dtype):
    check_normed_heads((13, 3), (6, 2, 2), 64, backend, dtype)


@pytest.mark.parametrize(
    ("counts", "dim", "options"),
    [
        ((2, 2, 2), 2, {}),
        ((4, 1, 1), 80, {"last_position": 131072, "seq_dim": 1}),
        ((2, 1, 1), 256, {"zero_centered": True, "weight_dtype": F32}),
        ((4, 2, 2), 16, {"rotary_dim": 0, "last_position": 9}),
        ((4, 2, 2), 16, {"rotary_dim": 12, "factor": 1.25}),
        ((2, 1, 1), 128, {"rotary_dim": 32}),
        ((6, 2, 2), 64, {"eps": 0.0}),
        ((6, 2, 2), 64, {"layout": "transposed"}),
        ((6, 2, 2), 64, {"layout": "stepped"}),
        ((6, 2, 2), 64, {"layout": "padded"}),
        ((6, 2, 2), 64, {"layout": "expanded"}),
        ((6, 2, 2), 64, {"use": (0, 1)}),
        ((6, 2, 2), 64, {"frozen": ("q_weight", "k_weight")}),
        ((6, 2, 2), 64, {"frozen": ("packed", "q_weight")}),
    ],
)
def test_option(counts, dim, options, backend):
    check_normed_heads((7, 3), counts, dim, backend, HALF, **options)


@pytest.mark.parametrize("tokens", [(1, 1), (0, 2), (2, 0)])
def test_few_tokens(tokens, backend):
    check_normed_heads(tokens, (6, 2, 2), 64, backend, HALF)


@needs_triton
def test_programs_that_loop_give_the_same_bits_each_time():
    def run():
        torch.manual_seed(0)
        with kernels_only() as launched:
            got = check_normed_heads((20011 if GPU else 139, 3), (6, 2, 2), 64, "triton", HALF)
        assert launched == {"qk_norm_forward", "qk_norm_backward"}
        return got

    assert_identical(run(), run())


def test_a_call_without_gradients_gives_the_same_heads(backend):
    spec, packed = SPEC._replace(triton=backend == "triton"), randn(3, 2, 16, grad=True)
    inputs = QKNormInputs(randn(4), randn(4), rope_frequencies(4), None)
    with torch.no_grad():
        got = split_normed_heads(spec, packed, inputs)
    torch.testing.assert_close(got, split_normed_heads(spec, packed, inputs))


def test_gradcheck():
    def function(packed, q_weight, k_weight):
        inputs = QKNormInputs(q_weight, k_weight, rope_frequencies(4), None)
        return split_normed_heads(SPEC, packed, inputs)

    leaves = [randn(*shape, dtype=F64, grad=True) for shape in ((3, 2, 24), (6,), (6,))]
    assert torch.autograd.gradcheck(function, leaves)


def test_a_weight_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"k_norm.weight must have shape \(4,\)"):
        split_normed_heads(SPEC, randn(3, 2, 16), QKNormInputs(randn(4), randn(3), None, None))
