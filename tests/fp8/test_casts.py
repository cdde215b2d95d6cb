"""Each kernel's FP8 output against torch's own cast, on shapes that fill no tile."""

import math

import pytest
import torch

from tests.fp8.reference import E4M3, E5M2, assert_is_cast_of
from tests.ops.accuracy import BACKENDS, DEVICE, F32, HALF, laid_out, randn
from tpnorm.kernels.spec import Fp8Norm, Fp8Tensor, GatedInputs, GatedSpec, NormInputs, Seed
from tpnorm.ops.fp8 import api as fp8
from tpnorm.ops.gated import autograd as gated
from tpnorm.ops.norm import autograd as norm
from tpnorm.ops.norm.arguments import NormOptions, check

FLIPS = 1e-3  # two kernels may contract the same arithmetic differently


@pytest.fixture(params=BACKENDS)
def triton(request):
    return request.param == "triton"


def _cast(x, triton, dtype=E4M3, wanted=fp8.BOTH, through=None):
    through = through or x.dtype
    return fp8.cast(x, fp8.amax(x, through, triton), dtype, wanted, through, triton)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize(
    ("shape", "layout", "source", "wanted"),
    [
        ((1, 16), "contiguous", HALF, fp8.BOTH),
        ((67, 3, 208), "padded", HALF, fp8.BOTH),
        ((33, 1040), "contiguous", F32, fp8.COLUMNS),
        ((5, 7, 48), "transposed", F32, fp8.ROWS),
    ],
)
def test_cast(triton, dtype, shape, layout, source, wanted):
    x = laid_out((randn(*shape) * (3 * randn(*shape)).clamp(max=8).exp()).to(source), layout)
    assert_is_cast_of(_cast(x, triton, dtype, wanted), x, dtype)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_half_value_rounds_as_in_torch(triton, dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(torch.float16)
    x = x.where(x.abs() <= torch.finfo(dtype).max, 0).view(-1, 256)
    assert_is_cast_of(_cast(x, triton, dtype), x, dtype)


def test_float32_is_rounded_as_autocast_would_first(triton):
    x = randn(64, 64).clamp(-3, 3)
    x[0, 0] = 3.5001  # which would need the next scale
    assert_is_cast_of(_cast(x, triton, through=HALF), x.to(HALF))


@pytest.mark.parametrize("largest", [0.0, 1e-38, 1e-30, 448.0, 448.01, 3e38])
def test_scales_are_sound(triton, largest):
    x = randn(4, 16).clamp(-1, 1) * largest
    x[3, 15] = -largest
    got = _cast(x, triton)
    assert_is_cast_of(got, x)
    assert got.rows.float().isfinite().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
def test_what_is_not_finite_gives_a_scale_of_nan(triton, value):
    x = randn(70, 32, dtype=HALF)
    x[69, 2] = value
    assert _cast(x, triton).scale.isnan()
    spec = GatedSpec("silu", triton, interleaved=True)
    out, saved = fp8.gated_forward(spec, x, True)
    assert out.scale.isnan() and saved.scale.isnan()
    dpairs, _ = fp8.gated_backward(
        spec, x[:, :16], x.nan_to_num(0, 0, 0), None, E4M3, fp8.BOTH, True
    )
    assert dpairs.scale.isnan()
    norm_spec, inputs = check(
        NormOptions(False, 1e-6)._replace(backend=_backend(triton)), NormInputs(x)
    )
    assert fp8.norm_forward(norm_spec, inputs, Seed())[0].y[69].float().isnan().any()


def _backend(triton):
    return "triton" if triton else "torch"


def test_transpose(triton):
    x = randn(131, 2, 144)
    rows, _, scale = _cast(x, triton, wanted=fp8.ROWS)
    assert_is_cast_of(Fp8Tensor(None, fp8.transpose(rows, triton), scale), x)


@pytest.mark.parametrize(
    ("shape", "has_weight", "options"),
    [
        ((37, 2, 80), True, {"centered": False, "dropout_p": 0.2}),
        ((5, 1, 5120), True, {"centered": True, "zero_centered": True}),
        ((3, 1, 48), False, {"centered": False, "round_before_weight": True}),
        pytest.param((2, 1, 33008), True, {"centered": False}, marks=pytest.mark.slow),
    ],
)
def test_norm(triton, shape, has_weight, options):
    x, residual, width = randn(*shape, dtype=HALF), randn(*shape), shape[-1]
    x[0, 0, 1] = 1e4  # so that one value reaches the bound
    weight = randn(width) if has_weight else None
    bias = randn(width) if options["centered"] else None
    options = NormOptions(eps=1e-5, backend=_backend(triton), adds=True, **options)
    spec, inputs = check(options, NormInputs(x, residual, weight, bias))
    want = norm.forward(spec, inputs, Seed(5), keep_stats=True)
    factor = (weight + options.zero_centered).abs() if has_weight else torch.ones(1)
    bound = (factor * width**0.5 + (0 if bias is None else bias.abs())).max().item()

    got, scale = fp8.norm_forward(spec, inputs, Seed(5))
    assert torch.equal(got.h, want.h)
    assert_is_cast_of(Fp8Tensor(got.y, None, scale), want.y, largest=bound, flips=FLIPS)
    again = fp8.recast_norm(spec, Fp8Norm(got.h, weight, bias, got.stats, scale), fp8.BOTH)
    assert_is_cast_of(again._replace(scale=scale), want.y, largest=bound, flips=FLIPS)


@pytest.mark.parametrize("saves_8_bits", [False, True])
@pytest.mark.parametrize(
    ("shape", "activation", "clamp"), [((67, 2, 272), "silu", None), ((3, 16), "gelu_tanh", 1.5)]
)
@pytest.mark.slow
def test_gated(triton, shape, activation, clamp, saves_8_bits):
    spec = GatedSpec(activation, triton, clamp, interleaved=True)
    dout, pairs = randn(*shape, dtype=HALF), randn(*shape[:-1], 2 * shape[-1], dtype=HALF)
    out, saved = fp8.gated_forward(spec, pairs, saves_8_bits)
    assert_is_cast_of(out, gated.forward(spec, GatedInputs(pairs)), flips=FLIPS)

    for_backward = pairs, None
    if saves_8_bits:
        assert_is_cast_of(saved, pairs)
        for_backward, pairs = (saved.rows, saved.scale), (saved.rows.float() * saved.scale).to(HALF)
    want = gated.backward(spec, dout, GatedInputs(pairs), with_dbias=False, with_output=True)
    dpairs, again = fp8.gated_backward(spec, dout, *for_backward, E5M2, fp8.BOTH, True)
    assert_is_cast_of(dpairs, want.dgate, E5M2, flips=FLIPS)
    assert_is_cast_of(again, want.out, flips=FLIPS)
