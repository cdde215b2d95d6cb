"""The symmetric product in plain PyTorch, with the signature and the result of the kernel."""

import torch
from torch import Tensor


def forward(
    a: Tensor, b: Tensor, added: Tensor | None, factors: tuple[float, float, float], out: Tensor
) -> None:
    alpha, beta, diagonal = factors
    if added is None:
        added, beta = out, 0.0
    torch.baddbmm(added, a, b.mT, beta=beta, alpha=alpha, out=out)
    out.diagonal(dim1=1, dim2=2).add_(diagonal)
    torch.add(out.tril(), out.tril(-1).mT, out=out)
