"""Dtypes of matrix products, and products that accumulate in float32."""

import torch
from torch import Tensor


def product_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype that `x @ weight.T` runs in, as in `nn.Linear`, once the two are seen to fit."""
    if x.device != weight.device:
        raise ValueError(f"x is on {x.device}, but weight is on {weight.device}")
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    if autocast and torch.float64 not in (x.dtype, weight.dtype):
        return torch.get_autocast_dtype(kind)
    if x.dtype is not weight.dtype:
        raise TypeError(f"x is {x.dtype}, but weight is {weight.dtype} and autocast is off")
    return x.dtype


def add_product_(total: Tensor, a: Tensor, b: Tensor, beta: int = 1) -> None:
    """`total = beta * total + a @ b`, with no rounding to the operands' dtype on the way."""
    if a.dtype is total.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta)
