"""The ColossalAI adapter against float64, and on a GPU against ColossalAI."""

import pytest
import torch.nn.functional as F

from tests.ops.accuracy import F32, HALF, check, outputs_and_grads, randn
from tests.parity import assert_same
from tpnorm.compat.colossalai import LlamaActCombine


@pytest.mark.parametrize("dtype", [F32, HALF])
def test_results_and_gradients(dtype):
    def plain(x_gate, x_up):
        return x_gate[..., :37] * F.silu(x_gate[..., 37:]) * x_up

    tensors = {"x_gate": randn(2, 3, 74, dtype=dtype), "x_up": randn(2, 3, 37, dtype=dtype)}
    check(LlamaActCombine.apply, plain, tensors)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"^x_gate must have shape \(2, 16\)"):
        LlamaActCombine.apply(randn(2, 8), randn(2, 8))
    with pytest.raises(ValueError, match=r"^activation"):
        LlamaActCombine.apply(randn(2, 16), randn(2, 8), "geglu")


@pytest.mark.gpu
def test_against_colossalai():
    peer = pytest.importorskip("colossalai.kernel.triton.llama_act_combine_kernel")
    inputs = randn(2, 3, 128), randn(2, 3, 64)
    got, want = (
        dict(enumerate(outputs_and_grads(function.apply, *inputs)))
        for function in (LlamaActCombine, peer.LlamaActCombine)
    )
    assert_same(got, want)
