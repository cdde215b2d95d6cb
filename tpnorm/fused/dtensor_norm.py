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
from torch.distributed.tensor import DTensor, Shard

from tpnorm.fused.modulation import local_modulation
from tpnorm.fused.seeds import first_ranks_seed
from tpnorm.kernels.spec import NormInputs
from tpnorm.ops import checks
from tpnorm.ops.norm.api import fused_norm
from tpnorm.ops.norm.arguments import NormOptions, SeedSource, modulation_of
from tpnorm.ops.norm.autograd import NormBuffers
from tpnorm.parallel.group import Group, chunk_range
from tpnorm.parallel.layout import Sharding
from tpnorm.parallel.parameters import ToLocal, as_dtensor, to_local
from tpnorm.parallel.reduction import route_of_replicas, stand_ins, x_bias_stand_in
from tpnorm.torch_internals import (
    is_in_flight,
    saved_tensor_hook,
    unwrap,
    version_of,
    version_watcher,
    waited,
)


def _check_versions(node: Any, tensors: Sequence[Any]) -> None:
    """Make the kernel's backward notice an in-place change of the DTensors that it needs.

    Such a change bumps the version of a DTensor, but not that of the shard that autograd checks.
    """
    if saved_tensor_hook() is not None:
        return  # the hooks copy or recompute what is saved, and autograd checks nothing either
    watched = [(version_watcher(t), version_of(t)) for t in tensors if isinstance(t, DTensor)]

    def check(_: Any) -> None:
        if any(version_of(alias) != version for alias, version in watched):
            raise RuntimeError(
                "a DTensor that the norm's backward needs, its input or the residual that it "
                "returned, has been modified by an inplace operation"
            )

    node.register_prehook(check)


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
    """Return this rank's shard of an operand. A plain tensor is taken to be that shard already."""
    if isinstance(tensor, DTensor):
        _check_placement(name, tensor, x, False)
        if name != "row_scale" and tensor.shape != x.shape:  # some ranks' shards may still agree
            raise ValueError(f"{name} must have shape {tuple(x.shape)}, got {tuple(tensor.shape)}")
    if not isinstance(tensor, DTensor) and not is_in_flight(tensor):
        return tensor
    return to_local(tensor) if torch.compiler.is_compiling() else ToLocal.apply(tensor)


def _placed_like(x: DTensor, result: Tensor | None) -> Any:
    if result is None:
        return None
    if result.requires_grad and not torch.compiler.is_compiling():
        result.register_hook(waited)
    return as_dtensor(result, x.device_mesh, x.placements, x.shape)


def _as_results(x: DTensor, local: tuple[Any, ...], read: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    y, y1, h = [_placed_like(x, result) for result in local]
    if y.requires_grad and not torch.compiler.is_compiling():
        _check_versions(local[0].grad_fn, (h, *read))
    return y, y1, h


def _local_vectors(own: Sharding, inputs: NormInputs, group: Group, summed: bool) -> dict[str, Any]:
    x: Any = inputs.x
    vectors = {name: getattr(inputs, name) for name in ("weight", "bias", "weight1", "bias1")}
    x_bias = inputs.x_bias
    for name, vector in (*vectors.items(), ("x_bias", x_bias)):
        if isinstance(vector, DTensor):
            _check_placement(name, vector, x, replicated=True)
    # If the module's own sharding sums as x requires, use it, so `coalesce_grad_reduce` applies.
    is_own_route = own.group.mesh is not None and own.reduce_grad == summed
    route = own if is_own_route else route_of_replicas(group, summed, "the norm")
    if x_bias is not None:
        checks.check_tensor("x_bias", unwrap(x_bias))
    if isinstance(x_bias, DTensor):  # a Replicate gradient is whole, even that of a computed vector
        x_bias = stand_ins(route_of_replicas(group, summed, "the norm"), {"x_bias": x_bias})[
            "x_bias"
        ]
    elif x_bias is not None:
        x_bias = x_bias_stand_in(x_bias, route)
    return {"x_bias": x_bias, **stand_ins(route, vectors)}


def _dropout_of_shard(
    options: NormOptions, x: DTensor, local: Tensor, group: Group, dim: int | None
) -> tuple[NormOptions, SeedSource]:
    """Return the options and the seed that give this rank's rows the mask of one process."""
    checks.check_row_offset(options.row_offset)
    if group.size == 1 or not (options.dropout_p or options.dropout1_p):
        return options, None
    if dim is None:
        return options, functools.partial(first_ranks_seed, local, group)
    if dim != options.seq_dim:
        raise ValueError(
            f"under dropout x must be sharded along the norm's seq_dim={options.seq_dim}, got "
            f"Shard({dim}): build the norm with seq_dim=1 for [b, s, h], or 0 for [s, b, h]"
        )
    rows_per_position = math.prod([*x.shape[:dim], *x.shape[dim + 1 : -1]])
    rows_before = chunk_range(x.shape[dim], group.size, group.rank).start * rows_per_position
    return options._replace(row_offset=options.row_offset + rows_before), None


def norm_of_dtensor(
    sharding: Sharding, options: NormOptions, inputs: NormInputs, buffers: NormBuffers | None
) -> tuple[Any, Any, Any]:
    """Run `fused_norm` on a DTensor x for a module with `sharding`, and return DTensors."""
    x: Any = inputs.x
    group, dim = _group_of(sharding.group, x), _sharded_dim(x)
    local = _local("x", x, x)
    vectors = _local_vectors(sharding, inputs, group, summed=dim is not None)
    if modulation := modulation_of(inputs.gate, inputs.scale, inputs.shift):
        if dim is not None and dim > 1:
            raise ValueError(
                f"with gate, scale or shift, x must shard its sequence, not Shard({dim})"
            )
        seq_dim = options.seq_dim if dim is None else dim
        gate, scale, shift = local_modulation(modulation, local, group, dim is not None, seq_dim)
        vectors = {**vectors, "gate": gate, "scale": scale, "shift": shift}
    row_scale: Any = inputs.row_scale
    if isinstance(row_scale, DTensor):
        row_scale = row_scale.expand(x.shape[:-1])
        row_scale = row_scale.redistribute(placements=x.placements)
    if buffers is not None:
        buffers = NormBuffers(
            out=_local("out", buffers.out, x),
            out1=_local("out1", buffers.out1, x),
            residual_out=_local("residual_out", buffers.residual_out, x),
        )
    options, seed = _dropout_of_shard(options, x, local, group, dim)
    local_inputs = NormInputs(
        local,
        residual=_local("residual", inputs.residual, x),
        row_scale=_local("row_scale", row_scale, x),
        x1=_local("x1", inputs.x1, x),
        **vectors,
    )
    results = fused_norm(options, local_inputs, seed, buffers)
    reads_x = not options.adds or checks.records_grad(row_scale, inputs.gate)
    return _as_results(x, results, (row_scale, x, inputs.x1) if reads_x else (row_scale,))


def on_shards(norm: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """Return `norm(x, weight)` for an x that may be a DTensor. `norm` takes plain tensors."""
    if not isinstance(x, DTensor):
        return norm(x, weight)
    group, summed = _group_of(Group(None), x), _sharded_dim(x) is not None
    if isinstance(weight, DTensor):
        _check_placement("weight", weight, x, True)
    weight = stand_ins(route_of_replicas(group, summed, "the norm"), {"weight": weight})["weight"]
    return _as_results(x, (norm(_local("x", x, x), weight), None, None), (x,))[0]


def keeping_operands(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Return a forward pre-hook that acts like `hook`, but keeps the arguments after the first.

    The hook of torch's `SequenceParallel` returns x alone, which would silently drop the residual.
    """
    if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.tensor"):
        return hook

    def wrapped(module: Any, args: tuple[Any, ...], *kwargs: Any) -> Any:
        result = hook(module, args, *kwargs)
        return (result, *args[1:]) if isinstance(result, Tensor) else result

    return wrapped
