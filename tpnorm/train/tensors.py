"""Writes and reads the model's and optimizer's tensors with torch.distributed.checkpoint."""

import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tpnorm.parallel.parameters import to_local
from tpnorm.parallel.state import local_shards
from tpnorm.torch_internals import CHECKPOINT_INDEX_NAMES

INDEX = ".metadata"  # torch's pickled record of where in the files each shard is
# All that an index may refer to. BytesStorageMetadata is not among them, because torch unpickles
# such an entry without restriction. It loads tensors with weights_only=True.
_INDEX_NAMES = {
    *CHECKPOINT_INDEX_NAMES,
    "torch.Size",
    "torch.bfloat16",
    "torch.float32",
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
}


class _Shard(Tensor):
    """A tensor that has a whole weight's shape, and holds only this rank's box of it.

    Plain shards, DTensors and FSDP2's further cuts, even or not, all become this, and so any of
    them loads what another has saved.
    """

    local: Tensor
    box: ChunkStorageMetadata

    @staticmethod
    def of(tensor: Tensor, whole_shape: tuple[int, ...], offsets: tuple[int, ...]) -> "_Shard":
        whole = torch.empty((), dtype=tensor.dtype).expand(whole_shape)
        shard = whole.as_subclass(_Shard)
        shard.local = to_local(tensor).detach()
        shard.box = ChunkStorageMetadata(torch.Size(offsets), shard.local.shape)
        return shard

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        data = TensorWriteData(self.box, TensorProperties(self.dtype), self.shape)
        item = WriteItem(
            MetadataIndex(name, self.box.offsets), WriteItemType.SHARD, tensor_data=data
        )
        return [item] if self.local.numel() else []

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [self.box] if self.local.numel() else []

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self.local


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # When a write fails, torch.save's clean-up fails too ("unexpected pos"), and hides why.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise

    def storage_meta(self) -> None:
        """Leave out the pickled `Path`, which one Python version cannot always read of another."""


class _StagingWriter(_Writer):
    """The writer for `async_save`, which first has it copy the shards to `buffers`, by name."""

    def __init__(self, folder: Path, buffers: dict[str, Tensor]) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # so that it never calls CUDA
        self.buffers = buffers

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return {
            name: _Shard.of(self.buffers[name].copy_(shard.local), shard.shape, shard.box.offsets)
            for name, shard in state_dict.items()
        }


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _INDEX_NAMES:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch's reader, except that it runs no code which the index names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / INDEX).open("rb") as file:
            try:
                self.index = _IndexUnpickler(file).load()
            except Exception as error:  # a bad pickle can raise nearly anything
                raise OSError(f"{INDEX} is no index of tensors: {error}") from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.index


def shards_to_store(
    model: nn.Module, optimizer: torch.optim.Optimizer, with_frozen_weights: bool
) -> dict[str, Tensor]:
    """Return this rank's part of the weights and the optimizer's moments, by stored name."""
    shards: dict[str, Tensor] = {}
    for name, weight, whole_shape, offsets in local_shards(model):
        if weight.requires_grad or with_frozen_weights:
            shards[f"model.{name}"] = _Shard.of(weight, whole_shape, offsets)
        if weight.requires_grad:
            for moment, tensor in optimizer.state[weight].items():
                if moment != "step":
                    shards[f"optimizer.{name}.{moment}"] = _Shard.of(tensor, whole_shape, offsets)
    return shards


def local_tensors(shards: dict[str, Any]) -> dict[str, Tensor]:
    """Return the values that this rank has of each of `shards`."""
    return {name: shard.local for name, shard in shards.items()}


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as failure:  # raised on every rank
        error, _traceback = failure.failures[min(failure.failures)]
        raise OSError(f"{type(error).__name__}: {error}") from failure


def _transfer(function: Any, shards: dict[str, Tensor], **storage: Any) -> None:
    with _as_os_error(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="TypedStorage is deprecated")
        function(shards, **storage)


def start_writing_tensors(
    folder: Path, shards: dict[str, Tensor], buffers: dict[str, Tensor], group: ProcessGroup
) -> Callable[[], None]:
    """Copy `shards` to `buffers`, and start to write those. Return a function that waits for it."""
    writer = _StagingWriter(folder, buffers)
    written: Any = dcp.async_save(shards, storage_writer=writer, process_group=group)

    def wait() -> None:
        with _as_os_error():
            written.result()

    return wait


def write_tensors(folder: Path, shards: dict[str, Tensor]) -> None:
    _transfer(dcp.save, shards, storage_writer=_Writer(folder))


def read_tensors(folder: Path, shards: dict[str, Tensor]) -> None:
    _transfer(dcp.load, shards, storage_reader=_Reader(folder))
