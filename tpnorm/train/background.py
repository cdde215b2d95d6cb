"""What lets a checkpoint be written while the training goes on.

The training waits only until its tensors are copied to host memory. torch's `async_save` writes
those copies, and a thread of this module then does whatever must follow, in order. Their
collectives run in a gloo group of their own, so they never meet those of a step.
"""

from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from tpnorm.checkpointing.offload import HostBuffer
from tpnorm.host_memory import check_host_memory
from tpnorm.parallel.agreement import Peers
from tpnorm.train.timeout import lift_time_limit
from tpnorm.train.world import RunError, all_ranks, ranks_per_node

_CONNECT_SECONDS = 120


class Background:
    """A host buffer for each tensor of a checkpoint, and the thread and group that write them."""

    def __init__(self, tensors: dict[str, Tensor], group: dist.ProcessGroup) -> None:
        self.group = group
        self.ranks = Peers([group], torch.device("cpu"), refusal=RunError)
        self._pinned: list[HostBuffer] = []
        self.buffers = {name: self._buffer_for(tensor) for name, tensor in tensors.items()}
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._last: Future[None] | None = None

    def _buffer_for(self, tensor: Tensor) -> Tensor:
        """Each buffer has a storage of its own, since torch would copy a view before writing it."""
        if not tensor.is_cuda or not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._pinned.append(HostBuffer(tensor.nbytes, tensor.device))
        return self._pinned[-1].bytes.view(tensor.dtype).view(tensor.shape)

    @property
    def is_busy(self) -> bool:
        """Whether there is work that `wait` has not yet seen the end of, on this or any rank."""
        return self._last is not None

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows by now that `wait` will raise."""
        return self._last is not None and self._last.done() and self._last.exception() is not None

    def submit(self, work: Callable[[], None]) -> None:
        """Run `work` after all earlier work, unless that has failed. All ranks call this."""
        earlier = self._last

        def in_turn() -> None:
            if earlier is not None:
                earlier.result()
            work()

        self._last = self._thread.submit(in_turn)

    def wait(self) -> None:
        """Return when all work is done, or raise its error."""
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def close(self) -> None:
        """Wait for all work, and give back the thread and the host memory."""
        try:
            self.wait()
        finally:
            self._thread.shutdown(wait=False)
            self.buffers, self._pinned = {}, []


def start_background(
    args: Namespace, tensors: dict[str, Tensor], device: torch.device, other_bytes: float
) -> Background | str:
    """Return the means to save `tensors` asynchronously, or else the reason why there are none.

    All ranks call this and get the same kind of answer. `other_bytes` is the host memory that this
    rank's training needs.
    """
    if args.no_async_save:
        return "--no-async-save"
    ranks, copies = all_ranks(device), sum(tensor.nbytes for tensor in tensors.values())
    try:
        with ranks.agreeing():
            # As much again must be left for the process itself, and for pages on their way to disk.
            needed = 2 * copies + other_bytes
            check_host_memory(each_rank=needed, now=needed * ranks_per_node())
    except RunError:
        return "too little host memory"
    try:
        with ranks.agreeing():
            group = _gloo_group(min(args.timeout, _CONNECT_SECONDS))
    except RunError:
        return "gloo cannot connect the nodes: set GLOO_SOCKET_IFNAME"
    lift_time_limit([group])  # a disk may be slow, and heartbeats tell of a rank that is lost
    return Background(tensors, group)


def _gloo_group(seconds: float) -> dist.ProcessGroup:
    try:
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
    except RuntimeError as error:
        raise OSError(str(error)) from error
