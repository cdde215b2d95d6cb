"""Products that overlap with their collective, through torch's symmetric memory."""

import importlib

import torch
import torch.distributed as dist
from torch import Tensor

from tpnorm.parallel.group import Group


def check_overlap(group: Group, sequence_parallel: bool) -> None:
    """Refuse, at construction, a set-up in which the overlap cannot run."""
    if not sequence_parallel:
        raise ValueError("overlap=True needs sequence_parallel=True")
    if not torch.cuda.is_available():
        raise ValueError("overlap=True needs GPUs, for torch's symmetric memory")
    if group.size > 1 and "nccl" not in dist.get_backend(group.process_group):
        raise ValueError("overlap=True needs a tp_group on NCCL")
    importlib.import_module("torch.distributed._symmetric_memory")  # registers the operators


def gather_and_multiply(
    x: Tensor, right: Tensor, group: Group, seq_dim: int, keep: bool
) -> tuple[Tensor, Tensor]:
    """The gathered `x` (only if `keep`), and its product with `right`."""
    fused = torch.ops.symm_mem.fused_all_gather_matmul
    whole, (product,) = fused(x.contiguous(), [right], seq_dim, group.name, return_A=keep)
    return whole, product


def multiply_and_scatter(x: Tensor, matrix: Tensor, group: Group, seq_dim: int) -> Tensor:
    fused = torch.ops.symm_mem.fused_matmul_reduce_scatter
    return fused(x.contiguous(), matrix.t(), "sum", seq_dim, group.name)
