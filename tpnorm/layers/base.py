"""What all layers share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tpnorm.ops.checks import check_flags, check_seq_dim
from tpnorm.parallel.group import TPGroup, as_group
from tpnorm.parallel.guard import guard_fsdp, guard_plain_shards
from tpnorm.parallel.layout import Sharding

Device = torch.device | str | int | None


def check_options(module: nn.Module, options: Mapping[str, Any], known: type) -> None:
    """Name a stray keyword here, before it reaches a class that the caller never called."""
    if unknown := sorted(options.keys() - known.__annotations__.keys()):
        raise TypeError(
            f"{type(module).__name__} has no option {unknown[0]!r}. Besides those in its "
            f"signature, it takes {', '.join(known.__annotations__)}"
        )


class ParallelModule(nn.Module):
    """A module on a tensor-parallel group, whose activations may be sharded along `seq_dim`."""

    def __init__(self, tp_group: TPGroup, sequence_parallel: bool, seq_dim: int) -> None:
        super().__init__()
        check_seq_dim(seq_dim)
        check_flags(sequence_parallel=sequence_parallel)
        self._group = as_group(tp_group)
        self._sharding = Sharding(self._group)
        self.sequence_parallel = sequence_parallel
        self.seq_dim = seq_dim

    def _placement(self, device: Device, dtype: torch.dtype | None) -> dict[str, Any]:
        """The keywords that put a child layer beside this one."""
        return {
            "tp_group": self._group,
            "sequence_parallel": self.sequence_parallel,
            "seq_dim": self.seq_dim,
            "device": device,
            "dtype": dtype,
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        guard_plain_shards(self._sharding, destination, prefix)

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP2 sets this when it has cut the parameters, and tells an inner module nothing else.
        if name == "_is_fsdp_managed_module":
            guard_fsdp(self, self._sharding)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Initialise as the constructor does."""
        for child in self.children():
            layers: Any = child if isinstance(child, nn.ModuleList) else [child]
            for layer in layers:
                layer.reset_parameters()
