"""Turns one rank's error into every rank's, so that none waits for a rank that has left."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from tpnorm.parallel import comm
from tpnorm.parallel.group import Group
from tpnorm.parallel.state import entries
from tpnorm.torch_internals import assert_on_device

# Not every exception can be pickled, so the other ranks raise the first of these that fits.
_KINDS = (FileNotFoundError, OSError, ValueError, TypeError, ImportError)
# What bad input or a bad environment raises, as opposed to a bug.
_REFUSALS = (OSError, ValueError, ImportError)


class _Failure(NamedTuple):
    rank: int
    kind: type[Exception]
    message: str


class Peers:
    """Ranks that must succeed or fail as one: a grid, with one process group for each axis.

    By default a rank that fails raises its own error, and the others raise one that names it. A
    program that shows errors as one line passes an exception class as `refusal`. Every rank then
    raises that class, with the same message, for an OSError, a ValueError or an ImportError. Any
    other error is a crash: it leaves its rank at once, and the launcher ends the rest.
    """

    def __init__(
        self,
        groups: Sequence[ProcessGroup | None],
        device: torch.device,
        *,
        refusal: type[Exception] | None = None,
    ) -> None:
        self.groups = [group for group in groups if group is not None and group.size() > 1]
        self.first = all(group.rank() == 0 for group in self.groups)
        self.gpu = device.index if device.type == "cuda" and device.index is not None else -1
        self.refusal = refusal

    @classmethod
    def of(cls, model: nn.Module, device: torch.device | None = None) -> "Peers":
        """The model's `tp_group` and `cp_group`, and the mesh that FSDP2 has spread it over."""
        groups, parts = [], list(entries(model))
        for entry in parts:
            groups.append(entry.group.process_group)
            if entry.sharding is not None:
                groups.append(entry.sharding.cp.process_group)
            if isinstance(entry.tensor, DTensor):
                groups += entry.tensor.device_mesh.get_all_groups()
        return cls(list(dict.fromkeys(groups)), device or parts[0].tensor.device)

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """Wait for all ranks at the end of the block. If it raised on any, raise on all.

        A rank that raises skips the rest of the block. So the block may hold a collective only if
        whatever comes before that fails on all ranks or on none.
        """
        caught = Exception if self.refusal is None else _REFUSALS
        try:
            yield
        except caught as error:
            failure = self._first_failure(error)
            if self.refusal is None or failure is None:
                raise
            raise self.refusal(failure.message) from error
        failure = self._first_failure(None)
        if failure is None:
            return
        if self.refusal is not None:
            raise self.refusal(failure.message)
        raise failure.kind(f"on rank {failure.rank}: {failure.message}")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in the same order on all. It must be small and picklable."""
        values = [value]
        for group in self.groups:  # an exchange along each axis in turn reaches the whole grid
            with torch.cuda.device(self.gpu):  # NCCL sends objects through the current device
                values = [v for theirs in comm.gather_objects(values, Group(group)) for v in theirs]
        return values

    def _first_failure(self, error: Exception | None) -> _Failure | None:
        """Tell all ranks of this rank's `error`, and return the first that any of them has."""
        failure = None
        if error is not None:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
            rank = dist.get_rank() if self.groups else 0
            failure = _Failure(rank=rank, kind=kind, message=str(error))
        return next(filter(None, self.gather(failure)), None)


def assert_ranks_agree(choice: object, beside: Tensor, group: Group, message: str) -> None:
    """Fail on every rank, without waiting for the device, unless all have made the same `choice`.

    Call it where the choice decides which collectives run. A capture needs no check, because it
    follows a run that had one.
    """
    if group.size == 1 or (beside.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    mark = beside.new_full((1,), zlib.crc32(repr(choice).encode()), dtype=torch.int64)
    assert_on_device(comm.maximum(torch.cat([mark, -mark]), group).sum() == 0, message)
