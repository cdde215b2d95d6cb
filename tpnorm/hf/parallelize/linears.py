"""Column- and row-parallel matmuls between whole-shaped tensors and this rank's features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tpnorm.fused.activation import Gate, Recompute
from tpnorm.fused.joint_linear import joint_column_linear
from tpnorm.fused.linear import LinearCall, row_linear
from tpnorm.fused.matmul import Matmul, matmul_dtype
from tpnorm.fused.wire import choose_wire
from tpnorm.hf.parallelize.split_tensor import from_own_tokens, has_own_tokens, own_tokens, whole
from tpnorm.parallel.collectives import pad_end
from tpnorm.parallel.group import Group
from tpnorm.parallel.guard import check_replicated
from tpnorm.torch_internals import saved_tensor_hook


class Sources(NamedTuple):
    """What a linear saves in place of a norm's output."""

    recompute: Recompute
    tensors: tuple[Any, ...]
    # A checkpoint that begins after the norm reruns without the sources, and must save the same.
    saved_tensor_hook: Any


def sources_of(x: Any) -> tuple[Recompute | None, tuple[Any, ...]]:
    """Return how this rank's tokens of `x` can be computed again, if a norm has made them."""
    sources = x.contents.recompute if has_own_tokens(x) else None
    if sources is None or sources.saved_tensor_hook is not saved_tensor_hook():
        return None, ()
    return sources.recompute, sources.tensors


def column(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], group: Group) -> Tensor:
    """Gather the tokens of `x` once, and return their products with all `weights` side by side."""
    if not has_own_tokens(x):
        check_replicated("the hidden states", whole(x), group)
    recompute, sources = sources_of(x)
    local, bias = own_tokens(x, group), None
    if any([given is not None for given in biases]):
        pairs = zip(weights, biases, strict=True)
        bias = torch.cat([w.new_zeros(len(w)) if b is None else b for w, b in pairs])
    wire = choose_wire(group, sequence_parallel=True, seq_dim=0, overlap=False)
    call = LinearCall(Matmul(matmul_dtype(local, weights[0])), wire, recompute)
    out = joint_column_linear(local, bias, call, len(weights), *weights, *sources)
    return without_filling(out, x.shape[:-1])


def row(x: Tensor, weight: Tensor, bias: Any, group: Group, gate: Gate | None = None) -> Tensor:
    """Multiply this rank's features of all tokens, and scatter the sum by tokens."""
    rows = pad_end(x.flatten(0, -2), 0, group.size)
    wire = choose_wire(group, sequence_parallel=True, seq_dim=0, overlap=False)
    call = LinearCall(Matmul(matmul_dtype(rows, weight)), wire, gate=gate)
    return from_own_tokens(row_linear(rows, weight, bias, call), x.shape[:-1], group)


def without_filling(gathered: Tensor, leading: torch.Size) -> Tensor:
    """Give gathered rows the shape `[*leading, features]`, without those that filled the parts."""
    if len(gathered) != leading.numel():
        gathered = gathered[: leading.numel()]
    return gathered.view(*leading, gathered.shape[-1])
