"""Every kernel on shapes that fill no block. Few variants, so that a memory checker can run it:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest <this file>
"""

import pytest

from tests.ops.accuracy import F32, HALF, needs_triton
from tests.ops.cases import check_gated, check_heads, check_logits, check_norm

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


@pytest.mark.parametrize("width", [3, 4099])
def test_logits(width):
    check_logits(width, "triton", HALF)
