"""Keeps plain shards from the parts of torch that would take them for replicas."""

import copy
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tpnorm.parallel.group import Group
from tpnorm.parallel.layout import Sharding


def _refuse(name: str, *args: Any) -> NoReturn:
    raise TypeError(  # the loader replaces a ValueError's message
        f"{name} is one rank's shard, which torch.distributed.checkpoint would take for the whole: "
        "build the model with a DeviceMesh as tp_group, or use tpnorm.full_state_dict, or "
        "torch.save each rank's state_dict to a file of its own"
    )


def guard_plain_shards(sharding: Sharding, state: dict[str, Any], prefix: str) -> None:
    """Make a distributed save or load of these `state_dict` entries fail.

    It would save one rank's shard for all. But first it asks each value for two methods, which are
    set here on the instance, so that its type stays the same.
    """
    if sharding.group.size == 1 or sharding.group.mesh is not None:
        return
    for name, layout in sharding.layouts.items():
        shard = state.get(prefix + name)
        if layout.dim is not None and shard is not None and not isinstance(shard, nn.Parameter):
            shard.__getstate__ = partial(copy.copy, shard.__getstate__())  # pickles stay unmarked
            refusal = partial(_refuse, prefix + name)
            shard.__create_write_items__ = shard.__create_chunk_list__ = refusal


def _check_apart(tool: str, replicas: list[int], group: Group, argument: str) -> None:
    shared = sorted(set(replicas) & set(dist.get_process_group_ranks(group.process_group)))
    if len(shared) > 1:
        raise ValueError(
            f"{tool} takes ranks {shared} for replicas, but they share a tp_group and hold "
            f"different shards: build the model again, and give {tool} the data-parallel ranks "
            f"alone, as in {argument}"
        )


def guard_ddp(shard: Tensor, group: Group) -> None:
    """Call in forward, which is when a layer first hears of DDP."""
    if group.size == 1 or torch.compiler.is_compiling():
        return
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or group.name in vars(ddp).setdefault("_checked_tp_groups", set()):
        return
    if any(shard is parameter for parameter in ddp._module_parameters):  # not, say, a teacher's
        replicas = dist.get_process_group_ranks(ddp.process_group)
        _check_apart("DDP", replicas, group, "process_group=mesh.get_group('dp')")
        ddp._checked_tp_groups.add(group.name)


def guard_fsdp(module: nn.Module, sharding: Sharding) -> None:
    """Call once FSDP2 has cut the module's parameters. With a mesh, FSDP2 checks this itself."""
    if sharding.group.size == 1 or sharding.group.mesh is not None:
        return
    for name, layout in sharding.layouts.items():
        shard = module._parameters.get(name)
        if layout.dim is not None and isinstance(shard, DTensor):
            replicas = shard.device_mesh.mesh.flatten().tolist()
            _check_apart("FSDP2", replicas, sharding.group, "mesh=mesh['dp']")
