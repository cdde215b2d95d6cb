"""Muon's Newton-Schulz iteration on whole matrices, with the polynomial of `torch.optim.Muon`.

A step multiplies a wide matrix X by Z = aI + bG + cG², where G = XXᵀ is its Gram matrix. The next
Gram matrix is then ZGZ. So several steps can run on the small square matrices alone, and X is
multiplied once, by the product of their Z. All of those are polynomials in G, and so symmetric.

Rounding gives G small negative eigenvalues, which each such step makes 12 times as large. So G is
computed from X again after at most three steps, and a GPU works in float16, which has three more
bits than bfloat16. No value comes near float16's limit, because X starts with a norm of 1.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tpnorm.ops.backend import Backend, uses_triton
from tpnorm.ops.symmetric.api import symmetric_product

_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


def input_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for matrices that are not yet normalised, and so need a wide range."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def output_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which the iteration runs. Most CPUs are slow in 16 bits."""
    return torch.float32 if device.type == "cpu" else torch.float16


def cost(count: int, rows: int, columns: int) -> int:
    """Return a number that is about proportional to the time for so many matrices of a shape."""
    short, long = sorted((rows, columns))
    return count * short**2 * (2 * long + 5 * short)


def orthogonalise(
    stacks: Sequence[Tensor], *, steps: int, dtype: torch.dtype, backend: Backend
) -> Sequence[Tensor]:
    """Return each `[count, rows, columns]` stack with its matrices' singular values near 1.

    The stacks must agree in their rows and columns. They run as one batch, in `dtype`.
    """
    counts = [len(stack) for stack in stacks]
    _, rows, columns = stacks[0].shape
    x = stacks[0].new_empty((sum(counts), rows, columns), dtype=dtype)
    # The CPU sums a long vector in order, and loses digits in float32.
    wide = torch.float64 if x.is_cpu else torch.float32
    for stack, normalised in zip(stacks, x.split(counts), strict=True):
        norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True, dtype=wide)
        torch.div(stack, norms.float().clamp_(min=_LEAST_NORM), out=normalised)
    del normalised  # it would keep the first `x` alive

    triton, is_wide = uses_triton(x, backend), rows <= columns
    with torch.autocast(x.device.type, enabled=False):
        for run in _runs(steps, rows, columns):
            factor = _factor(x if is_wide else x.mT, run, triton)
            x = factor @ x if is_wide else x @ factor
    return x.split(counts)


def _runs(steps: int, rows: int, columns: int) -> list[int]:
    """Divide the steps into runs, each of which computes the Gram matrix from X once."""
    if 4 * max(rows, columns) < 5 * min(rows, columns):  # ZGZ would cost more than it saves
        return [1] * steps
    first = min(steps, 2)
    return [first, *(min(3, steps - done) for done in range(first, steps, 3))]


def _factor(x: Tensor, steps: int, triton: bool) -> Tensor:
    """Return the symmetric matrices by which `steps` steps multiply the wide matrices `x`."""
    product = partial(symmetric_product, triton=triton)
    gram = product(x, x)
    factor = z = product(gram, gram, alpha=_C, added=gram, beta=_B, diagonal=_A)
    for _ in range(steps - 1):
        gram = product(z, product(gram, z))
        z = product(gram, gram, alpha=_C, added=gram, beta=_B, diagonal=_A)
        factor = product(z, factor)
    return factor
