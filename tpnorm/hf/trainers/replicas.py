"""How the world is divided into data-parallel replicas, each of them one tensor-parallel group."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tpnorm.parallel import comm
from tpnorm.parallel.agreement import Peers
from tpnorm.parallel.group import Group, spans
from tpnorm.torch_internals import unwrap

# A new process group costs GPU memory and seconds, so later trainers take those of the first.
_meshes: weakref.WeakKeyDictionary[Any, dict[int, DeviceMesh]] = weakref.WeakKeyDictionary()
_dp_groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()


def make_tp_group(tp_size: int, device: torch.device) -> Group:
    """Return this rank's run of `tp_size` consecutive ranks, as a mesh. All ranks must call it."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    if world_size % tp_size:
        raise ValueError(
            f"tp_size={tp_size} does not divide the {world_size} processes: start the script with "
            f"torchrun --nproc-per-node {tp_size}, or a multiple of that"
        )
    if not dist.is_initialized():
        return Group(None)
    meshes = _meshes.setdefault(dist.group.WORLD, {})
    if tp_size not in meshes:
        shape = world_size // tp_size, tp_size
        meshes[tp_size] = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
    return Group(meshes[tp_size]["tp"])


class Replicas(NamedTuple):
    """This rank's place in the grid of tensor and data parallelism."""

    tp: Group
    dp: Group  # the ranks that hold the same shards as this one
    world: Peers
    first_ranks: list[int]  # the first rank of each replica, in the order of `dp`

    @classmethod
    def around(cls, tp: Group, device: torch.device) -> "Replicas":
        """Find the other replicas of the group `tp`. All ranks must call it."""
        if not dist.is_initialized():
            return cls(tp, Group(None), Peers([], device), [0])
        world = Peers([dist.group.WORLD], device)
        own = dist.get_process_group_ranks(tp.process_group) if tp.size > 1 else [dist.get_rank()]
        groups = sorted(set(world.gather(tuple(own))))
        across = [list(ranks) for ranks in zip(*groups, strict=False)]
        is_grid = len(groups) * len(across) == dist.get_world_size() == sum(map(len, groups))
        if not is_grid or any(ranks != sorted(ranks) for ranks in across):
            raise ValueError(f"the ranks' tp_groups must be the rows of one mesh, got {groups}")
        if len(groups) == 1:
            dp = Group(None)
        elif tp.size == 1:
            dp = Group(dist.group.WORLD)
        else:
            if tp.process_group not in _dp_groups:
                _dp_groups[tp.process_group] = Group(dist.new_subgroups_by_enumeration(across)[0])
            dp = _dp_groups[tp.process_group]
        return cls(tp, dp, world, across[0])

    def of_first_ranks(self, gathered: Sequence[Any] | Tensor) -> list[Any]:
        """Of what all ranks gave in equal parts, return the part of each replica's first rank."""
        size = len(gathered) // (self.tp.size * self.dp.size)
        return [gathered[rank * size : (rank + 1) * size] for rank in self.first_ranks]

    def _is_copied(self, tensor: Tensor) -> bool:
        """Whether other replicas have a copy of `tensor`, and not FSDP2's other parts of it."""
        return self.dp.size > 1 and not spans(tensor, self.dp)

    @torch.no_grad()
    def copy_first_replica(self, model: nn.Module) -> None:
        """Give every replica the first one's weights, as DDP does when it is built."""
        for tensor in filter(self._is_copied, (*model.parameters(), *model.buffers())):
            local = unwrap(tensor)
            local.copy_(comm.broadcast(local, self.dp))

    @torch.no_grad()
    def average_gradients(self, model: nn.Module) -> None:
        """Average the gradients over the replicas. DDP would, but it does not take DTensors."""
        parameters = [p for p in model.parameters() if p.requires_grad and self._is_copied(p)]
        if not parameters:
            return
        # Only some replicas may have used a parameter, such as a vision tower's.
        has_grad = [int(parameter.grad is not None) for parameter in parameters]
        users = comm.all_reduce(torch.tensor(has_grad, device=parameters[0].device), self.dp)
        pending = []
        for parameter, count in zip(parameters, users.wait().tolist(), strict=True):
            if count:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                local = unwrap(parameter.grad).div_(self.dp.size)
                pending.append((local, comm.all_reduce(local, self.dp, background=True)))
        for local, total in pending:
            local.copy_(total.wait())  # nothing to copy, unless `local` is not contiguous
