"""Gradient clipping by the norm of the unsharded model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tpnorm.parallel.group import spans
from tpnorm.parallel.pipelining import PPGroup, pipeline_group, stages_in, sum_over_stages
from tpnorm.parallel.state import Entry, check_unknown, entries, gradient_entries
from tpnorm.torch_internals import devices_served, norms_of, scale_all_, unwrap


class _Bucket(NamedTuple):
    """Gradients whose squares are added up together."""

    summed_over: tuple[Any, ...]  # the process groups whose ranks hold different parts
    averaged_over: tuple[Any, ...]  # those whose ranks agree only up to rounding
    dtype: torch.dtype
    device: torch.device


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


def _sum_of_squares(bucket: _Bucket, grads: list[Tensor]) -> Tensor:
    # The CPU sums a long vector in order, and loses digits in float32.
    needs_double = bucket.device.type == "cpu" or bucket.dtype is torch.float64
    norms = norms_of(grads, torch.float64 if needs_double else torch.float32)
    square = torch.stack(norms).double().square().sum()
    for group in bucket.summed_over:
        dist.all_reduce(square, group=group)
    for group in bucket.averaged_over:
        device = square.device
        if device.type not in devices_served(group):  # a gradient on the CPU, beside NCCL
            square = square.cuda()
        dist.all_reduce(square, group=group)
        square = square.to(device) / group.size()
    return square


@torch.no_grad()
def clip_grad_norm_(
    module: nn.Module | Sequence[nn.Module], max_norm: float, *, pp_group: PPGroup = None
) -> Tensor:
    """Scale the gradients so that their 2-norm is at most `max_norm`, and return the norm before.

    Replicated parameters count once, and the norm is the same on every rank. If it is not finite,
    all gradients become NaN, so that every rank sees an overflow on any of them.

    In a pipeline, `module` is this rank's stage or a list of its stages, and the norm spans
    `pp_group`.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, int | float):
        raise TypeError(f"max_norm must be a number, got {type(max_norm).__name__}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    if isinstance(module, list | tuple) and all(isinstance(part, nn.Module) for part in module):
        module = nn.ModuleList(module)
    whole: Any = module
    found, stages = list(entries(whole)), stages_in(whole)
    pipeline = pipeline_group(pp_group, stages)
    compared_over = check_unknown(found, gradients=True)
    buckets: dict[_Bucket, list[Tensor]] = {}
    for entry in gradient_entries(found):
        grad = unwrap(entry.grad)
        averaged_over = tuple(
            group.process_group
            for group in compared_over
            if entry.sharding is None and not spans(entry.tensor, group)
        )
        bucket = _Bucket(_split_over(entry), averaged_over, grad.dtype, grad.device)
        buckets.setdefault(bucket, []).append(grad)
    if not buckets and pipeline is None:
        return torch.zeros(())
    squares = [_sum_of_squares(bucket, grads) for bucket, grads in buckets.items()]
    squares = squares or [torch.zeros((), dtype=torch.float64)]
    total = torch.stack([square.to(squares[0].device) for square in squares]).sum()
    norm = (total if pipeline is None else sum_over_stages(total, stages, pipeline)).sqrt()
    if not any(bucket.dtype is torch.float64 for bucket in buckets):
        norm = norm.float()
    factor = torch.where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp(max=1.0), torch.nan)
    for bucket, grads in buckets.items():
        scale_all_(grads, factor.to(bucket.device))
    return norm
