"""Creates and initialises shards, and hides whether they are plain tensors or DTensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Layout
from tpnorm.parallel.plain_shards import guard_state
from tpnorm.torch_internals import place_like, placement_of, unwrap, version_of, waited

_INIT_BLOCK = 2**22  # elements drawn at a time
# Inside `seeds_drawn_by`, the names of the parameters on the meta device that would draw a seed.
_undrawn: ContextVar[list[str]] = ContextVar("undrawn")


def as_dtensor(local: Tensor, mesh: DeviceMesh, placements: Any, shape: Sequence[int]) -> DTensor:
    """Return the contiguous DTensor of this whole `shape` whose shard on this rank is `local`."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
    )


class ToLocal(torch.autograd.Function):
    """`DTensor.to_local` that waits for an async collective, and gives a gradient dense strides.

    torch 2.11's own infers an uneven gradient's strides from each rank's shard. The ranks may then
    disagree, and some start an all-gather that the others never join.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.layout = (x.device_mesh, x.placements, x.shape) if isinstance(x, DTensor) else None
        return waited(unwrap(x)).detach()

    @staticmethod
    def backward(ctx: Any, dlocal: Any) -> Tensor:
        return dlocal if ctx.layout is None else as_dtensor(dlocal.contiguous(), *ctx.layout)


def _is_uneven(x: DTensor) -> bool:
    splits = zip(x.placements, x.device_mesh.shape, strict=True)
    return any(isinstance(split, Shard) and x.shape[split.dim] % ranks for split, ranks in splits)


def to_local(parameter: Any) -> Any:
    """This rank's part of a parameter as a plain tensor, differentiably, with any kind of group."""
    if not isinstance(parameter, DTensor):
        return parameter
    is_recorded = parameter.requires_grad and torch.is_grad_enabled()
    if is_recorded and not torch.compiler.is_compiling() and _is_uneven(parameter):
        return ToLocal.apply(parameter)
    return parameter.to_local()


def operand(parameter: Any) -> Any:
    """Prepare `parameter` for an autograd function that calls `unwrap` and `as_gradient`."""
    return to_local(parameter) if torch.compiler.is_compiling() else parameter


class Description(NamedTuple):
    """What backward needs to know of a parameter. It keeps no computed weight's memory."""

    shape: torch.Size  # the local one
    dtype: torch.dtype
    placement: Any = None  # these three are for a DTensor
    dtensor: Any = None
    version: int | None = None

    def check_unchanged(self) -> None:
        """Raise if the DTensor or its local tensor has changed. Autograd watches only one."""
        if self.version is not None and version_of(self.dtensor) != self.version:
            raise RuntimeError(
                f"a parameter of shape {tuple(self.dtensor.shape)} has been modified by an inplace "
                "operation between forward and backward, so its gradients would be wrong"
            )


def describe(parameter: Tensor) -> Description:
    if not isinstance(parameter, DTensor):
        return Description(parameter.shape, parameter.dtype)
    described = unwrap(parameter).shape, parameter.dtype, placement_of(parameter)
    if torch.compiler.is_compiling() or not parameter.is_leaf or parameter.is_inference():
        return Description(*described)
    return Description(*described, parameter, version_of(parameter))


def as_gradient(local: Tensor, description: Description) -> Tensor:
    """Give a local gradient the shape, dtype and kind of its parameter, which must be unchanged."""
    if local.shape != description.shape:
        local = local.view(description.shape)
    if local.dtype is not description.dtype:
        local = local.to(description.dtype)
    if description.placement is None:
        return local
    description.check_unchanged()
    return place_like(local, description.placement)


def to_group_kind(local: Tensor, layout: Layout, group: Group) -> Tensor:
    """Wrap `local` in a DTensor if the group is a mesh, and else return it as it is."""
    if group.mesh is None:
        return local
    if not local.is_meta and local.device.type != group.mesh.device_type:
        raise ValueError(
            f"device is {local.device}, but tp_group is a mesh of {group.mesh.device_type} devices"
        )
    placement = Replicate() if layout.dim is None else Shard(layout.dim)
    return as_dtensor(local, group.mesh, [placement], layout.stored_shape)


def add_parameter(
    module: Any, name: str, layout: Layout, device: Any, dtype: torch.dtype | None
) -> None:
    """Register this rank's uninitialised shard, and its layout."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype}")
    sharding = module._sharding
    group = sharding.group
    if device is None and group.mesh is not None and torch.get_default_device().type == "cpu":
        device = group.mesh.device_type
    shape = [len(span) for span in group_box(layout, group)]
    local = torch.empty(shape, device=device, dtype=dtype)
    module.register_parameter(name, nn.Parameter(to_group_kind(local, layout, group)))
    sharding.add(name, layout)
    if layout.dim is not None and group.size > 1 and group.mesh is None:
        guard_state(module)


def group_box(layout: Layout, group: Group) -> list[range]:
    """Which indices of the stored whole this rank computes with."""
    box = [range(size) for size in layout.stored_shape]
    if layout.dim is not None:
        box[layout.dim] = chunk_range(len(box[layout.dim]), group.size, group.rank)
    return box


def local_box(tensor: Tensor, layout: Layout, group: Group) -> list[range]:
    """Which indices of the stored whole this rank holds, also after FSDP2 has cut it further."""
    if not isinstance(tensor, DTensor):
        return group_box(layout, group)
    box = group_box(layout, group if group.mesh is None else Group(None))
    mesh = tensor.device_mesh
    for axis in reversed(range(mesh.ndim)):  # tensor parallelism is the last axis, and cuts first
        dim = getattr(tensor.placements[axis], "dim", None)
        if dim is not None:
            part = chunk_range(len(box[dim]), mesh.size(axis), mesh.get_local_rank(axis))
            box[dim] = box[dim][part.start : part.stop]
    return box


def as_slices(box: list[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def skip_seeds(count: int) -> None:
    """Move torch's generator as far as initialising `count` parameters would."""
    for _ in range(count):
        _draw_seed()


def seeds_drawn_by(modules: Iterable[Any]) -> int:
    """Count the seeds that these modules on the meta device would draw on a real one."""
    names: list[str] = []
    token = _undrawn.set(names)
    try:
        for module in modules:
            module.reset_parameters()
    finally:
        _undrawn.reset(token)
    return len(names)


@torch.no_grad()
def init_random(module: Any, name: str, fill: Callable[..., Tensor]) -> None:
    """Give a shard its slice of a whole that does not depend on the group size.

    One number from torch's generator seeds the whole, block by block, so a rank draws only the
    blocks it needs. `fill(tensor, generator)` draws one block.
    """
    parameter, layout = getattr(module, name), module._sharding.layouts[name]
    local = unwrap(parameter)
    if local.is_meta:
        _undrawn.get([]).append(name)
        return
    seed = _draw_seed()
    rows, *rest = local_box(parameter, layout, module._sharding.group)
    total, *row_shape = layout.stored_shape
    step = max(1, _INIT_BLOCK // math.prod(row_shape))
    generator = torch.Generator(local.device)
    for top in range(rows.start // step * step, rows.stop, step):
        block = local.new_empty((min(step, total - top), *row_shape), dtype=torch.float32)
        fill(block, generator.manual_seed(seed + top))
        start, stop = max(top, rows.start), min(top + step, rows.stop)
        piece = block[as_slices([range(start - top, stop - top), *rest])]
        local[start - rows.start : stop - rows.start] = piece
