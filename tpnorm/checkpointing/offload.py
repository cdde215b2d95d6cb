"""Keeps a checkpoint's saved tensor in pinned host memory, from forward until backward.

All copies run on one side stream, in order, so a host buffer can be handed on while copies are
still queued. The tensors on the GPU belong to the compute stream, whose allocator would hand them
out again at once. So each stays alive until that stream has waited for its copy:

    forward    a layer's input is copied out under that layer, which waits for the copy at its end
    backward   each layer starts the copy back of the input of the layer before it
"""

import functools
import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tpnorm.host_memory import check_host_memory
from tpnorm.torch_internals import version_of


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _start_copy(target: Tensor, source: Tensor, device: torch.device) -> torch.cuda.Event:
    """Copy after all that the current stream has been given so far, and return the end's event."""
    side = _side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        target.copy_(source, non_blocking=True)
    return side.record_event()


class HostBuffer:
    """Pinned memory of exactly `size` bytes. torch's own would be rounded up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.in_graph = size, False
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        pages.madvise(mmap.MADV_DONTFORK)  # Linux copies pinned pages for each DataLoader worker
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        cudart = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(self.bytes.data_ptr(), size, 0))
        weakref.finalize(self, _unpin, self.bytes, device).atexit = False


def _unpin(memory: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)  # a graph's copies do not run on the side stream
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class Offloader:
    """The host buffers of one model's layers, which serve step after step."""

    def __init__(self, layers: int) -> None:
        self._layers, self._pinned_bytes = layers, 0
        self._free: list[HostBuffer] = []
        self._latest: weakref.WeakSet[_Offloaded] = weakref.WeakSet()  # of the last layer to run

    def __reduce__(self) -> tuple[Any, ...]:
        return Offloader, (self._layers,)  # a copy of the model gets buffers of its own

    def take(self, size: int, device: torch.device) -> HostBuffer:
        """Return the smallest free buffer of `size` bytes or more, or else a new one.

        A CUDA graph writes its buffers in every replay, so eager code never gets those again.
        """
        capturing = torch.cuda.is_current_stream_capturing()
        usable = [buffer for buffer in self._free if capturing or not buffer.in_graph]
        if fitting := [buffer for buffer in usable if buffer.size >= size]:
            buffer = min(fitting, key=lambda buffer: (not buffer.in_graph, buffer.size))
            self._free.remove(buffer)
            buffer.in_graph |= capturing
            return buffer
        if capturing:
            raise RuntimeError("run one step before capturing it, so that its host buffers exist")
        if usable:  # the rows have grown, so the new buffer replaces one that is too small
            self._pinned_bytes -= usable[-1].size
            self._free.remove(usable.pop())
        # Every layer will want as much. Graphs and forwards that await their backward hold more.
        check_host_memory(max(self._layers * size, self._pinned_bytes + size), now=size)
        buffer = HostBuffer(size, device)
        self._pinned_bytes += size
        return buffer

    def give_back(self, buffer: HostBuffer) -> None:
        self._free.append(buffer)

    @contextmanager
    def saving(self, like: Tensor) -> Iterator[None]:
        """Within the block, offload each saved tensor that has as many elements as `like`."""
        offloaded: dict[Any, _Offloaded] = {}
        size, earlier = like.numel(), self._latest
        self._latest = weakref.WeakSet()

        def pack(tensor: Tensor) -> Any:
            if type(tensor) is not Tensor or not tensor.is_cuda or tensor.numel() != size:
                return tensor.detach()
            key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if key not in offloaded:
                offloaded[key] = _Offloaded(self, tensor, earlier)
                self._latest.add(offloaded[key])
            offloaded[key].uses += 1
            return offloaded[key]

        try:
            with saved_tensors_hooks(pack, _unpack):
                yield
            if any(saved.was_overwritten() for saved in offloaded.values()):
                raise RuntimeError(  # autograd does not check a tensor that a hook has packed
                    "a layer has changed its input in place, which its checkpoint needs unchanged"
                )
        finally:
            while offloaded:  # every saved tensor holds `pack`, and so would hold them all
                offloaded.popitem()[1].let_go()


def _unpack(packed: Any) -> Tensor:
    return packed.unpack() if isinstance(packed, _Offloaded) else packed


class _Offloaded:
    """One saved tensor: on its way to the host, there, or on its way back."""

    def __init__(
        self, offloader: Offloader, tensor: Tensor, earlier: Iterable["_Offloaded"]
    ) -> None:
        self.uses = self._unpacked = 0  # how many nodes have saved it, and how many have had it
        self._earlier, self._device = earlier, tensor.device
        self._on_gpu: Tensor | None = None
        self._buffer = offloader.take(tensor.nbytes, tensor.device)
        weakref.finalize(self, offloader.give_back, self._buffer)
        self._on_host = self._buffer.bytes[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        source = self._hold(tensor.detach().contiguous())
        self._version_when_saved = version_of(source)
        self._copied = _start_copy(self._on_host, source, self._device)

    def was_overwritten(self) -> bool:
        """Tell whether the tensor has been changed in place, while on its way to the host."""
        return self._on_gpu is not None and version_of(self._on_gpu) != self._version_when_saved

    def _hold(self, tensor: Tensor) -> Tensor:
        self._on_gpu, self._stream = tensor, torch.cuda.current_stream(self._device)
        return tensor

    def let_go(self) -> None:
        """Drop the tensor on the GPU, once its own stream has waited for its copy."""
        if self._on_gpu is not None:
            self._stream.wait_event(self._copied)
            self._on_gpu = None

    __del__ = let_go  # a backward that ends early leaves one that was fetched and not used

    def fetch(self) -> None:
        """Start the copy back to the GPU, unless that has been done."""
        if self._on_gpu is None:
            target = self._hold(torch.empty_like(self._on_host, device=self._device))
            self._copied = _start_copy(target, self._on_host, self._device)

    def unpack(self) -> Tensor:
        self.fetch()
        tensor = self._on_gpu
        assert tensor is not None
        torch.cuda.current_stream(self._device).wait_event(self._copied)
        self._unpacked += 1
        if self._unpacked % self.uses == 0:
            self.let_go()
        for earlier in self._earlier:  # what the layer before has saved
            earlier.fetch()
        return tensor
