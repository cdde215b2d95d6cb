"""The iteration's accuracy, and its kernel."""

import pytest
import torch

from tests.ops.accuracy import BACKENDS, DEVICE, F16, randn
from tpnorm.ops.symmetric.api import symmetric_product
from tpnorm.optim.newton_schulz import orthogonalise


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("size", "inner"),
    [
        (1, 3),
        (64, 128),
        (150, 70),
        (200, 1),
        pytest.param(512, 1024, marks=pytest.mark.gpu),
        pytest.param(601, 333, marks=pytest.mark.gpu),
    ],
)
def test_symmetric_product(size, inner, transposed, backend):
    x = randn(2, inner, size, dtype=F16).mT if transposed else randn(2, size, inner, dtype=F16)
    added = randn(2, size, size, dtype=F16)
    added = added + added.mT
    options = {"alpha": 0.5, "beta": -3.0, "diagonal": 7.0, "triton": backend == "triton"}
    got = symmetric_product(x, 2 * x, added=added, **options)
    want = x.double() @ x.double().mT - 3 * added.double() + 7 * torch.eye(size, device=DEVICE)
    torch.testing.assert_close(got.double(), want, rtol=2e-3, atol=1e-2)
    assert torch.equal(got, got.mT)


def _exact(x, steps):
    x = x.double() / x.double().norm()
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x


def _torchs(x, steps):
    weight = torch.zeros_like(x)
    weight.grad = x.clone()
    torch.optim.Muon([weight], lr=1, weight_decay=0, momentum=0, ns_steps=steps).step()
    return -weight / max(1, x.shape[0] / x.shape[1]) ** 0.5


_SPECTRA = {
    "flat": lambda index: torch.ones_like(index),
    "falling": lambda index: 1 / index,
    "steep": lambda index: 1 / index**2,
    "rank 4": lambda index: (index <= 4).float(),
    "one spike": lambda index: 1e-3 + (index == 1),
}


@pytest.mark.parametrize("spectrum", _SPECTRA)
@pytest.mark.parametrize(
    ("rows", "columns", "steps"),
    [
        (32, 128, 5),
        (128, 32, 5),
        (48, 48, 5),
        (32, 128, 9),
        pytest.param(1024, 512, 5, marks=pytest.mark.gpu),
    ],
)
def test_float16_on_the_gram_matrix_is_as_accurate_as_torch(rows, columns, steps, spectrum):
    """Most of either error comes from rounding the input to bfloat16, which both do."""
    rank = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(size, rank))[0] for size in (rows, columns))
    x = (1e-5 * left * _SPECTRA[spectrum](torch.arange(1.0, rank + 1)) @ right.T).to(DEVICE)
    backend = "triton" if x.is_cuda else "torch"
    (got,) = orthogonalise([x[None].bfloat16()], steps=steps, dtype=F16, backend=backend)
    want = _exact(x, steps)
    assert (got[0] - want).norm() <= 1.1 * (_torchs(x, steps) - want).norm()
    assert torch.linalg.matrix_norm(got[0].double().cpu(), 2) < 1.25


def test_zeros_stay_zeros_beside_other_matrices():
    x = randn(8, 24)
    stacks = [torch.stack([0 * x, 1e15 * x]), x[None]]
    pair, alone = orthogonalise(stacks, steps=5, dtype=F16, backend="torch")
    assert not pair[0].any()
    torch.testing.assert_close(pair[1], alone[0], rtol=0, atol=5e-3)
