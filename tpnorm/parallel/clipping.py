"""Gradient clipping by the norm of the unsharded model."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.parallel.parameters import unwrap
from tpnorm.parallel.state import Entry, gradient_entries


def _split_over(entry: Entry) -> tuple[Any, ...]:
    """The process groups whose ranks hold different parts of a gradient."""
    grad, groups = entry.grad, []
    if isinstance(grad, DTensor):
        for axis, placement in enumerate(grad.placements):
            if placement.is_partial():
                raise ValueError(f"module's {entry.name} has a Partial gradient: reduce it first")
            if not placement.is_replicate():
                groups.append(grad.device_mesh.get_group(axis))
    on_mesh = isinstance(grad, DTensor) and entry.group.mesh is not None
    if entry.layout.dim is not None and entry.group.size > 1 and not on_mesh:
        groups.append(entry.group.process_group)
    return tuple(group for group in groups if group.size() > 1)


@torch.no_grad()
def clip_grad_norm_(module: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that their 2-norm is at most `max_norm`, and return the norm before.

    Replicated parameters count once, and the norm is the same on every rank. If it is not finite,
    all gradients become NaN, so that every rank sees an overflow on any of them.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, int | float):
        raise TypeError(f"max_norm must be a number, got {type(max_norm).__name__}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    buckets: dict[tuple[Any, ...], list[Tensor]] = {}
    for entry in gradient_entries(module):
        grad = unwrap(entry.grad)
        buckets.setdefault((_split_over(entry), grad.dtype, grad.device), []).append(grad)
    if not buckets:
        return torch.zeros(())
    squares = []
    for (groups, dtype, device), grads in buckets.items():
        # The CPU sums a long vector in order, and loses digits in float32.
        wide = torch.float64 if device.type == "cpu" or dtype is torch.float64 else torch.float32
        square = torch.stack(torch._foreach_norm(grads, 2, dtype=wide)).double().square().sum()
        for group in groups:
            dist.all_reduce(square, group=group)
        squares.append(square)
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    norm = norm if any(key[1] is torch.float64 for key in buckets) else norm.float()
    factor = torch.where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp(max=1.0), torch.nan)
    for (_, _, device), grads in buckets.items():
        torch._foreach_mul_(grads, factor.to(device))
    return norm
