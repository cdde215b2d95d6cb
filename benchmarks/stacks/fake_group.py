"""One rank of a larger group on torch's fake process group, which has no wire time.

Its all-gather copies the local shard into every slot. Its reduce-scatter and all-to-all, in some
versions, leave the output unwritten; the zeros or NaNs that then fill the model make matmuls
faster, and by a different amount for each stack. There, this module adds one copy.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks.timing import DEVICE


def _reduce_scatter_writes(size: int) -> bool:
    output = torch.zeros(1, device=DEVICE)
    dist.reduce_scatter_tensor(output, torch.ones(size, device=DEVICE))
    return bool(output)


def _make_reduce_scatter_write() -> None:
    """Hand rank 0 its own slice, in `torch.distributed` and in the functional collectives."""

    def writing(original: Any) -> Any:
        def method(group: Any, output: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
            output.detach().copy_(source.detach().reshape(-1, *output.shape)[0])
            return original(group, output, source, *args, **kwargs)

        return method

    for name in ("_reduce_scatter_base", "reduce_scatter_single"):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, writing(getattr(dist.ProcessGroup, name)))

    def functional(source: Tensor, op: str, size: int, group: Any) -> Tensor:
        return source[: len(source) // size].clone(memory_format=torch.contiguous_format)

    torch.library.impl("_c10d_functional::reduce_scatter_tensor", DEVICE, functional)


def _all_to_all_writes(size: int) -> bool:
    output = torch.zeros(size, device=DEVICE)
    dist.all_to_all_single(output, torch.ones(size, device=DEVICE))
    return bool(output.all())


def _make_all_to_all_write() -> None:
    """Fill the output with rank 0's own input, repeated as often as it takes."""
    original = dist.ProcessGroup.alltoall_base

    def method(group: Any, output: Tensor, source: Tensor, *args: Any, **kwargs: Any) -> Any:
        values = source.detach().flatten()
        for part in output.detach().view(-1).split(len(values)) if len(values) else ():
            part.copy_(values[: len(part)])
        return original(group, output, source, *args, **kwargs)

    setattr(dist.ProcessGroup, original.__name__, method)


@functools.cache
def fake_mesh(size: int) -> DeviceMesh:
    """Make this process rank 0 of `size`. There can be one such group in a process."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    if not _reduce_scatter_writes(size):
        _make_reduce_scatter_write()
    if not _all_to_all_writes(size):
        _make_all_to_all_write()
    return init_device_mesh(DEVICE, (size,))
