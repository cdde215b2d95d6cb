"""The steps of a router, forward and backward. They record no graph, and check no argument."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tpnorm.kernels.spec import Routed, RouterSpec
from tpnorm.ops.backend import compute_dtype, kernel_module
from tpnorm.ops.operators import opaque_to_compiler
from tpnorm.ops.router import reference


def _path(spec: RouterSpec) -> Any:
    return kernel_module("router") if spec.triton else reference


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Return a block in which autocast is off for the device of `x`."""
    kind = x.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()  # to save host time


def _allocate_product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]), dtype=compute_dtype(a.dtype))


@opaque_to_compiler("wide_matmul", _allocate_product)
def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` in float32 or wider, with no operand rounded, whatever autocast says."""
    wide = compute_dtype(a.dtype)
    with without_autocast(a):
        if a.is_cuda and a.dtype is b.dtype and a.dtype is not wide:
            return torch.mm(a, b, out_dtype=wide)  # products of 16-bit values are exact in float32
        return a.to(wide) @ b.to(wide)


def _allocate_routed(spec: RouterSpec, logits: Tensor, batch: int, *_: Any) -> Routed:
    tokens, experts = logits.shape
    return Routed(
        chosen=logits.new_empty((tokens, spec.top_k), dtype=torch.int32),
        weights=logits.new_empty((tokens, spec.top_k)),
        totals=logits.new_empty((batch, 2, experts)),
    )


@opaque_to_compiler("route", _allocate_routed)
def route(
    spec: RouterSpec, logits: Tensor, batch: int, given: Tensor | None, real: Tensor | None
) -> Routed:
    """Choose each token's experts from its logits, unless they are `given`, and weigh them.

    `real` is false for the tokens that the totals leave out.
    """
    out = _allocate_routed(spec, logits, batch)
    if not len(logits):
        out.totals.zero_()
        return out
    given, real = (None if t is None else t.contiguous() for t in (given, real))
    _path(spec).forward(spec, logits.contiguous(), given, real, out)
    return out


def _allocate_dlogits(spec: RouterSpec, dtype: torch.dtype, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=dtype)


@opaque_to_compiler("route_backward", _allocate_dlogits)
def route_backward(
    spec: RouterSpec,
    dtype: torch.dtype,
    logits: Tensor,
    real: Tensor | None,
    chosen: Tensor,
    weights: Tensor,
    dweights: Tensor,
    dshares: Tensor | None,
) -> Tensor:
    """Return the logits' gradient in `dtype`, from those of the weights and the summed shares."""
    dlogits = _allocate_dlogits(spec, dtype, logits)
    tensors = (logits, real, chosen, weights, dweights, dshares)
    if len(logits):
        _path(spec).backward(spec, *[t if t is None else t.contiguous() for t in tensors], dlogits)
    return dlogits
