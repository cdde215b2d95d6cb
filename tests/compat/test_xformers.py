"""The xformers adapter against float64, and on a GPU against xformers."""

import pytest
import torch
import torch.nn.functional as F

from tests.ops.accuracy import DEVICE, HALF, assert_identical, check, laid_out, randn
from tests.parity import assert_same
from tpnorm.compat import xformers as ours


def plain_norm(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def test_rms_norm():
    tensors = {"x": randn(2, 3, 40, dtype=HALF), "weight": randn(40, dtype=HALF)}
    check(ours.rms_norm, plain_norm, tensors)


@pytest.mark.parametrize("layout", ["contiguous", "stepped"])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm_add_works_in_place(layout, weighted):
    x, y, weight = laid_out(randn(6, 40), layout), randn(6, 40), randn(40) if weighted else None
    total, before = x + y, y.clone()
    got = ours.rms_norm_add(x, y, weight, 0.1)
    assert_identical((x, y), (total, before))
    assert_same(got, plain_norm(total.double(), weight.double() if weighted else None, 0.1))


def test_gradients_pass_through_repeated_increments():
    def fused(x, y, weight):
        x = x.clone()
        y = y + ours.rms_norm(x, weight)
        return ours.rms_norm_add(x, ours.rms_norm_add(x, y, weight), weight), x

    def plain(x, y, weight):
        y = y + plain_norm(x, weight)
        total = x + y + plain_norm(x + y, weight)
        return plain_norm(total, weight), total

    check(fused, plain, {"x": randn(6, 40), "y": randn(6, 40), "weight": randn(40)})


@pytest.mark.parametrize("weighted", [False, True])
def test_module(weighted):
    norm, x, y = ours.RMSNorm(40, weighted, 0.1).to(DEVICE), randn(6, 40), randn(6, 40)
    assert list(norm.state_dict()) == ["weight"] * weighted
    want = plain_norm(x.double() + y, eps=0.1)
    assert_same(norm.increment_and_forward_(x, y), want)
    assert_same(norm(x), want)


def test_a_refused_call_leaves_x_alone():
    x = randn(6, 40)
    before = x.clone()
    with pytest.raises(ValueError, match=r"^y must have shape"):
        ours.rms_norm_add(x, randn(40), None)
    with pytest.raises(ValueError, match=r"^weight must have shape"):
        ours.rms_norm_add(x, before, randn(41, grad=True))
    assert_identical(x, before)


@pytest.mark.gpu
def test_against_xformers():
    peer = pytest.importorskip("xformers.ops.rmsnorm")
    x, y, weight = randn(6, 256), randn(6, 256), randn(256)
    twin = x.clone()
    with torch.no_grad():
        assert_same(ours.rms_norm(x, weight), peer.rms_norm(x, weight))
        assert_same(ours.rms_norm_add(x, y, weight), peer.rms_norm_add(twin, y, weight))
    assert_same(x, twin)
