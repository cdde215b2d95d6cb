"""One handle for the three kinds of `tp_group`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


class Group:
    """A group of ranks, which messages call by its `argument`. Copies of a module share it."""

    def __init__(
        self, tp_group: ProcessGroup | DeviceMesh | None, argument: str = "tp_group"
    ) -> None:
        self.argument = argument
        self.mesh: DeviceMesh | None = None
        if isinstance(tp_group, DeviceMesh):
            if tp_group.ndim != 1:
                raise ValueError(
                    f"{argument} must be a 1-D mesh such as mesh['{argument[:2]}'], "
                    f"got a {tp_group.ndim}-D one"
                )
            self.mesh, tp_group = tp_group, tp_group.get_group()
        elif tp_group is not None and not isinstance(tp_group, ProcessGroup):
            raise TypeError(
                f"{argument} must be None, or a ProcessGroup or 1-D DeviceMesh that this rank is "
                f"in, got {type(tp_group).__name__}"
            )
        self.process_group: Any = tp_group
        self.size: int = 1 if tp_group is None else tp_group.size()
        self.rank: int = 0 if tp_group is None else tp_group.rank()
        self.name: str = "" if tp_group is None else tp_group.group_name

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def divide(self, name: str, size: int) -> int:
        """One rank's share of `size`."""
        if size % self.size:
            raise ValueError(f"{name}={size} is not divisible by the {self.size} ranks of tp_group")
        return size // self.size


TPGroup = ProcessGroup | DeviceMesh | Group | None


def as_group(tp_group: TPGroup, argument: str = "tp_group") -> Group:
    return tp_group if isinstance(tp_group, Group) else Group(tp_group, argument)


def spans(tensor: Tensor, group: Group) -> bool:
    """Whether `tensor` is a DTensor whose mesh spans the group, and so says how it is split."""
    if not isinstance(tensor, DTensor):
        return False
    on_mesh = set(tensor.device_mesh.mesh.flatten().tolist())
    return on_mesh >= set(dist.get_process_group_ranks(group.process_group))


def chunk_range(size: int, chunks: int, index: int) -> range:
    """The part of `range(size)` that `torch.chunk` and DTensor give to one of `chunks` ranks."""
    step = -(-size // chunks)
    return range(min(index * step, size), min((index + 1) * step, size))


def sequence_length(name: str, x: Tensor, seq_dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if seq_dim not in (0, 1):
        raise ValueError(f"seq_dim must be 0 or 1, got {seq_dim!r}")
    if x.dim() <= seq_dim:
        raise ValueError(f"{name} of shape {tuple(x.shape)} has no dimension seq_dim={seq_dim}")
    return x.shape[seq_dim]


def check_even_split(name: str, x: Tensor, seq_dim: int, group: Group) -> None:
    length = sequence_length(name, x, seq_dim)
    if length % group.size:
        raise ValueError(
            f"{name} has sequence length {length}, which is not divisible by the {group.size} "
            "ranks of tp_group: pad it at the end, as scatter_sequence(..., pad=True) does"
        )
