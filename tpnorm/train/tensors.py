"""Writes and reads the model's and optimizer's tensors with torch.distributed.checkpoint."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from tpnorm.parallel.parameters import to_local
from tpnorm.parallel.state import local_shards


class _Piece(Tensor):
    """Has the shape of the whole, and says which box of it this rank holds.

    Plain shards, DTensors and FSDP2's further cuts, even or not, all become this, and so any of
    them loads what another has saved.
    """

    local: Tensor
    box: ChunkStorageMetadata

    @staticmethod
    def of(tensor: Tensor, whole_shape: tuple[int, ...], offsets: tuple[int, ...]) -> "_Piece":
        whole = torch.empty((), dtype=tensor.dtype).expand(whole_shape)
        piece = whole.as_subclass(_Piece)
        piece.local = to_local(tensor).detach()
        piece.box = ChunkStorageMetadata(torch.Size(offsets), piece.local.shape)
        return piece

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


def pieces_of(
    model: nn.Module, optimizer: torch.optim.Optimizer, with_frozen_weights: bool
) -> dict[str, Tensor]:
    """This rank's part of the weights and their AdamW moments, by their stored names."""
    pieces: dict[str, Tensor] = {}
    for name, weight, whole_shape, offsets in local_shards(model):
        if weight.requires_grad or with_frozen_weights:
            pieces[f"model.{name}"] = _Piece.of(weight, whole_shape, offsets)
        if weight.requires_grad:
            for moment in ("exp_avg", "exp_avg_sq"):
                tensor = optimizer.state[weight][moment]
                pieces[f"optimizer.{name}.{moment}"] = _Piece.of(tensor, whole_shape, offsets)
    return pieces


def _transfer(function: Any, pieces: dict[str, Tensor], **storage: Any) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="TypedStorage is deprecated")
            function(pieces, **storage)
    except dcp.CheckpointException as failure:  # raised on every rank
        error, _traceback = failure.failures[min(failure.failures)]
        raise OSError(f"{type(error).__name__}: {error}") from failure


def write_tensors(folder: Path, pieces: dict[str, Tensor]) -> None:
    _transfer(dcp.save, pieces, storage_writer=_Writer(folder))


def read_tensors(folder: Path, pieces: dict[str, Tensor]) -> None:
    _transfer(dcp.load, pieces, storage_reader=dcp.FileSystemReader(folder))
