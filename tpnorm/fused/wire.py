"""The collectives around a linear layer's matmuls, behind one interface.

A column-parallel linear needs all tokens, and a row-parallel one gives partial sums. So each side
of a sublayer has a *gather*, from this rank's tokens to all, and a *reduce*, from partial sums to
this rank's tokens. Each is the other's backward: Megatron's `g` and `ḡ`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tpnorm.fused.matmul import Matmul
from tpnorm.parallel import comm, copy_engines, pipelines
from tpnorm.parallel.group import Group
from tpnorm.torch_internals import backend_for, symmetric_memory_operators, writable


class Wire:
    """No collectives: one rank, or a linear that leaves them to a boundary."""

    splits_tokens = False
    suits_boundary = False  # a boundary can run these collectives in the linears' place
    carries_fp8 = False  # a norm before this linear can write FP8 for it

    def check(self, x: Tensor) -> None:
        """Refuse an input that the collectives cannot take."""

    def gather(self, x: Tensor, background: bool = False) -> comm.Pending:
        return comm.Pending(x)

    def reduce(self, partial: Tensor, background: bool = False) -> comm.Pending:
        return comm.Pending(partial)

    # A linear's backward begins by starting a gather. `tpnorm.fused.deferred` does that earlier.

    def offer_head_start(self, node: Any, begin: Callable[[Any, Tensor], Any]) -> None:
        """In forward. `begin(node, the gradient of the sublayer's output)` is that beginning."""

    def take_head_start(self) -> Any:
        """In backward: what `begin` returned, or None if it has not been called."""

    # The steps in which a matmul and a collective wait for each other.

    def gather_then_forward(
        self, x: Tensor, matmul: Matmul, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        return matmul.forward(self.gather(x).wait(), weight, bias)

    def forward_then_reduce(self, x: Tensor, matmul: Matmul, weight: Tensor) -> Tensor:
        return self.reduce(matmul.forward(x, weight)).wait()

    def gather_then_dgrad(
        self, dout: Tensor, matmul: Matmul, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gathered `dout`, which the wgrad needs as well, and the dgrad."""
        whole = self.gather(dout).wait()
        return whole, matmul.dgrad(whole, weight)


NO_WIRE = Wire()


class AllReduceWire(Wire):
    """Without sequence parallelism: every rank has all tokens, and the reduce is an all-reduce."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def reduce(self, partial: Tensor, background: bool = False) -> comm.Pending:
        return comm.all_reduce(partial, self.group, background)


class SequenceWire(Wire):
    """With sequence parallelism: an all-gather and a reduce-scatter along `seq_dim`."""

    splits_tokens = True
    suits_boundary = True

    def __init__(self, group: Group, seq_dim: int) -> None:
        self.group, self.seq_dim = group, seq_dim

    def check(self, x: Tensor) -> None:
        if x.dim() < self.seq_dim + 2:
            raise ValueError(
                f"x of shape {tuple(x.shape)} has no sequence at seq_dim={self.seq_dim}"
            )

    def gather(self, x: Tensor, background: bool = False) -> comm.Pending:
        return comm.all_gather(x, self.group, self.seq_dim, background)

    def reduce(self, partial: Tensor, background: bool = False) -> comm.Pending:
        return comm.reduce_scatter(partial, self.group, self.seq_dim, background)

    def apart_from_matmuls(self) -> "SequenceWire":
        """The wire for a caller that runs the collectives by themselves."""
        return self


class CopyEngineWire(SequenceWire):
    """The same, on the copy engines in place of NCCL's kernels."""

    def gather(self, x: Tensor, background: bool = False) -> comm.Pending:
        if not x.numel():
            return super().gather(x)
        return copy_engines.all_gather(x, self.group, self.seq_dim)

    def reduce(self, partial: Tensor, background: bool = False) -> comm.Pending:
        if not partial.numel():
            return super().reduce(partial)
        return copy_engines.reduce_scatter(partial, self.group, self.seq_dim)


class OverlappedWire(SequenceWire):
    """The same, with each matmul and its collective pipelined through symmetric memory."""

    suits_boundary = False

    def apart_from_matmuls(self) -> SequenceWire:
        return CopyEngineWire(self.group, self.seq_dim)

    def gather_then_forward(
        self, x: Tensor, matmul: Matmul, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        _, out = self._gather_and_multiply(x, matmul.matrix(weight).t(), keep_gathered=False)
        return out if bias is None else writable(out).add_(matmul.bias_vector(bias))

    def forward_then_reduce(self, x: Tensor, matmul: Matmul, weight: Tensor) -> Tensor:
        group, right = self.group, matmul.matrix(weight).t()
        return pipelines.matmul_reduce_scatter(x, right, self.seq_dim, group.name, group.size)

    def gather_then_dgrad(
        self, dout: Tensor, matmul: Matmul, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._gather_and_multiply(dout, matmul.matrix(weight), keep_gathered=True)

    def _gather_and_multiply(
        self, x: Tensor, right: Tensor, keep_gathered: bool
    ) -> tuple[Tensor, Tensor]:
        group = self.group
        return pipelines.gather_matmul(
            x, right, self.seq_dim, group.name, group.size, keep_gathered
        )


def _check_overlap(group: Group, sequence_parallel: bool) -> None:
    if not sequence_parallel:
        raise ValueError("overlap=True needs sequence_parallel=True")
    if not torch.cuda.is_available():
        raise ValueError("overlap=True needs GPUs, for torch's symmetric memory")
    if group.size > 1 and backend_for(group.process_group, "cuda") != "nccl":
        raise ValueError("overlap=True needs a tp_group on NCCL")
    symmetric_memory_operators()


def choose_wire(group: Group, sequence_parallel: bool, seq_dim: int, overlap: bool) -> Wire:
    """A layer's wire. A set-up in which the overlap cannot run is refused here."""
    if overlap:
        _check_overlap(group, sequence_parallel)
    if group.size == 1:
        return NO_WIRE
    if not sequence_parallel:
        return AllReduceWire(group)
    return OverlappedWire(group, seq_dim) if overlap else SequenceWire(group, seq_dim)
