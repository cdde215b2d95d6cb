"""The norm modules on DTensor activations, as in a `parallelize_module` plan.

The kernels run on the local shards, and the results get the placement of x. That placement, not
the module's options, says whether the parameters' gradients are summed: they are if x is sharded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from tpnorm.layers.seed import first_ranks_seed
from tpnorm.ops import checks
from tpnorm.ops.norm_call import fused_norm
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Sharding
from tpnorm.parallel.parameters import to_local, unwrap
from tpnorm.parallel.reduction import stand_ins


def _arrived(tensor: Any) -> Any:
    """DTensor's collectives end at the next torch operator, and a Triton kernel is none."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def _spread(local: Tensor, mesh: DeviceMesh, placements: Any, shape: torch.Size) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=shape, stride=stride)


class _ToLocal(torch.autograd.Function):
    """`to_local` that waits. Torch 2.11's also gets the strides of uneven gradients wrong."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.place = (x.device_mesh, x.placements, x.shape) if isinstance(x, DTensor) else None
        return _arrived(unwrap(x)).detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Tensor:
        return upstream[0] if ctx.place is None else _spread(upstream[0].contiguous(), *ctx.place)


def _watch(node: Any, tensors: Sequence[Any]) -> None:
    """Make the kernel's backward notice an in-place change of the DTensors that it needs.

    Such a change bumps the version of a DTensor, but not that of the shard that autograd checks.
    """
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return  # the hooks copy or recompute what is saved, and autograd checks nothing either
    watched = [(t.detach(), t._version) for t in tensors if isinstance(t, DTensor)]
    for alias, _ in watched:
        delattr(alias, "_local_tensor")  # it is here for the version alone, and must keep no memory

    def check(_: Any) -> None:
        if any(alias._version != version for alias, version in watched):
            raise RuntimeError(
                "a DTensor that the norm's backward needs, its input or the residual that it "
                "returned, has been modified by an inplace operation"
            )

    node.register_prehook(check)


class _Replicas:
    """Replicated vectors, in the form in which `stand_ins` takes a module's."""

    def __init__(self, vectors: dict[str, Tensor], group: Group, summed: bool) -> None:
        self._parameters, self._sharding = vectors, Sharding(group)
        self._sharding.replicated, self._sharding.reduce_grad = list(vectors), summed


def _group_of(own: Group, x: DTensor) -> Group:
    mesh = x.device_mesh
    if mesh.ndim != 1:
        raise ValueError(f"x must be on a 1-D mesh such as mesh['tp'], got a {mesh.ndim}-D one")
    group = Group(mesh)
    if own.process_group is not None and own.name != group.name:
        raise ValueError("x must be on the mesh of the norm's tp_group")
    return group


def _sharded_dim(x: DTensor) -> int | None:
    placement = x.placements[0]
    if placement.is_replicate():
        return None
    if type(placement) is not Shard or placement.dim % x.dim() == x.dim() - 1:
        raise ValueError(
            "x must be Replicate, or a Shard of a dimension before the last, since a norm needs "
            f"whole rows; got {placement!r}: redistribute it first"
        )
    return placement.dim % x.dim()


def _check_placement(name: str, tensor: Any, x: DTensor, replicated: bool) -> None:
    if tensor.device_mesh != x.device_mesh:
        raise ValueError(f"{name} must be on the mesh of x")
    if not (
        tensor.placements[0].is_replicate() if replicated else tensor.placements == x.placements
    ):
        wanted = "Replicate" if replicated else f"{x.placements[0]!r} like x"
        raise ValueError(f"{name} must be {wanted}, got {tensor.placements[0]!r}")


def _local(name: str, tensor: Any, x: DTensor) -> Any:
    """This rank's shard of an operand. A plain tensor is taken to be that already."""
    if isinstance(tensor, DTensor):
        _check_placement(name, tensor, x, False)
        if name != "row_scale" and tensor.shape != x.shape:  # some ranks' shards may still agree
            raise ValueError(f"{name} must have shape {tuple(x.shape)}, got {tuple(tensor.shape)}")
    if not isinstance(tensor, (DTensor, AsyncCollectiveTensor)):
        return tensor
    return to_local(tensor) if torch.compiler.is_compiling() else _ToLocal.apply(tensor)


def _like(x: DTensor, result: Tensor | None) -> Any:
    if result is None:
        return None
    if result.requires_grad and not torch.compiler.is_compiling():
        result.register_hook(_arrived)
    return _spread(result, x.device_mesh, x.placements, x.shape)


def _results(x: DTensor, local: tuple[Any, ...], read: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    y, y1, h = [_like(x, result) for result in local]
    if y.requires_grad and not torch.compiler.is_compiling():
        _watch(local[0].grad_fn, (h, *read))
    return y, y1, h


def _vectors(
    norm: Any, x: DTensor, local: Tensor, x_bias: Any, group: Group, summed: bool
) -> tuple[Tensor | None, ...]:
    parameters = {name: norm._parameters[name] for name in norm._sharding.replicated}
    for name, vector in (*parameters.items(), ("x_bias", x_bias)):
        if isinstance(vector, DTensor):
            _check_placement(name, vector, x, True)
    if isinstance(x_bias, DTensor):  # a Replicate gradient is whole, even that of a computed vector
        x_bias = stand_ins(_Replicas({"x_bias": x_bias}, group, summed))["x_bias"]
    # The module's own route, where it is the right one, lets `coalesce_grad_reduce` take part.
    own_route = norm._group.mesh is not None and norm._sharding.reduce_grad == summed
    return norm._vectors(local, x_bias, None if own_route else _Replicas(parameters, group, summed))


def norm_of_dtensor(
    norm: Any,
    outputs: int,
    x: DTensor,
    buffers: tuple[Tensor | None, ...],
    residual: Tensor | None = None,
    x_bias: Tensor | None = None,
    row_scale: Tensor | None = None,
    row_offset: int | None = None,
    x1: Tensor | None = None,
    dropout1_p: float = 0.0,
) -> tuple[Any, Any, Any]:
    """y, y1 and h of a norm module, with `outputs` and `buffers` as in `fused_norm`."""
    group, dim = _group_of(norm._group, x), _sharded_dim(x)
    local = _local("x", x, x)
    vectors = _vectors(norm, x, local, x_bias, group, dim is not None)
    if isinstance(row_scale, DTensor):
        row_scale = row_scale.expand(x.shape[:-1])
        row_scale = row_scale.redistribute(placements=x.placements)  # type: ignore[attr-defined]
    names = ("out", "out1", "residual_out")
    buffers = tuple([_local(name, buffers[i], x) for i, name in enumerate(names)])

    p, p1 = (norm.dropout_p, dropout1_p) if outputs > 1 and norm.training else (0.0, 0.0)
    offset, mask_source = row_offset or 0, None
    checks.check_row_offset(offset)
    if (p or p1) and group.size > 1:
        if dim is None:
            mask_source = functools.partial(first_ranks_seed, local, group)
        elif dim == norm.seq_dim:
            rows_per_position = math.prod([*x.shape[:dim], *x.shape[dim + 1 : -1]])
            offset += chunk_range(x.shape[dim], group.size, group.rank).start * rows_per_position
        else:
            raise ValueError(
                f"under dropout x must be sharded along the norm's seq_dim={norm.seq_dim}, got "
                f"Shard({dim}): build the norm with seq_dim=1 for [b, s, h], or 0 for [s, b, h]"
            )
    results = fused_norm(
        norm._centered, outputs, local, vectors, norm.eps, norm.zero_centered,
        norm.round_before_weight, norm.out_dtype, norm.backend, buffers,
        _local("residual", residual, x), norm.residual_dtype if outputs > 1 else None,
        _local("row_scale", row_scale, x), p, None, offset, norm.seq_dim if outputs > 1 else 0,
        _local("x1", x1, x), p1, mask_source,
    )  # fmt: skip
    reads_x = outputs == 1 or (row_scale is not None and row_scale.requires_grad)
    return _results(x, results, (row_scale, x, x1) if reads_x else (row_scale,))


def on_shards(norm: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """`norm(x, weight)`, for a function of plain tensors and an x that may be a DTensor."""
    if not isinstance(x, DTensor):
        return norm(x, weight)
    group, summed = _group_of(Group(None), x), _sharded_dim(x) is not None
    if isinstance(weight, DTensor):
        _check_placement("weight", weight, x, True)
    weight = stand_ins(_Replicas({"weight": weight}, group, summed))["weight"]
    return _results(x, (norm(_local("x", x, x), weight), None, None), (x,))[0]


def keeping_operands(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A forward pre-hook, mended if it is that of a torch style.

    `SequenceParallel` returns the first argument alone, which would drop a residual in silence.
    """
    if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.tensor"):
        return hook

    def mended(module: Any, args: tuple[Any, ...], *kwargs: Any) -> Any:
        result = hook(module, args, *kwargs)
        return (result, *args[1:]) if isinstance(result, Tensor) else result

    return mended
