"""The symmetric product. It serves an optimizer, and so has no backward."""

from torch import Tensor

from tpnorm.ops.backend import kernel_module
from tpnorm.ops.symmetric import reference


def symmetric_product(
    a: Tensor,
    b: Tensor,
    *,
    triton: bool,
    alpha: float = 1.0,
    added: Tensor | None = None,
    beta: float = 1.0,
    diagonal: float = 0.0,
) -> Tensor:
    """Return `alpha * a @ b.mT + beta * added + diagonal * identity`, which must be symmetric.

    `a` and `b` are `[matrices, size, inner]`. Half of the result is the mirror image of the other.
    """
    count, size, inner = a.shape
    if size * max(size, inner) >= 2**31:
        raise ValueError(f"a matrix of {size} by {inner} is too large: the limit is 2**31 elements")
    if not (a.mT.is_contiguous() and b.mT.is_contiguous()):
        a, b = a.contiguous(), b.contiguous()
    out = a.new_empty((count, size, size))
    path = kernel_module("symmetric") if triton else reference
    path.forward(a, b, None if added is None else added.contiguous(), (alpha, beta, diagonal), out)
    return out
