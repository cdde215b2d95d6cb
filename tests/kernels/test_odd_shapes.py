"""Every kernel on shapes that fill no block. Few variants, so that a memory checker can run it:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest <this file>
"""

import pytest
import torch

from tests.ops.accuracy import DEVICE, F32, HALF, needs_triton
from tests.ops.cases import check_gated, check_heads, check_logits, check_norm, check_normed_heads
from tests.ops.test_experts import check_experts, choices, operands
from tpnorm.kernels.spec import RouterSpec
from tpnorm.ops.router.api import route, route_backward
from tpnorm.ops.symmetric.api import symmetric_product

pytestmark = needs_triton


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((3, 1), "contiguous"), ((37, 127), "padded"), ((5, 5123), "offset"), ((3, 9001), "padded")],
)
def test_rms_norm(shape, layout):
    check_norm("rms_norm", shape, "triton", HALF, "weight", layout=layout)


@pytest.mark.parametrize("shape", [(3, 23, 3), (3, 3, 1000), (1, 3, 33001)])
@pytest.mark.slow
def test_norm_with_every_operand(shape):
    options = {"norm": "layer", "dropout_p": 0.3, "seq_dim": 1, "dtypes": {"residual": F32}}
    check_norm("parallel_add_norm", shape, "triton", HALF, **options)


@pytest.mark.parametrize(
    ("shape", "operands", "options"),
    [
        ((131, 3), "up multiplier bias", {"clamp": 1.5, "layout": "padded"}),
        ((3, 1031), "bias", {}),
        ((7, 333), "", {"interleaved": True, "layout": "offset"}),
    ],
)
def test_gated(shape, operands, options):
    check_gated("silu", shape, "triton", HALF, operands, **options)


@pytest.mark.parametrize(("counts", "dim", "seq_dim"), [((9, 3, 3), 6, 0), ((5,), 72, 1)])
def test_rotary(counts, dim, seq_dim):
    check_heads((7, 3), counts, dim, "triton", HALF, seq_dim=seq_dim, last_position=50)


@pytest.mark.parametrize(("dim", "rotary_dim", "seq_dim"), [(6, 6, 0), (72, 10, 1)])
def test_qk_norm(dim, rotary_dim, seq_dim):
    options = {"rotary_dim": rotary_dim, "seq_dim": seq_dim, "last_position": 50}
    check_normed_heads((7, 3), (9, 3, 3), dim, "triton", HALF, **options)


@pytest.mark.parametrize("width", [3, 4099])
def test_logits(width):
    check_logits(width, "triton", HALF)


@pytest.mark.gpu  # the interpreter has these shapes in `tests/ops`
@pytest.mark.parametrize(("hidden", "ffn"), [(264, 136), (67, 33)], ids=["by TMA", "unaligned"])
def test_experts(hidden, ffn):
    chosen = choices(333, 4, 2) + 2  # more than are saved, and some for another rank
    tensors = operands(chosen, hidden, ffn, 3, HALF, bias=True)
    check_experts(chosen, tensors, "triton", first_expert=3, num_experts=40)


def test_router():
    logits, real = torch.randn(3 * 37, 11, device=DEVICE), torch.arange(111, device=DEVICE) % 5 > 0
    results = []
    for triton in (True, False):
        spec = RouterSpec(3, sigmoid=False, normalize=True, triton=triton, seq_dim=0)
        chosen, weights, totals = route(spec, logits, 3, None, real)
        dlogits = route_backward(spec, F32, logits, real, chosen, weights, weights, totals[:, 0])
        results.append((chosen, weights, totals, dlogits))
    torch.testing.assert_close(*results)


def test_symmetric_product():
    x = torch.randn(2, 150, 67, device=DEVICE, dtype=torch.float16)
    got = symmetric_product(x, x, triton=True)
    torch.testing.assert_close(got.double(), x.double() @ x.double().mT, rtol=2e-3, atol=1e-2)
